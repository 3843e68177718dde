"""Running averages of a model (EMA, SWA) that stay on its manifolds."""

from collections.abc import Callable

import geoopt
import torch
from torch import Tensor

from quotorch._geometry.manifold import Manifold
from quotorch._geometry.parameters import has_manifold, manifold_of
from quotorch._geometry.weights import WeightManifold
from quotorch._torch.precision import working_dtype
from quotorch._torch.sharding import is_sharded, whole, write_


def averaging_fn(
    model: torch.nn.Module, *, decay: float | None = None
) -> Callable[[Tensor, Tensor, Tensor | int], Tensor]:
    """Make an `avg_fn` for `torch.optim.swa_utils.AveragedModel` that keeps weights on their manifolds.

    Args:
        model: The model that is being trained. torch gives an `avg_fn` only bare tensors, so their manifolds
            are looked up in this model.
        decay: The weight of the past in an exponential moving average (EMA). With None, all updates weigh the
            same (SWA).

    Returns:
        The function to pass as `avg_fn`.
    """
    if decay is not None and not 0 <= decay <= 1:
        raise ValueError(f"decay is {decay!r}: give a number from 0 to 1, such as 0.999")
    return _Average(model, decay)


class _Average:
    def __init__(self, model: torch.nn.Module, decay: float | None) -> None:
        self.model = model
        self.decay = decay
        self.constrained: list[Tensor] = []
        self.count = -1

    @torch.no_grad()
    def __call__(self, average: Tensor, current: Tensor, count: Tensor | int) -> Tensor:
        if not (average.is_floating_point() or average.is_complex()):
            return current
        # Look again at each update, as the model's parameters may have been replaced.
        if int(count) != self.count:
            self.count = int(count)
            self.constrained = list(filter(has_manifold, self.model.parameters()))
        weight = 1 / (self.count + 1) if self.decay is None else 1 - self.decay
        manifold = next((manifold_of(p) for p in self.constrained if _is_same(p, current)), None)
        if manifold is None:
            return average.lerp(current.to(average.dtype), weight)
        x, y = (whole(point).to(working_dtype(average.dtype)) for point in (average, current))
        result = torch.empty_like(average)
        write_(result, _blend(manifold, x, y, weight).to(average.dtype), ranks_agree=True)
        return result


def _is_same(parameter: Tensor, tensor: Tensor) -> bool:
    if parameter.shape != tensor.shape:
        return False
    if parameter.device == tensor.device:
        # Compare storages, not addresses: a shard may be empty on one rank, and all ranks must decide alike.
        one, other = (x.to_local() if is_sharded(x) else x for x in (parameter, tensor))
        same_storage = one.untyped_storage() is other.untyped_storage()
        return same_storage and bool(one.storage_offset() == other.storage_offset())

    return torch.equal(parameter.to(tensor.device), tensor)


def _blend(manifold: geoopt.Manifold, x: Tensor, y: Tensor, weight: float) -> Tensor:
    if isinstance(manifold, WeightManifold):
        return manifold.from_matrix(
            _blend(manifold.base, manifold.to_matrix(x), manifold.to_matrix(y), weight)
        )
    if isinstance(manifold, Manifold):
        return manifold.blend(x, y, weight)
    return manifold.projx(x.lerp(y, weight))
