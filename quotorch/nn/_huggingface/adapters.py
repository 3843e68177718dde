"""The record of a PEFT adapter: its own constraints, and the names of those that it needs in its base."""

import json
from pathlib import Path
from typing import Any

from quotorch._geometry.parameters import has_manifold
from quotorch._util.files import write_bytes
from quotorch.nn._huggingface.records import IN_BASE, KEY, Json, State, outputs_of, record_of
from quotorch.nn._matching import Match, weights_of, without_wrappers

ANY_ADAPTER = "{adapter}"  # an adapter may be loaded under another name


def write_adapter_record(base: Any, adapter: str, folder: Path, state: State) -> None:
    """Add the record to the saved file, because PEFT writes its own `auto_mapping` as it saves."""
    path = folder / "adapter_config.json"
    if not path.exists():
        return
    config, record = json.loads(path.read_text(encoding="utf-8")), _record_of_adapter(base, adapter, state)
    mapping = config.get("auto_mapping") or {}
    if record == mapping.pop(KEY, None):
        return
    config["auto_mapping"] = (mapping | {KEY: record} if record else mapping) or None
    write_bytes(path, json.dumps(config, indent=2).encode())


def check_base_is_frozen(model: Any) -> None:
    for one in _of_base(model, set(model.peft_config)):
        if has_manifold(one.weight) and one.weight.requires_grad:
            raise ValueError(
                f"{one.name} trains, but is no part of the adapter, so it would not be saved: list its layer "
                "in `modules_to_save`, or save `quotorch.nn.release(model).merge_and_unload()`. If you have "
                "saved the base by itself, freeze this weight"
            )


def _of_base(model: Any, adapters: set[str]) -> list[Match]:
    """Without the `original_module`s, in whose place the adapter's copies are called."""
    every = weights_of(model)
    in_adapters = {id(one.weight) for one in every if adapters & set(one.name.split(".")[1:])}
    return [one for one in every if id(one.weight) not in in_adapters and ".original_module." not in one.name]


def _record_of_adapter(base: Any, adapter: str, state: State) -> Json | None:
    def renamed(name: str) -> str:
        return f"{name}.".replace(f".{adapter}.", f".{ANY_ADAPTER}.")[:-1]

    own = [
        Match(renamed(one.name), one.owner, one.leaf)
        for one in weights_of(base)
        if adapter in one.name.split(".")[1:]
    ]
    state = {renamed(name): value for name, value in (state or {}).items()}
    in_base = _of_base(base, {adapter, *getattr(base, "peft_config", ())})
    folded = {id(one.owner) for one in own if ".modules_to_save." in one.name}
    if (record := record_of(own + in_base, folded=folded, state=state)) is not None:
        for one in in_base:
            if (name := without_wrappers(one.name)) in record["weights"]:
                record["weights"][name] = {IN_BASE: True, "outputs": outputs_of(one)}
    return record
