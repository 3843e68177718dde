"""Writes a model's constraints into the files that Hugging Face's libraries save, and finds them again.

Each library gets its record where it keeps unknown data without complaint, and hands it back after a load:

- a Transformers model, in its config, as `quotorch`;
- the modules of a sentence-transformers model beside its transformer, in that one's config, as
  `quotorch_modules`;
- a PEFT adapter, in the dict `auto_mapping` of its config, as `quotorch`.

Pickled models name the three functions that save, so keep them here.
"""

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from quotorch.nn._folding import fold, is_foldable
from quotorch.nn._foreign import PRETRAINED, SENTENCE_MODEL, is_a
from quotorch.nn._layer import scale_of
from quotorch.nn._matching import Match, of_original, weights_of, without_wrappers
from quotorch.nn._records import FORMAT, Json, entries_in, entry_of
from quotorch.nn._rotation import is_rotated

_KEY, _MODULES_KEY = "quotorch", "quotorch_modules"
_ANY_ADAPTER = "{adapter}"  # an adapter may be loaded under another name


def save_pretrained(model: Any, save_directory: Any, *more: Any, **options: Any) -> Any:
    """A Transformers model's own `save_pretrained`, with the record and with stock layers' weights."""
    # A class of the user's own may build layers of ours, which load their scales themselves.
    fold_scales = type(model).__module__.startswith("transformers.")
    folded = {
        path: layer
        for path, layer in model.named_modules(remove_duplicate=False)
        if is_rotated(layer) or (fold_scales and scale_of(layer) is not None)
    }
    adapters = _adapters_saved_instead(model)
    if folded and not adapters:
        given = options.get("state_dict")
        state_dict = options["state_dict"] = dict(model.state_dict() if given is None else given)
        for path, layer in folded.items():
            fold(layer, state_dict, path + ".", keep=True)
    record = _record(weights_of(model), folded=fold_scales)
    with _in_config(model.config, _KEY, record and record | {"prefix": model.base_model_prefix}):
        result = type(model).save_pretrained(model, save_directory, *more, **options)
    if options.get("is_main_process", True):
        for adapter in adapters:
            _write_adapter_record(model, adapter, Path(save_directory))
    return result


def save_adapters(model: Any, save_directory: Any, *more: Any, **options: Any) -> Any:
    """A PEFT model's own `save_pretrained`, with a record for each adapter."""
    result = type(model).save_pretrained(model, save_directory, *more, **options)
    if options.get("is_main_process", True):
        for adapter in options.get("selected_adapters") or model.peft_config:
            folder = Path(save_directory, "" if adapter == "default" else adapter)
            _write_adapter_record(model.get_base_model(), adapter, folder)
    return result


def save_sentence_model(model: nn.Module, *more: Any, **options: Any) -> Any:
    """A sentence-transformers model's own `save`, with the record of the modules beside its transformer."""
    transformers: list[Any] = [module for module in model.modules() if is_a(module, PRETRAINED)]
    inside = {id(module) for transformer in transformers for module in transformer.modules()}
    beside = [one for one in weights_of(model) if id(one.owner) not in inside]
    record = _record(beside, folded=True)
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
                stacklevel=2,
            )
        return type(model).save(model, *more, **options)  # type: ignore[attr-defined]


def recorded(model: Any) -> Iterator[tuple[Match, Json]]:
    """The weights that the records in a loaded model name, each with its entry."""
    if is_a(model, SENTENCE_MODEL):
        for config in (module.config for module in model.modules() if is_a(module, PRETRAINED)):
            yield from _named(model, getattr(config, _MODULES_KEY, None))
    if is_a(model, PRETRAINED):
        for adapter, config in getattr(model, "peft_config", {}).items():
            yield from _named(model, (config.auto_mapping or {}).get(_KEY), adapter)
        if (record := getattr(model.config, _KEY, None)) is not None:
            yield from _named(model, record)
            return  # its parts share that config, and the record covers them
    for child in model.children():
        yield from recorded(child)


def forget_records(model: nn.Module) -> None:
    """Remove what was loaded, so that no later save passes on a record that has ceased to be true."""
    for module in model.modules():
        if is_a(module, PRETRAINED):
            for key in (_KEY, _MODULES_KEY):
                vars(module.config).pop(key, None)
            for config in getattr(module, "peft_config", {}).values():
                (config.auto_mapping or {}).pop(_KEY, None)


def _adapters_saved_instead(model: Any) -> list[str]:
    """A model that got adapters from its own `add_adapter` saves those, and neither weights nor config."""
    try:
        return model.active_adapters() if getattr(model, "peft_config", None) else []
    except ValueError:  # PEFT's wrapper added them
        return []


def _record(weights: list[Match], *, folded: bool = False) -> Json | None:
    entries = {
        without_wrappers(one.name): entry for one in weights if (entry := entry_of(one, folded=folded))
    }
    return {"format": FORMAT, "weights": entries} if entries else None


def _named(model: Any, record: Any, adapter: str = "") -> Iterator[tuple[Match, Json]]:
    """A name that the model lacks is passed over: it may have been loaded without its head."""
    if record is None:
        return
    entries = entries_in(record)
    saved_prefix, own_prefix = f"{record.get('prefix')}.", f"{getattr(model, 'base_model_prefix', None)}."
    wanted = {name.replace(_ANY_ADAPTER, adapter): entry for name, entry in entries.items()}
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


def _write_adapter_record(base: nn.Module, adapter: str, folder: Path) -> None:
    """Add the record to the saved file, because PEFT writes its own `auto_mapping` as it saves."""
    path = folder / "adapter_config.json"
    if not path.exists():
        return
    own = [
        Match(f"{one.name}.".replace(f".{adapter}.", f".{_ANY_ADAPTER}.")[:-1], one.owner, one.leaf)
        for one in weights_of(base)
        if adapter in one.name.split(".")[1:]
    ]
    config, record = json.loads(path.read_text(encoding="utf-8")), _record(own)
    mapping = config.get("auto_mapping") or {}
    if record == mapping.pop(_KEY, None):
        return
    config["auto_mapping"] = (mapping | {_KEY: record} if record else mapping) or None
    scratch = path.with_suffix(".partial")
    scratch.write_text(json.dumps(config, indent=2), encoding="utf-8")
    scratch.replace(path)
