"""The group that a quotient divides by: the rotations x ↦ xR, or an action that the user gives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quotorch._geometry.manifold import unscaled
from quotorch._geometry.weights import WeightManifold
from quotorch._torch.precision import widest
from quotorch.verify._probe import checked
from quotorch.verify._state import seeded

Action = Callable[[Tensor, float], Tensor]


class Layout:
    """Converts a manifold's points to their (n, p) matrices and back, and rotates them.

    The conversion changes nothing unless the manifold is that of a layer's weight.
    """

    def __init__(self, manifold: Any) -> None:
        self.base = manifold
        self.to_matrix: Callable[[Tensor], Tensor] = lambda x: x
        self.from_matrix: Callable[[Tensor], Tensor] = lambda x: x
        if isinstance(manifold := unscaled(manifold), WeightManifold):
            self.base = manifold.base
            self.to_matrix, self.from_matrix = manifold.to_matrix, manifold.from_matrix

    @property
    def is_quotient(self) -> bool:
        return hasattr(self.base, "proj_vertical")

    def proj_vertical(self, x: Tensor, u: Tensor) -> Tensor:
        vertical = self.base.proj_vertical(self.to_matrix(x.clone()), self.to_matrix(u.clone()))
        return checked("proj_vertical", self.from_matrix(vertical), x)

    def rotate(self, x: Tensor, t: float) -> Tensor:
        """Apply a random x ↦ x·exp(tΛ). At t = 1 it also reflects, which no small rotation can do."""
        matrix = widest(self.to_matrix(x))
        p = matrix.shape[-1]
        noise = torch.randn(*matrix.shape[:-2], p, p, dtype=matrix.dtype, device=x.device)
        turn = torch.linalg.matrix_exp((noise - noise.mH) * (t / p**0.5))
        if t == 1:
            turn[..., 0] *= -1
        return self.from_matrix(matrix @ turn).to(x.dtype)

    def along_orbit(self, x: Tensor, u: Tensor) -> Tensor:
        """The xΛ nearest to `u`, for a skew Λ.

        It solves a Sylvester equation, and uses no manifold method.
        """
        matrix = widest(self.to_matrix(x))
        values, basis = torch.linalg.eigh(matrix.mH @ matrix)
        overlap = basis.mH @ matrix.mH @ widest(self.to_matrix(u)) @ basis
        skew = (overlap - overlap.mH) / (values[..., None] + values[..., None, :])
        return self.from_matrix(matrix @ basis @ skew @ basis.mH).to(x.dtype)

    def align(self, x: Tensor, target: Tensor) -> Tensor:
        """The xR nearest to `target` (Procrustes)."""
        matrix = widest(self.to_matrix(x))
        u, _, vh = torch.linalg.svd(matrix.mH @ widest(self.to_matrix(target)))
        return self.from_matrix(matrix @ u @ vh).to(x.dtype)


def random_element(action: Action) -> Action:
    """`action` with its random draws held fixed, so that one element acts on many tensors."""
    seed = int(torch.randint(2**31, (), device="cpu"))

    def element(x: Tensor, t: float) -> Tensor:
        with seeded(seed, x.device):
            return checked("group", action(x.clone(), t), x)

    return element


def orbit_direction(action: Action, x: Tensor) -> Tensor:
    """A random vertical vector, in the widest dtype: the velocity of an orbit, by differences of order 4."""
    element, wide = random_element(action), widest(x)
    h = torch.finfo(wide.dtype).eps ** 0.2
    near, far = (element(wide, t) - element(wide, -t) for t in (h, 2 * h))
    return (8 * near - far) / (12 * h)
