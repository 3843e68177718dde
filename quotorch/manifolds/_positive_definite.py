"""Symmetric positive definite matrices, with the affine-invariant metric g(ξ, ζ) = tr(X⁻¹ξX⁻¹ζ).

With X = LLᵀ, the map ξ ↦ L⁻¹ξL⁻ᵀ carries everything to the identity, where the metric is the dot product.
Sources: Pennec, Fillard and Ayache (2006); Jeuris, Vandebril and Vandereycken (2012) for the retraction.
Singular matrices are infinitely far away, so a step holds the eigenvalues just above rounding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from quotorch._geometry.manifold import Manifold, Verdict, rounding_allowance
from quotorch._torch.precision import entrywise_in_working_precision, in_working_precision, off_mps, widest
from quotorch.manifolds._linalg import identity_like, q_factor, sym

_LEAST_START = 1e-3  # the least eigenvalue that `projx` gives an indefinite matrix, as a share of the largest


class PositiveDefinite(Manifold):
    """Real symmetric positive definite matrices of shape (..., n, n), such as covariances.

    The metric is affine-invariant: the distance between AXAᵀ and AYAᵀ is that between X and Y.
    """

    @in_working_precision
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        root = _root(x)
        at_identity = _whitened(root, u)
        return (at_identity * (at_identity if v is None else _whitened(root, v))).sum(
            (-2, -1), keepdim=keepdim
        )

    @in_working_precision
    def projx(self, x: Tensor) -> Tensor:
        """The symmetric part. If that is not definite, its eigenvalues are made positive."""
        self._assert_check_shape(x.shape, "x")
        x = _symmetric(x)
        if not (self._takes(x.dtype) and x.isfinite().all() and x.flatten(-2).any(-1).all()):
            raise ValueError("`x` is zero, complex or not finite: start from the identity")
        failed = torch.linalg.cholesky_ex(x).info[..., None, None] > 0
        if not failed.any():
            return x
        values, vectors = torch.linalg.eigh(x)
        values = torch.maximum(values.abs(), _LEAST_START * values.abs().amax(-1, keepdim=True))
        return torch.where(failed, _symmetric(vectors * values.unsqueeze(-2) @ vectors.mT), x)

    @in_working_precision
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return _symmetric(u).expand(
            torch.broadcast_shapes(x.shape, u.shape) if x.shape != u.shape else u.shape
        )

    @in_working_precision
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return _symmetric(x @ u @ x)

    @in_working_precision
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """X + ξ + ξX⁻¹ξ/2, which is of second order, and is at least X/2 for every ξ."""
        half = torch.linalg.solve_triangular(_root(x), u, upper=False)
        return kept_definite(_symmetric(x + u + half.mT @ half / 2))

    @in_working_precision
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Carry `v` through the identity, by the Cholesky factors of the two points. That keeps lengths."""
        root = _root(y)
        return _symmetric(root @ _whitened(_root(x), v) @ root.mT)

    @in_working_precision
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        root = _root(x)
        return _symmetric(root @ torch.linalg.matrix_exp(sym(_whitened(root, u))) @ root.mT)

    @in_working_precision
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        root = _root(widest(x))
        return _symmetric(root @ _logarithm(_whitened(root, widest(y))) @ root.mT)

    @in_working_precision
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """‖log(X^(−1/2) Y X^(−1/2))‖. Its gradient is finite, also where eigenvalues repeat."""
        logarithms = torch.linalg.eigvalsh(_whitened(_root(widest(x)), widest(y))).log()
        return torch.linalg.vector_norm(logarithms.unsqueeze(-1), dim=(-2, -1), keepdim=keepdim)

    @entrywise_in_working_precision
    def blend(self, x: Tensor, y: Tensor, weight: float) -> Tensor:
        return x.lerp(y, weight)  # the set is convex

    def second_moment(self, x: Tensor, u: Tensor) -> Tensor:
        """Give one square for the whole matrix, in the metric. So Adam's rate is a relative change.

        Args:
            x: A point.
            u: A tangent vector.

        Returns:
            The mean square of the entries of `u`, as they are seen from the identity.
        """
        return self.inner(x, u, keepdim=True) / x.shape[-1] ** 2

    def _from_noise(self, noise: Tensor) -> Tensor:
        vectors = q_factor(noise)
        return _symmetric(vectors * 2 ** noise[..., :1, :].tanh() @ vectors.mT)

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        if len(shape) < 2 or shape[-1] != shape[-2] or 0 in shape:
            return False, f"`{name}` has shape {tuple(shape)}: give a square matrix, or a batch of them"
        return True, None

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        if not (self._takes(x.dtype) and x.isfinite().all()):
            return False, "`x` is complex or not finite"
        wide = widest(off_mps(x.detach()))
        if (
            self._length(wide - wide.mT) > (max(atol, rtol) + rounding_allowance(x)) * self._length(wide)
        ).any():
            return False, "`x` is not symmetric: `manifold.projx(x)` gives its symmetric part"
        if torch.linalg.cholesky_ex(sym(wide)).info.any():
            return (
                False,
                f"`x` has an eigenvalue of {torch.linalg.eigvalsh(sym(wide)).min():.1e}, so it is not "
                "definite",
            )
        return True, None


def _symmetric(a: Tensor) -> Tensor:
    """`sym`, but symmetric to the last bit."""
    return (a + a.mT) / 2


def _root(x: Tensor) -> Tensor:
    return torch.linalg.cholesky_ex(x).L


def _whitened(root: Tensor, a: Tensor) -> Tensor:
    """L⁻¹AL⁻ᵀ. The inverse is formed once, as one point often meets a whole batch."""
    inverse = torch.linalg.solve_triangular(root, identity_like(root), upper=False)
    return inverse @ a @ inverse.mT


def kept_definite(y: Tensor) -> Tensor:
    """Add 8ε·tr Y to the diagonal, where the least eigenvalue has fallen below half of that."""
    limits = torch.finfo(y.dtype)
    trace = y.detach().diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    margin = (4 * limits.eps * trace).clamp_min(limits.tiny**0.5) * identity_like(y)
    failed = torch.linalg.cholesky_ex(y.detach() - margin).info[..., None, None] > 0
    return y + 2 * failed * margin


def _logarithm(a: Tensor) -> Tensor:
    """Autograd treats the eigenvectors as constants, as they have no derivative at repeated eigenvalues.

    The first derivative comes from the divided differences of the logarithm instead (Daleckii and Krein).
    """
    values, vectors = torch.linalg.eigh(a.detach())
    ratios = values.unsqueeze(-1) / values.unsqueeze(-2) - 1
    slopes = torch.where(ratios == 0, 1, ratios.log1p() / ratios) / values.unsqueeze(-2)
    change = vectors.mT @ sym(a - a.detach()) @ vectors
    return vectors @ (values.log().diag_embed() + slopes * change) @ vectors.mT
