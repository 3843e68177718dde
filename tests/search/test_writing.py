"""No output destroys a file, an item or someone's update."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import quotorch as qt
from quotorch._util.files import replacing
from quotorch.search import Index
from tests.data_sets import picture, refusal, report_of
from tests.search.catalogue import draw, train

pytestmark = pytest.mark.usefixtures("_offline_in_a_scratch_folder")


def table(catalogue, rows, **columns):
    return pd.DataFrame(catalogue.x[rows]).add_prefix("f").assign(label=catalogue.y[rows], **columns)


def ids_in(path):
    return np.load(path)["ids"].tolist()


@pytest.mark.parametrize(
    ("command", "option", "name"),
    [("embed", "--out", "own.npz"), ("evaluate", "--report", "own.html"), ("audit", "--out", "own.csv")],
)
def test_a_users_own_file_is_not_replaced(catalogue, command, option, name):
    Path(name).write_text("mine")
    assert name in refusal(command, catalogue.run, catalogue.file, option, name)
    assert Path(name).read_text() == "mine"


def test_only_an_index_that_loses_no_item_is_replaced(catalogue):
    for name, rows in {"few": slice(3), "more": slice(60), "others": slice(60, 200)}.items():
        table(catalogue, rows, id=catalogue.ids[rows]).to_csv(f"{name}.csv", index=False)
        np.save(f"{name}.npy", catalogue.x[rows])
    for suffix in ("csv", "npy"):  # with ids, and with row numbers
        line = ["embed", catalogue.run, "--out", f"{suffix}.npz"]
        assert [report_of(*line, f"{name}.{suffix}")["samples"] for name in ("few", "more")] == [3, 60]
        for name in ("few", "others"):
            message = refusal(*line, f"{name}.{suffix}")
            assert ("--update" in message, "--overwrite" in message) == (True, True)
        assert len(ids_in(f"{suffix}.npz")) == 60
        assert report_of(*line, f"few.{suffix}", "--overwrite")["samples"] == 3


def test_two_writers_leave_one_whole_file(tmp_path):
    with replacing(tmp_path / "out") as first:
        first.write_text("the first")
        with replacing(tmp_path / "out") as second:
            second.write_text("2nd")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "the first")]


def test_of_two_indexes_saved_at_once_one_is_refused(catalogue):
    indexes = [Index(catalogue.run, (*draw(2, seed), [f"{seed}-{n}" for n in range(24)])) for seed in (3, 4)]
    with ThreadPoolExecutor() as pool:
        saves = [pool.submit(index.save, "index.npz") for index in indexes]
    (winner,) = (index for index, save in zip(indexes, saves, strict=True) if not save.exception())
    assert np.array_equal(np.load("index.npz")["embeddings"], winner.embeddings)


def test_a_save_keeps_an_update_and_the_files_mode(catalogue):
    Index(catalogue.run, catalogue.file).save("index.npz")
    Path("index.npz").chmod(0o600)
    mine = Index(catalogue.run, "index.npz")
    report_of("embed", catalogue.run, "--out", "index.npz", "--remove", "sku-0")
    with pytest.raises(ValueError, match="has changed since"):
        mine.save("index.npz")
    assert (ids_in("index.npz"), Path("index.npz").stat().st_mode & 0o777) == (catalogue.ids[1:], 0o600)


def test_an_index_without_a_fingerprint_opens_as_one_and_gets_none(catalogue):
    x = catalogue.x[:, :16]
    run = train((x, catalogue.y), "square", epochs=1)
    embeddings = qt.load(run).embed(x).numpy()
    np.savez("old.npz", embeddings=embeddings, paths=catalogue.ids, labels=catalogue.y)
    for name in ("old.npz", "new.npz"):
        with pytest.warns(UserWarning, match="doesn't say which model"):
            index = Index(run, name)
        assert np.array_equal(index.embeddings, embeddings)
        index.save("new.npz")


def test_an_update_needs_the_indexs_kind_of_id(catalogue):
    table(catalogue, slice(9), product_id=range(500, 509)).to_csv("all.csv", index=False)
    table(catalogue, slice(2), seller_id=[500, 501]).to_csv("sellers.csv", index=False)
    table(catalogue, slice(2), product_id=[500.0, 600.0]).to_csv("floats.csv", index=False)
    report_of("embed", catalogue.run, "all.csv")
    assert "'seller_id'" in refusal("embed", catalogue.run, "sellers.csv", "--update")
    assert report_of("embed", catalogue.run, "floats.csv", "--update")["replaced"] == 1
    assert sorted(ids_in("embeddings.npz")) == [*map(str, range(500, 509)), "600"]


def test_named_columns_are_used_in_a_data_frame_and_refused_elsewhere(catalogue):
    frame = table(catalogue, slice(3), sku=list("abc"))
    index = Index(catalogue.run, frame, id_column="sku", label_column="label")
    best = index.search(catalogue.x[1])[0]["matches"][0]
    assert (best["id"], best["label"]) == ("b", catalogue.y[1])
    with pytest.raises(ValueError, match="'sku'"):
        Index(catalogue.run, catalogue.x, id_column="sku")


def test_a_query_with_a_mark_for_missing_data_is_refused(catalogue):
    query = catalogue.x[0].copy()
    query[5] = -9999
    with pytest.raises(ValueError, match="-9999 in column 5"):
        Index(catalogue.run, catalogue.file).search(query)
    assert len(Index(catalogue.run, catalogue.file, keep_extremes=True).search(query)) == 1


def test_another_folders_image_of_the_same_name_is_another_item(run):
    for folder, kind in (("jan", 0), ("feb", 1), ("moved", 0)):
        Path(folder).mkdir()
        picture(kind, 0).save(f"{folder}/0.png")
    report_of("embed", run, "jan")
    assert "would lose" in refusal("embed", run, "feb")
    assert report_of("embed", run, "moved")["samples"] == 1


def test_an_array_that_a_user_added_is_not_dropped(catalogue):
    report_of("embed", catalogue.run, catalogue.file)
    np.savez("mine.npz", prices=np.arange(480), **np.load("embeddings.npz"))
    assert "'prices'" in refusal("embed", catalogue.run, "--out", "mine.npz", "--remove", "sku-0")


def test_a_named_column_excuses_no_other_kind_of_id(catalogue):
    Index(catalogue.run, table(catalogue, slice(2), seller_id=[0, 1]), id_column="seller_id").save(
        "sellers.npz"
    )
    index = Index(catalogue.run, table(catalogue, slice(9), product_id=range(9)), id_column="product_id")
    with pytest.raises(ValueError, match="'seller_id'"):
        index.add("sellers.npz")
    index.save("index.npz")
    assert Index(catalogue.run, "index.npz").add(table(catalogue, slice(2), product_id=[8, 9])) == 1
