"""Each bad request gets a 4xx that names its cause, and leaves nothing in the store."""

import contextlib
import io
import re
import socket
import sqlite3
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import httpx
import numpy as np
import psutil
import pyarrow.parquet
import pytest

from quotorch._util.errors import UserError
from quotorch.data import read_samples
from quotorch.service import archive, uploads
from quotorch.service.limits import Limits
from tests.data_sets import picture
from tests.service.serving import TOKEN, npz, serving, until, zipped

pytestmark = pytest.mark.slow
LIMITS = ["--max-upload-mb", 1, "--max-unpacked-mb", 5, "--max-files", 100, "--max-job-size", 5000]
LABELS = np.arange(40) % 4
ROWS = np.random.default_rng(0).normal(size=(40, 6))
FEATURES = npz(features=ROWS, labels=LABELS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("service") / "store", *LIMITS) as running:
        yield running


def refused(server, response, code):
    assert (response.status_code, server.files(), server.http.get("/v1/jobs").json()) == (code, [], [])
    assert str(server.store) not in response.text
    return response.json()["detail"]


def images(*folders):
    file = io.BytesIO()
    picture(0, 0).save(file, "PNG")
    return [(f"{folder}/{number}.png", file.getvalue()) for folder in folders for number in range(5)]


def with_entry(name, content=b"x", **attributes):
    entry = zipfile.ZipInfo(name)
    for key, value in attributes.items():
        setattr(entry, key, value)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a repeated name
        return zipped([*images("a", "b"), (entry, content)])


def claiming(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return zipped([("features.npy", file.getvalue())])


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 255]) + content[place + 1 :]


