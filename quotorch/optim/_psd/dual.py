"""The dual matrix S = G − Λ at a factor U. G is the gradient in X = UUᵀ of a convex function F.

By convexity, F(Y) ≥ F(X) + ⟨G, Y − X⟩. Λ holds the domain's multipliers, so ⟨Λ, Y − X⟩ = 0 for any Y in the
domain, and F(Y) ≥ F(X) − tr(UᵀSU) + tr(Y)·λ_min(S) (Journée, Bach, Absil and Sepulchre, 2010).
"""

import math

import torch
from torch import Tensor

from quotorch.optim._psd import spectrum
from quotorch.optim._psd.domain import Domain
from quotorch.optim._psd.objective import Function, value_and_gradient
from quotorch.optim._psd.spot_checks import rotated


class Dual:
    """S, as a function of the matrix that it multiplies.

    Attributes:
        value: F(X).
        norm: about the root mean square of G's eigenvalues.
        residual: ‖SU‖·‖U‖, which is zero at a stationary point, and at least |tr(UᵀSU)|.
        rounding: the error of a bound that is computed here.
    """

    def __init__(self, function: Function, U: Tensor, domain: Domain) -> None:
        self.function, self.domain = function, domain
        self.value, gradient = value_and_gradient(function, U)
        self.multiplier_term = domain.multiplier_term(U, gradient / 2)
        SU, self.trace = gradient / 2 - self.multiplier_term(U), U.square().sum().item()
        self.overlap, self.residual = (U * SU).sum().item(), (SU.norm() * U.norm()).item()
        eps = torch.finfo(U.dtype).eps
        self.tiny = eps**0.6 * math.sqrt(self.trace / domain.n) or torch.finfo(U.dtype).tiny ** 0.4
        v, w = domain.noise(2).div(math.sqrt(domain.n)).split(1, dim=1)
        Gv, Gw = self._gradient_times(v, U), self._gradient_times(w, U)
        self.norm = Gv.norm().item()
        if not math.isfinite(self.norm + self.residual):
            raise ValueError(
                "the cost's gradient is not finite at a feasible matrix: smooth any root or norm"
            )
        self.is_dense, self.anchor = domain.n <= max(spectrum.LARGEST_DENSE, 4 * U.shape[1]), U
        if not self.is_dense and (self._gradient_times(v, U[:, :1]) - Gv).norm() <= 10 * eps * self.norm:
            self.anchor = U[:, :1]  # G is the same there, as for any linear function, and products cost less
        # Rounding is both estimated from the terms' sizes and measured, in the products and in the value.
        terms = abs(self.value) + self.trace * self.norm + (gradient.norm() * U.norm()).item() / 2
        asymmetry = abs((w * Gv - v * Gw).sum().item()) * math.sqrt(domain.n)
        noise = max(abs(function(rotated(U, domain)).item() - self.value) for _ in range(3))
        self.rounding = 2 * eps * terms + self.trace * asymmetry + 3 * noise

    def __call__(self, V: Tensor) -> Tensor:
        """SV."""
        return self._gradient_times(V, self.anchor) - self.multiplier_term(V)

    def lowest(self, count: int, *, wanted: float, negative: float) -> spectrum.Spectrum:
        if self.is_dense:
            return spectrum.dense_spectrum(self, self.domain, count)
        return spectrum.lanczos_spectrum(self, self.domain, count, wanted=wanted, negative=negative)

    def bound(self, eigenvalue: float, trace: float) -> float:
        """A lower bound on F for all matrices of the domain up to this trace, from one on S's eigenvalues."""
        return self.value - self.overlap + trace * min(eigenvalue, 0.0) - self.rounding

    def _gradient_times(self, V: Tensor, U: Tensor) -> Tensor:
        """GV. The gradient for columns εV that are appended is 2εGV, and ε²VVᵀ is lost in X's rounding."""
        gradient = value_and_gradient(self.function, torch.cat([U, self.tiny * V], 1))[1]
        return gradient[:, U.shape[1] :] / (2 * self.tiny)
