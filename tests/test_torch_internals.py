"""Each private name of torch that quotorch relies on still does what `_torch/internals.py` expects of it."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import quotorch
from quotorch._torch import internals

PACKAGE = Path(quotorch.__file__).parent
INTERNALS = Path(internals.__file__)
CHECKS = {}


def checks(*names):
    """Register a function as the test of these names of torch."""

    def register(function):
        CHECKS.update(dict.fromkeys(names, function))
        return function

    return register


def with_gradient():
    parameter = nn.Parameter(torch.zeros(2))
    parameter.grad = torch.ones(2)
    return parameter


def first_only(namesake):
    """A torch optimizer that moves only the first parameter of each group."""

    class FirstOnly(internals.PartialOptimizer, namesake):
        def _part_for_torch(self, group):
            return {**group, "params": group["params"][:1]}

        def step(self):
            with torch.no_grad():
                self._torch_step()

        internals.leave_unwrapped(step)

    return FirstOnly


def watched(optimizer):
    # Importing `quotorch.optim` registers the two global hooks that don't count.
    assert quotorch.optim
    return internals.step_is_watched(optimizer)


@checks("_is_any_autocast_enabled")
def autocast_shows(_):
    with torch.autocast("cpu"):
        assert internals.any_autocast_is_enabled()
    assert not internals.any_autocast_is_enabled()


@checks("_version")
def a_write_raises_the_version(_):
    before = internals.version_of(x := torch.ones(2))
    x.detach().add_(1)
    assert internals.version_of(x) > before


@checks("_disable_dynamo")
def a_function_stays_outside_the_compiler(_):
    inner = internals.outside_the_compiler(torch.compiler.is_compiling)
    assert torch.compile(lambda: inner(), backend="eager")() is False


@checks("_current_level")
def forward_mode_shows(_):
    assert not internals.forward_mode_is_active()
    with forward_ad.dual_level():
        assert internals.forward_mode_is_active()
    seen = []
    torch.func.jvp(lambda x: seen.append(internals.forward_mode_is_active()) or x, *[(torch.ones(1),)] * 2)
    assert seen == [True]


@checks("_C", "_are_functorch_transforms_active")
def a_transform_shows(_):
    seen = [internals.function_transform_is_active()]
    torch.vmap(lambda x: seen.append(internals.function_transform_is_active()) or x)(torch.ones(2))
    assert seen == [False, True]


@checks("_foreach_copy_")
def each_source_is_copied(_):
    targets, sources = [torch.zeros(2), torch.zeros(2)], torch.rand(2, 2)
    internals.copy_each_(targets, sources.unbind())
    assert torch.equal(torch.stack(targets), sources)


@checks("_parameters")
def a_module_keeps_using_the_dict_that_it_is_given(_):
    class Recording(dict):
        def __setitem__(self, name, value):
            written.append(name)
            super().__setitem__(name, value)

    layer, written = nn.Linear(2, 2, bias=False), []
    internals.set_parameter_dict(layer, parameters := Recording(internals.parameter_dict(layer)))
    layer.weight = nn.Parameter(torch.ones(2, 2))
    layer.to("meta")
    layer.load_state_dict({"weight": torch.ones(2, 2)}, assign=True)
    assert written == ["weight"] * 3
    assert internals.parameter_dict(layer) is parameters
    assert layer.weight is parameters["weight"]


@checks("_forward_hooks")
def a_forward_hook_can_be_found_and_removed(_):
    layer = nn.Identity()
    layer.register_forward_hook(doubling := lambda *given: 2 * given[-1])
    ((key, hook),) = internals.forward_hooks(layer).items()
    del internals.forward_hooks(layer)[key]
    assert (hook, layer(3)) == (doubling, 3)


@checks("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "hook")
def only_the_named_load_hooks_are_removed(name):
    layer, calls = nn.Linear(2, 2), []
    register = (
        layer.register_load_state_dict_post_hook
        if "post" in name
        else layer.register_load_state_dict_pre_hook
    )
    register(removed := lambda *_: calls.append("removed"))
    register(lambda *_: calls.append("kept"))
    internals.remove_load_hooks(layer, [removed])
    layer.load_state_dict(layer.state_dict())
    assert calls == ["kept"]


@checks("activation_relu_or_gelu")
def a_transformer_layer_calls_its_sublayers(_):
    class Counting(nn.Linear):  # not a hook, which would turn the fused path off by itself
        def forward(self, x):
            calls.append(x)
            return super().forward(x)

    block, calls = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), []
    block.linear1 = Counting(8, 16)
    internals.turn_off_fused_inference(block.eval())
    with torch.no_grad():
        block(torch.ones(1, 3, 8))
    assert len(calls) == 1


@checks("_conv_forward")
def a_convolution_takes_another_weight(_):
    layer = internals.Conv2dWithGivenWeight(2, 2, 3, padding=1, padding_mode="reflect", groups=2)
    x, weight = torch.rand(1, 2, 4, 4), torch.rand_like(layer.weight)
    expected = torch.func.functional_call(layer, {"weight": weight}, x)
    assert torch.equal(layer._convolve(x, weight), expected)


@checks("_init_group")
def torch_moves_only_its_part(_):
    for namesake in (torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop):
        first, second = with_gradient(), with_gradient()
        first_only(namesake)([first, second]).step()
        assert first.all()
        assert not second.any()


@checks("_step_supports_amp_scaling")
def the_scaler_unscales_for_a_fused_optimizer(_):
    first, second = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale((first + second).sum()).backward()
    scaler.step(first_only(torch.optim.SGD)([first, second], fused=True))
    assert second.grad.tolist() == [1, 1]


@checks(
    "_optimizer_step_pre_hooks",
    "_optimizer_step_post_hooks",
    "_global_optimizer_pre_hooks",
    "_global_optimizer_post_hooks",
)
def a_step_hook_shows(name):
    optimizer = torch.optim.SGD([with_gradient()])
    register = {
        "_optimizer_step_pre_hooks": optimizer.register_step_pre_hook,
        "_optimizer_step_post_hooks": optimizer.register_step_post_hook,
        "_global_optimizer_pre_hooks": register_optimizer_step_pre_hook,
        "_global_optimizer_post_hooks": register_optimizer_step_post_hook,
    }[name]
    with register(lambda *_: None):
        assert watched(optimizer)
    assert not watched(optimizer)


@checks("_is_profiler_enabled")
def the_profiler_shows(_):
    optimizer = torch.optim.SGD([with_gradient()])
    with torch.profiler.profile():
        assert watched(optimizer)
    assert not watched(optimizer)


@checks("hooked", "profile_hook_step")
def only_the_wrapper_runs_the_hooks(_):
    torch.optim.SGD([with_gradient()])  # torch wraps a class's step as it makes the first instance
    kind, calls = first_only(torch.optim.SGD), []
    optimizer = kind([with_gradient()])
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.step()
    assert calls == []
    internals.with_step_hooks(kind.step)(optimizer)
    assert calls == ["before", "after"]


@pytest.mark.parametrize("name", CHECKS)
def test_torch_still_has(name):
    CHECKS[name](name)


def names_in(path):
    """The attributes that a file uses, by a dot or by `getattr`, and its functions and imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.FunctionDef | ast.alias):
            yield node.name
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            yield from (one.value for one in node.args[1:2] if isinstance(one, ast.Constant))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_paths_in(path):
    """Dotted names and imports that start with `torch` and have a private part."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        dotted = []
        if isinstance(node, ast.Attribute):
            dotted = [ast.unparse(node)]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            dotted = [prefix + alias.name for alias in node.names]
        yield from (one for one in dotted if re.match(r"torch(\.\w+)*\._(?!_)", one))


def test_every_private_name_in_the_module_has_a_test():
    own = {"_torch_step", "_part_for_torch", "_convolve"}
    assert set(filter(is_private, names_in(INTERNALS))) - own == set(filter(is_private, CHECKS))


def test_no_other_module_uses_a_private_name_of_torch():
    found = [
        f"{path.relative_to(PACKAGE)}: {name}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if path != INTERNALS
        for name in (*(CHECKS.keys() & names_in(path)), *private_paths_in(path))
    ]
    assert found == []
