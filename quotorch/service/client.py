"""`quotorch train --server`: upload, follow the job, and fetch its run."""

import contextlib
import ipaddress
import json
import math
import shutil
import tempfile
import time
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, RootModel

from quotorch._util.errors import UserError
from quotorch._util.files import write_bytes
from quotorch._util.progress import Bar
from quotorch.data import Samples
from quotorch.data.images import check_images
from quotorch.runs import storage
from quotorch.runs.folder import LOCK, Run
from quotorch.runs.formats import Ticket
from quotorch.service.access import token_from_environment
from quotorch.service.admission import plan_within
from quotorch.service.limits import MEGABYTE, Limits, at_most
from quotorch.service.packing import pack
from quotorch.service.store import ZIP_DAMAGE, Job
from quotorch.training.job import read_for_training, train
from quotorch.training.options import as_typed
from quotorch.training.settings import Settings

Answer = TypeVar("Answer", bound=BaseModel)
_POLL_SECONDS = 0.3
_PATIENCE_SECONDS = 120  # with a server that has stopped answering, as it does while it restarts


class UnreachableError(UserError):
    pass


class NoResultError(UserError):
    """The job has failed, was cancelled or is gone."""


class Server:
    def __init__(self, url: str, http: httpx.Client) -> None:
        self.url, self._http = url, http

    @contextlib.contextmanager
    def ask(self, method: str, route: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, f"{self.url}/v1/{route}", **options) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise UnreachableError(f"cannot reach the server {self.url}: {error}") from error

    def answer(self, model: type[Answer], method: str, route: str, **options: Any) -> Answer:
        with self.ask(method, route, **options) as response:
            try:
                return model.model_validate(json.loads(response.read()))
            except ValueError as error:
                raise UserError(
                    f"{self.url} is no quotorch server: its answer is not in the expected form"
                ) from error

    def _refusal(self, response: httpx.Response) -> UserError:
        if response.status_code == httpx.codes.UNAUTHORIZED:
            return UserError(f"{self.url} refused the token: set QUOTORCH_TOKEN to the server's")
        try:
            detail = str(json.loads(response.read())["detail"])
        except (ValueError, KeyError, TypeError):
            detail = response.reason_phrase
        if detail == response.reason_phrase:  # a proxy's answer, or another program's
            return UnreachableError(
                f"{self.url} answered {response.status_code} {detail}: is it a quotorch server?"
            )
        kind = NoResultError if response.status_code == httpx.codes.NOT_FOUND else UserError
        return kind(f"the server refused: {detail}")


def train_remotely(
    url: str,
    data: Path,
    out: Path,
    given: Settings,
    *,
    labels: Path | None,
    resume: bool,
    progress: bool,
    allow_http: bool = False,
) -> dict[str, Any]:
    run = Run(out)
    with _connection(url, allow_http) as http:
        if _needs_server(run, resume):
            with _claimed(run):
                if _needs_server(run, resume):  # again, as another process may have finished it meanwhile
                    samples = read_for_training(data, labels, given)
                    _train_on(Server(url.rstrip("/"), http), samples, given, run, progress)
                    return run.summary().model_dump()
    # The run is finished, so this only checks it and gives its scores.
    return train(data, out, labels=labels, resume=True, **given.as_dict())


def _connection(url: str, allow_http: bool) -> httpx.Client:
    """The token goes through a proxy only inside TLS, and in clear to another machine only if allowed."""
    if (token := token_from_environment()) is None:
        raise UserError("--server needs the server's token: set QUOTORCH_TOKEN")
    try:
        address = httpx.URL(url)
        scheme, host = address.scheme, address.host
    except (httpx.InvalidURL, UnicodeError) as error:
        raise UserError(f"--server is {url}: {error}") from error
    if scheme not in ("http", "https"):
        raise UserError(f"--server is {url}: begin it with http:// or https://")
    is_local = _is_this_machine(host)
    if scheme == "http" and not (is_local or allow_http):
        raise UserError(
            f"{url} would get the token and the data unencrypted: use https:// or an SSH tunnel. "
            "On a network that you trust, give --allow-http"
        )
    direct = httpx.HTTPTransport() if is_local or scheme == "http" else None  # it reads no proxy settings
    return httpx.Client(headers={"Authorization": f"Bearer {token}"}, timeout=30, transport=direct)


def _is_this_machine(host: str) -> bool:
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified  # `serve --host 0.0.0.0` prints that
    return host == "localhost"


def _needs_server(run: Run, resume: bool) -> bool:
    """False if the run is finished. A folder that must not be written into is refused."""
    if (resume and run.ticket.exists()) or run.to_resume(resume) is None:
        return True
    if run.state() != "finished":
        raise UserError(f"{run.folder} was begun without a server: drop --server to resume it")
    return False


