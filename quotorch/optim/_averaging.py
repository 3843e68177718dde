"""Running averages of a model (EMA, SWA) that stay on its manifolds."""

from collections.abc import Callable

import torch
from torch import Tensor

from quotorch._geometry.averages import blend
from quotorch._geometry.parameters import manifold_of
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
    knows_manifolds = True

    def __init__(self, model: torch.nn.Module, decay: float | None) -> None:
        self.model, self.decay = model, decay

    @torch.no_grad()
    def __call__(self, average: Tensor, current: Tensor, count: Tensor | int) -> Tensor:
        if not (average.is_floating_point() or average.is_complex()):
            return current
        dtype = working_dtype(average.dtype)
        weight: float | Tensor = (
            1 / (torch.as_tensor(count).to(dtype) + 1) if self.decay is None else 1 - self.decay
        )
        if isinstance(weight, Tensor) and (weight.is_cpu or is_sharded(average)):
            weight = weight.real.item()
        parameter = self._parameter_of(current)
        manifold = manifold_of(parameter)
        if manifold is None and (average.itemsize >= 4 or is_sharded(average)):
            return average.lerp(current.to(average.dtype), weight)
        x, y = (whole(point).to(parameter.device, dtype) for point in (average, current))
        # Most updates are below a 16-bit average's resolution, so the unrounded one is kept beside it.
        unrounded = vars(self).setdefault("unrounded", {})
        key = _storage_of(average)
        if (last := unrounded.get(key)) is not None and last.shape == x.shape:
            x = last.where(last.to(average.dtype) == x, x)
        x = x.lerp(y, weight) if manifold is None else blend(manifold, x, y, weight)
        if average.itemsize < 4:
            unrounded[key] = x
        result = torch.empty_like(average)
        write_(result, x.to(average.dtype), ranks_agree=True)
        return result

    def _parameter_of(self, current: Tensor) -> Tensor:
        """torch goes through the parameters in order, so the search starts after the last one found."""
        rest = vars(self).setdefault("rest", [])
        for is_fresh in (False, True):
            if is_fresh:  # a new update, for which the model's parameters may have been replaced
                rest[:] = self.model.parameters()
            for place, parameter in enumerate(rest):
                if _is_same(parameter, current):
                    del rest[: place + 1]
                    return parameter
        return current  # a buffer


def _storage_of(tensor: Tensor) -> tuple[int, int]:
    local = tensor.to_local() if is_sharded(tensor) else tensor
    return id(local.untyped_storage()), int(local.storage_offset())


def _is_same(parameter: Tensor, tensor: Tensor) -> bool:
    if parameter.shape != tensor.shape:
        return False
    # Compare storages, not addresses: a shard may be empty on one rank, and all ranks must decide alike.
    if parameter.device == tensor.device:
        return _storage_of(parameter) == _storage_of(tensor)
    return torch.equal(parameter.to(tensor.device), tensor)
