"""Detects that a training loss has stopped falling."""

import torch
from torch import Tensor, distributed

from quotorch._util.checks import check_count, check_positive


class Plateau(torch.nn.Module):
    """Compares the mean loss of each window of steps with that of the window before.

    The plateau is reached when the mean falls by less than the share `tolerance`. Every loss is averaged over
    the ranks first. So all ranks hold the same state, decide at the same step, and can resume from one rank's
    checkpoint.
    """

    total: Tensor
    count: Tensor
    previous: Tensor

    def __init__(self, window: int, tolerance: float, group: "distributed.ProcessGroup | None") -> None:
        super().__init__()
        check_count("window", window)
        check_positive("tolerance", tolerance, or_zero=True)
        if tolerance >= 1:
            raise ValueError(f"tolerance is {tolerance!r}: it is a share of the loss, so give less than 1")
        self.window = window
        self.tolerance = tolerance
        self.group = group
        self.calls = 0
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("previous", torch.tensor(torch.inf))

    def reached_after(self, loss: Tensor) -> bool:
        loss = loss.detach().clone()
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(loss, group=self.group)
            loss /= distributed.get_world_size(self.group)
        finite = loss.isfinite()  # a step that a gradient scaler skips says nothing about convergence
        self.total += torch.where(finite, loss, 0).to(self.total)
        self.count += finite.to(self.count)
        self.calls += 1
        # `calls` comes first, so that a GPU is read only once a window.
        if self.calls < self.window or self.count < self.window:
            return False
        self.calls = 0
        mean = self.total / self.count
        reached = bool(mean >= (1 - self.tolerance) * self.previous)
        self.previous.copy_(mean)
        self.total.zero_()
        self.count.zero_()
        return reached

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.calls)

    def set_extra_state(self, state: Tensor) -> None:
        self.calls = int(state)

    def extra_repr(self) -> str:
        return f"window={self.window}, tolerance={self.tolerance}"
