"""Files as they really come are read rightly, or refused with the cause."""

import datetime
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import quotorch as qt
from quotorch.data import read_samples
from tests.data_sets import write_features, write_images

pytestmark = pytest.mark.usefixtures("_offline_in_a_scratch_folder")
TEXTS = ["my card is lost", "a new card please", "what is the fee", "why this fee"]
ROWS = [[0.5, 1.5], [2.5, 0.0], [4.5, 5.5], [6.5, 7.5]]


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", **options):
        if isinstance(content, pa.Table):
            parquet.write_table(content, tmp_path / (name := "t.parquet"))
        else:
            (tmp_path / name).write_text(content, encoding="utf-8")
        return read_samples(tmp_path / name, **options)

    return read


def labelled(labels):
    return pd.DataFrame({"text": TEXTS, "label": labels}).to_csv(index=False)


def test_a_whole_float_is_its_integer(read):
    assert read(labelled(["500", "500.0", "7.0", "007"])).labels == ["500", "500", "7", "007"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["Card", "card", "fee", "fee"], "'Card' .* and 'card' .*--exact-labels"),
        (["top up", "top_up", "fee", "fee"], "differ only in case or spacing"),
        (["['a', 'b']", "['b', 'a']", "['c']", "['c']"], "line 2 has a list of labels"),
        (["a", "b", "a|b", "a"], "line 4 has a list of labels"),
        (["a", "N/A", "b", "b"], "line 3 has no label"),
    ],
)
def test_doubtful_labels_are_refused_unless_they_are_meant(read, labels, message):
    with pytest.raises(ValueError, match=message):
        read(labelled(labels))
    assert read(labelled(labels), exact_labels=True).labels == labels


def test_minus_one_in_a_class_label_is_no_label(read):
    info = {"info": {"features": {"label": {"names": ["a", "b"], "_type": "ClassLabel"}}}}
    table = pa.table({"text": TEXTS, "label": [0, -1, 1, 1]}, metadata={"huggingface": json.dumps(info)})
    assert read(table, labelled=False).labels == ["0", "", "1", "1"]
    with pytest.raises(ValueError, match="row 1 has no label"):
        read(table)


@pytest.mark.parametrize(
    ("folders", "part"),
    [(["trainval/cat", "test/cat"], "trainval"), (["query/cat", "gallery/cat"], "gallery")],
)
def test_parts_are_no_classes(tmp_path, folders, part):
    with pytest.raises(ValueError, match=f"such as {tmp_path / part},"):
        read_samples(write_images(tmp_path, folders, 1), split="train")


def test_nested_classes_stay_and_omniglot_has_its_own_split(tmp_path):
    nested = write_images(tmp_path / "shop", ["shirts/red", "pants/red"], 1)
    assert read_samples(nested, split="train").labels == ["pants/red", "shirts/red"]
    parts = ["images_background/Greek/c1", "images_background/Latin/c1", "images_evaluation/Tibetan/c1"]
    omniglot = write_images(tmp_path / "omniglot", parts, 1)
    assert read_samples(omniglot, split="train").labels == ["Greek/c1", "Latin/c1"]
    assert len(read_samples(omniglot, split="test")) == 1


def test_what_would_be_dropped_is_refused(tmp_path):
    np.savez("x.npz", features=ROWS, labels=list("aabb"), ids=np.array(list("wxyz"), dtype=object))
    with pytest.raises(ValueError, match=r"astype\(str\)"):
        read_samples(tmp_path / "x.npz", with_notes=True)
    (write_images(tmp_path / "photos") / "ant/IMG_1.HEIC").write_bytes(b"a photo")
    with pytest.raises(ValueError, match=r"IMG_1\.HEIC\. Convert"):
        read_samples(tmp_path / "photos", labelled=False)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.tsv", 'text\tlabel\n"so it is\ta\nand so on\tb\nit is 5"\ta\nno more\tb\n', "lines 2 to 4"),
        ("t.csv", 'path,label\n0.png,a\n1.png,"b\n2.png,a\n3.png,b\n', "line 3 has a quote"),
        ("t.csv", "u,sex,label\n1.5,male,a\n2.5,female,a\n3.5,male,b\n", "'sex'.*Encode"),
        ("t.csv", "u,price,label\n1.5,$12.10,a\n2.5,$3.00,b\n", r"'\$12.10' in the column 'price'.*currency"),
        ("t.csv", "u,v,label\n1.5,2.5,a\n2.5,,a\n3.5,1.5,b\n", "line 3 .* 'v', so a value is missing"),
        ("t.csv", "u;v;label\n1,5;2,5;a\n2,5;2.070;a\n3,5;1,5;b\n", "line 3 has '2.070'"),
    ],
    ids=range(6),
)
def test_the_message_names_what_is_at_fault(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)


