"""The file that `embed` writes: its ids, its model, and updates."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import quotorch as qt
from quotorch.search import index_file
from tests.data_sets import command, picture, refusal, report_of
from tests.search.catalogue import draw, train

pytestmark = pytest.mark.usefixtures("_offline_in_a_scratch_folder")


def matches(*arguments):
    return [one["matches"] for one in report_of("search", *arguments)["results"]]


def test_an_index_travels_without_its_data(catalogue, tmp_path):
    report_of("embed", catalogue.run, shutil.copy(catalogue.file, "source.npz"), "--out", "index.npz")
    (tmp_path / "source.npz").unlink()
    moved, queries = shutil.copytree(catalogue.run, "renamed"), draw(2, 2)[0]
    np.save("queries.npy", queries)
    model = qt.load(catalogue.run)
    distances = cdist(model.embed(queries), model.embed(catalogue.x))
    found = matches(moved, "index.npz", "queries.npy")
    assert [[one["id"] for one in row] for row in found] == np.array(catalogue.ids)[
        distances.argsort()[:, :5]
    ].tolist()
    np.testing.assert_allclose([row[0]["distance"] for row in found], distances.min(1), atol=1e-5)
    assert np.load("index.npz")["ids"].tolist() == catalogue.ids
    assert found == matches(moved, catalogue.file, "queries.npy")


@pytest.mark.parametrize(
    ("column", "named"), [("id", []), ("product_id", []), ("ref", ["--id-column", "ref"])]
)
@pytest.mark.parametrize("kind", ["csv", "parquet", "npy"])
def test_ids_come_from_a_column_and_stay_text(catalogue, column, named, kind):
    ids = ["007", "=1+1", "1e3", "é"]
    frame = pd.DataFrame(catalogue.x[:4]).add_prefix("f").assign(**{column: ids, "label": "c0"})
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet")
    frame[[column, "label"]].to_csv("labels.csv", index=False)
    np.save("t.npy", catalogue.x[:4])
    report_of("embed", catalogue.run, f"t.{kind}", *named, *(["--labels", "labels.csv"] * (kind == "npy")))
    assert np.load("embeddings.npz")["ids"].tolist() == ids


def test_images_have_relative_paths_or_the_tables_ids(run, images, tmp_path):
    folder = shutil.copytree(images / "dog", tmp_path / "photos/dog")
    assert qt.search.Index(run, folder.parent).ids[:2] == ["dog/0.png", "dog/1.png"]
    (folder / "t.csv").write_text("id,path,label\nb,1.png,dog\na,0.png,dog\nc,1.png,dog\n")
    report_of("embed", run, folder / "t.csv")
    shutil.rmtree(folder)
    picture(3, 1).save("query.png")
    assert [one["id"] for one in matches(run, "embeddings.npz", "query.png")[0]] == ["b", "c", "a"]


def test_an_index_of_another_model_is_refused_and_is_still_features(catalogue):
    report_of("embed", catalogue.run, catalogue.file, "--out", "index.npz")
    other = train(catalogue.file, "other", seed=1, epochs=1)
    assert "another model, 'run'" in refusal("search", other, "index.npz", catalogue.file)
    assert "another model" in refusal("embed", other, catalogue.file, "--out", "index.npz", "--update")
    stacked = train("index.npz", "stacked", epochs=1)
    report_of("embed", stacked, "index.npz", "--out", "twice.npz")
    expected = qt.load(stacked).embed(np.load("index.npz")["embeddings"])
    np.testing.assert_allclose(np.load("twice.npz")["embeddings"], expected, atol=1e-6)
    # Both of these take and give 16 numbers, so the width tells nothing.
    assert "another model" in refusal(
        "search", train("index.npz", "again", head="plain"), "twice.npz", "index.npz"
    )
    assert matches(stacked, "twice.npz", "index.npz")[7][0]["id"] == "sku-7"


def test_a_file_of_the_first_release_is_a_gallery(catalogue):
    vectors = qt.load(catalogue.run).embed(catalogue.x)
    np.savez("old.npz", embeddings=vectors, paths=[f"row {row}" for row in range(480)], labels=catalogue.y)
    assert "doesn't say which model" in command("search", catalogue.run, "old.npz", catalogue.file).stderr
    assert matches(catalogue.run, "old.npz", catalogue.file)[3][0]["id"] == "row 3"


def test_items_are_added_replaced_and_removed_by_id(catalogue):
    report_of("embed", catalogue.run, catalogue.file)
    x, y = draw(1, 3, [1, 2])
    np.savez("more.npz", features=x, labels=y, ids=["sku-0", "new"])
    said = report_of("embed", catalogue.run, "more.npz", "--update", "--remove", "sku-1", "--remove", "sku-2")
    assert [said[key] for key in ("samples", "added", "replaced", "removed")] == [479, 1, 1, 2]
    saved = np.load("embeddings.npz")
    assert saved["ids"].tolist() == [*catalogue.ids[3:], "sku-0", "new"]
    assert saved["labels"].tolist() == [*catalogue.y[3:], *y]
    expected = qt.load(catalogue.run).embed(np.vstack([catalogue.x[3:], x]))
    np.testing.assert_allclose(saved["embeddings"], expected, atol=1e-6)
    np.savez("bare.npz", features=x, labels=y)
    assert "needs an id" in refusal("embed", catalogue.run, "bare.npz", "--update")
    assert "'typo'" in refusal("embed", catalogue.run, "--remove", "new", "--remove", "typo")
    assert "no index to update" in refusal(
        "embed", catalogue.run, "more.npz", "--update", "--out", "bare.npz"
    )
    assert len(np.load("embeddings.npz")["ids"]) == 479


def test_a_crash_during_an_update_leaves_the_old_index(catalogue, tmp_path, monkeypatch):
    report_of("embed", catalogue.run, catalogue.file)
    before = (tmp_path / "embeddings.npz").read_bytes()

    def crash(file, **_):
        file.write(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(index_file.np, "savez", crash)
    assert "no space" in refusal("embed", catalogue.run, "--remove", "sku-1")
    assert (tmp_path / "embeddings.npz").read_bytes() == before


def test_an_index_can_be_emptied_and_filled_again(catalogue):
    index = qt.search.Index(catalogue.run, (catalogue.x[:2], None, [1, 2]))
    assert index.remove([1, "2"]) == 2
    index.save("empty.npz")
    index = qt.search.Index(catalogue.run, "empty.npz")
    with pytest.raises(ValueError, match="empty"):
        index.search(catalogue.x[0])
    index.add((catalogue.x[:2], None, ["a", "a"]))
    with pytest.warns(UserWarning, match="duplicate ids"):
        index.save("twins.npz")
    assert [one["id"] for one in index.search(catalogue.x[0])[0]["matches"]] == ["a", "a"]


def test_long_texts_are_kept_whole_without_widening_every_row(catalogue, tmp_path):
    index, path = qt.search.Index(catalogue.run, catalogue.file), tmp_path / "texts.npz"
    index._items.names[0] = "é" * 50_000
    index_file.write_index(path, index._items, index._loaded.provenance(), is_text=True)
    assert index_file.read_index(path).items.names.tolist() == index._items.names.tolist()
    assert path.stat().st_size < 10**6


def test_a_stale_index_is_refused_where_input_and_output_are_equally_wide(catalogue):
    x = catalogue.x[:, :16] - catalogue.x[:, :16].mean(0)
    old, new = train((x[::2], catalogue.y[::2]), "old", epochs=1), train((x, catalogue.y), "new", epochs=1)
    qt.search.Index(old, x).save("index.npz")
    with pytest.raises(ValueError, match="another model, 'old'"):
        qt.search.Index(new, "index.npz")
    vectors = qt.load(new).embed(x)
    np.savez("first.npz", embeddings=vectors, paths=catalogue.ids, labels=catalogue.y)
    with pytest.warns(UserWarning, match="doesn't say which model"):
        np.testing.assert_array_equal(qt.search.Index(new, "first.npz").embeddings, vectors)


def test_an_update_keeps_to_the_kind_of_ids_that_the_index_has(catalogue, tmp_path):
    table = pd.DataFrame(catalogue.x[:3]).assign(product_id=["p0", "p1", "p2"], vendor_id="v", label="c0")
    table.to_csv("all.csv", index=False)
    table[:1].to_csv("one.csv", index=False)
    report_of("embed", catalogue.run, "all.csv", "--out", "real.npz")
    (tmp_path / "link.npz").symlink_to("real.npz")
    assert report_of("embed", catalogue.run, "one.csv", "--update", "--out", "link.npz")["replaced"] == 1
    assert np.load("real.npz")["ids"].tolist() == ["p1", "p2", "p0"]
    index = qt.search.Index(catalogue.run, (catalogue.x, catalogue.y))
    with pytest.raises(ValueError, match="only row numbers"):
        index.add((catalogue.x[:1], ["c0"], [2]))
    with pytest.raises(ValueError, match="need labels too"):
        index.add((catalogue.x[:1], None, ["new"]))
