"""The life of jobs on a real server, with the real client."""

import io
import json
import select
import socket
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import uvicorn

import quotorch as qt
from quotorch.service.validator_client import Validator
from tests.data_sets import TINY_NET, command, refusal, report_of, write_features, write_images
from tests.service.serving import TOKEN, entries_of, serving, until, zipped

pytestmark = pytest.mark.slow
ENDLESS = {"epochs": 1000, "classes_per_batch": 2, "samples_per_class": 2}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("service") / "store", "--max-queue", 15) as running:
        yield running


@pytest.fixture(autouse=True)
def _as_a_client(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QUOTORCH_TOKEN", TOKEN)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def features(tmp_path):
    return write_features(tmp_path / "features.npz")


def contents(run):
    return {
        name: (run / name).read_bytes()
        for name in ("plan.json", "run.json", "model.safetensors", "scores.json")
    }


def fetched(server, job, run):
    zipfile.ZipFile(io.BytesIO(server.http.get(f"/v1/jobs/{job}/model").content)).extractall(run)
    return run


def test_round_trip_equals_a_local_run(server, tmp_path):
    photos = write_images(tmp_path / "photos")
    labels = {"ant": "../ant", "bee": ".bee", "cat": "<b>chât</b>", "dog": "train"}  # no folder's names
    rows = [f"{name},{labels[name.split('/')[0]]}" for name, _ in entries_of(photos)]
    (photos / "list.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    options = [photos / "list.csv", *TINY_NET, "--epochs", 2, "--consistency", 0.1, "--seed", 3]

    remote = report_of("train", *options, "--out", "remote", "--server", server.url)
    assert remote == report_of("train", *options, "--out", "local")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    assert report_of("evaluate", "remote", photos) == report_of("evaluate", "local", photos)
    assert "0.png" in command("search", "remote", photos, photos / "ant/0.png").stdout
    again = ["--out", "remote", "--server", server.url]
    assert "finished run" in refusal("train", *options, *again)
    assert report_of("train", *options, *again, "--resume") == remote
    assert "begun with --seed 3" in refusal("train", *options, *again, "--resume", "--seed", 4)
    assert "other data" in refusal("train", photos, *again, "--resume")

    job = server.http.get("/v1/jobs").json()[0]
    assert (job["state"], job["scores"], job["samples"]) == ("finished", remote["scores"], 32)
    assert job["progress"]["epoch"] == 2
    report = server.http.get(f"/v1/jobs/{job['id']}/report")
    assert report.content == (tmp_path / "remote/report.html").read_bytes()
    assert "&lt;b&gt;chât" in report.text
    assert server.http.post(f"/v1/jobs/{job['id']}/cancel").status_code == 409
    until(lambda: not (server.store / "jobs" / job["id"] / "work").exists())


def test_a_zip_of_ready_made_groups_equals_a_local_run(server, tmp_path):
    for group, count in [("shop", 5), ("rue étroite", 3)]:
        write_images(tmp_path / "groups" / group, count=count)
    clutter = [("__MACOSX/._shop", b"x"), ("all/notes.txt", b"x")]
    entries = [("all\\" + name.replace("/", "\\"), data) for name, data in entries_of(tmp_path / "groups")]
    settings = {"grouped": True, "backbone": "convnet", "image_size": 16, "dim": 8, "epochs": 2}
    job = server.submit(zipped(entries[::-1] + clutter), **settings)
    qt.train("groups", "local", progress=False, **settings)
    assert server.ended(job)["warnings"] == ["skipped, as no image format that is read: all/notes.txt"]
    assert contents(fetched(server, job, tmp_path / "remote")) == contents(tmp_path / "local")


def test_failures_and_cancelling_touch_one_job_alone(server, features):
    killed, cancelled = server.submit(features, **ENDLESS), server.submit(features, **ENDLESS)
    waiting = server.submit(features)
    broken = server.submit(zipped((f"{c}/{i}.png", b"?") for c in "ab" for i in range(5)), backbone="convnet")
    assert server.http.post(f"/v1/jobs/{waiting}/cancel").json()["state"] == "cancelled"
    assert server.after_epoch(killed, 1)["state"] == "running"
    assert server.http.get(f"/v1/jobs/{killed}/model").status_code == 409
    server.workers()[0].kill()
    assert "killed by signal 9" in server.ended(killed)["error"]

    server.after_epoch(cancelled, 1)
    (worker,) = server.workers()
    assert server.http.post(f"/v1/jobs/{cancelled}/cancel").json()["state"] == "cancelled"
    assert not worker.is_running()
    assert "cannot read a/0.png: it is no image" in server.ended(broken)["error"]
    assert (server.job(cancelled)["state"], server.job(waiting)["progress"]) == ("cancelled", None)
    for job in (killed, cancelled, waiting, broken):
        assert server.http.delete(f"/v1/jobs/{job}").status_code == 204
        assert server.http.get(f"/v1/jobs/{job}").status_code == 404
        assert not (server.store / "jobs" / job).exists()


def test_twenty_clients_at_once_fill_the_queue_exactly(server, features):
    before = server.files()
    with ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(lambda seed: server.post(features, seed=seed, **ENDLESS), range(20)))
        assert sorted(answer.status_code for answer in answers) == [201] * 15 + [429] * 5
        accepted = {answer.json()["id"]: seed for seed, answer in enumerate(answers) if answer.is_success}
        assert {job: server.job(job)["settings"]["seed"] for job in accepted} == accepted
        assert "queue is full" in refusal("train", features, "--out", "run", "--server", server.url)
        deleted = pool.map(lambda job: server.http.delete(f"/v1/jobs/{job}").status_code, accepted)
        assert list(deleted) == [204] * 15
    assert (server.files(), server.workers()) == (before, [])


def test_the_client_names_what_went_wrong_and_leaves_no_folder(server, features, tmp_path, monkeypatch):
    def said(*options, url=server.url):
        return refusal("train", features, "--out", "run", "--server", url, *options)

    assert "only 24 features" in said("--dim", 99)
    assert said("--epochs", 1001).startswith("Error: --epochs is 1,001")  # not the server's answer
    assert "the server's to choose" in said("--device", "cpu")
    assert "begin it with http://" in said(url="localhost")
    assert "is it a quotorch server" in said(url=server.url + "/elsewhere")
    for token, message in [("wrong", "refused the token"), ("", "set QUOTORCH_TOKEN"), ("é", "ASCII")]:
        monkeypatch.setenv("QUOTORCH_TOKEN", token)
        assert message in said()
    assert not (tmp_path / "run").exists()


def test_kill_9_loses_no_job_and_the_running_one_resumes(features, tmp_path, monkeypatch):
    options = [features, "--epochs", 40, "--classes-per-batch", 2, "--samples-per-class", 2, "--no-refit"]
    with serving(tmp_path / "store", token="") as server:
        monkeypatch.setenv("QUOTORCH_TOKEN", server.token)
        remotely = ["train", *options, "--out", "remote", "--server", server.url]
        with subprocess.Popen([sys.executable, "-m", "quotorch", *map(str, remotely)]) as client:
            until((tmp_path / "remote/.job.json").exists)
            client.kill()
        first = server.http.get("/v1/jobs").json()[0]["id"]
        second = server.submit(features, **ENDLESS)
        server.after_epoch(first, 10)
        (worker,) = server.workers()
        server.kill()
        until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
        (server.store / "jobs/half-accepted/work").mkdir(parents=True)

        server.start()
        assert [job["state"] for job in server.http.get("/v1/jobs").json()] == ["queued", "running"]
        before = server.job(first)["progress"]["epoch"]
        assert until(lambda: server.job(first)["progress"]["epoch"], before.__ne__) > before  # not from 1
        assert "add --resume" in refusal(*remotely)
        assert f"--server {server.url}" in refusal("train", *options, "--out", "remote", "--resume")
        np.savez("other.npz", features=np.eye(8), labels=np.arange(8) % 2)
        assert "other data" in refusal("train", "other.npz", *remotely[2:], "--resume")
        remote = report_of(*remotely, "--resume")
        assert until(lambda: server.job(second)["state"], "queued".__ne__) == "running"
        assert not (server.store / "jobs/half-accepted").exists()
    # Only now: beside the endless job, the threads of both would spin for the same cores.
    assert remote == report_of("train", *options, "--out", "local")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")


def test_a_store_is_refused_if_it_is_foreign_newer_damaged_or_taken(server, tmp_path):
    def said(store, port=0):
        return refusal("serve", "--store", store, "--port", port)

    for name in ("foreign/jobs/mine", "newer", "damaged"):
        (tmp_path / name).mkdir(parents=True)
    sqlite3.connect("newer/jobs.sqlite").execute("PRAGMA user_version = 2").connection.close()
    (tmp_path / "damaged/jobs.sqlite").write_text("no database" * 100)
    assert "is no store" in said("foreign")
    assert (tmp_path / "foreign/jobs/mine").exists()
    assert "format 2, from a newer" in said("newer")
    assert "is damaged" in said("damaged")
    assert "another server" in said(server.store)
    assert "cannot listen" in said("new", server.port)


def test_a_quiet_server_shows_the_port_that_it_picked_and_no_token(tmp_path, monkeypatch):
    ports = []
    monkeypatch.setattr(tempfile, "tempdir", None)  # which the server changes
    monkeypatch.setattr(Validator, "ask", lambda *_, **__: None)
    monkeypatch.setattr(uvicorn.Server, "run", lambda _, sockets: ports.append(sockets[0].getsockname()[1]))
    assert (
        command("serve", "--store", "store", "-q", "--port", 0).stdout
        == f"Serving on http://127.0.0.1:{ports[0]}\n"
    )
    assert command("serve", "--store", "store", "-q", "--port", ports[0]).stdout == ""


def test_a_store_of_format_1_opens(tmp_path):
    from quotorch.service.store import Store

    details = {"created": "2026-01-01T00:00:00+00:00", "settings": {"dim": 8}, "samples": 9, "warnings": []}
    with sqlite3.connect("jobs.sqlite") as database:
        database.execute("CREATE TABLE jobs (place INTEGER PRIMARY KEY, id TEXT, state TEXT, details TEXT)")
        database.execute("INSERT INTO jobs VALUES (1, 'abc', 'finished', ?)", [json.dumps(details)])
        database.execute("PRAGMA user_version = 1")
    (tmp_path / "jobs/abc").mkdir(parents=True)
    (tmp_path / "jobs/abc/model.zip").write_bytes(b"model")
    with Store(tmp_path).serving():
        (job,) = Store(tmp_path).jobs()
    assert (job.settings, Store(tmp_path).files(job.id).model.read_bytes()) == ({"dim": 8}, b"model")


def test_a_job_past_its_memory_says_so_and_the_token_stays_private(features, tmp_path):
    (tmp_path / "store").mkdir(0o755)
    with serving(tmp_path / "store", "--max-memory-mb", 50, token="") as server:
        assert (server.token in server.output, server.store.stat().st_mode & 0o777) == (False, 0o700)
        assert "more than the 50 MB of memory" in server.ended(server.submit(features, **ENDLESS))["error"]
        assert server.workers() == []


def test_no_proxy_gets_the_token_of_a_local_server(server, features, monkeypatch):
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.delenv("no_proxy", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        assert "only 24 features" in refusal(
            "train", features, "--out", "run", "--server", server.url, "--dim", 99
        )
        assert select.select([proxy], [], [], 0)[0] == []
