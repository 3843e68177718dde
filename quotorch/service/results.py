"""A finished job's files, which may be deleted at any moment."""

import contextlib
import zipfile
from collections.abc import Iterator

from starlette.exceptions import HTTPException
from starlette.responses import FileResponse
from starlette.types import Message, Receive, Scope, Send

from quotorch.service.store import ZIP_DAMAGE, Files


class ModelResponse(FileResponse):
    """Holds its headers back until the file is open. From then on, deleting it doesn't cut the download."""

    def __init__(self, files: Files) -> None:
        self._files = files
        with _gone_as_404(files):
            declared = files.model.stat()
        super().__init__(
            files.model, media_type="application/zip", filename=f"{files.id}.zip", stat_result=declared
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held: list[Message] = []

        async def send_once_open(message: Message) -> None:
            held.append(message)
            while held and message["type"] != "http.response.start":
                await send(held.pop(0))

        with _gone_as_404(self._files):
            await super().__call__(scope, receive, send_once_open)


def report_of(files: Files) -> bytes:
    with _gone_as_404(files), files.model.open("rb") as file:
        try:
            return zipfile.ZipFile(file).read("report.html")
        except ZIP_DAMAGE as error:
            raise HTTPException(409, f"{_named(files)} is damaged: send the job again") from error


@contextlib.contextmanager
def _gone_as_404(files: Files) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, RuntimeError) as error:  # the second is Starlette's word for the first
        if files.model.exists():
            raise
        raise HTTPException(404, f"{_named(files)} has been deleted") from error


def _named(files: Files) -> str:
    return f"jobs/{files.id}/{files.model.name} in the server's store"
