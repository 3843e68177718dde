"""Starts and stops the service."""

import contextlib
import dataclasses
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any, cast

import click
import uvicorn
from starlette.types import ASGIApp

from quotorch._util.errors import UserError
from quotorch.service.access import token_from_environment
from quotorch.service.app import build_app
from quotorch.service.connections import WatchedConnection, watched
from quotorch.service.limits import Limits
from quotorch.service.runner import Runner
from quotorch.service.store import Store
from quotorch.service.validator_client import Validator


def serve(
    folder: Path,
    host: str,
    port: int,
    limits: Limits,
    machine: dict[str, Any],
    *,
    networks: dict[str, tuple[str, ...]],
    quiet: bool,
) -> None:
    """`networks` are the `backbones` and `text_models` that were named. They replace the default ones."""
    limits = dataclasses.replace(limits, **cast(Any, {kind: one for kind, one in networks.items() if one}))
    given, store, six = token_from_environment(), Store(folder), ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if six else socket.AF_INET)
    except OSError as error:
        raise UserError(
            f"cannot listen on {host}, port {port} ({error.strerror}): change --host or --port"
        ) from error
    runner, validator = Runner(store, machine, limits.memory_mb), Validator()
    with listener, store.serving(), validator.running(), contextlib.suppress(KeyboardInterrupt):
        token = given or store.token()
        validator.ask("options", machine=machine, **networks)
        tempfile.tempdir = str(store.uploads)  # the system's may be memory
        if not quiet:
            shown = token if sys.stdout.isatty() else f"in {store.folder / 'token'}"  # so not in a log
            click.echo(f"Token: {'from QUOTORCH_TOKEN' if given else shown}")
        if not quiet or not port:  # nothing else tells which port was picked
            click.echo(f"Serving on http://{f'[{host}]' if six else host}:{listener.getsockname()[1]}")
        with runner.running():
            http_server(build_app(store, runner, validator, limits, token)).run([listener])


def http_server(app: ASGIApp) -> uvicorn.Server:
    options: dict[str, Any] = {"http": WatchedConnection, "ws": "none", "lifespan": "off"}
    return uvicorn.Server(
        uvicorn.Config(watched(app), log_level="warning", timeout_graceful_shutdown=1, **options)
    )
