"""A real `quotorch serve` on loopback, and uploads for it."""

import contextlib
import io
import json
import os
import random
import subprocess
import sys
import time
import zipfile

import httpx
import numpy as np
import psutil

TOKEN = "a-test-token"


class Server:
    def __init__(self, store, *options, token=TOKEN):
        self.store, self.options, self.given_token, self.port = store, options, token, 0

    def start(self):
        command = [sys.executable, "-m", "quotorch", "serve", "--store", self.store, "--port", self.port]
        self.process = subprocess.Popen(
            [*map(str, [*command, *self.options])],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"QUOTORCH_TOKEN": self.given_token},
        )
        self.output = self.process.stdout.readline() + self.process.stdout.readline()
        self.url, self.token = self.output.split()[-1], self.given_token or (self.store / "token").read_text()
        self.port = int(self.url.rpartition(":")[2])
        headers = {"Authorization": f"Bearer {self.token}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)
        return self

    def kill(self):
        self.process.kill()
        self.process.communicate()
        self.http.close()

    def workers(self):
        return self.children("worker")

    def children(self, module):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                found += [child] * (f"service.{module} " in " ".join(child.cmdline()))
        return found

    def post(self, data, **settings):
        content = data if isinstance(data, bytes) else data.read_bytes()
        return self.http.post("/v1/jobs", files={"data": content}, data={"settings": json.dumps(settings)})

    def submit(self, data, **settings):
        response = self.post(data, **settings)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def job(self, job):
        return self.http.get(f"/v1/jobs/{job}").json()

    def after_epoch(self, job, epoch):
        return until(lambda: self.job(job), lambda state: (state["progress"] or {}).get("epoch", 0) >= epoch)

    def ended(self, job):
        return until(lambda: self.job(job), lambda state: state["state"] not in ("queued", "running"))

    def files(self):
        # torch 2.9 leaves a module of its own in the temporary folder.
        uploads = [
            path
            for path in self.store.glob("uploads/**/*")
            if path.is_file() and "_remote_module" not in path.name
        ]
        return sorted([*self.store.glob("jobs/**/*"), *uploads])


@contextlib.contextmanager
def serving(*arguments, **options):
    server = Server(*arguments, **options).start()
    try:
        yield server
    finally:
        server.kill()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def damaged(content, count):
    """Seeded copies of the content: some are cut short, some have a bit flipped, and some a run of noise."""
    dice = random.Random(len(content))
    for turn in range(count):
        at = dice.randrange(len(content))
        change = [b"", bytes([content[at] ^ 1 << dice.randrange(8)]), dice.randbytes(8)][turn % 3]
        yield content[:at] + (change and change + content[at + len(change) :])


def until(get, good=bool):
    deadline = time.monotonic() + 180
    while not good(value := get()):
        assert time.monotonic() < deadline, value
        time.sleep(0.03)
    return value


def zipped(entries, compression=zipfile.ZIP_DEFLATED):
    """``entries`` are pairs of a name and bytes."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in entries:
            archive.writestr(name, content)
    return file.getvalue()


def entries_of(folder):
    return [(path.relative_to(folder).as_posix(), path.read_bytes()) for path in sorted(folder.rglob("*.*"))]


def npz(**arrays):
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()
