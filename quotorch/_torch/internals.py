"""Every use of a private or undocumented name of torch. No other module may have one.

None of these has a public equivalent that does the same as fast. `tests/test_torch_internals.py` has a test
for each, which fails by its name when torch removes or changes it.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Group = dict[str, Any]
Function = TypeVar("Function", bound=Callable[..., Any])


def forward_mode_is_active() -> bool:
    """Whether any forward-mode derivative is being taken.

    The public `unpack_dual` sees only the innermost of several nested `jvp` calls.
    """
    return forward_ad._current_level >= 0


def function_transform_is_active() -> bool:
    """Whether this code runs under `vmap`, `grad` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


# Whether autocast is on for any device. Asking for one device takes a twentieth of a small step's time.
any_autocast_is_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled


def outside_the_compiler(function: Function) -> Function:
    """As `torch.compiler.disable`, which would load the compiler as quotorch is imported."""
    return cast(Function, torch._disable_dynamo(function))


def version_of(tensor: Tensor) -> int:
    """A count that each write in place raises, unless it goes through `.data`."""
    return tensor._version


def copy_each_(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, in one call and, on a GPU, with one kernel."""
    torch._foreach_copy_(targets, tuple(sources))


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    """The very dict in which a module keeps its own parameters."""
    return module._parameters


def set_parameter_dict(module: nn.Module, parameters: dict[str, Any]) -> None:
    module._parameters = parameters


def remove_load_hooks(module: nn.Module, functions: Collection[Callable[..., Any]]) -> None:
    """Remove these `load_state_dict` hooks. The public way needs handles, which released pickles lack."""
    for hooks in (module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in functions:  # torch wraps the pre-hooks
                del hooks[key]


def forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """The very dict of a module's forward hooks. Their handles would not follow a copy of the module."""
    return module._forward_hooks


def turn_off_fused_inference(layer: nn.TransformerEncoderLayer) -> None:
    """Make this one layer call its sublayers. The public switch would slow down every transformer."""
    layer.activation_relu_or_gelu = 0


class Conv2dWithGivenWeight(nn.Conv2d):
    """It is a class because TorchScript cannot pass a module to a function."""

    def _convolve(self, input: Tensor, weight: Tensor) -> Tensor:
        """The layer's convolution, in any padding mode, with `weight` in place of its own."""
        return self._conv_forward(input, weight, self.bias)


class PartialOptimizer(Optimizer):
    """A base that lets a torch optimizer's own code move only some of the parameters.

    List it before that optimizer among a class's bases. The class defines `_part_for_torch`, and calls
    `_torch_step` in its own `step`.
    """

    _torch_step: Callable[..., Any]

    def __init_subclass__(cls) -> None:
        namesake: Any = next(base for base in cls.__mro__ if base.__module__.startswith("torch.optim"))
        cls._torch_step = inspect.unwrap(namesake.step)  # unwrapped, or the step hooks would run twice

    def __init__(self, params: Any, **options: Any) -> None:
        super().__init__(params, **options)
        # Make GradScaler unscale all gradients itself. A fused kernel would unscale only torch's part.
        self._step_supports_amp_scaling = False

    def _part_for_torch(self, group: Group) -> Group:
        """The group with only the parameters that torch should move.

        `torch.compile` runs this outside its graph, so it may create optimizer state.
        """
        raise NotImplementedError

    def _init_group(self, group: Group, *lists: Any) -> Any:
        return super()._init_group(self._part_for_torch(group), *lists)  # type: ignore[misc]


def step_is_watched(optimizer: Optimizer) -> bool:
    """Whether the profiler or any step hook is on, apart from quotorch's two global ones."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or len(_global_optimizer_pre_hooks) > 1
        or len(_global_optimizer_post_hooks) > 1
        or torch.autograd.profiler._is_profiler_enabled
    )


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """`step` inside torch's wrapper, which runs the step hooks and marks the step for the profiler."""
    return Optimizer.profile_hook_step(step)


def leave_unwrapped(step: Any) -> None:
    """Keep torch from putting that wrapper round an optimizer class's `step`."""
    step.hooked = True
