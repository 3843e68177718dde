"""Tables of text or features, .npy files, and data in memory."""

import numpy as np
import pandas as pd
import pytest
import torch

from quotorch.data import read_samples
from quotorch.data.memory import samples_in_memory
from quotorch.data.samples import Columns

ROWS, LABELS = [[0.5, -1.0], [1500.25, 2.0], [3.0, 4.0], [0.125, 6.0]], ["a", "NA", "a", "NA"]
TEXTS = ["hi, there", "see shot.png", 'a "b"', "4 of them"]


@pytest.fixture
def table(tmp_path):
    def read(content, name="t.csv", **options):
        if isinstance(content, pd.DataFrame):
            content.to_parquet(tmp_path / (name := "t.parquet"))
        else:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_samples(tmp_path / name, **options)

    return read


def frame(**columns):
    return pd.DataFrame(columns)


NUMBERS = frame(u=[row[0] for row in ROWS], v=[row[1] for row in ROWS], label=LABELS)
FEATURE_TABLES = {
    "plain": NUMBERS.to_csv(index=False),
    "with pandas' index and an id": NUMBERS.assign(user_id=[7, 8, 9, 5]).to_csv(),
    "numbered columns": pd.DataFrame(ROWS).assign(kind=LABELS).to_csv(index=False),
    "no header": NUMBERS.to_csv(index=False, header=False),
    "German Excel": "\ufeffsep=;\r\nMy data;;\r\n"
    + NUMBERS.to_csv(index=False, sep=";", decimal=",")
    + ";;\r\n",
    "numbers for names": NUMBERS.set_axis([400, 410, "species"], axis=1).to_csv(index=False),
    "lists and no header": frame(vector=ROWS, label=LABELS).to_csv(index=False, header=False),
    "NumPy's and torch's own printing": frame(
        e=[list(np.float32(ROWS[0])), torch.tensor(ROWS[1], dtype=torch.float64), [ROWS[2]], ROWS[3]],
        label=LABELS,
    ).to_csv(),
    "Parquet with lists of words": frame(e=ROWS, tags=[["x"]] * 4, label=LABELS),
    "tabs": NUMBERS.to_csv(index=False, sep="\t"),
    "x and y are no labels": NUMBERS.set_axis(["y", "x", "species"], axis=1).to_csv(index=False),
    "lists": frame(text=TEXTS, vector=ROWS, label=LABELS).to_csv(),
    "printed arrays": frame(embedding=list(np.array(ROWS)), Class=LABELS).to_csv(index=False),
    "Parquet of columns": NUMBERS.set_axis([9, 3, 5, 1]),
    "Parquet of lists": frame(text=TEXTS, embedding=list(np.array(ROWS, "f4")), label=pd.Categorical(LABELS)),
}


@pytest.mark.filterwarnings("ignore:these columns")
@pytest.mark.parametrize("case", FEATURE_TABLES)
def test_tables_of_features(table, case):
    samples = table(FEATURE_TABLES[case])
    assert (samples.features.tolist(), samples.labels) == (ROWS, LABELS)


@pytest.mark.parametrize(
    "content",
    [
        frame(text=TEXTS, category=LABELS).to_csv(index=False),
        frame(text=TEXTS, category=LABELS).to_csv(index=False, header=False),
        frame(text=TEXTS, input_ids=[[101, 7, 102]] * 4, label=LABELS),
        frame(topic=LABELS, message=TEXTS).to_csv(sep=";"),
        frame(Text=TEXTS, author=list("wxyz"), stars=[1, 2, 3, 4], label=LABELS, label_text=LABELS),
    ],
    ids=range(5),
)
def test_tables_of_text(table, content):
    samples = table(content)
    assert (samples.kind, samples.names, samples.labels) == ("text", TEXTS, LABELS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,color,shape\nx,a,b\ny,a,b\n", "--label-column one of its columns: 'text', 'color', 'shape'"),
        ("u,v,w\n1,2,3\n4,5,6\n", "--label-column one of its columns: 'u', 'v', 'w'"),
        ("title,body,label\nx,y,a\nz,w,a\n", "--text-column.*'title', 'body', 'label'"),
        ("u,v,label\n1,2,a\n2,3,b\n4,n/a,a\n", "line 4 has 'n/a' in the column 'v'"),
        ("u,v,label\n1,2,a\n4,,a\n", "line 3 has '' in the column 'v'"),
        ("u,v,label\n1,2,a\n4,1e99,a\n", "line 3 has '1e99'"),
        ("u;v;label\n1,234;2;a\n4;5;a\n", "line 2 has '1,234'"),
        ('e,label\n"[1, 2]",a\n"[1, 2, 3]",a\n', "line 3 has 3 numbers, and the first row has 2"),
        ("e,label\n[1. 2. ... 3.],a\n[1. 2. ... 3.],a\n", "saved shortened"),
        ("text,label\nx,a\nw,a\ny, z,b\nv,b\n", "line 4 has more cells"),
        ("text,label\nx,a\ny,\n", "line 3 has no label"),
        ("text,label\nx,a\n,b\n", "line 3 has no text"),
        ("u,code,label\n.1,0,a\n.2,0,a\n.3,1,b\n.4,1,b\n", "'code' .* only repeats the label"),
        ("text,label\n", "no rows"),
        ("u,v,label\n1.5,(2.5),a\n2.5,(1.5),a\n", r"line 2 has '\(2.5\)' in the column 'v'"),
        ("u,v,label\n1.5,2,\n2.5,1,\n", "line 2 has no label"),
        ("text,priority,intent_id\na,hi,1\nb,hi,1\nc,lo,2\nd,lo,2\n", "which column .* has the labels"),
        ("u,digit,subset\n.1,1,train\n.2,1,train\n.3,2,test\n.4,2,test\n", "which column .* has the labels"),
        ("clip,label\nclips/1.wav,a\nclips/2.wav,a\n", "which columns .* to read"),
        ('text\tlabel\n"so\ta\nx\ta\n5" disk\tb\ny\tb\n', "line 2 has a quote that is never closed"),
        (NUMBERS.assign(v=[1, None, 3, 4]), "row 1 has '' in the column 'v'"),
        (NUMBERS.assign(label=[1, 2, None, 2]), "row 2 has no label"),
    ],
    ids=range(22),
)
def test_an_ambiguous_or_faulty_table_gets_its_cause(table, content, message):
    with pytest.raises(ValueError, match=message):
        table(content)


