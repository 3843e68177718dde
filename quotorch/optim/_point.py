"""One manifold parameter during one optimizer step."""

from typing import Any

import torch
from torch import Tensor

from quotorch._device import reads_are_free
from quotorch._parameters import label_of
from quotorch._precision import in_precision
from quotorch._protocols import layout_and_base, remembers
from quotorch._sharding import is_sharded, whole, write_
from quotorch.optim._stepper import stepper_at


class Point:
    """Presents a parameter, its gradient and its optimizer state as the matrices that the manifold expects.

    It hides the layer's weight shape, any sharding and 16-bit storage. `store` writes the result back.
    """

    def __init__(
        self,
        parameter: Tensor,
        grad: Tensor,
        manifold: Any,
        state: dict[str, Any],
        group: dict[str, Any],
        *,
        starts: bool = False,
    ) -> None:
        self.state = state
        self._parameter = parameter
        self._capturable = group.get("capturable", False)
        lr = group["lr"]
        self.lr: float | Tensor = lr if isinstance(lr, Tensor) and not reads_are_free(lr) else float(lr)
        self._layout, self.manifold = layout_and_base(manifold)
        self._sharded = is_sharded(parameter)
        self.x = self._load(parameter.detach())
        self.grad = self._load(grad.to_dense() if grad.is_sparse else grad)
        if starts or (not state and not torch.compiler.is_compiling()):
            self._start_on_manifold()
        self._narrow = parameter.itemsize < 4
        if self._narrow:
            self.x += self.vector("rounding")
        self.stepper = stepper_at(self.manifold, self.x, projected=group.get("gradient") == "projected")
        if remembers(self.stepper):
            self.stepper.remember_in(self.moment)

    def vector(self, name: str) -> Tensor:
        """A vector of the optimizer's state, zero at first. It is stored in the parameter's shape."""
        if self.state.get(name) is None:
            self.state[name] = self._as_weight(torch.zeros_like(self.x))
        elif self._layout is not None and not self.state[name].is_contiguous():
            self.state[name] = self.state[name].contiguous()  # or its matrix would be a copy
        return self._as_matrix(self.state[name])

    def moment(self, name: str, like: Tensor) -> Tensor:
        """A second moment of the optimizer's state, zero at first."""
        if name not in self.state:
            self.state[name] = torch.zeros_like(like)
        elif self.state[name].shape != like.shape or self.state[name].is_complex():
            # The state came from torch's optimizer, which has a moment for each entry. Average those.
            entries = self._as_matrix(self.state[name])
            if entries.is_complex():  # the moments of the real and of the imaginary parts
                entries = (entries.real + entries.imag) / 2
            self.state[name] = entries.sum_to_size(like.shape) * (like.numel() / entries.numel())
        return self.state[name]

    def mean_square(self, u: Tensor) -> Tensor:
        """The stepper's second moment, held finite: a running mean of infinity would turn into NaN."""
        square = self.stepper.mean_square(u)
        return square.clamp_max(torch.finfo(square.dtype).max / 2)

    def count_step(self) -> float | Tensor:
        """Count this step, and return its number, from 1.

        That is a tensor if reading it would stall a GPU.
        """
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
        """Write the moved point to the parameter, unless it was moved in place."""
        if self._sharded:
            write_(self._parameter, self._as_weight(self.x), ranks_agree=True)
        elif torch.compiler.is_compiling() or self.x.data_ptr() != self._parameter.data_ptr():
            self._parameter.copy_(self._as_weight(self.x))
        if self._narrow:
            # A step below a 16-bit weight's resolution would be lost, so keep the rounding error for the
            # next. A NaN is not kept, or it would spoil good weights that are loaded later.
            torch.sub(self.x, self.x.to(self._parameter.dtype), out=self.vector("rounding")).nan_to_num_(
                0, 0, 0
            )

    def _start_on_manifold(self) -> None:
        """Move a start that is off its manifold onto it.

        Otherwise its first gradient would be projected wrongly, and momentum would keep that error.
        """
        if self.manifold.check_point_on_manifold(self.x):
            return
        try:
            self.x.copy_(self.manifold.projx(self.x))
        except ValueError as error:
            # torch's distributed checkpoints build the state by a step of rate 0, before weights are loaded.
            if self.lr != 0:
                name = label_of(self._layout, f"a parameter of shape {tuple(self.x.shape)}")
                raise ValueError(f"{name} cannot be trained on {self.manifold}: {error}") from error

    def _load(self, weight: Tensor) -> Tensor:
        if self._sharded:  # every rank takes the whole step, and keeps its own part
            weight = whole(weight)
        return self._as_matrix(weight.float() if weight.itemsize < 4 else weight)

    def _as_matrix(self, weight: Tensor) -> Tensor:
        return weight if self._layout is None else self._layout.to_matrix(weight)

    def _as_weight(self, matrix: Tensor) -> Tensor:
        return matrix if self._layout is None else self._layout.from_matrix(matrix)
