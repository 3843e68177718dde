"""The server decodes no upload. A process of its own does, and is killed if it takes too much.

The server writes it a request as a line of JSON. It answers with lines of `{"allow": [bytes, seconds]}`, each
for the step that it begins, and last with `{"result": ...}` or `{"error": [kind, message]}`.
"""

import contextlib
import errno
import json
import queue
import subprocess
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

from quotorch._util.errors import UserError
from quotorch.service import disk
from quotorch.service.limits import MEGABYTE, TooLargeError
from quotorch.service.processes import memory_of, spare_memory, spawn

NO_MEMORY = "the server has too little memory to read the upload: send fewer samples"
_POLL_SECONDS = 0.02
_START_SECONDS = 600
_MOST_KEPT = 1000 * MEGABYTE  # a process that holds more than this between uploads is replaced


class ValidatorError(UserError):
    """The validator failed, and no upload is to blame."""


class Validator:
    """One process serves upload after upload, because loading torch takes seconds."""

    def __init__(self) -> None:
        self._turn, self._stopping = threading.Lock(), threading.Event()
        self._process: subprocess.Popen[bytes] | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._stopping.set()
            with self._turn:
                self._stop()

    def ask(self, task: str, **arguments: Any) -> Any:
        """The result of one of the tasks in `validator_process.py`."""
        with self._turn:
            try:
                answer = self._exchange({"task": task, "arguments": arguments})
            except BaseException:
                self._stop()
                raise
            if self._memory() > self._at_start + _MOST_KEPT:
                self._stop()
        if "error" not in answer:
            return answer["result"]
        kind, message = answer["error"]
        if kind == "disk":
            raise OSError(errno.ENOSPC, disk.FULL)
        raise {"large": TooLargeError, "bad": UserError, "server": ValidatorError}[kind](message)

    def _exchange(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._process is None or self._process.poll() is not None:
            self._start()
        assert self._process is not None
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # if it has just died, that is the answer
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        answer = self._answer()
        if answer is None and self._process.wait() == -9:  # as the system does when it runs out
            raise TooLargeError(NO_MEMORY)
        if answer is None:
            raise UserError("the upload can't be read, and may be damaged: the process that checks it ended")
        return answer

    def _start(self) -> None:
        self._stop()
        self._process = spawn("validator_process", stdout=subprocess.PIPE)
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=_pass_on, args=(self._process.stdout, self._lines), daemon=True).start()
        with contextlib.suppress(TooLargeError):
            if self._answer() is not None:
                self._at_start = self._memory()
                return
        raise ValidatorError("the process that checks uploads could not start: see the server's output")

    def _answer(self) -> dict[str, Any] | None:
        """The last line of an answer, or None if the process has ended."""
        held = self._memory()
        free = spare_memory()
        most, seconds, since = free, _START_SECONDS, time.monotonic()
        while not self._stopping.is_set():
            with contextlib.suppress(queue.Empty):
                line = self._lines.get(timeout=_POLL_SECONDS)
                message = json.loads(line) if line.endswith(b"\n") else None
                if message is None or "allow" not in message:
                    return message
                most, seconds, since = min(free, message["allow"][0]), message["allow"][1], time.monotonic()
            if self._memory() > held + most:
                raise TooLargeError(
                    f"reading the upload takes more than {most / MEGABYTE:,.0f} MB of memory, which is all "
                    "that this server gives one of its size: send fewer samples, or save it anew"
                )
            if time.monotonic() > since + seconds:
                raise TooLargeError(
                    f"reading the upload takes more than {seconds:,.0f} s, which is all that this server "
                    "gives one of its size: send fewer samples, or save it anew"
                )
        raise ValidatorError("the server is stopping: send the job again when it is back")

    def _memory(self) -> int:
        return memory_of(self._process) if self._process else 0

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            assert process.stdin is not None
            with contextlib.suppress(OSError):
                process.stdin.close()


def _pass_on(stream: IO[bytes], lines: "queue.SimpleQueue[bytes]") -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")
