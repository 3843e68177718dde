"""A connection that stalls is dropped. One that is slow, or waits for the server, is not."""

import asyncio
import contextlib
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.responses import Response

from quotorch.service import connections
from quotorch.service.server import http_server
from tests.service.serving import until

pytestmark = pytest.mark.slow
PATIENCE = 0.6
LARGE = 2**23


async def app(scope, receive, send):
    while scope["path"] != "/refuse" and (await receive()).get("more_body"):
        pass
    await asyncio.sleep(2 * PATIENCE * (scope["path"] == "/think"))
    await Response(bytes(LARGE) if scope["path"] == "/large" else b"done")(scope, receive, send)


@pytest.fixture
def served(monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", PATIENCE)
    server = http_server(app)
    server.config.timeout_keep_alive = 600  # so that only our own timeout is tried
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield server, listener.getsockname()
        server.should_exit = True
        thread.join()


def head(path, length=0):
    return f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode()


def test_stalled_connections_are_dropped(served):
    server, address = served
    starts = [
        b"",
        b"POST / HTTP/1.1\r\nName: ",
        head("/", 10**6),
        head("/refuse", 10**6),
        head("/") + b"GET /",
    ]
    with contextlib.ExitStack() as stack:
        sent = [*starts, *starts, head("/"), head("/large")]
        links = [stack.enter_context(socket.create_connection(address)) for _ in sent]
        for link, start in zip(links, sent, strict=True):
            link.sendall(start)
        assert select.select(links[-1:], [], [], 60)[0]  # so the server has taken them all

        def open_after_a_trickle():
            for link in links[: len(starts)]:
                with contextlib.suppress(OSError):
                    link.send(b"a")
            return len(server.server_state.connections)

        assert until(open_after_a_trickle, lambda count: not count) == 0


def test_slow_uploads_checks_and_downloads_go_on(served):
    def exchange(path, pieces):
        with socket.create_connection(served[1], timeout=60) as link:
            link.sendall(head(path, 1000 * pieces))
            for _ in range(pieces):
                time.sleep(PATIENCE / 20)
                link.sendall(bytes(1000))
            answer = b""
            while not answer.endswith(b"done") and (piece := link.recv(LARGE // 64)):
                time.sleep(PATIENCE / 40)
                answer += piece
            return len(answer.partition(b"\r\n\r\n")[2])

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(exchange, ["/", "/think", "/large"], [40, 0, 0])) == [4, 4, LARGE]
