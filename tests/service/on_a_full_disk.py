"""Run by test_store.py with the folder of a tiny file system, which it fills."""

import contextlib
import itertools
import os
import sys
from pathlib import Path

from tests.service.in_process import RUN, finished_job, routes


def fill(disk, with_what):
    with contextlib.suppress(OSError):
        for _ in itertools.count():
            (disk / os.urandom(8).hex()).write_bytes(with_what)


def try_routes(disk, filler):
    with routes(disk / "store") as (store, http):
        done, waiting = finished_job(store).id, http.post("/v1/jobs", files={"data": b"x"}).json()["id"]
        empty = store.add("no-files", {}, 1, [], most_open=9).id  # so deleting it frees nothing
    fill(disk, filler)
    with routes(disk / "store") as (store, http):
        before = sorted(disk.rglob("*")), http.get("/v1/jobs").json()
        refused = [http.post("/v1/jobs", files={"data": bytes(size)}) for size in (1, 3_000_000)]
        refused.append(http.post(f"/v1/jobs/{waiting}/cancel"))
        assert [(one.status_code, "disk is full" in one.text) for one in refused] == [(507, True)] * 3
        assert (sorted(disk.rglob("*")), http.get("/v1/jobs").json()) == before
        assert http.get(f"/v1/jobs/{done}/report").content == RUN["report.html"]
        assert http.get(f"/v1/jobs/{done}/model").content == store.files(done).model.read_bytes()
        assert store.update(waiting, "failed", error="no room")
        for job in (empty, done, waiting):
            fill(disk, filler)
            assert http.delete(f"/v1/jobs/{job}").status_code == 204
        assert (http.get("/v1/jobs").json(), list(store.folder.glob("jobs/*"))) == ([], [])
    for path in filter(Path.is_file, disk.iterdir()):
        path.unlink()


if __name__ == "__main__":
    try_routes(Path(sys.argv[1]), bytes(2**15))  # no space
    try_routes(Path(sys.argv[1]), b"")  # no inodes
    assert "torch" not in sys.modules
    print("held")
