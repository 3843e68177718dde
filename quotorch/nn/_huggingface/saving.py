"""Writes a model's constraints into the files that Hugging Face's libraries save, and finds them again.

Each library gets its record where it keeps unknown data without complaint, and hands it back after a load:

- a Transformers model, in its config, as `quotorch`;
- the modules of a sentence-transformers model beside its transformer, in that one's config, as
  `quotorch_modules`;
- a PEFT adapter, in the dict `auto_mapping` of its config, as `quotorch`.
"""

import contextlib
import copy
import inspect
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quotorch.nn._huggingface.adapters import ANY_ADAPTER, check_base_is_frozen, write_adapter_record
from quotorch.nn._huggingface.classes import PRETRAINED, SENTENCE_MODELS, is_a
from quotorch.nn._huggingface.folding import fold, fold_for_adapter
from quotorch.nn._huggingface.offloading import refuse_offloaded
from quotorch.nn._huggingface.records import KEY, Json, entries_in, record_of
from quotorch.nn._layer import ManifoldLayer, scale_of
from quotorch.nn._matching import Match, of_original, weights_of, without_wrappers
from quotorch.nn._rotation import check_rotations_are_kept, is_rotated
from quotorch.nn._stock_parts import is_foldable

_MODULES_KEY = "quotorch_modules"


def save_pretrained(original: Any, model: Any, /, save_directory: Any, *more: Any, **options: Any) -> Any:
    """A Transformers model's own `save_pretrained`, with the record and with stock layers' weights."""
    more, options = _by_name(original, more, options)
    check_rotations_are_kept(model, [one for one in weights_of(model) if is_rotated(one.owner)], [model])
    folded = {
        path: layer for path, layer in model.named_modules(remove_duplicate=False) if is_foldable(layer)
    }
    if any(isinstance(layer, ManifoldLayer) for layer in folded.values()):
        for path in _scaled_layers_of_class(model):  # they will load their scale themselves
            if isinstance(folded.get(path), ManifoldLayer):
                del folded[path]
    adapters, given = _adapters_saved_instead(model), options.get("state_dict")
    if folded and not adapters:
        refuse_offloaded(folded.values(), "save")
        state_dict = options["state_dict"] = dict(model.state_dict() if given is None else given)
        for path, layer in folded.items():
            fold(layer, state_dict, path + ".", keep=True)
    record = record_of(weights_of(model), folded={id(layer) for layer in folded.values()}, state=given)
    with (
        _in_config(model.config, KEY, record and record | {"prefix": model.base_model_prefix}),
        _adapters_folded(model, options) if adapters else contextlib.nullcontext(),
    ):
        result = original(model, save_directory, *more, **options)
    if options.get("is_main_process", True):
        for adapter in adapters:
            write_adapter_record(model, adapter, Path(save_directory), given)
    return result


def save_adapters(original: Any, model: Any, /, save_directory: Any, *more: Any, **options: Any) -> Any:
    """A PEFT model's own `save_pretrained`, with a record for each adapter."""
    more, options = _by_name(original, more, options)
    check_rotations_are_kept(model, [one for one in weights_of(model) if is_rotated(one.owner)], [model])
    # The keys of its state begin with those of the two modules that PEFT puts around the model.
    given = {key.split(".", 2)[-1]: value for key, value in (options.get("state_dict") or {}).items()}
    with _adapters_folded(model, options):
        result = original(model, save_directory, *more, **options)
    if options.get("is_main_process", True):
        for adapter in options.get("selected_adapters") or model.peft_config:
            folder = Path(save_directory, "" if adapter == "default" else adapter)
            write_adapter_record(model.get_base_model(), adapter, folder, given)
    return result


def save_sentence_model(original: Any, model: nn.Module, /, *more: Any, **options: Any) -> Any:
    """A sentence-transformers model's own `save`, with the record of the modules beside its transformer."""
    transformers: list[Any] = [module for module in model.modules() if is_a(module, PRETRAINED)]
    inside = {id(module) for transformer in transformers for module in transformer.modules()}
    beside = [one for one in weights_of(model) if id(one.owner) not in inside]
    record = record_of(beside, folded={id(one.owner) for one in beside})
    for dense in model.modules():
        # A `Dense` is built again from this flag, and our layers, unlike its own, have no bias by default.
        if isinstance(getattr(dense, "linear", None), ManifoldLayer) and isinstance(
            vars(dense).get("bias"), bool
        ):
            vars(dense)["bias"] = dense.get_submodule("linear").bias is not None
    with contextlib.ExitStack() as saving:
        for layer in dict.fromkeys(one.owner for one in beside if is_foldable(one.owner)):
            # Its modules refuse a key that they don't know, so the parts cannot be kept.
            saving.enter_context(
                layer.register_state_dict_post_hook(lambda *given: fold(*given[:3], keep=False))
            )
        if transformers and not _adapters_saved_instead(transformers[0]):
            saving.enter_context(_in_config(transformers[0].config, _MODULES_KEY, record))
        elif record:
            warnings.warn(
                f"this model saves no transformer's config that could record the constraint of "
                f"{next(iter(record['weights']))}: after loading it, call `quotorch.nn.constrain` again",
                stacklevel=3,
            )
        return original(model, *more, **options)