def test_a_table_of_images_finds_its_labels_as_any_table_does(read, tmp_path):
    write_images(tmp_path, ["a"], 2)
    assert read("path,intent,camera\na/0.png,x,front\na/1.png,y,front\n").labels == ["x", "y"]


def test_ordinary_tables_are_read(read):
    long = "word " * 30_000 + "end"
    assert read(f"text,label\n{long},a\nso short,b\n").names == [long, "so short"]
    vectors = [{"type": 1, "size": None, "indices": None, "values": row} for row in ROWS]
    vectors[1] = {"type": 0, "size": 2, "indices": [0], "values": [2.5]}
    assert read(pa.table({"features": vectors, "label": list("aabb")})).features.tolist() == ROWS
    late = pa.array([(datetime.date.max - datetime.date.min).days * 9] * 4, pa.int32()).cast(pa.date32())
    assert read(pa.table({"text": TEXTS, "until": late, "label": list("aabb")})).names == TEXTS


def test_ordinary_arrays_are_taken(tmp_path):
    x, y = np.load(write_features(tmp_path / "x.npz", classes=4)).values()
    learner = qt.MetricLearner(2).fit(pd.Series(list(x)), y)
    for same in (x[::-1].copy()[::-1], x.astype(">f8"), pd.Series(list(x))):
        np.testing.assert_array_equal(learner.transform(same), learner.transform(x))


ROWS_OF_TEXT = [f"some text {row},{'ab'[row % 2]}" for row in range(12)]
STRAY = [*ROWS_OF_TEXT[:2], '"open quote,a', *ROWS_OF_TEXT[3:5], 'size 5",b', *ROWS_OF_TEXT[6:]]


@pytest.mark.parametrize(
    "rows",
    [[*STRAY, '"two\nlines",a'], [row.replace(",", ", ") for row in STRAY], [*STRAY[:3], *STRAY[5:]]],
    ids=["beside a true cell of two lines", "with spaces", "of two lines"],
)
def test_swallowed_rows_are_found(read, rows):
    with pytest.raises(ValueError, match="lines 4 to"):
        read("\n".join(["text,label", *rows]))


@pytest.mark.parametrize(
    "cell", ["I paid 1,000 dollars\nrefund me", "f(a,b)\nreturn x", "Hi,\n\nso, well\nBye"]
)
def test_a_true_cell_of_several_lines_is_read(read, cell):
    assert read("\n".join(["text,label", *ROWS_OF_TEXT, f'"{cell}",a'])).names[-1] == cell.replace("\n", " ")


@pytest.mark.parametrize(
    "parts", [("train", "public_test"), ("myTrain", "myTest"), ("database", "queries"), ("fold1", "fold2")]
)
def test_parts_of_any_name_are_refused(tmp_path, parts):
    with pytest.raises(ValueError, match="named like parts"):
        read_samples(write_images(tmp_path, [f"{part}/cat" for part in parts], 1), split="train")


def test_a_tables_parts_and_ids_are_no_samples_and_no_features(read):
    table = pd.DataFrame(ROWS, columns=["u", "v"]).assign(sku=[9, 3, 7, 1], label=list("abab"))
    table["Usage"] = ["Training", "Training", "PublicTest", "dev"]
    assert read(table.to_csv(index=False), split="train").features.tolist() == ROWS[:2]


@pytest.mark.parametrize("labels", [["(0, 10]", "[10, 20)", "(1)", "A-"], ["1_11", "11_1", "-1", "-2"]])
def test_ordinary_labels_stay(read, labels):
    assert read(labelled(labels)).labels == labels


@pytest.mark.parametrize("pair", [("a;b", "b;a"), ("[a b]", "[b a]"), ("top-up", "top up")])
def test_one_class_in_two_spellings_is_refused(read, pair):
    with pytest.raises(ValueError, match="--exact-labels"):
        read(labelled([*pair, *pair]))
