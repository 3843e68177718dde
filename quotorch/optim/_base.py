"""The base of the optimizers. It moves the parameters on manifolds, and leaves the others to torch."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain, filterfalse
from typing import Any, TypeGuard

import torch
from torch import Tensor

from quotorch._geometry.any_optimizer import UNFINISHED, ManifoldAware, take_over
from quotorch._geometry.parameters import has_manifold
from quotorch._geometry.point import Point
from quotorch._geometry.refusals import check_step
from quotorch._geometry.weights import WeightManifold, has_independent_rows
from quotorch._torch.internals import (
    PartialOptimizer,
    any_autocast_is_enabled,
    leave_unwrapped,
    step_is_watched,
    version_of,
    with_step_hooks,
)
from quotorch._torch.precision import in_precision, no_autocast, working_dtype
from quotorch._util.checks import check_positive
from quotorch.optim._point import MovingPoint
from quotorch.optim._stack import Plan, Stack
from quotorch.optim._state_checks import check_constraints, numbered, with_constraints

Group = dict[str, Any]


class Riemannian(ManifoldAware, PartialOptimizer):
    """List this before a torch optimizer among a class's bases, and define `_update` for one point."""

    def _update(self, point: MovingPoint, group: Group) -> None:
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check_group(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise

    def _check_group(self, group: Group) -> None:
        for option in ("lr", "weight_decay", "momentum", "eps"):
            if option in group:
                check_positive(option, float(group[option]), or_zero=True)
        if not all(0 <= beta < 1 for beta in group.get("betas", ())):
            raise ValueError(f"betas is {group['betas']}: give two numbers from 0 to below 1")
        if not 0 <= group.get("alpha", 0) <= 1:
            raise ValueError(f"alpha is {group['alpha']}: give a number from 0 to 1")
        if group["differentiable"]:
            raise ValueError(
                "differentiable=True is not supported, as points move in place: "
                "differentiate through the manifold's `egrad2rgrad` and `retr` instead"
            )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Move every parameter that has a gradient.

        Args:
            closure: An optional function that computes the loss and its gradients, and returns the loss.

        Returns:
            The closure's loss, or None without a closure.
        """
        # torch's wrapper for hooks and the profiler takes a fifth of a small step's time, so skip it when
        # neither is in use.
        if step_is_watched(self):
            return _watched_step(self) if closure is None else _watched_step(self, closure)
        return self._step(closure)

    leave_unwrapped(step)

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        is_compiling, groups = torch.compiler.is_compiling(), self.param_groups
        any_plain, moving = False, []
        for group in groups:
            constrained = list(filter(has_manifold, group["params"]))
            any_plain = any_plain or len(constrained) < len(group["params"])
            moving.append(constrained)
        with torch.set_grad_enabled(False):
            if not is_compiling:
                self._prepare(moving[0] if len(moving) == 1 else list(chain(*moving)))
            if is_compiling:
                self._torch_step()
            elif any_plain:
                self._is_prepared = True
                try:
                    self._torch_step()
                finally:
                    self._is_prepared = False
            for index, parameters in enumerate(moving):
                if len(parameters) > 1 and not is_compiling:
                    self._move_in_stacks([one for one in parameters if one.grad is not None], index)
                    continue
                for one in parameters:
                    if one.grad is not None:
                        self._move(one, one.grad, one.manifold, self.state[one], groups[index])
        return loss

    def _prepare(self, constrained: list[Tensor]) -> None:
        if UNFINISHED:
            take_over(constrained)
        check_step(self, constrained)
        if "_off_manifold" in self.__dict__:
            self._start_those_off_their_manifolds()
        places = [(one.dtype, one.device) for group in self.param_groups for one in group["params"]]
        if places != self.__dict__.setdefault("_places", places):  # the model was converted or moved
            self.__dict__["_places"] = places
            self._copy_state(self.state)

    def _start_those_off_their_manifolds(self) -> None:
        """A step at a rate of zero has let them pass, so the first real step checks them."""
        waiting = self.__dict__["_off_manifold"]
        for group in self.param_groups:
            for parameter in filter(waiting.__contains__, group["params"]):  # in one order on all ranks
                point = MovingPoint(parameter, parameter.manifold, {}, group)
                point.store()
                if not point.is_off:
                    waiting.remove(parameter)
        if not waiting:
            del self.__dict__["_off_manifold"]

    def _part_for_torch(self, group: Group) -> Group:
        # torch.compile runs this method outside its graph. It loses the state that torch creates here if the
        # graph adds a state entry too. So the entries of the points on manifolds are made here as well.
        for one in self.param_groups if group is self.param_groups[0] else ():
            for parameter in filter(has_manifold, one["params"]):
                if parameter.grad is not None:
                    self.state.setdefault(parameter, {})
        # A graph can't read values, so the start is checked here too. torch 2.11's `is_compiling` is false.
        if not self.__dict__.get("_is_prepared"):
            check_step(
                self, [one for each in self.param_groups for one in each["params"] if has_manifold(one)]
            )
            for parameter in group["params"]:
                if has_manifold(parameter) and parameter.grad is not None and not self.state[parameter]:
                    with torch.no_grad(), no_autocast(parameter.device):
                        point = MovingPoint(parameter, parameter.manifold, {}, group)
                        point.start_(point.x, group["lr"])
                        point.store()
        return {**group, "params": list(filterfalse(has_manifold, group["params"]))}

    def _move_in_stacks(self, parameters: list[Any], index: int) -> None:
        # Not set in __init__, because a copied or unpickled optimizer keeps only torch's attributes.
        plan = self.__dict__.setdefault("_plans", defaultdict(Plan))[index]
        plan.update(parameters, self.state)
        group = self.param_groups[index]
        for member in plan.members:
            if isinstance(member, Stack):
                member.gather()
                self._move(member.weights, member.grads, member.manifold, member.state, group)
                member.scatter()
            else:
                self._move(member, member.grad, member.manifold, self.state[member], group)
        if not plan.settled:
            # Stack the new state now. If the next step did it, and a CUDA graph captured that step, every
            # replay would start from the same old state.
            plan.update(parameters, self.state)

    def _move(self, weight: Tensor, grad: Tensor, manifold: Any, state: dict[str, Any], group: Group) -> None:
        if any_autocast_is_enabled() and torch.is_autocast_enabled(weight.device.type):
            with no_autocast(weight.device):
                return self._move(weight, grad, manifold, state, group)
        if grad.is_sparse and grad.sparse_dim() == 1 and has_independent_rows(manifold, weight):
            return self._move_rows(weight, grad.coalesce(), manifold, state, group)
        is_compiling = torch.compiler.is_compiling()
        kept = {} if is_compiling else self.__dict__.setdefault("_points", {})
        point = kept.get(id(weight))
        if not isinstance(point, MovingPoint) or not point.is_current(manifold, state, group):
            # Of a point that is not kept, the version is. The kernels of the others mend any move themselves.
            was_moved = isinstance(point, int) and point != version_of(weight) and has_manifold(weight)
            point = kept[id(weight)] = MovingPoint(weight, manifold, state, group, was_moved=was_moved)
            if point.is_off:
                self.__dict__.setdefault("_off_manifold", set()).add(weight)
        point.begin(grad, group)
        self._update(point, group)
        if not point.can_be_kept:
            point.store()
            kept[id(weight)] = None if is_compiling else version_of(weight)

    def _move_rows(
        self, table: Tensor, grad: Tensor, manifold: Any, state: dict[str, Any], group: Group
    ) -> None:
        """Step only the rows that were used, with their state, as torch's `SparseAdam` does."""
        rows, versions = grad.indices()[0], self.__dict__.setdefault("_points", {})
        if versions.get(id(table)) != version_of(table):
            whole = Point(table, manifold)
            whole.start_(x := whole.as_point(table.detach()), group["lr"], as_stored=True)
            whole.write(x)
        if len(rows):
            part = {
                name: value.index_select(0, rows) if _has_rows(value) else value
                for name, value in state.items()
            }
            base = manifold.base if isinstance(manifold, WeightManifold) else manifold
            point = MovingPoint(table.detach().index_select(0, rows), base, part, group)
            point.begin(grad.values(), group)
            self._update(point, group)
            point.store()
            table.index_copy_(0, rows, point.parameter)
            for name, value in part.items():
                if _has_rows(value) and state.get(name) is None:
                    state[name] = value.new_zeros(len(table), value.shape[1])
                elif _has_rows(value) and state[name].shape[1] != value.shape[1]:  # torch's, for each entry
                    state[name] = state[name].mean(1, keepdim=True)
                state[name] = state[name].index_copy_(0, rows, value) if _has_rows(value) else value
        versions[id(table)] = version_of(table)

    def state_dict(self) -> dict[str, Any]:
        return with_constraints(super().state_dict(), self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved: dict[Tensor, Any] = {}

        def read(_: Any, loaded: dict[str, Any]) -> None:
            """It runs after the user's hooks, which may have matched the state to the parameters anew."""
            check_constraints(loaded, self, described_in=state_dict)
            saved.update((one, loaded["state"].get(index, {})) for index, one in numbered(loaded, self))

        with (
            self.register_load_state_dict_pre_hook(read),
            self.register_load_state_dict_post_hook(lambda _: self._copy_state(saved), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _copy_state(self, source: dict[Tensor, Any]) -> None:
        """Give each parameter its own copy of this state, in the precision and on the device that it needs.

        torch shares loaded tensors with their source, and would round the float32 state of a 16-bit point.
        """
        for group in self.param_groups:
            for parameter in group["params"]:
                is_point = has_manifold(parameter)
                dtype = working_dtype(parameter.dtype) if is_point else parameter.dtype
                counts_on_device = group.get("capturable") or (group.get("fused") and not is_point)
                for name, value in list(source.get(parameter, {}).items()):
                    if isinstance(value, Tensor) and name == "step":
                        device = parameter.device if counts_on_device else "cpu"
                        self.state[parameter][name] = self.state[parameter][name].to(device, copy=True)
                    elif isinstance(value, Tensor):
                        self.state[parameter][name] = in_precision(value, dtype).to(
                            parameter.device, copy=True
                        )


def _has_rows(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dim() == 2


_watched_step = with_step_hooks(Riemannian._step)
