"""Drops connections that stall. uvicorn times out only one that is silent between two requests."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

PATIENCE_SECONDS = 30.0
_SLOWEST = 1000  # bytes a second
_TICKS = 30
_UNSENT_BYTES = 2**16


class _TimeAllowance:
    """It runs out while the server waits for the client, and each byte that moves restores a little."""

    def __init__(self) -> None:
        self.left = PATIENCE_SECONDS
        self.requests = 0  # that the app is working on
        self.transfers = 0  # in which the app waits for the client

    def moved(self, size: float) -> None:
        self.left = min(PATIENCE_SECONDS, self.left + size / _SLOWEST)

    def passed(self, seconds: float) -> None:
        if self.transfers or not self.requests:
            self.left -= seconds

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        self.left, self.requests = PATIENCE_SECONDS, self.requests + 1
        try:
            yield
        finally:
            self.left, self.requests = PATIENCE_SECONDS, self.requests - 1

    @contextlib.contextmanager
    def transfer(self) -> Iterator[None]:
        self.transfers += 1
        try:
            yield
        finally:
            self.transfers -= 1


class WatchedConnection(H11Protocol):
    """For an app that is wrapped in `watched`."""

    def __init__(self, *, app_state: dict[str, Any], **others: Any) -> None:
        self._patience, self._unsent = _TimeAllowance(), 0
        super().__init__(app_state={**app_state, "patience": self._patience}, **others)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Or the system takes megabytes at once, and a slow reader seems to have stopped.
        with contextlib.suppress(AttributeError, OSError):
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES
            )
        self._watch(transport, 0)

    def data_received(self, data: bytes) -> None:
        self._patience.moved(len(data))
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _watch(self, transport: asyncio.Transport, seconds: float) -> None:
        before, self._unsent = self._unsent, transport.get_write_buffer_size()
        self._patience.moved(max(0, before - self._unsent))
        self._patience.passed(seconds)
        tick = PATIENCE_SECONDS / _TICKS
        self._timer = asyncio.get_running_loop().call_later(tick, self._watch, transport, tick)
        if self._patience.left <= 0:
            transport.abort()  # closing would wait for the client to read what is left


def watched(app: ASGIApp) -> ASGIApp:
    """The app, which now tells its connection who is waiting for whom."""

    async def telling(scope: Scope, receive: Receive, send: Send) -> None:
        patience: _TimeAllowance = scope["state"]["patience"]

        async def receiving() -> Message:
            with patience.transfer():
                return await receive()

        async def sending(message: Message) -> None:
            with patience.transfer():
                await send(message)
            patience.moved(len(message.get("body", b"")))

        with patience.request():
            await app(scope, receiving, sending)

    return telling