def _train_on(server: Server, samples: Samples, given: Settings, run: Run, progress: bool) -> None:
    ticket = run.ticket
    if not ticket.exists():
        fingerprint, job = samples.fingerprint(), _submit(server, samples, given, progress)
        storage.write_json(ticket, Ticket(server=server.url, job=job, data_fingerprint=fingerprint))
    issued = storage.read_json(ticket, Ticket)
    run.check_same_data(issued.data_fingerprint, samples)
    try:
        _follow(server, issued.job, given, progress)
        _fetch(server, issued.job, run)
    except NoResultError as error:
        if issued.server != server.url:
            raise UserError(f"{error}; it was sent to {issued.server}") from error
        ticket.unlink()
        raise
    except (UnreachableError, KeyboardInterrupt) as error:
        reason = str(error) or "interrupted"
        raise UserError(
            f"{reason}. Job {issued.job} stays on the server: add --resume to follow it"
        ) from error
    ticket.unlink()


@contextlib.contextmanager
def _claimed(run: Run) -> Iterator[None]:
    """Lock the folder. If it was made for this and stays empty, remove it again."""
    made, held = not run.folder.exists(), False
    try:
        with run.locked():
            held = True
            yield
    finally:
        if made and held and not any(path.name != LOCK for path in run.folder.iterdir()):
            shutil.rmtree(run.folder)


def _submit(server: Server, samples: Samples, given: Settings, progress: bool) -> str:
    """Upload the job, after refusing here whatever the server would refuse."""
    limits = server.answer(RootModel[Limits], "GET", "limits").root
    at_most(limits.files, len(samples), "the number of samples")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the server sends the same warnings with the job
        if not samples.is_text:  # that plan needs the text model, which only the server has to have
            plan_within(limits, samples, given)
    if samples.kind == "images":
        size = sum(path.stat().st_size for path in map(Path, samples.names))
        at_most(limits.upload_mb, math.ceil(size / MEGABYTE), "the upload in MB")
        check_images(samples.names, progress=progress)
    with tempfile.TemporaryFile() as file:
        pack(samples, file)
        at_most(limits.upload_mb, math.ceil(file.tell() / MEGABYTE), "the upload in MB")
        with Bar.wrapattr(
            file, "read", total=file.tell(), desc="uploading and checking", delay=1, disable=not progress
        ) as counted:
            form = {"files": {"data": ("data", counted)}, "data": {"settings": json.dumps(given.as_dict())}}
            return server.answer(Job, "POST", "jobs", **form, timeout=httpx.Timeout(60, read=None)).id


def _states(server: Server, job: str) -> Iterator[Job]:
    yield server.answer(Job, "GET", f"jobs/{job}")
    heard = time.monotonic()
    while True:
        time.sleep(_POLL_SECONDS)
        try:
            yield server.answer(Job, "GET", f"jobs/{job}")
            heard = time.monotonic()
        except UnreachableError:
            warnings.warn(
                f"the server doesn't answer: waiting up to {_PATIENCE_SECONDS} s for it", stacklevel=1
            )
            if time.monotonic() - heard > _PATIENCE_SECONDS:
                raise


def _follow(server: Server, job: str, given: Settings, progress: bool) -> None:
    """Wait until the job has finished, and pass on its warnings."""
    warned = 0
    with Bar(desc=f"job {job}", unit="epoch", disable=not progress) as bar:
        for now in _states(server, job):
            for name, value in given.as_dict().items():
                if now.settings.get(name) != value:
                    raise UserError(
                        f"job {job} was not begun with {as_typed(name, value)}: drop the option to resume"
                    )
            for message in now.warnings[warned:]:
                warnings.warn(message, stacklevel=1)
            warned = len(now.warnings)
            _show(now, bar)
            if now.state == "finished":
                return
            if now.ended:
                raise NoResultError(
                    f"job {job} " + (f"failed: {now.error}" if now.error else "was cancelled")
                )


def _show(job: Job, bar: Bar) -> None:
    stage = job.progress.stage if job.progress else "preparing"
    bar.set_description(f"job {job.id}, {stage if job.state == 'running' else job.state}", refresh=False)
    if job.progress:
        bar.total, bar.n = job.progress.epochs, job.progress.epoch
        score = {} if job.progress.score is None else {"score": f"{job.progress.score:.1%}"}
        bar.set_postfix({"loss": f"{job.progress.loss:.4f}", **score}, refresh=False)
    bar.refresh()


def _fetch(server: Server, job: str, run: Run) -> None:
    with tempfile.TemporaryFile(dir=run.folder) as file:
        with server.ask("GET", f"jobs/{job}/model") as response:
            file.writelines(response.iter_bytes())
        try:
            model = zipfile.ZipFile(file)
            if (broken := model.testzip()) is not None:
                raise zipfile.BadZipFile(f"{broken} is not as it was stored")
            wanted = [  # by our names, whatever else the archive holds
                (path, model.getinfo(path.name))
                for path in run.finished_files()
                if path not in run.optional_files() or path.name in model.namelist()
            ]
        except ZIP_DAMAGE as error:
            raise UnreachableError(f"job {job}'s model.zip from {server.url} is damaged: {error}") from error
        for path, entry in wanted:
            write_bytes(path, model.read(entry))
