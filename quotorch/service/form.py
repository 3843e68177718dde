"""The body of `POST /v1/jobs`. FastAPI would read it whole before it checks the token or the size."""

import contextlib
import math
from collections.abc import AsyncIterator
from typing import IO, Any

from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from quotorch._util.errors import UserError
from quotorch.service.limits import MEGABYTE, Limits, TooLargeError, at_most
from quotorch.training.settings import Settings, named

_SETTINGS_BYTES = 64_000
_FIELDS = "send multipart/form-data with a file `data` and, optionally, JSON `settings`"


@contextlib.asynccontextmanager
async def job_form(request: Request, limits: Limits) -> AsyncIterator[tuple[IO[bytes], str | bytes]]:
    """The upload, as a temporary file on disk, and the text of the settings."""
    at_most(
        limits.upload_mb,
        math.ceil(int(request.headers.get("content-length", 0)) / MEGABYTE),
        "the upload in MB",
    )
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise UserError(_FIELDS)
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > limits.upload_mb * MEGABYTE:
            raise TooLargeError(f"the upload is past this server's limit of {limits.upload_mb:,} MB")
        return message

    try:
        form = await Request(request.scope, receive).form(
            max_files=4, max_fields=50, max_part_size=_SETTINGS_BYTES
        )
    except UserError:
        raise
    except (ClientDisconnect, ValueError, LookupError) as error:
        raise UserError(f"the form is broken: {_FIELDS}") from error
    try:
        for name in form:
            if name not in ("data", "settings") or len(form.getlist(name)) > 1:
                raise UserError(f"the form has an unknown or repeated field {name!r}: {_FIELDS}")
        data, settings = form.get("data"), form.get("settings", "{}")
        if not isinstance(data, UploadFile):
            raise UserError(f"the form has no file: {_FIELDS}")
        if isinstance(settings, UploadFile):
            at_most(_SETTINGS_BYTES, settings.size or 0, "the settings' size in bytes")
        yield data.file, await settings.read() if isinstance(settings, UploadFile) else settings
    finally:
        await form.close()


def body_schema(limits: Limits) -> dict[str, Any]:
    settings = Settings.model_json_schema()
    settings["properties"]["backbone"] |= {
        "enum": list(limits.backbones),
        "description": "One of this server's backbones.",
    }
    settings["properties"]["text_model"]["enum"] = list(limits.text_models)
    settings["properties"]["loss"]["enum"] = named(settings["properties"]["loss"]["enum"])
    fields = {
        "data": {
            "type": "string",
            "format": "binary",
            "description": "A zip of class folders, an .npz of `features` and `labels`, a CSV or "
            "Parquet table of "
            "text or features, or a zip of an .npy and a file of labels. With the setting "
            "`grouped`: a zip of GROUP/CLASS folders, or an .npz that has `groups` too.",
        },
        "settings": settings | {"default": {}},
    }
    form = {
        "schema": {
            "type": "object",
            "properties": fields,
            "required": ["data"],
            "additionalProperties": False,
        },
        "encoding": {"settings": {"contentType": "application/json"}},
    }
    return {"requestBody": {"required": True, "content": {"multipart/form-data": form}}}
