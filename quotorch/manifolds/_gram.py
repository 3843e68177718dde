"""The eigenbasis of G = LᵀL, in which the quotient's metric and Sylvester equation are diagonal."""

import warnings

import torch
from torch import Tensor

from quotorch._torch.precision import widest
from quotorch._torch.products import gram_of
from quotorch.manifolds._linalg import identity_like, is_differentiated
from quotorch.manifolds._matrix import rank_threshold

# Past this condition number of G, float32 leaves its small eigenvalues fewer than four digits.
_FLOAT32_CONDITION = 1e3


class Gram:
    """The decomposition G = scale · V diag(w) Vᵀ. The largest w is 1, so that powers of w cannot overflow.

    Near rank loss, w is damped: no entry may fall below the dtype's ε. That keeps every result finite, and
    changes nothing while L's condition number is below 1/√ε.

    Autograd treats V as a constant, because `eigh` has no derivative at repeated eigenvalues, which every
    orthonormal L has. Derivatives flow through VᵀGV instead.
    """

    def __init__(self, x: Tensor) -> None:
        point = x.detach()
        values, vectors = eigh_of_gram(point)
        limits = torch.finfo(x.dtype)
        if not (values[..., 0] * _FLOAT32_CONDITION > values[..., -1]).all():
            values, vectors = _eigh_by_svd(point) if x.dtype == torch.float64 else eigh_of_gram(widest(point))
            _warn_of_damping(values, limits.eps)
        scale = values[..., -1:].clamp_min(limits.tiny**0.5)
        self.values = (values / scale).clamp_min(limits.eps).to(x.dtype).unsqueeze(-2)
        self.scale = scale.to(x.dtype).unsqueeze(-2)
        self.vectors = vectors.to(x.dtype)
        self.diagonalized: Tensor | None = None
        if is_differentiated(x):
            turned = self.vectors.mT @ (x.mT @ x) @ self.vectors / self.scale
            self.diagonalized = identity_like(x) * self.values + (turned - turned.detach())

    def inverse(self) -> Tensor:
        if self.diagonalized is None:
            return self.vectors / self.values @ self.vectors.mT / self.scale
        return self.vectors @ _power(self.diagonalized, -1) @ self.vectors.mT / self.scale

    def rotation(self, overlap: Tensor, exponent: int) -> Tensor:
        """The skew Λ that makes ξ + LΛ horizontal, given the overlap B = Lᵀξ and the metric's exponent a.

        It solves GᵃΛG + GΛGᵃ = GᵃBᵀ − BGᵃ entry by entry in the eigenbasis, so G² is never formed.
        """
        a = self.vectors.mT @ overlap @ self.vectors / self.scale
        weights = self.values**exponent
        half = weights.mT * self.values
        divisor = half + half.mT
        weighted = a * weights
        turn = (weighted.mT - weighted) / divisor
        if self.diagonalized is not None:
            # Refine the solution. Its residual is zero already, so a pass does not change its value, but each
            # pass makes the derivatives exact to one more order.
            weight = _power(self.diagonalized, exponent)
            for _ in range(2):
                defect = (a + self.diagonalized @ turn) @ weight
                turn = turn + (defect.mT - defect) / divisor
        return self.vectors @ turn @ self.vectors.mT


def roots_of_gram(x: Tensor) -> tuple[Tensor, Tensor]:
    """G's eigenvectors and the roots of its eigenvalues, in float64. G itself has lost the small ones."""
    wide = widest(x)
    basis = eigh_of_gram(wide)[1]
    roots = torch.linalg.vector_norm(wide @ basis, dim=-2, keepdim=True)
    longest = roots.amax(-1, keepdim=True).clamp_min(torch.finfo(x.dtype).tiny ** 0.25)
    return basis, torch.maximum(roots, rank_threshold(x) * longest)


def with_full_rank(y: Tensor) -> Tensor:
    """Hold singular values just above rounding, so that a best point of lower rank is a valid point."""
    wide, least = widest(y), 2 * rank_threshold(y)
    gram = gram_of(wide)
    share = max(least * least, 256 * torch.finfo(wide.dtype).eps)
    margin = share * torch.linalg.matrix_norm(gram, keepdim=True)
    failed = torch.linalg.cholesky_ex(torch.addcmul(gram, margin, identity_like(gram), value=-1)).info
    if not failed.any() or not gram.isfinite().all():
        return y
    left, singular, right = torch.linalg.svd(wide, full_matrices=False)
    floor = (least * singular[..., :1]).clamp_min(torch.finfo(y.dtype).tiny ** 0.5)
    return (wide + (left * (floor - singular).clamp_min(0).unsqueeze(-2)) @ right).to(y.dtype)


def _warn_of_damping(values: Tensor, floor: float) -> None:
    if not (values[..., 0] > floor * values[..., -1]).all():
        warnings.warn(
            f"a quotient point with p = {values.shape[-1]} columns is rank-deficient or has diverged, so its "
            "geometry is damped: start from `manifold.random(n, p)`, lower the rate, or use fewer columns",
            RuntimeWarning,
            stacklevel=1,
        )


def _power(matrix: Tensor, exponent: int) -> Tensor:
    if exponent == 0:
        return identity_like(matrix)
    return matrix if exponent == 1 else torch.linalg.inv_ex(matrix).inverse


def eigh_of_gram(x: Tensor) -> tuple[Tensor, Tensor]:
    # eigh raises on NaN. A diverged point should give NaN through x, as any torch operation does.
    return torch.linalg.eigh((x.mT @ x).nan_to_num_(0.0, 0.0, 0.0))


def _eigh_by_svd(x: Tensor) -> tuple[Tensor, Tensor]:
    """G's eigenvalues from L's SVD.

    That is slower, but errors grow as L's condition number, not its square.
    """
    _, singular, right = torch.linalg.svd(x.nan_to_num(0.0, 0.0, 0.0), full_matrices=False)
    return singular.flip(-1).square(), right.mT.flip(-1)
