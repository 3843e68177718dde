"""The parameters that `minimize` moves, each as a point of its manifold and as a piece of one long vector."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quotorch._geometry.manifold import check_point
from quotorch._geometry.parameters import label_of, manifold_of
from quotorch._geometry.point import Point
from quotorch._geometry.steps import Step, step_at
from quotorch._torch.sharding import is_sharded
from quotorch.optim._solve.chart import chart_kind, with_true_retraction

Parameters = Tensor | Iterable[Tensor] | Iterable[tuple[str, Tensor]]


class Variable(Point):
    def __init__(self, parameter: Tensor, manifold: Any, name: str, *, ambient: bool = True) -> None:
        super().__init__(parameter, manifold)
        self.name, self.manifold = name, with_true_retraction(self.manifold, name)
        self.chart = chart_kind(self.manifold, ambient=ambient)
        self.step: Step | None = None  # chosen once, at the start
        self.size = parameter.numel() * (2 if parameter.is_complex() else 1)

    def given(self) -> Tensor:
        return self.as_point(self.parameter.detach().as_subclass(Tensor).clone())

    def start(self, x: Tensor | None = None) -> Tensor:
        """The point `x`, which by default is the parameter's, or the nearest one on its manifold."""
        x = self.given() if x is None else x
        if not x.isfinite().all():
            raise ValueError(f"{self.name} holds NaN or infinity: start from a finite point")
        if self.manifold is None:
            return x
        is_geoopts = type(self.manifold).__module__.startswith("geoopt.")
        if x.is_complex() and not getattr(self.manifold, "takes_complex", not is_geoopts):
            raise ValueError(
                f"{self.name} is complex, and its manifold is not: use quotorch's Oblique, Stiefel or "
                "Grassmann"
            )
        try:
            x = self.on_manifold(x)
            is_on, reason = check_point(self.manifold, x, atol=1e-3, rtol=1e-3)
            if not is_on:
                raise ValueError(reason)
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"{self.name} cannot start on its manifold: {error}") from error
        # The check above allows an error as large as float32's rounding. Remove that by a step of length
        # zero, or the first real step would, and the cost would jump.
        zero, self.step = torch.zeros_like(x), step_at(self.manifold, x)
        return self.chart(self.step, x, zero, None).retract(zero, 0.0)


class Space:
    """Joins a vector for each variable into one long real vector, and splits that again.

    The long vector has the widest of the variables' dtypes, and lies on the first one's device.
    """

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.variables = variables
        self.sizes = [one.size for one in variables]
        wide = any(one.dtype in (torch.float64, torch.complex128) for one in variables)
        self.dtype = torch.float64 if wide else torch.float32
        self.device = variables[0].parameter.device
        # Even a conversion that changes nothing is a noticeable part of a small problem's iteration.
        self._uniform = all(
            (one.dtype, one.parameter.device) == (self.dtype, self.device) for one in variables
        )
        self._is_one = self._uniform and len(variables) == 1 and variables[0].layout is None

    def join(self, vectors: Sequence[Tensor]) -> Tensor:
        """Join the vectors. With only one, the result may share its memory."""
        if self._is_one:
            return vectors[0].flatten()
        pieces = []
        for variable, vector in zip(self.variables, vectors, strict=True):
            weight = variable.as_weight(vector)
            if not self._uniform:
                weight = torch.view_as_real(weight.resolve_conj()) if weight.is_complex() else weight
                weight = weight.to(self.device, self.dtype)
            pieces.append(weight.flatten())
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def split(self, joined: Tensor) -> list[Tensor]:
        if self._is_one:
            return [joined.view_as(self.variables[0].parameter)]
        vectors = []
        pieces = joined.split(self.sizes) if len(self.sizes) > 1 else (joined,)
        for variable, piece in zip(self.variables, pieces, strict=True):
            like = variable.parameter
            if not self._uniform:
                # Not view_as_complex, which needs an even offset.
                piece = torch.complex(piece[::2], piece[1::2]) if like.is_complex() else piece
                piece = piece.to(like.device)
            vectors.append(variable.as_point(piece.view_as(like)))
        return vectors

    def noise(self, seed: int) -> Tensor:
        """A normal vector that is the same on every device, and leaves torch's generator alone."""
        values = np.random.default_rng(seed).standard_normal(sum(self.sizes))
        return torch.from_numpy(values).to(self.device, self.dtype)


def variables_of(params: Parameters, *, ambient: bool = True) -> list[Variable]:
    """The trainable parameters, each once."""
    if isinstance(params, Tensor):
        params = [params]
    if isinstance(params, torch.nn.Module | dict | set) or not isinstance(params, Iterable):
        raise TypeError(
            f"params is a {type(params).__name__}: give a tensor, a list of tensors, or `model.parameters()`"
        )
    found: dict[int, Variable] = {}
    for index, entry in enumerate(params):
        name, parameter = entry if isinstance(entry, tuple) and len(entry) == 2 else (None, entry)
        if not isinstance(parameter, Tensor) or not isinstance(name, str | None):
            raise TypeError(f"params holds a {type(entry).__name__}: give tensors, with no groups or options")
        if parameter.requires_grad and parameter.numel() and id(parameter) not in found:
            manifold = manifold_of(parameter)
            name = name or label_of(manifold, f"parameter {index} of shape {tuple(parameter.shape)}")
            _check(parameter, name)
            found[id(parameter)] = Variable(parameter, manifold, name, ambient=ambient)
    if not found:
        raise ValueError(
            "params holds no tensor that requires a gradient: wrap a point in `geoopt.ManifoldParameter`, "
            "and a plain tensor in `torch.nn.Parameter`"
        )
    return list(found.values())


def _check(parameter: Tensor, name: str) -> None:
    if not parameter.is_leaf:
        raise ValueError(f"{name} is computed from other tensors: give those, or make a parameter of it")
    if is_sharded(parameter) or parameter.is_meta:
        raise ValueError(f"{name} is sharded or on the meta device: `minimize` needs whole tensors")
