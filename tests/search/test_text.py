"""A user's text stays text, and its features are those of the model as it is now."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from starlette.testclient import TestClient

import quotorch as qt
from quotorch.models.text import CutTextWarning, TextEncoder
from tests.data_sets import refusal
from tests.nn.test_sentence_transformers import LABELS, TEXTS, folder, load  # noqa: F401
from tests.search.catalogue import train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("_offline_in_a_scratch_folder")]


@pytest.fixture(scope="module")
def encoder(folder, tmp_path_factory):  # noqa: F811
    model, saved = load(folder), tmp_path_factory.mktemp("short")
    model.max_seq_length = 8
    model.save(str(saved))
    return saved


@pytest.fixture(scope="module")
def tickets(encoder, tmp_path_factory):
    return train((TEXTS, LABELS), tmp_path_factory.mktemp("run"), text_model=str(encoder), dim=4, epochs=1)


def test_the_guides_server_takes_any_text_and_writes_nothing(tickets):
    shutil.copytree(tickets, "runs/tickets")
    qt.search.Index(tickets, (TEXTS, LABELS)).save("tickets.npz")
    pd.DataFrame({"text": ["a secret", "another secret"]}).to_csv("orders.csv", index=False)
    guide, names = (Path(__file__).parents[2] / "docs/searching.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```py\n(.*?)```", guide, flags=re.S)[1], names)

    def files():
        folders = (Path(), Path(os.environ["QUOTORCH_CACHE"]))
        return {path: path.stat().st_mtime_ns for one in folders for path in one.rglob("*")}

    before, http, index = files(), TestClient(names["app"]), names["index"]
    for text in ("orders.csv", "photo.jpg", "~nobody/..", "\0", "nan", "[1, 2]"):
        assert len(http.get("/search", params={"q": text}).json()) == 5
        assert [one["query"] for one in index.search(text) + index.search([text])] == [text, text]
    assert http.get("/search", params={"q": " "}).status_code == 422
    assert files() == before
    assert [one["query"] for one in index.search(Path("orders.csv"))] == ["a secret", "another secret"]


def test_a_missing_file_is_no_sentence(tickets):
    qt.search.Index(tickets, (TEXTS, LABELS)).save("index.npz")
    assert "--sentences" in refusal("classify", tickets, "index.npz", "new tickets.csv")


def test_features_are_computed_again_under_another_prompt(encoder):
    config = Path(shutil.copytree(encoder, "model"), "config_sentence_transformers.json")
    for prompt in ("fee ", "pin "):
        edits = {"prompts": {"query": prompt}, "default_prompt_name": "query"}
        config.write_text(json.dumps(json.loads(config.read_text()) | edits))
        features = TextEncoder.named("model").features(TEXTS, torch.device("cpu"))
        np.testing.assert_allclose(features, load("model").encode(TEXTS), atol=1e-5)


def test_texts_that_are_cut_are_counted_and_are_no_duplicates(tickets):
    texts = [*TEXTS, "card " * 9 + "w1", "card " * 9 + "w2", "Loan w1 w2 w3.", "loan w1 w2 w3"]
    with pytest.warns(CutTextWarning, match="2 of 52 texts are cut") as raised:
        findings = qt.search.audit(tickets, (texts, [*LABELS, "card", "fee", "loan", "pin"]))["findings"]
    assert sum(one.category is CutTextWarning for one in raised) == 1
    assert [one["id"] for one in findings if one["kind"] == "conflicting_duplicate"] == ["50"]
