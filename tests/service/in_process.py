"""The service's routes in this process, with no worker. It loads no torch."""

import contextlib
import zipfile
from pathlib import Path

from starlette.testclient import TestClient

from quotorch.service.app import build_app
from quotorch.service.limits import Limits
from quotorch.service.runner import Runner
from quotorch.service.store import Files, Store

RUN = {
    name: f"the content of {name}".encode()
    for name in ("plan.json", "run.json", "model.safetensors", "report.html", "scores.json")
}


class Trusting:
    """A validator that takes any upload for two images."""

    def ask(self, _, folder, **__):
        files = Files(Path(folder))
        (files.data / "a/b").mkdir(parents=True)
        (files.data / "a/0.png").touch()
        files.upload.rename(files.data / "a/b/1.png")
        return 2, []


@contextlib.contextmanager
def routes(folder):
    store = Store(folder)
    with store.serving():
        app = build_app(store, Runner(store, {}, Limits.memory_mb), Trusting(), Limits(), store.token())
        with TestClient(app, headers={"Authorization": f"Bearer {store.token()}"}) as http:
            yield store, http


def finished_job(store):
    files = store.new_files()
    files.folder.mkdir(parents=True)
    with zipfile.ZipFile(files.model, "w") as model:
        for name, content in RUN.items():
            model.writestr(zipfile.ZipInfo(name), content)
    store.add(files.id, {"dim": 8}, 9, [], most_open=99)
    store.update(files.id, "finished", scores={"trained": {"map_at_r": 0.75}})
    return files
