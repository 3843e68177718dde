"""The generalized Stiefel manifold {X : XᴴBX = I}, with the metric Re tr(ξᴴBζ).

With B = CCᴴ, the map X ↦ CᴴX is an isometry onto the Stiefel manifold, and gives every formula. The
projection is ξ − X sym(XᴴBξ). Source: Sato and Aihara (2019). B is dense, so an operation costs O(n²p).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from quotorch._geometry.manifold import Verdict, rounding_allowance
from quotorch._torch.precision import in_working_precision, widest
from quotorch.manifolds._linalg import identity_like, polar_factor, q_factor, sym
from quotorch.manifolds._matrix import TallMatrices
from quotorch.manifolds._stiefel import Stiefel


class GeneralizedStiefel(TallMatrices):
    """Real or complex matrices of shape (..., n, p) whose columns are orthonormal under B: XᴴBX = I.

    Args:
        B: A symmetric or Hermitian positive definite matrix of shape (n, n). It is copied, and is a constant.
    """

    takes_complex = True
    root: Tensor
    _drops_a_gradient = False  # whether B required one

    def __init__(self, B: Tensor) -> None:
        super().__init__()
        matrix = widest(torch.as_tensor(B).detach().to_dense())
        if matrix.dim() != 2 or len(matrix) != matrix.shape[1]:
            raise ValueError(f"B has shape {tuple(matrix.shape)}: give a square matrix")
        root, failed = torch.linalg.cholesky_ex(sym(matrix))
        if failed or not (matrix - matrix.mH).abs().max() <= 1e-4 * matrix.abs().max():
            raise ValueError("B must be finite, symmetric and positive definite")
        # An attribute, which no conversion of a model rounds. Each formula converts it to the point's dtype.
        self.root, self._drops_a_gradient = root, torch.as_tensor(B).requires_grad

    @in_working_precision
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        u, v = self._to_stiefel(u), None if v is None else self._to_stiefel(v)
        return Stiefel().inner(x, u, v, keepdim=keepdim)

    @in_working_precision
    def projx(self, x: Tensor) -> Tensor:
        """The nearest point in the metric. A rank-deficient matrix is refused."""
        self._require_full_rank(x)
        return self._from_stiefel(polar_factor(self._to_stiefel(widest(x))))

    @in_working_precision
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        self._assert_check_shape(x.shape, "x")
        return u - x @ sym(self._to_stiefel(x).mH @ self._to_stiefel(u))

    @in_working_precision
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        """The projection of B⁻¹∇."""
        whitened = torch.linalg.solve_triangular(self._root_like(u), u, upper=False)
        return self.proju(x, self._from_stiefel(whitened))

    @in_working_precision
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        self._assert_check_shape(x.shape, "x")
        return self._from_stiefel(q_factor(self._to_stiefel(x + u)))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.proju(y, v)

    @in_working_precision
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._from_stiefel(Stiefel().expmap(self._to_stiefel(x), self._to_stiefel(u)))

    @in_working_precision
    def blend(self, x: Tensor, y: Tensor, weight: float) -> Tensor:
        return self._from_stiefel(Stiefel().blend(self._to_stiefel(x), self._to_stiefel(y), weight))

    def extra_repr(self) -> str:
        return f"B of shape {tuple(self.root.shape)}"

    def _root_like(self, u: Tensor) -> Tensor:
        if self.root.is_complex() and not u.is_complex():
            raise ValueError("B is complex, so the point must be too")
        if u.is_cuda:  # copy it there once, and not at every step
            self.root = self.root.to(u.device)
        return self.root.to(u.device, u.dtype)

    def _to_stiefel(self, u: Tensor) -> Tensor:
        return self._root_like(u).mH @ u

    def _from_stiefel(self, u: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._root_like(u).mH, u, upper=True)

    def _from_noise(self, noise: Tensor) -> Tensor:
        return self._from_stiefel(q_factor(widest(noise)))

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        if len(shape) >= 2 and shape[-2] != len(self.root):
            return False, f"`{name}` has {shape[-2]} rows, and B has {len(self.root)}"
        return super()._check_shape(shape, name)

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        full_rank, reason = self._check_full_rank(x)
        if not full_rank:
            return False, reason
        wide = widest(x.detach())
        frame = self._to_stiefel(wide)
        error = float((frame.mH @ frame - identity_like(frame)).abs().max())
        terms = torch.linalg.vector_norm(self._root_like(wide).mH.abs() @ wide.abs(), dim=-2).max()
        if error <= atol + rounding_allowance(x) * terms:  # an ill-conditioned B magnifies x's rounding
            return True, None
        return False, f"xᵀBx differs from I by {error:.1e}: `manifold.projx(x)` gives the nearest point"