PHOTOS = zipped(images("a", "b"))
BAD = {
    "unknown key": (FEATURES, {"epoch": 3}, 422, "did you mean 'epochs'"),
    "a server's option": (FEATURES, {"out": "run"}, 422, "unknown setting 'out'"),
    "a file of the server": (FEATURES, {"labels": "y.txt"}, 422, "unknown setting 'labels'"),
    "wrong type": (FEATURES, {"dim": "8"}, 422, "--dim is '8'"),
    "NaN": (FEATURES, {"lr": float("nan")}, 422, "--lr is nan"),
    "half a letter": (FEATURES, {"head": "\ud800"}, 422, "--head"),
    "no effect": (FEATURES, {"shots": 2}, 422, "--shots has no effect"),
    "custom loss": (FEATURES, {"loss": "custom"}, 422, "no custom loss"),
    "too wide": (PHOTOS, {"backbone": "resnet18.a1_in1k", "dim": 513}, 422, "only 512 features"),
    "too wide by default": (PHOTOS, {"dim": 385}, 422, "only 384 features"),
    "too many classes": (FEATURES, {"classes_per_batch": 5}, 422, "have 4 classes"),
    "backbone of a hub": (PHOTOS, {"backbone": "hf-hub:some/model"}, 422, "no backbone 'hf-hub"),
    "backbone as a path": (PHOTOS, {"backbone": "local-dir:weights"}, 422, "choose one of dinov2-small"),
    "unlisted backbone": (PHOTOS, {"backbone": "resnet50"}, 422, "no backbone 'resnet50'"),
    "unlike groups": (zipped(images("1/a", "1/b", "2/a")), {"grouped": True}, 422, "group '2' lacks 'b'"),
    "unlike rows": (npz(x=ROWS, y=LABELS, groups=LABELS // 2), {"grouped": True}, 422, "don't match"),
    "no groups": (PHOTOS, {"grouped": True}, 422, "two groups or more"),
    "misspelt class": (
        zipped(images("1/a", "1/bb", "2/a", "2/b", "3/a", "3/b")),
        {"grouped": True},
        422,
        "group '1' lacks 'b' and has 'bb', unlike '2'",
    ),
    "stray image": (zipped(images("1", "1/a", "2/a")), {"grouped": True}, 422, "remove 1/0.png"),
    "no classes": (zipped(images("photos")), {}, 422, "images in photos have no classes"),
    "code page": (
        zipped(images("chXt", "b")).replace(b"chXt", b"ch\x83t"),
        {},
        422,
        "name 'ch\ufffdt/0.png'",
    ),
    "empty": (b"", {}, 422, "no zip or .npz"),
    "no entries": (zipped([]), {}, 422, "the upload holds no JPEG"),
    "cut short": (PHOTOS[:-30], {}, 422, "cut short"),
    "damaged": (flipped(PHOTOS, 100), {}, 422, "damaged"),
    "damaged arrays": (flipped(FEATURES, 900), {}, 422, "damaged"),
    "pickle": (npz(features=ROWS, labels=LABELS.astype(object)), {}, 422, "never loaded"),
    "upwards": (with_entry("a/../../../x.png"), {}, 422, "leads out"),
    "upwards on Windows": (with_entry("..\\x.png"), {}, 422, "leads out"),
    "absolute": (with_entry("/a/x.png"), {}, 422, "leads out"),
    "link": (with_entry("a/x.png", external_attr=0o120777 << 16), {}, 422, "is a link"),
    "name twice": (with_entry("a/0.png"), {}, 422, "twice"),
    "file as folder": (with_entry("a/0.png/x.png"), {}, 422, "twice"),
    "long name": (with_entry("a" * 300), {}, 422, "too long"),
    "deep": (with_entry("a/" * 99 + "x.png"), {}, 422, "folders deep"),
    "bzip2": (zipped(images("a"), zipfile.ZIP_BZIP2), {}, 422, "compression"),
    "a list of paths": (zipped([("images.txt", b"1 ../x.png")]), {}, 422, "holds no JPEG"),
    "listing outside": (with_entry(uploads.LISTING, b'{"../../log.txt": "a"}'), {}, 422, "must map files"),
    "upload size": (bytes(1_100_000), {}, 413, "upload in MB is 2"),
    "unpacked size": (zipped([("a/x.png", bytes(6_000_000))]), {}, 413, "unpacked size in MB is 6"),
    "file count": (zipped((f"a/{n}.png", b"") for n in range(101)), {}, 413, "file count is 101"),
    "file count that lies": (
        (content := zipped((f"a/{n}.png", b"") for n in range(101)))[:-14] + bytes(4) + content[-10:],
        {},
        413,
        "file count is 101",
    ),
    "long names": (zipped((letter * 60_000, b"") for letter in "abc"), {}, 413, "list of names is too long"),
    "claimed rows": (claiming((10**12, 2)), {}, 413, "row count"),
    "claimed size": (claiming((2, 10**12)), {}, 413, "unpacked size"),
    "job size": (FEATURES, {"epochs": 200}, 413, "samples × epochs, is 8,000"),
    "epochs": (FEATURES, {"epochs": 10**9}, 413, "--epochs"),
    "batch": (FEATURES, {"samples_per_class": 10**15}, 413, "batch size"),
    "image size": (PHOTOS, {"image_size": 10**6}, 413, "--image-size"),
    "width": (PHOTOS, {"backbone": "convnet", "image_size": 512}, 413, "features' width"),
    "pixels": (PHOTOS, {"finetune": True, "samples_per_class": 1000}, 413, "pixel count"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_job(server, case):
    data, settings, code, cause = BAD[case]
    assert cause in refused(server, server.post(data, **settings), code)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"json": {}}, "multipart/form-data"),
        ({"files": {"settings": b"{}"}}, "no file"),
        ({"files": {"data": FEATURES}, "data": {"epochs": "3"}}, "field 'epochs'"),
        ({"files": {"data": FEATURES, "settings": b"{dim: 3}"}}, "no JSON"),
        ({"files": {"data": FEATURES, "settings": b"[" * 50_000}}, "no JSON"),
        ({"files": {"data": FEATURES}, "data": {"settings": "[]"}}, "one JSON object"),
    ],
)
def test_bad_form(server, request_, cause):
    assert cause in refused(server, server.http.post("/v1/jobs", **request_), 422)


def test_what_an_upload_decodes_to_stays_out_of_the_server(server):
    process = psutil.Process(server.process.pid)
    assert "--dim" in refused(server, server.post(FEATURES, dim=8), 422)
    assert not any("torch" in Path(one.path).name for one in process.memory_maps())
    # 4 GB of text, in a file that states 100 kB.
    places = pyarrow.array(np.zeros(40 * 1000, np.int32))
    texts = pyarrow.DictionaryArray.from_arrays(places, ["x" * 100_000])
    table = pyarrow.table(
        {"embedding": pyarrow.ListArray.from_arrays(np.arange(41) * 1000, texts), "label": LABELS}
    )
    file = io.BytesIO()
    pyarrow.parquet.write_table(table, file, store_schema=False)
    assert "MB of memory" in refused(server, server.post(file.getvalue()), 413)
    assert process.memory_info().rss < 200e6
    assert "--dim" in refused(server, server.post(FEATURES, dim=8), 422)


