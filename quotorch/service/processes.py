"""Starts the server's other processes."""

import os
import subprocess
import sys
from typing import Any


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
