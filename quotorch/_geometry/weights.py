"""Adapts a manifold of matrices to the shape in which torch stores a layer's weight."""

import functools
import math
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import geoopt
import torch
from geoopt.utils import size2shape
from torch import Tensor

from quotorch._geometry.manifold import Manifold, Verdict, check_point, unscaled
from quotorch._torch.precision import working_dtype
from quotorch._util.old_formats import with_added_attributes


def _as_given_on_rows(method: Callable[..., Any]) -> Any:
    """Where each row is a point, the manifold that was given answers, for any rows."""

    @functools.wraps(method)
    def wrapper(self: "WeightManifold", *arguments: Any, **options: Any) -> Any:
        if self.has_independent_rows:
            return getattr(self.base, method.__name__)(*arguments, **options)
        return method(self, *arguments, **options)

    return wrapper


@with_added_attributes
class WeightManifold(geoopt.Manifold):
    """The layer weights of one shape whose matrices lie on the manifold `base`.

    Every method takes and returns tensors shaped like the weight. Where each row is a point, as on a sphere,
    they take any rows, as those of `base` do.

    Args:
        base: The manifold of the matrices.
        shape: The weight's shape. Its matrix is the first dimension by all the others.
        transposed: Whether to transpose the matrix. By default it is transposed if that makes it tall.
        groups: Into how many blocks of rows to cut the matrix. Each block is a point of `base`.
        label: What messages call the weight.
        flipped: Whether the weight is stored as (inputs, outputs). Its matrix is then the transpose, so that
            the blocks are blocks of outputs.
        batched: Whether the weight is a stack of matrices in its last two dimensions. `groups` then cuts each
            of them.
    """

    moved: float | None = None  # how far `constrain` moved the weight, as a share of its norm
    built_empty = False  # whether the weight was on the meta device, and has not been initialized since
    place: tuple[torch.device, torch.dtype] | None = None  # of the weight, when `follow` last saw it
    # These two are set only while they are true, and an optimizer's step looks for them.
    loaded_off: bool  # the weight came from a checkpoint that is not on the manifold
    lacks_optimizer: bool  # the weight is a rotation that no optimizer has been given

    def __init__(
        self,
        base: geoopt.Manifold,
        shape: Sequence[int],
        *,
        transposed: bool | None = None,
        groups: int = 1,
        label: str = "the weight",
        flipped: bool = False,
        batched: bool = False,
    ) -> None:
        super().__init__()
        self.base = base
        self.shape = tuple(shape)
        self.groups = groups
        self.label = label
        self.name = base.name
        self.ndim = len(self.shape)
        self.reversible = base.reversible
        self.flipped, self.batched = flipped, batched
        rows, columns = matrix_size(self.shape, flipped=flipped, batched=batched)
        block = (rows // groups, columns)
        count = math.prod(self.shape) // (rows * columns) * groups if batched else groups
        self._blocks = self.shape if self.ndim == 1 else block if count == 1 else (count, *block)
        self._fixed_side, is_tall = transposed, base.ndim == 2 and getattr(base, "is_tall", True)
        self.transposed = is_tall and block[0] <= block[1] if transposed is None else transposed

    def __getattr__(self, name: str) -> Any:
        """What is particular to one of geoopt's manifolds, such as the ball's `c`, is found here too."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "base" or name.startswith("_") or not has_independent_rows(self.base):
                raise
            return getattr(self.base, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # `Scaled` binds its methods to each instance, and a pickle loses them.
        for scaled in reversed([one for one in self.modules() if isinstance(one, geoopt.Scaled)]):
            for name, value in vars(geoopt.Scaled(scaled.base)).items():
                if isinstance(value, types.MethodType):
                    setattr(scaled, name, types.MethodType(value.__func__, scaled))

    @property
    def has_independent_rows(self) -> bool:
        is_as_stored = self.shape == self._blocks and not (self.transposed or self.flipped)
        return is_as_stored and has_independent_rows(self.base)

    def arrangement(self) -> dict[str, Any]:
        """The keywords that give another weight this one's matrices."""
        return {
            "transposed": self._fixed_side,
            "groups": self.groups,
            "flipped": self.flipped,
            "batched": self.batched,
        }

    def resized(self, shape: Sequence[int]) -> "WeightManifold":
        """The same constraint on a weight of another shape."""
        if (
            len(shape) < min(2, self.ndim)
            or matrix_size(shape, flipped=self.flipped, batched=self.batched)[0] % self.groups
        ):
            raise ValueError(
                f"{self.label} is constrained to {self}, and cannot take the shape {tuple(shape)}"
            )
        other = WeightManifold(self.base, shape, label=self.label, **self.arrangement())
        other._assert_check_shape(shape, self.label)
        return other

    def follow(self, weight: Tensor) -> None:
        """Move the manifold's own tensors, such as a curvature, to where the weight has gone.

        They keep at least float32, in which the geometry runs, and stay off the meta device, which would
        lose their values.
        """
        place = (weight.device, weight.dtype)
        if place == self.place or weight.is_meta:
            return
        tensors = [*self.base.parameters(), *self.base.buffers()]
        if tensors and not any(tensor.is_meta for tensor in tensors):
            dtype = working_dtype(weight.dtype)
            if self.place is None:  # nobody has asked for a conversion yet, so lose no digits
                dtype = torch.promote_types(dtype, tensors[0].dtype)
            with torch.inference_mode(False):
                self.base.to(weight.device, dtype)
        self.place = place

    def to_matrix(self, weight: Tensor) -> Tensor:
        """The weight as `base` sees it: a view wherever its memory layout allows one."""
        if self.flipped:
            weight = weight.flatten(1 - self.ndim).mT
            weight = weight.reshape(*weight.shape[:-2], *self._blocks)
        elif self.shape != self._blocks:
            weight = weight.reshape(*weight.shape[: -self.ndim], *self._blocks)
        return weight.mT if self.transposed else weight

    def from_matrix(self, matrix: Tensor) -> Tensor:
        matrix = matrix.mT if self.transposed else matrix
        batch = matrix.shape[: -len(self._blocks)]
        if self.flipped:
            return matrix.reshape(*batch, -1, self.shape[0]).mT.reshape(*batch, *self.shape).contiguous()
        return matrix if self.shape == self._blocks else matrix.reshape(*batch, *self.shape)

    def _stacking_key(self) -> Hashable:
        key = stacking_key(self.base)
        return key and (key, self.transposed, self.groups, self.flipped, self.batched)

    def _through(self, method: str, *weights: Tensor) -> Tensor:
        return self.from_matrix(getattr(self.base, method)(*map(self.to_matrix, weights)))

    def _total(self, values: Tensor, keepdim: bool) -> Tensor:
        """Sum over the points of `base` in a weight: its groups, or its rows if points are vectors."""
        total = values.sum(tuple(range(-len(self._blocks), 0)))
        return total.reshape(total.shape + (1,) * self.ndim) if keepdim else total

    @_as_given_on_rows
    def projx(self, x: Tensor) -> Tensor:
        return self._through("projx", x)

    @_as_given_on_rows
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._through("proju", x, u)

    @_as_given_on_rows
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self._through("egrad2rgrad", x, u)

    @_as_given_on_rows
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self._through("retr", x, u)

    @_as_given_on_rows
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._through("expmap", x, u)

    @_as_given_on_rows
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self._through("logmap", x, y)

    @_as_given_on_rows
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self._through("transp", x, y, v)

    def transp_follow_retr(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self._through("transp_follow_retr", x, u, v)

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        y, moved = self.base.retr_transp(*map(self.to_matrix, (x, u, v)))
        return self.from_matrix(y), self.from_matrix(moved)

    @_as_given_on_rows
    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        matrices = map(self.to_matrix, (x, u, u if v is None else v))
        return self._total(self.base.inner(*matrices, keepdim=True), keepdim)

    @_as_given_on_rows
    def component_inner(self, x: Tensor, u: Tensor, v: Tensor | None = None) -> Tensor:
        x, u, v = map(self.to_matrix, (x, u, u if v is None else v))
        return self.from_matrix(self.base.component_inner(x, u, v).expand_as(u))

    @_as_given_on_rows
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        squared = self.base.dist2(self.to_matrix(x), self.to_matrix(y), keepdim=True)
        return self._total(squared, keepdim).sqrt()

    @_as_given_on_rows
    def random(self, *size: Any, **options: Any) -> Tensor:
        shape = size2shape(*size)
        self._assert_check_shape(shape, "x")
        matrix = self.base.random(*shape[: -self.ndim], *self._matrix_shape(), **options)
        return geoopt.ManifoldTensor(self.from_matrix(matrix).contiguous(), manifold=self)

    origin, norm, dist2 = map(
        _as_given_on_rows, (geoopt.Manifold.origin, geoopt.Manifold.norm, geoopt.Manifold.dist2)
    )

    def _matrix_shape(self) -> tuple[int, ...]:
        *groups, rows, columns = self._blocks
        return (*groups, columns, rows) if self.transposed else self._blocks

    @_as_given_on_rows
    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        if tuple(shape[-self.ndim :]) != self.shape:
            return False, f"`{name}` has shape {tuple(shape)}, but the weight has shape {self.shape}"
        return self.base._check_shape(self._matrix_shape(), name)

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        return check_point(self.base, self.to_matrix(x), atol=atol, rtol=rtol)

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> Verdict:
        return self.base._check_vector_on_tangent(self.to_matrix(x), self.to_matrix(u), atol=atol, rtol=rtol)

    def extra_repr(self) -> str:
        return self.base.extra_repr()


def matrix_size(shape: Sequence[int], *, flipped: bool, batched: bool) -> tuple[int, int]:
    """The rows and columns of a weight's matrix, before it is cut into blocks."""
    rows, columns = shape[-2:] if batched else (shape[0], math.prod(shape[1:]))
    return (columns, rows) if flipped else (rows, columns)


def stacking_key(manifold: geoopt.Manifold) -> Hashable:
    """Equal for manifolds whose points may step as one batch, or None."""
    return manifold._stacking_key() if isinstance(manifold, Manifold | WeightManifold) else None


def has_independent_rows(manifold: Any, table: Tensor | None = None) -> bool:
    """Whether each row is a point of its own. If a table is given, it must be a matrix too."""
    if table is not None and table.dim() != 2:
        return False
    if isinstance(manifold, WeightManifold):
        return manifold.has_independent_rows
    return manifold.ndim < 2 or getattr(manifold, "has_independent_rows", False)


def is_constrained(parameter: Any) -> bool:
    """Whether the parameter trains on a manifold of ours or in a layer of ours. Plain geoopt code is not."""
    manifold = getattr(parameter, "manifold", None)
    is_ours = manifold is not None and isinstance(unscaled(manifold), (Manifold, WeightManifold))
    return is_ours and parameter.requires_grad
