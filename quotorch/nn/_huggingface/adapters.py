"""The record of a PEFT adapter: its own constraints, and the names of those that it needs in its base."""

import json
import warnings
from pathlib import Path
from typing import Any

from quotorch._geometry.parameters import has_manifold
from quotorch._util.files import write_bytes
from quotorch.nn._huggingface.records import IN_BASE, KEY, Json, record_of
from quotorch.nn._matching import Match, weights_of, without_wrappers

ANY_ADAPTER = "{adapter}"  # an adapter may be loaded under another name


def write_adapter_record(base: Any, adapter: str, folder: Path) -> None:
    """Add the record to the saved file, because PEFT writes its own `auto_mapping` as it saves."""
    path = folder / "adapter_config.json"
    if not path.exists():
        return
    config, record = json.loads(path.read_text(encoding="utf-8")), _record_of_adapter(base, adapter)
    mapping = config.get("auto_mapping") or {}
    if record == mapping.pop(KEY, None):
        return
    config["auto_mapping"] = (mapping | {KEY: record} if record else mapping) or None
    write_bytes(path, json.dumps(config, indent=2).encode())


def _record_of_adapter(base: Any, adapter: str) -> Json | None:
    every, adapters = weights_of(base), {adapter, *getattr(base, "peft_config", ())}
    own = [
        Match(f"{one.name}.".replace(f".{adapter}.", f".{ANY_ADAPTER}.")[:-1], one.owner, one.leaf)
        for one in every
        if adapter in one.name.split(".")[1:]
    ]
    in_adapters = {id(one.weight) for one in every if adapters & set(one.name.split(".")[1:])}
    # The adapter's copy of a layer is called in place of the `original_module`.
    in_base = [
        one for one in every if id(one.weight) not in in_adapters and ".original_module." not in one.name
    ]
    if unsaved := [one.name for one in in_base if has_manifold(one.weight) and one.weight.requires_grad]:
        warnings.warn(
            f"{unsaved[0]} trains, but is no part of the adapter, so it is not saved: list its layer in the "
            "adapter's `modules_to_save`, or save `quotorch.nn.release(model).merge_and_unload()`",
            stacklevel=4,
        )
    if (record := record_of(own + in_base)) is not None:
        needed = {without_wrappers(one.name) for one in in_base}
        for name, entry in record["weights"].items():
            if name in needed or "rotated" in entry:  # PEFT loads a rotation only into a layer that has one
                record["weights"][name] = {IN_BASE: True}
    return record
