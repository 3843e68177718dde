"""The process that checks uploads. `validator_client.py` is the server's end of it."""

import json
import os
import queue
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quotorch._torch.machine import choose_machine
from quotorch._util.errors import UserError
from quotorch.models.backbones import backbone_shape
from quotorch.models.text import text_width
from quotorch.service import admission, disk, uploads
from quotorch.service.limits import Limits, TooLargeError
from quotorch.service.processes import is_out_of_memory
from quotorch.service.store import Files
from quotorch.service.validator_client import NO_MEMORY
from quotorch.training.settings import Settings


def _check_options(
    allow: admission.Allow, machine: dict[str, Any], backbones: list[str], text_models: list[str]
) -> dict[str, Any]:
    """A mistake in the server's own options shows at its start, and not in every job."""
    allow(*admission.FOR_A_NETWORK)
    try:
        choose_machine(**machine)
        for name in backbones:
            backbone_shape(name, None)
        for name in text_models:
            text_width(name)
    except UserError as error:
        return {"error": ["bad", str(error)]}
    return {"result": None}


def check_upload(
    allow: admission.Allow, folder: str, settings: dict[str, Any], limits: dict[str, Any]
) -> dict[str, Any]:
    files = Files(Path(folder))
    try:
        return {"result": admission.examine(files, Settings.of(settings), Limits(**limits), allow)}
    except Exception as error:  # each format's library has errors of its own
        kind, reason = _fault(error)
        return {"error": [kind, uploads.as_uploaded(reason, files.data)]}


def _fault(error: Exception) -> tuple[str, str]:
    if is_out_of_memory(error):
        return "large", NO_MEMORY
    if isinstance(error, UserError):
        return "large" if isinstance(error, TooLargeError) else "bad", str(error)
    if isinstance(error, OSError) and error.errno is not None:
        return "disk" if disk.is_full(error) else "server", f"the server can't keep the upload: {error}"
    return "bad", f"the upload can't be read: {type(error).__name__}: {error}"


def main() -> None:
    tasks: dict[str, Callable[..., dict[str, Any]]] = {"options": _check_options, "upload": check_upload}
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that what a library prints is no answer
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def say(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=answers, flush=True)

    def listen() -> None:
        for line in os.fdopen(os.dup(sys.stdin.fileno())):
            requests.put(json.loads(line))
        os._exit(1)  # with the server, even in the midst of an upload

    threading.Thread(target=listen, daemon=True).start()
    say({"result": "ready"})
    while True:
        request = requests.get()
        say(tasks[request["task"]](lambda *most: say({"allow": most}), **request["arguments"]))
