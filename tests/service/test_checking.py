"""Whatever an upload holds, checking it takes bounded memory and time, and ends in samples or a refusal."""

import io
import struct
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import pandas as pd
import pytest

from quotorch._util.errors import UserError
from quotorch.service import archive, uploads, validator_client
from quotorch.service.declared_sizes import array_size
from quotorch.service.limits import MEGABYTE, Limits, TooLargeError
from quotorch.service.store import Files
from quotorch.service.validator_process import check_upload
from tests.service.serving import damaged, npy, npz, zipped

ROWS, LABELS = np.random.default_rng(0).normal(size=(40, 3)).round(2), np.arange(40) % 4
TABLE = pd.DataFrame(ROWS, columns=list("uvw")).assign(label=LABELS)
STAND_IN = """
import json, os, sys, time
print('{"result": 0}', flush=True)
for line in sys.stdin:
    print('{"allow": [50e6, %s]}' % (0.1 if "slow" in line else 600), flush=True)
    if "crash" in line:
        os._exit(3)
    held = b"x" * (10**8 * ("greedy" in line))
    time.sleep(600 * ("fine" not in line))
    print(json.dumps({"result": os.getpid()}), flush=True)
"""


def checked(folder, content, allow=lambda *_: None, **limits):
    files = Files(folder)
    files.work.mkdir(parents=True)
    files.upload.write_bytes(content)
    return check_upload(allow, str(folder), {}, limits)


@pytest.mark.parametrize(
    ("task", "kind", "message"),
    [
        ("greedy", TooLargeError, "50 MB of memory"),
        ("slow", TooLargeError, " s, "),
        ("crash", UserError, "ended"),
    ],
)
def test_a_checker_that_takes_too_much_or_crashes_is_replaced(monkeypatch, task, kind, message):
    command = [sys.executable, "-c", STAND_IN]
    monkeypatch.setattr(
        validator_client, "spawn", lambda _, **pipe: subprocess.Popen(command, stdin=-1, **pipe)
    )
    one = validator_client.Validator()
    with one.running():
        first = one.ask("fine")
        assert one.ask("fine") == first
        with pytest.raises(kind, match=message):
            one.ask(task)
        assert one.ask("fine") != first


def test_the_allowance_follows_what_the_upload_states(tmp_path):
    def allowed(name, width):
        steps = []
        content = npz(features=np.tile(ROWS, width).astype(np.int8), labels=LABELS)
        checked(tmp_path / name, content, lambda memory, _: steps.append(memory))
        return steps[-1]

    assert 1000 * MEGABYTE < allowed("narrow", 1) < 1001 * MEGABYTE
    assert allowed("wide", 101) - allowed("again", 1) == 8 * 4 * ROWS.size * 100


def test_a_header_is_not_read_to_the_length_that_it_claims():
    file = io.BytesIO(b"\x93NUMPY\x02\x00" + struct.pack("<I", 2**31) + bytes(MEGABYTE))
    with pytest.raises(UserError, match="no array's header"):
        array_size(file, "x.npy", Limits())
    assert file.tell() < MEGABYTE


@pytest.mark.parametrize(
    ("content", "has_checksums"),
    [
        (npz(features=ROWS, labels=LABELS), True),
        (zipped([("x.npy", npy(ROWS)), ("y.npy", npy(LABELS))], zipfile.ZIP_STORED), True),
        (zipped([("t.csv", TABLE.to_csv(index=False))]), True),
        (TABLE.to_csv(index=False).encode(), False),
        (TABLE.to_parquet(), False),
    ],
    ids=["npz", "npy", "zipped", "csv", "parquet"],
)
def test_a_damaged_upload_is_read_rightly_or_refused(tmp_path, content, has_checksums):
    refusals = 0
    for turn, copy in enumerate(damaged(content, 60)):
        answer = checked(tmp_path / str(turn), copy)
        if "error" in answer:
            kind, message = answer["error"]
            assert kind in ("bad", "large")
            assert str(tmp_path) not in message
            refusals += 1
        elif has_checksums:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                samples = uploads.samples_in(Files(tmp_path / str(turn)).data, {})
            assert np.array_equal(samples.features, ROWS.astype(np.float32))
            assert samples.labels == list(map(str, LABELS))
    assert refusals > 20


@pytest.mark.parametrize(
    ("names", "count"),
    [
        (["a/b/c/0.png", "a/b/d/0.png"], 6),
        (["a/", "a/b/", "a/b/0.png", "a\\b\\1.png"], 4),
        ([f"{n}/" + "x/" * 30 + "0.png" for n in range(3)], 96),
        ([uploads.LISTING, "0/a.png", "1/a.png"], 3),  # as the client packs images
        ([uploads.LISTING, "0/0/a.png"], 4),
    ],
)
def test_folders_count_once_each_whether_listed_or_implied(tmp_path, names, count):
    content = zipped((name, b"") for name in names)
    with pytest.raises(TooLargeError, match="file count"):
        archive.unpack(io.BytesIO(content), tmp_path / "data", Limits(files=count - 1))
    assert not (tmp_path / "data").exists()
    archive.unpack(io.BytesIO(content), tmp_path / "data", Limits(files=count))