def test_a_label_that_sounds_like_a_header_is_data(table):
    samples = table("message,kind\nhi you,greeting\nContent?,question\noh hi,greeting\nhow so,question\n")
    assert (samples.names, samples.columns.label) == (["hi you", "Content?", "oh hi", "how so"], "kind")


def test_every_line_of_a_text_file_is_a_query(table):
    lines = ["hello", "where is my card, please", "thanks, bye"]
    assert table("\n".join(lines), "q.txt", labelled=False, trained_on=Columns(text="text")).names == lines


def test_row_numbers_are_left_out_aloud_and_coordinates_and_truths_are_kept(table):
    rows = np.arange(12)
    content = frame(
        Nr=rows + 1, patientid=rows[::-1] * 7, x=rows % 5, y=rows % 3, wet=rows % 4 == 0, label=rows // 6
    )
    with pytest.warns(UserWarning, match="not taken as features: 'Nr', 'patientid'"):
        assert table(content.to_csv()).features[4].tolist() == [4, 1, 1]


def test_a_damaged_parquet_file_is_named(table):
    with pytest.raises(ValueError, match=r"x\.parquet is no Parquet file"):
        table(NUMBERS.to_parquet()[:-9], "x.parquet")


def test_columns_can_be_named_and_a_runs_are_found_in_any_order(table):
    content = NUMBERS.assign(color=list("rrgg"), dim_w=[1, 2, 3, 4]).to_csv(index=False)
    named = table(content, columns=Columns.named_in({"label_column": "Color", "feature_columns": "v, dim_*"}))
    assert (named.features[1].tolist(), named.labels) == ([2, 2], list("rrgg"))
    again = table("dim_w,extra,color,v\n1,2,r,3\n", trained_on=named.columns)
    assert (again.features.tolist(), again.labels) == ([[3, 1]], ["r"])
    with pytest.raises(ValueError, match="lacks columns that the run was trained on: v"):
        table("dim_w,extra,color\n1,2,r\n", trained_on=named.columns)
    with pytest.raises(ValueError, match=r"no column 'hue' for --label-column. Its columns are 'u', 'v'"):
        table(content, columns=Columns(label="hue"))


def test_a_split_column_divides_a_table(table):
    content = NUMBERS.assign(split=["train", "Test", "train", "test"])
    assert [table(content, split=part).features[:, 1].tolist() for part in ("train", "test")] == [
        [-1, 4],
        [2, 6],
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("y.txt", "\ufeffa\r\nNA\r\na\r\nNA\r\n\r\n"),
        ("y.csv", "a\nNA\na\nNA"),
        ("y.csv", "label\na\nNA\na\nNA\n"),
        ("y.csv", pd.Series(LABELS).to_csv()),
        ("y.csv", frame(text=TEXTS, category=LABELS).to_csv(index=False)),
        ("y.csv", "species\na\nNA\na\nNA\n"),
        ("y.npy", None),
    ],
)
def test_an_npy_with_its_labels(tmp_path, name, content):
    np.save(tmp_path / "x.npy", ROWS)
    np.save(tmp_path / "y.npy", LABELS)
    if content:
        (tmp_path / name).write_bytes(content.encode())
    samples = read_samples(tmp_path / "x.npy", labels=tmp_path / name)
    assert (samples.features.tolist(), samples.labels) == (ROWS, LABELS)


def test_an_npy_without_the_right_labels(tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    (tmp_path / "y.txt").write_text("a\nb\na\nb\na\n")
    for labels, message in [(None, "give --labels"), (tmp_path / "y.txt", "5 labels for 4 rows")]:
        with pytest.raises(ValueError, match=message):
            read_samples(tmp_path / "x.npy", labels=labels)


@pytest.mark.parametrize(
    "x",
    [
        ROWS,
        torch.tensor(ROWS, requires_grad=True),
        NUMBERS[["u", "v"]].set_axis([3, 2, 1, 0]),
        pd.Series(ROWS),
    ],
    ids=["list", "tensor", "frame", "series"],
)
def test_data_in_memory(x):
    samples = samples_in_memory((x, pd.Series(LABELS, index=[3, 2, 1, 0])))
    assert (samples.features.tolist(), samples.labels) == (ROWS, LABELS)


def test_texts_and_mistakes_in_memory():
    assert samples_in_memory((pd.Series(TEXTS), torch.arange(4.0))).names == TEXTS
    assert samples_in_memory((NUMBERS.assign(id=range(4)), LABELS)).columns.features == ("u", "v")
    for pair, message in [
        ((ROWS, ["a", None, "a", "b"]), "label 1 of y is None"),
        ((ROWS, [0, 1]), "each of the 4 rows"),
        (([[1, 2], [3]], [0, 1]), "differ in length"),
        ((NUMBERS.rename(columns={"label": "sex"}), LABELS), "rows of numbers"),
        ((["a.png", "b.png"], [0, 1]), "a.png does not exist"),
    ]:
        with pytest.raises(ValueError, match=message):
            samples_in_memory(pair)
