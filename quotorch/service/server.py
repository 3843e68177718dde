"""Starts and stops the service."""

import contextlib
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn

from quotorch._errors import UserError
from quotorch.service.access import token_from_environment
from quotorch.service.app import build_app
from quotorch.service.limits import Limits
from quotorch.service.runner import Runner
from quotorch.service.store import Store


def serve(
    folder: Path, host: str, port: int, limits: Limits, machine: dict[str, Any], say: Callable[[str], None]
) -> None:
    given, store, six = token_from_environment(), Store(folder), ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if six else socket.AF_INET)
    except OSError as error:
        raise UserError(
            f"cannot listen on {host}, port {port} ({error.strerror}): change --host or --port"
        ) from error
    runner = Runner(store, machine)
    with listener, store.serving(), runner.running(), contextlib.suppress(KeyboardInterrupt):
        tempfile.tempdir = str(store.uploads)  # the system's may be memory
        token = given or store.token()
        say("Token: from QUOTORCH_TOKEN" if given else f"Token: {token}")
        say(f"Serving on http://{f'[{host}]' if six else host}:{listener.getsockname()[1]}")
        app = build_app(store, runner, limits, token)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
        uvicorn.Server(config).run([listener])