def test_an_upload_of_unstated_length_is_cut_off(server):
    start = b'--b\r\nContent-Disposition: form-data; name="data"; filename="x"\r\n\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    response = server.http.post("/v1/jobs", content=iter([start, *[bytes(10**5)] * 12]), headers=headers)
    assert "limit of 1 MB" in refused(server, response, 413)


@pytest.mark.parametrize(("token", "code"), [(TOKEN, b"413"), ("wrong", b"401")])
def test_the_refusal_comes_before_the_body(server, token, code):
    head = f"POST /v1/jobs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nContent-Length: {10**11}"
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode())
        assert connection.recv(100).split()[1] == code


def test_every_route_needs_the_token(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        codes = [
            stranger.request(method, re.sub("{.*}", "x", path), headers=headers).status_code
            for path, methods in paths.items()
            for method in methods
            for headers in ({}, {"Authorization": "Bearer wrong"}, {b"Authorization": b"Bearer \xe9"})
        ]
    assert codes == [401] * 24
    assert server.url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize("whole", [PHOTOS, FEATURES, zipped(images("a"), zipfile.ZIP_STORED)], ids=range(3))
def test_any_damaged_byte_is_harmless_or_named(whole, tmp_path):
    named = 0
    for place in {*range(200), *range(len(whole) - 200, len(whole))}:
        try:
            archive.unpack(io.BytesIO(flipped(whole, place)), tmp_path / str(place), Limits())
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                uploads.samples_in(tmp_path / str(place), {})
        except UserError:
            named += 1
    assert named > 150


def test_names_from_a_mac_keep_their_accents(tmp_path):
    unmarked = zipped(images("chXXt", "b")).replace(b"chXXt", "chât".encode())
    archive.unpack(io.BytesIO(unmarked), tmp_path / "data", Limits())
    assert set(uploads.samples_in(tmp_path / "data", {}).labels) == {"b", "chât"}


def test_a_wrapper_and_what_lies_loose_in_it_make_no_class(tmp_path):
    entries = [*images("photos", "photos/a", "photos/b", "__MACOSX/photos"), ("photos/lXs.txt", b"x")]
    archive.unpack(io.BytesIO(zipped(entries).replace(b"lXs", b"l\x82s")), tmp_path / "data", Limits())
    with pytest.warns(UserWarning, match="in no class folder"):
        assert set(uploads.samples_in(tmp_path / "data", {}).labels) == {"a", "b"}
    with pytest.warns(UserWarning, match="in no class folder"):
        assert set(read_samples(tmp_path / "data").labels) == {"photos/a", "photos/b"}


def test_a_client_that_hangs_up_before_the_answer_leaves_no_job(server):
    request = server.http.build_request("POST", "/v1/jobs", files={"data": FEATURES})
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with contextlib.closing(sqlite3.connect(server.store / "jobs.sqlite")) as database:
        database.execute("BEGIN IMMEDIATE")  # so that the server can't answer yet
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
            connection.sendall(f"POST /v1/jobs HTTP/1.1\r\n{head}\r\n".encode() + request.read())
            until(server.files)
        server.http.get("/v1/limits")  # by its answer, the server has seen the hang-up
    until(lambda: not any(server.store.glob("jobs/*")))
    assert server.http.get("/v1/jobs").json() == []


def test_schemathesis_finds_no_fault(server, tmp_path):
    lines = [f"{row[0]},{row[1]},{label}" for row, label in zip(ROWS, LABELS, strict=True)]
    job = server.submit("\n".join(["u,v,kind", *lines]).encode(), label_column="kind")
    ended = server.ended(job)
    assert (ended["state"], ended["progress"]["stage"], ended["helped"]) == ("finished", "training", False)
    # The schema can't say that the bytes must be an archive, so data that fits it may be refused.
    options = ["--exclude-checks", "positive_data_acceptance", "--max-examples", "25", "--seed", "0"]
    options += ["--header", f"Authorization: Bearer {TOKEN}"]
    result = subprocess.run(
        [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    server.http.delete(f"/v1/jobs/{job}")
    assert (result.returncode, "Tested: 8" in result.stdout) == (0, True), result.stdout + result.stderr
