"""Tables, text and .npy files as uploads. These tests need no server."""

import io

import numpy as np
import pandas as pd
import pytest

from quotorch.data import Samples, read_samples
from quotorch.data.samples import Columns
from quotorch.service import admission, archive, uploads
from quotorch.service.limits import Limits, TooLargeError
from quotorch.service.packing import pack
from quotorch.training.settings import Settings
from tests.data_sets import write_images
from tests.service.serving import npy, zipped

TABLE = pd.DataFrame({"u": [0.5, 1.5, 2.5, 3.5], "v": [4.0, 3.0, 2.0, 1.0], "label": list("abab")})
TEXTS = pd.DataFrame({"text": ["=1+1", "é, ü", "../x", "long " * 9], "label": list("abab")})
REPEATED = pd.DataFrame({"text": pd.Categorical(["so long " * 12_375] * 3000), "label": ["a", "b"] * 1500})


@pytest.fixture
def received(tmp_path):
    def read(content, **limits):
        archive.unpack(io.BytesIO(content), tmp_path / "data", Limits(**limits))
        return uploads.samples_in(tmp_path / "data", {}, Limits(**limits))

    return read


@pytest.mark.parametrize(
    "content",
    [
        TABLE.to_csv().encode(),
        TABLE.to_parquet(),
        zipped([("all/t.parquet", TABLE.to_parquet()), ("__MACOSX/._t", b"x")]),
        zipped([("x.npy", npy(TABLE[["u", "v"]].to_numpy())), ("y.txt", b"a\nb\na\nb\n")]),
    ],
    ids=["csv", "parquet", "zipped", "npy"],
)
def test_features_are_read_as_they_are_sent(received, content):
    samples = received(content)
    assert (samples.features.tolist(), samples.labels) == (
        TABLE[["u", "v"]].to_numpy().tolist(),
        list("abab"),
    )


@pytest.mark.parametrize("table", [TABLE, TEXTS], ids=["features", "text"])
def test_the_server_reads_what_the_client_read(received, tmp_path, table):
    table.to_csv(tmp_path / "t.csv")
    local, file = read_samples(tmp_path / "t.csv"), io.BytesIO()
    pack(local, file)
    remote = received(file.getvalue())
    assert (remote.fingerprint(), remote.kind, remote.columns) == (
        local.fingerprint(),
        local.kind,
        local.columns,
    )


@pytest.mark.parametrize(
    ("content", "limits", "message"),
    [
        (TABLE.to_csv().encode(), {"files": 3}, "row count"),
        (TABLE.to_parquet(), {"files": 3}, "row count is 4"),
        (TABLE.to_csv().encode(), {"features": 1}, "width is 2"),
        (TEXTS.to_parquet(), {"text": 20}, "a text's length is 44"),
        (REPEATED.to_parquet(), {}, "millions of characters, is 297"),
        (REPEATED.set_axis(["label", "text"], axis=1).to_parquet(), {}, "millions of characters"),
        (b"," * 1_100_000, {}, "a line's length"),
        (pd.DataFrame({"e": [[0.0] * 20_000], "label": [1]}).to_parquet(), {}, "cells in a row"),
    ],
    ids=range(8),
)
def test_a_table_past_a_limit_is_refused(received, content, limits, message):
    with pytest.raises(TooLargeError, match=message):
        received(content, **limits)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"path,label\n../a.png,x\n../b.png,y\n", "lists image files"), (npy(np.eye(2)), "has no labels")],
    ids=["paths", "npy"],
)
def test_what_a_server_cannot_take_is_named(received, content, message):
    with pytest.raises(ValueError, match=message):
        received(content)


@pytest.mark.parametrize("given", [{"text_model": "some/other"}, {}])
def test_only_a_text_model_on_offer_is_loaded(given):
    samples = Samples(list("wxyz"), list("abab"), is_text=True)
    with pytest.raises(ValueError, match=r"no text model .* choose one of mine"):
        admission.plan_within(Limits(text_models=("mine",)), samples, Settings.of(given))


def test_a_zipped_npz_is_told_to_come_as_it_is(received):
    with pytest.raises(ValueError, match="send it as it is"):
        received(zipped([("all/x.npz", zipped([("features.npy", npy(np.eye(4)))]))]))


def test_an_upload_has_the_rules_for_labels_of_every_other_data(received):
    with pytest.raises(ValueError, match="differ only in case"):
        received(TABLE.assign(label=list("aAbb")).to_csv().encode())


def test_a_table_of_images_keeps_its_columns_on_the_way(received, tmp_path):
    write_images(tmp_path, ["a"], 2)
    (tmp_path / "t.csv").write_text("photo,intent\na/0.png,x\na/1.png,y\n")
    local, file = read_samples(tmp_path / "t.csv"), io.BytesIO()
    pack(local, file)
    assert received(file.getvalue()).columns == local.columns == Columns(label="intent", path="photo")
