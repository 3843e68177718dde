"""JSON files that are checked against a model, and safetensors files with a checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from quotorch._util.errors import UserError
from quotorch._util.files import write_bytes
from quotorch._util.old_formats import notes_without_checksum

Model = TypeVar("Model", bound=BaseModel)


def write_json(path: Path, value: BaseModel) -> None:
    write_bytes(path, (json.dumps(value.model_dump(), indent=2) + "\n").encode())


def read_json(path: Path, model: type[Model]) -> Model:
    return parsed(path.read_bytes(), model, path)


def parsed(text: str | bytes, model: type[Model], source: object) -> Model:
    """JSON text as a model. `source` names it in the error."""
    try:
        return model.model_validate(json.loads(text))
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "its content"
        raise UserError(f"{source} is damaged, or not quotorch's ({place}: {fault['msg']})") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source} is damaged: {error}") from error


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: BaseModel | None = None) -> None:
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    text = json.dumps(notes and notes.model_dump())
    # safetensors writes its metadata in a random order. With one entry, equal runs give equal files.
    entry = json.dumps({"checksum": _checksum(copies, text), "notes": text})
    write_bytes(path, safetensors.torch.save(copies, {"checked": entry}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], str]:
    """The tensors, and the notes as JSON text."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise UserError(f"{path} is damaged: {error}") from error
    if "checked" not in metadata:
        return tensors, notes_without_checksum(metadata)
    checked = parsed(metadata["checked"], _Checked, path)
    if checked.checksum != _checksum(tensors, checked.notes):
        raise UserError(f"{path} is damaged: its content doesn't match its checksum")
    return tensors, checked.notes


class _Checked(BaseModel):
    checksum: int
    notes: str


def _checksum(tensors: Mapping[str, Tensor], notes: str) -> int:
    crc = zlib.crc32(notes.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return crc
