"""A parameter on a manifold during the step of one of our optimizers."""

from typing import Any

import torch
from torch import Tensor

from quotorch._geometry.point import Point
from quotorch._geometry.steps import step_at
from quotorch._torch.devices import may_check_results, reads_are_free
from quotorch._torch.precision import in_precision


class MovingPoint(Point):
    """A point `x` during an optimizer's step, with its `grad`, its `step` and the optimizer's state."""

    is_off = False

    def __init__(
        self,
        parameter: Tensor,
        manifold: Any,
        state: dict[str, Any],
        group: dict[str, Any],
        *,
        was_moved: bool = False,
    ) -> None:
        super().__init__(parameter, manifold)
        self.state, self._capturable = state, group.get("capturable", False)
        self._weight = parameter.detach()
        self.x = self.as_point(self._weight)
        if not state and not torch.compiler.is_compiling():
            self.is_off = not self.start_(self.x, group["lr"])
        if parameter.itemsize < 4:
            self.x += self.vector("rounding")
        if was_moved:  # by something else, since its last step
            self.is_off = not self.start_(self.x, group["lr"])
        self.step = step_at(
            self.manifold, self.x, projects=group.get("gradient") == "projected", state=self.moment
        )
        # Making all this takes a quarter of a small step's time, so a point that moves in place is kept.
        is_view = (
            not (torch.compiler.is_compiling() or self.is_sharded)
            and self.x.data_ptr() == parameter.data_ptr()
        )
        self.can_be_kept = is_view and self.step.depends_on is not None
        self._kept_key = self.can_be_kept and self._cache_key(manifold, group)

    def is_current(self, manifold: Any, state: dict[str, Any], group: dict[str, Any]) -> bool:
        """Whether a point that was kept is what would be made now."""
        is_same = state is self.state and bool(state) and self.parameter.is_set_to(self._weight)
        return is_same and self._cache_key(manifold, group) == self._kept_key

    def _cache_key(self, manifold: Any, group: dict[str, Any]) -> tuple[Any, ...]:
        assert self.step.depends_on is not None
        return (
            manifold,
            group.get("gradient"),
            may_check_results(self.x),
            self.step.depends_on(self.manifold),
        )

    def begin(self, grad: Tensor, group: dict[str, Any]) -> None:
        lr = group["lr"]
        self.lr: float | Tensor = lr if isinstance(lr, Tensor) and not reads_are_free(lr) else float(lr)
        self.grad = -self.as_point(grad) if group["maximize"] else self.as_point(grad)

    def vector(self, name: str) -> Tensor:
        """A vector of the optimizer's state, zero at first. It is stored in the parameter's shape."""
        if self.state.get(name) is None:
            self.state[name] = self.as_weight(torch.zeros_like(self.x))
        elif self.layout is not None and not self.state[name].is_contiguous():
            self.state[name] = self.state[name].contiguous()  # or its matrix would be a copy
        return self.state[name] if self.layout is None else self.layout.to_matrix(self.state[name])

    def moment(self, name: str, like: Tensor) -> Tensor:
        """A second moment of the optimizer's state, zero at first."""
        if name not in self.state:
            self.state[name] = torch.zeros_like(like)
        elif self.state[name].shape != like.shape or self.state[name].is_complex():
            # The state came from torch's optimizer, which has a moment for each entry. Average those.
            entries = self.state[name] if self.layout is None else self.layout.to_matrix(self.state[name])
            if entries.is_complex():  # the moments of the real and of the imaginary parts
                entries = (entries.real + entries.imag) / 2
            self.state[name] = entries.sum_to_size(like.shape) * (like.numel() / entries.numel())
        return self.state[name]

    def second_moment(self, u: Tensor) -> Tensor:
        """Held finite, as a running mean of infinity would turn into NaN."""
        square = self.step.second_moment(u)
        return square.clamp_max(torch.finfo(square.dtype).max / 2)

    def count_step(self) -> float | Tensor:
        """Count this step, and return its number, from 1: as a tensor if reading it would stall a GPU."""
        if "step" not in self.state:
            device = self.x.device if self._capturable else "cpu"
            self.state["step"] = torch.zeros((), dtype=torch.float32, device=device)
        step = self.state["step"].add_(1)
        if not reads_are_free(step):
            return in_precision(step, self.x.dtype)
        if self.x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph would freeze the step count: build the optimizer with capturable=True"
            )
        return step.item() if step.dim() == 0 else step[0].item()  # the counts in a stack are all equal

    def store(self) -> None:
        self.write(self.x)
        if self.parameter.itemsize < 4:
            # A step below a 16-bit weight's resolution would be lost, so keep the rounding error for the
            # next. A NaN is not kept, or it would spoil good weights that are loaded later.
            error = torch.sub(self.x, self.x.to(self.parameter.dtype), out=self.vector("rounding"))
            error.nan_to_num_(0, 0, 0)
