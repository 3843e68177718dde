"""The store through a power cut, a full disk, deletion and damage."""

import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import anyio
import httpx
import pytest
from starlette.exceptions import HTTPException

from quotorch._util.errors import UserError
from quotorch.runs.folder import Run
from quotorch.service import client
from quotorch.service.results import ModelResponse
from quotorch.service.store import Store
from tests.service.in_process import RUN, finished_job, routes
from tests.service.serving import damaged


@pytest.fixture
def service(tmp_path):
    with routes(tmp_path / "store") as parts:
        yield parts


@pytest.mark.skipif(os.name == "nt", reason="Windows syncs no folders")
def test_every_file_and_folder_is_synced_before_the_job_exists(service, monkeypatch):
    (store, http), synced = service, {}
    monkeypatch.setattr(os, "fsync", lambda file: synced.update({os.fstat(file).st_ino: store.jobs()}))
    folder = store.files(http.post("/v1/jobs", files={"data": b"x"}).json()["id"]).folder
    paths = [*folder.rglob("*"), folder, folder.parent, store.folder]
    assert (len(paths), synced) == (9, {path.stat().st_ino: [] for path in paths})


@pytest.mark.slow
def test_a_full_disk_refuses_writes_and_allows_reading_and_deleting(tmp_path):
    script = 'mount -t tmpfs -o size=1m,nr_inodes=99 tiny "$0" && exec "$@"'
    on_tiny_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_tiny_disk, "true"]).returncode:
        pytest.skip("no private file system can be mounted here")
    command = [*on_tiny_disk, sys.executable, "-m", "tests.service.on_a_full_disk", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.stdout == "held\n", result.stderr


@pytest.mark.parametrize("route", ["model", "report"])
def test_a_download_is_404_if_a_delete_comes_just_after_the_look_up(service, monkeypatch, route):
    store, http = service
    files = finished_job(store)
    job = store.job(files.id)
    monkeypatch.setattr(store, "job", lambda _: shutil.rmtree(files.folder) or job)
    assert http.get(f"/v1/jobs/{files.id}/{route}").status_code == 404


def test_a_download_is_whole_once_its_headers_are_sent_and_404_before(service):
    files, sent = finished_job(service[0]), []
    whole = os.urandom(300_000)
    files.model.write_bytes(whole)
    early, late = ModelResponse(files), ModelResponse(files)

    async def send(message):
        files.model.unlink(missing_ok=True)
        sent.append(message.get("body", b""))

    call = {"type": "http", "method": "GET", "headers": []}, anyio.sleep_forever, send
    anyio.run(early, *call)
    with pytest.raises(HTTPException, match="404"):
        anyio.run(late, *call)
    assert b"".join(sent) == whole


def test_a_download_can_be_continued(service):
    store, http = service
    files = finished_job(store)
    response = http.get(f"/v1/jobs/{files.id}/model", headers={"Range": "bytes=100-"})
    assert (response.status_code, response.content) == (206, files.model.read_bytes()[100:])


def test_a_damaged_model_is_right_or_named(service, tmp_path):
    store, http = service
    files, said = finished_job(store), []

    def forward(request):
        return httpx.Response(200, stream=httpx.ByteStream(http.get(request.url.path).content))

    server = client.Server("http://server", httpx.Client(transport=httpx.MockTransport(forward)))
    for turn, content in enumerate(damaged(files.model.read_bytes(), 90)):
        files.model.write_bytes(content)
        report = http.get(f"/v1/jobs/{files.id}/report")
        assert report.content == RUN["report.html"] or f"{files.id}/model.zip" in report.json()["detail"]
        run = Run(tmp_path / str(turn))
        run.folder.mkdir()
        try:
            client._fetch(server, files.id, run)
        except UserError as error:
            said.append(str(error))
        else:
            assert {path.name: path.read_bytes() for path in run.folder.iterdir()} == RUN
    assert len(said) > 45
    assert all("model.zip" in line and "\n" not in line for line in said)


def test_a_damaged_database_keeps_its_jobs_or_is_named(tmp_path):
    with routes(tmp_path) as (store, _):
        jobs = [finished_job(store) for _ in range(3)]
    database, said = tmp_path / "jobs.sqlite", []
    whole = database.read_bytes()
    in_use = [at for at, byte in enumerate(whole) if byte]  # most of the file is empty
    flips = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in in_use[::3]]
    for content in [b"", *damaged(whole, 60), *flips]:
        database.write_bytes(content)
        try:
            with store.serving():
                assert [job.id for job in store.jobs()] == [files.id for files in jobs[::-1]]
        except UserError as error:
            said.append(str(error))
        assert all(files.model.exists() for files in jobs)
    assert len(said) > len(flips) / 2
    assert all(str(database) in line and "\n" not in line for line in said)


def test_damage_under_a_running_server_is_named(service):
    store, http = service
    job = finished_job(store).id
    (store.folder / "jobs.sqlite").write_bytes(b"no database" * 99)
    for response in (http.get("/v1/jobs"), http.delete(f"/v1/jobs/{job}"), http.post("/v1/jobs")):
        assert response.status_code == 503
        assert response.json()["detail"].startswith("the server's jobs.sqlite is damaged")
    assert store.files(job).model.exists()


def test_a_damaged_token_is_named(tmp_path):
    (tmp_path / "token").write_bytes(b"abc\xff\x00")
    with pytest.raises(UserError, match="token is damaged"):
        Store(tmp_path).token()


def test_an_old_sqlite_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(UserError, match=r"needs SQLite 3\.35"), Store(tmp_path / "store").serving():
        pass
    assert not (tmp_path / "store").exists()
