"""Starts the server's other processes, and measures their memory."""

import contextlib
import os
import subprocess
import sys
from typing import Any

import psutil

LESS_MEMORY = "send fewer samples, or choose a smaller batch"
_SHARE_OF_FREE_MEMORY = 0.8


def spawn(module: str, *arguments: str, cache: str | None = None, **streams: Any) -> subprocess.Popen[bytes]:
    """Run `main(*arguments)` of one of the service's modules. It must end when its input closes."""
    paths = len(arguments) + 1
    # With the server's import path: `python -m` would prefer whatever lies in the current folder.
    start = (
        f"import sys; sys.path[:] = sys.argv[{paths}:]; "
        f"from quotorch.service.{module} import main; main(*sys.argv[1:{paths}])"
    )
    environment = {name: value for name, value in os.environ.items() if name != "QUOTORCH_TOKEN"}
    return subprocess.Popen(
        [sys.executable, "-c", start, *arguments, *sys.path],
        stdin=subprocess.PIPE,  # it closes when the server dies
        env=environment | ({"QUOTORCH_CACHE": cache} if cache else {}),
        start_new_session=True,  # Ctrl-C is for the server
        **streams,
    )


def spare_memory() -> float:
    """The bytes that one process may take now, so that some are left to the server."""
    return _SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available


def memory_of(process: subprocess.Popen[bytes]) -> int:
    """Its bytes without mapped files, which the system can take back, and those of its children alone."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(process.pid)
        own = parent.memory_info()
        children = sum(child.memory_full_info().uss for child in parent.children(recursive=True))
        return own.rss - getattr(own, "shared", 0) + children
    return 0


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error.__cause__ or error, MemoryError) or "can't allocate memory" in str(error)
