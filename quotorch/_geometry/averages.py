"""Keeps the weights of torch's `AveragedModel` on their manifolds. Importing this wraps its update."""

import functools
from collections.abc import Callable
from typing import Any

import geoopt
import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel

from quotorch._geometry.manifold import Manifold
from quotorch._geometry.parameters import name_of
from quotorch._geometry.point import Point
from quotorch._geometry.weights import WeightManifold, is_constrained


def blend(manifold: geoopt.Manifold, x: Tensor, y: Tensor, weight: float | Tensor) -> Tensor:
    if isinstance(manifold, WeightManifold):
        return manifold.from_matrix(
            blend(manifold.base, manifold.to_matrix(x), manifold.to_matrix(y), weight)
        )
    if isinstance(manifold, Manifold):
        return manifold.blend(x, y, weight)  # type: ignore[arg-type]
    return manifold.projx(x.lerp(y, weight))


def _staying_on_manifolds(update: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(update)
    def wrapper(self: AveragedModel, model: Any) -> None:
        pairs = zip(self.module.parameters(), model.parameters(), strict=False)
        needs_help = self.multi_avg_fn is not None or not hasattr(self.avg_fn, "knows_manifolds")
        points = [
            Point(average, getattr(average, "manifold", one.manifold))  # its own may be on another device
            for average, one in pairs
            if needs_help and is_constrained(one)
        ]
        if narrow := next((one for one in points if one.parameter.itemsize < 4), None):
            raise ValueError(
                f"the average of {name_of(narrow.parameter, narrow.layout)} has 16 bits, in which most "
                "updates are rounded away: use `AveragedModel(model).float()`, or "
                "`quotorch.optim.averaging_fn`"
            )
        is_copy = bool(points) and not self.n_averaged
        update(self, model)
        with torch.no_grad():
            for point in () if is_copy else points:
                x = point.as_point(point.parameter.detach())
                point.write(blend(point.manifold, x, x, 0.0))

    return wrapper


AveragedModel.update_parameters = _staying_on_manifolds(AveragedModel.update_parameters)  # type: ignore[method-assign]
