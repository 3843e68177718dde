"""`quotorch train --server`: upload, follow the job, and fetch its run."""

import contextlib
import dataclasses
import json
import math
import shutil
import tempfile
import time
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from tqdm import tqdm

from quotorch._errors import UserError
from quotorch.service.access import token_from_environment
from quotorch.service.admission import within_limits
from quotorch.service.limits import MEGABYTE, Limits, at_most
from quotorch.service.packing import pack
from quotorch.training import storage
from quotorch.training.data import Samples, read_samples
from quotorch.training.images import check_images
from quotorch.training.job import check_same_data, stored_run, train
from quotorch.training.run import Run
from quotorch.training.settings import Settings, flag

_POLL_SECONDS = 0.3
_PATIENCE_SECONDS = 120  # with a server that has stopped answering, as it does while it restarts


class UnreachableError(UserError):
    pass


class NoResultError(UserError):
    """The job will never give one."""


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

    def json(self, method: str, route: str, **options: Any) -> Any:
        with self.ask(method, route, **options) as response:
            try:
                return json.loads(response.read())
            except ValueError as error:
                raise UserError(f"{self.url} is no quotorch server: its answer is no JSON") from error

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


def train_remotely(url: str, data: Path, out: Path, given: Settings, *, resume: bool) -> dict[str, Any]:
    token, run = token_from_environment(), Run(out)
    if token is None:
        raise UserError("--server needs the server's token: set QUOTORCH_TOKEN")
    if not url.lower().startswith(("http://", "https://")):
        raise UserError(f"--server is {url}: begin it with http:// or https://")
    ticket = run.ticket
    if not (resume and ticket.exists()) and stored_run(run, resume) is not None:
        if run.state() != "finished":
            raise UserError(f"{run.folder} was begun without a server: drop --server to resume it")
        return train(data, out, resume=True, **given.as_dict())  # it only checks them, and gives the scores
    with httpx.Client(headers={"Authorization": f"Bearer {token}"}, timeout=30) as http, _claimed(run):
        server, samples = Server(url.rstrip("/"), http), read_samples(data, split="train")
        fingerprint = samples.fingerprint()
        if not ticket.exists():
            job = _submit(server, samples, given)
            storage.write_json(ticket, {"server": server.url, "job": job, "data_fingerprint": fingerprint})
        issued = storage.read_json(ticket)
        check_same_data(issued, fingerprint, run)
        try:
            _follow(server, issued["job"], given)
            _fetch(server, issued["job"], run)
        except NoResultError as error:
            if issued["server"] != server.url:
                raise UserError(f"{error}; it was sent to {issued['server']}") from error
            ticket.unlink()
            raise
        except (UnreachableError, KeyboardInterrupt) as error:
            reason = str(error) or "interrupted"
            raise UserError(
                f"{reason}. Job {issued['job']} stays on the server: add --resume to follow it"
            ) from error
        ticket.unlink()
    return storage.read_json(run.scores)


@contextlib.contextmanager
def _claimed(run: Run) -> Iterator[None]:
    """Locked, and removed again if nothing came of it."""
    made, held = not run.folder.exists(), False
    try:
        with run.locked():
            held = True
            yield
    finally:
        if made and held and not any(path.name != ".lock" for path in run.folder.iterdir()):
            shutil.rmtree(run.folder)


def _submit(server: Server, samples: Samples, given: Settings) -> str:
    """What can be refused without the upload is, first."""
    stated = server.json("GET", "limits")
    limits = Limits(**{field.name: stated[field.name] for field in dataclasses.fields(Limits)})
    at_most(limits.files, len(samples), "the number of samples")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they come with the job
        within_limits(samples, given, limits)
    if samples.features is None:
        size = sum(path.stat().st_size for path in map(Path, samples.names))
        at_most(limits.upload_mb, math.ceil(size / MEGABYTE), "the upload in MB")
        check_images(samples.names, progress=True)
    with tempfile.TemporaryFile() as file:
        pack(samples, file)
        at_most(limits.upload_mb, math.ceil(file.tell() / MEGABYTE), "the upload in MB")
        with tqdm.wrapattr(
            file, "read", total=file.tell(), desc="uploading and checking", delay=1
        ) as counted:
            form = {"files": {"data": ("data", counted)}, "data": {"settings": json.dumps(given.as_dict())}}
            return server.json("POST", "jobs", **form, timeout=httpx.Timeout(60, read=None))["id"]


def _states(server: Server, job: str) -> Iterator[dict[str, Any]]:
    yield server.json("GET", f"jobs/{job}")
    heard = time.monotonic()
    while True:
        time.sleep(_POLL_SECONDS)
        try:
            yield server.json("GET", f"jobs/{job}")
            heard = time.monotonic()
        except UnreachableError:
            warnings.warn(
                f"the server doesn't answer: waiting up to {_PATIENCE_SECONDS} s for it", stacklevel=1
            )
            if time.monotonic() - heard > _PATIENCE_SECONDS:
                raise


def _follow(server: Server, job: str, given: Settings) -> None:
    warned = 0
    with tqdm(desc=f"job {job}", unit="epoch") as bar:
        for state in _states(server, job):
            for name, value in given.as_dict().items():
                if state["settings"].get(name) != value:
                    raise UserError(
                        f"job {job} was not begun with {flag(name)} {value}: drop the option to resume"
                    )
            for message in state["warnings"][warned:]:
                warnings.warn(message, stacklevel=1)
            warned, progress = len(state["warnings"]), state["progress"]
            stage = progress["stage"] if progress else "preparing"
            bar.set_description(
                f"job {job}, {stage if state['state'] == 'running' else state['state']}", refresh=False
            )
            if progress:
                bar.total, bar.n = progress["epochs"], progress["epoch"]
                score = {} if progress["score"] is None else {"score": f"{progress['score']:.1%}"}
                bar.set_postfix({"loss": f"{progress['loss']:.4f}", **score}, refresh=False)
            bar.refresh()
            if state["state"] == "finished":
                return
            if state["state"] in ("failed", "cancelled"):
                raise NoResultError(
                    f"job {job} " + (f"failed: {state['error']}" if state["error"] else "was cancelled")
                )


def _fetch(server: Server, job: str, run: Run) -> None:
    with tempfile.TemporaryFile(dir=run.folder) as file:
        with server.ask("GET", f"jobs/{job}/model") as response:
            file.writelines(response.iter_bytes())
        try:
            with zipfile.ZipFile(file) as model:
                for path in run.finished_files():  # by our names, whatever else the archive holds
                    storage.write_bytes(path, model.read(path.name))
        except (zipfile.BadZipFile, KeyError) as error:
            raise UnreachableError(f"the model from {server.url} is damaged: {error}") from error