def recorded(model: Any) -> Iterator[tuple[Match, Json]]:
    """The weights that the records in a loaded model name, each with its entry."""
    if is_a(model, *SENTENCE_MODELS):
        for config in (module.config for module in model.modules() if is_a(module, PRETRAINED)):
            yield from _named(model, getattr(config, _MODULES_KEY, None))
    if is_a(model, PRETRAINED):
        for adapter, config in getattr(model, "peft_config", {}).items():
            yield from _named(model, (config.auto_mapping or {}).get(KEY), adapter)
        if (record := getattr(model.config, KEY, None)) is not None:
            yield from _named(model, record)
            return  # its parts share that config, and the record covers them
    for child in model.children():
        yield from recorded(child)


def forget_records(model: nn.Module, *, of_modules_too: bool = True) -> None:
    """Remove what was loaded, so that no later save passes on a record that has ceased to be true."""
    for module in model.modules():
        if is_a(module, PRETRAINED):
            for key in (KEY, _MODULES_KEY) if of_modules_too else (KEY,):
                vars(module.config).pop(key, None)
            for config in getattr(module, "peft_config", {}).values():
                (config.auto_mapping or {}).pop(KEY, None)


@contextlib.contextmanager
def _adapters_folded(model: nn.Module, options: Json) -> Iterator[None]:
    """While PEFT saves, each layer in `modules_to_save` gives its whole map as its weight."""
    check_base_is_frozen(model)
    if options.get("state_dict") is not None:
        options["state_dict"] = dict(options["state_dict"])
    with contextlib.ExitStack() as hooks:
        for path, layer in model.named_modules():
            if ".modules_to_save." in path and is_foldable(layer):
                hooks.enter_context(layer.register_state_dict_post_hook(fold_for_adapter))
                fold_for_adapter(layer, options.get("state_dict") or {}, path + ".")
        yield


def _scaled_layers_of_class(model: Any) -> list[str]:
    """The layers with a scale that `from_pretrained` will build. It builds the class as that does."""
    if type(model).__module__.startswith("transformers."):
        return []
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            empty = type(model)(copy.deepcopy(model.config))
    except Exception:  # as when it takes more arguments. A folded scale loads too, up to rounding.
        return []
    return [
        path for path, layer in empty.named_modules(remove_duplicate=False) if scale_of(layer) is not None
    ]


def _adapters_saved_instead(model: Any) -> list[str]:
    """A model that got adapters from its own `add_adapter` saves those, and neither weights nor config."""
    try:
        return model.active_adapters() if getattr(model, "peft_config", None) else []
    except ValueError:  # PEFT's wrapper added them
        return []


def _by_name(method: Any, more: tuple[Any, ...], options: Json) -> tuple[tuple[Any, ...], Json]:
    """The arguments of `save_pretrained` after the folder, as keywords if its signature names them."""
    later = list(inspect.signature(method).parameters.values())[2:]
    names = [one.name for one in later if one.kind is one.POSITIONAL_OR_KEYWORD]
    return (
        (more, options) if len(more) > len(names) else ((), dict(zip(names, more, strict=False), **options))
    )


def _named(model: Any, record: Any, adapter: str = "") -> Iterator[tuple[Match, Json]]:
    """A name that the model lacks is passed over: it may have been loaded without its head."""
    if record is None:
        return
    entries = entries_in(record)
    saved_prefix, own_prefix = f"{record.get('prefix')}.", f"{getattr(model, 'base_model_prefix', None)}."
    wanted = {name.replace(ANY_ADAPTER, adapter): entry for name, entry in entries.items()}
    in_base = {name.removeprefix(saved_prefix): entry for name, entry in wanted.items()}
    for one in weights_of(model):
        name = without_wrappers(one.name) if adapter else of_original(one.name)
        if entry := wanted.get(name) or in_base.get(name.removeprefix(own_prefix)):
            yield one, entry


@contextlib.contextmanager
def _in_config(config: Any, key: str, record: Json | None) -> Iterator[None]:
    """The record is there only during the save, because several models may share one config."""
    loaded = vars(config).pop(key, None)
    if record is not None:
        setattr(config, key, record)
    try:
        yield
    finally:
        vars(config).pop(key, None)
        if loaded is not None:
            setattr(config, key, loaded)
