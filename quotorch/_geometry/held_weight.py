"""A constrained weight during the step of an optimizer that knows no manifolds."""

from typing import Any

import torch
from torch import Tensor

from quotorch._geometry.point import Point
from quotorch._geometry.steps import step_at
from quotorch._geometry.weights import has_independent_rows
from quotorch._torch.devices import may_check_results
from quotorch._torch.internals import version_of
from quotorch._torch.sharding import write_


class HeldWeight(Point):
    """`begin` keeps the point x, the optimizer moves the weight, and `end` makes that a step from x.

    Call its methods with grad mode off.
    """

    before: Tensor | None = None  # the weight at the start of the step that is under way
    rows: Tensor | None = None  # the only ones that this step moves, and that `before` holds
    euclidean: Tensor | None = None
    riemannian: Tensor | None = None
    version: int | None = None  # of the weight, when it was last known to be on its manifold
    _kept_key: Any = None

    def __init__(self, parameter: Any, *, may_be_stepped_elsewhere: bool) -> None:
        super().__init__(parameter, parameter.manifold)
        self.may_be_stepped_elsewhere = may_be_stepped_elsewhere
        self.has_rows = has_independent_rows(parameter.manifold, parameter)

    @property
    def has_converted(self) -> bool:
        return self.riemannian is not None and self.parameter.grad is self.riemannian

    def begin(self, lr: float | Tensor, *, only_rows: bool) -> None:
        weight, self.before, self.rows = self.parameter, None, None
        if self.version != version_of(self.parameter):
            if not self.start_(x := self.as_point(weight.detach()), lr, as_stored=True):
                return
            self.write(x)
        if only_rows and self.has_rows and (grad := self.parameter.grad) is not None and grad.is_sparse:
            self.coalesced = grad.coalesce()
            self.rows = self.coalesced.indices()[0]
            self.before = weight[self.rows] if len(self.rows) else None
        else:  # a shard stays a shard, or each rank would hold all of the model at once
            self.before = weight.clone()

    def convert_gradient(self, coupled_decay: float, scale: Tensor | None) -> None:
        """Give the weight its Riemannian gradient, times the `scale` that a fused step will divide it by."""
        grad = self.euclidean = self.parameter.grad
        assert grad is not None
        assert self.before is not None
        x = self._as_point(self.before)
        if self._kept_key is None or self._kept_key != self._key_at(x):
            self.step = step_at(self.manifold, x)  # a kernel for small points is kept, as making it is slow
            self._kept_key = self.step.depends_on and self._key_at(x)
        step, euclidean = (
            self.step.at(x),
            self._as_point(grad if self.rows is None else self.coalesced.values()),
        )
        if scale is not None:
            euclidean = euclidean / (scale := scale.to(x.device))
        gradient = step.tangent_gradient(euclidean, coupled_decay)
        if coupled_decay:  # the optimizer adds this again
            gradient.sub_(x, alpha=coupled_decay)
        self.parameter.grad = self.riemannian = self._like(
            grad, gradient if scale is None else gradient * scale
        )
        if self.is_sharded:
            del step.x

    def give_gradient_back(self) -> None:
        if self.has_converted:
            self.parameter.grad = self.euclidean
        self.euclidean = self.riemannian = None

    def call_off(self) -> None:
        self.give_gradient_back()
        self.before = None

    def end(self, scale: Tensor | None, skipped: Tensor | None) -> None:
        """A fused step has divided the other gradients by `scale`, and moved nothing if `skipped`."""
        before, grad = self.before, self.euclidean
        self.call_off()
        if before is None or grad is None:
            return
        if scale is not None:
            grad.div_(scale.to(grad.device))
        weight = self.parameter
        y = self._as_point(weight if self.rows is None else weight[self.rows])
        # ZeroRedundancyOptimizer copies in the points that other ranks have stepped.
        if not (self.may_be_stepped_elsewhere and self.is_on_manifold(y, as_stored=True)):
            step = self.step.at(self._as_point(before)) if self.is_sharded else self.step
            step.retract_towards_(y)
            x = step.x if skipped is None else torch.where(skipped.to(y.device) > 0, y, step.x)
            self.write(x) if self.rows is None else weight.index_copy_(0, self.rows, x.to(weight.dtype))
        self.version = version_of(self.parameter)
        vars(self.step).pop("x", None)  # it is as large as the weight

    def _as_point(self, weight: Tensor) -> Tensor:
        return self.as_point(weight) if self.rows is None else weight.to(self.dtype)

    def _key_at(self, x: Tensor) -> Any:
        assert self.step.depends_on is not None
        return may_check_results(x), self.step.depends_on(self.manifold)

    def _like(self, grad: Tensor, gradient: Tensor) -> Tensor:
        """The point's gradient in the form of the weight's: sparse or sharded, in its dtype and layout."""
        if self.rows is not None:
            values = gradient.to(grad.dtype)
            return torch.sparse_coo_tensor(
                self.rows[None], values, grad.shape, is_coalesced=True, check_invariants=False
            )
        gradient = self.as_weight(gradient)
        if grad.is_sparse:
            return gradient.to(grad.dtype).to_sparse(1)
        if self.is_sharded or gradient.dtype is not grad.dtype or gradient.stride() != grad.stride():
            write_(copy := torch.empty_like(grad), gradient.to(grad.dtype), ranks_agree=True)
            return copy
        return gradient
