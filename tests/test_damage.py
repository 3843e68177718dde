"""A file that is cut short or changed gives the right result, or one line that names it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import quotorch as qt
from quotorch.models import cache
from tests.data_sets import command
from tests.search.catalogue import draw, train


def damaged(content, seed, count=12):
    """Copies that are cut short, and copies in which one bit or one run of bytes is changed."""
    random = np.random.default_rng(seed)
    ends = np.concatenate(
        [
            random.integers(min(150, len(content)), size=count // 2),
            -1 - random.integers(min(150, len(content)), size=count // 2),
        ]
    )
    for place in [0, *ends, *random.integers(len(content), size=count)]:
        changed = bytearray(content)
        changed[place] ^= 1 << random.integers(8)
        yield from (content[:place], bytes(changed))
    for place in random.integers(len(content), size=count // 3):
        yield content[:place] + random.bytes(16) + content[place + 16 :]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, (x, y) = tmp_path_factory.mktemp("damage"), draw(12, 1, range(4))
    x = x[:, :6]
    train((x, y), folder / "run", dim=4, epochs=2, validation=0.5)
    np.savez(folder / "plain.npz", features=x, labels=y)
    np.savez_compressed(folder / "packed.npz", features=x, labels=y, ids=np.arange(48) + 7)
    np.save(folder / "queries.npy", x[:2])
    table = pd.DataFrame(x).add_prefix("f").assign(label=y)
    table.to_csv(folder / "table.csv", index=False)
    table.to_parquet(folder / "table.parquet", write_page_checksum=True)
    qt.search.Index(folder / "run", (x, y)).save(folder / "index.npz")
    return folder


# Text and .npy files have no checksum, so there a changed digit is other data, and only the form is checked.
@pytest.mark.parametrize(
    ("name", "is_checked"),
    [
        ("plain.npz", True),
        ("packed.npz", True),
        ("index.npz", True),
        ("run/model.safetensors", True),
        ("run/calibration.safetensors", True),
        ("run/run.json", True),
        ("queries.npy", False),
        ("table.csv", False),
        ("table.parquet", False),
    ],
)
def test_a_file_that_classify_reads(name, is_checked, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    gallery = "index.npz" if name.startswith(("run/", "queries")) else name
    line = ("classify", "run", gallery, "queries.npy", "--accept", 0.8, "--json", "-q")
    expected = command(*line)
    assert expected.exit_code == 0
    for content in damaged(Path(name).read_bytes(), 0):
        Path(name).write_bytes(content)
        result = command(*line)
        errors = [one for one in result.stderr.splitlines() if not one.startswith("Warning")]
        if result.exit_code:
            assert len(errors) == 1
            assert Path(name).name in errors[0] or not is_checked
        elif is_checked:
            assert result.stdout == expected.stdout


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("crop", crop) for crop in (2.5, -1, 0, np.nan)),
        *(("size", size) for size in (-1, 8)),
        *(("std", std) for std in ([0, 0, 0], [1, 1])),
        ("mean", [0, 0, np.inf]),
    ],
)
def test_impossible_preprocessing(key, value, folder, tmp_path):
    path = shutil.copytree(folder / "run", tmp_path / "run") / "run.json"
    stored = json.loads(path.read_text())
    stored["architecture"]["backbone"] = "convnet"
    stored["preprocessing"] = {"size": 16, "crop": 1, "mean": [0] * 3, "std": [1] * 3, key: value}
    path.write_text(json.dumps(stored))
    with pytest.raises(ValueError, match=rf"run\.json is damaged.*{key}"):
        qt.load(path.parent)


def test_a_checkpoint(tmp_path):
    data, settings = draw(8, 1, range(4)), {"dim": 4, "epochs": 2, "refit": False, "resume": True}
    whole = (
        train(data, tmp_path / "whole", **settings | {"resume": False}) / "model.safetensors"
    ).read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("quotorch.training.job._save", lambda *_: None)
        stopped = train(data, tmp_path / "stopped", **settings | {"resume": False})
    for number, content in enumerate(damaged((stopped / "checkpoint.safetensors").read_bytes(), 1, 6)):
        run = shutil.copytree(stopped, tmp_path / str(number))
        (run / "checkpoint.safetensors").write_bytes(content)
        try:
            outcome = (train(data, run, **settings) / "model.safetensors").read_bytes()
        except ValueError as error:
            outcome = "checkpoint.safetensors" in str(error)
        assert outcome in (whole, True)


def test_the_cache_gives_right_rows_or_none(tmp_path, monkeypatch):
    monkeypatch.setenv("QUOTORCH_CACHE", str(tmp_path))
    keys, rows = [b"image %d" % row for row in range(30)], np.random.default_rng(0).random((30, 200), "f")
    with cache.opened("x") as stored:
        stored.add(keys, rows)
    (path,) = tmp_path.iterdir()
    content, lost = path.read_bytes(), []
    scattered = np.tile(np.frombuffer(content, np.uint8), (40, 1))
    scattered[np.arange(40)[:, None], np.random.default_rng(3).integers(len(content), size=(40, 60))] ^= 64
    for copy in (content, *damaged(content, 2, 30), *map(bytes, scattered)):
        path.write_bytes(copy)
        with cache.opened("x") as stored:
            table, missing = stored.look_up(keys, 200)
            stored.add([keys[row] for row in missing], rows[missing])
        assert np.array_equal(np.delete(table, missing, 0), np.delete(rows, missing, 0))
        lost.append(len(missing))
    assert (lost[0], max(lost)) == (0, 30)
