"""Heads under its trainer, and the folders that `export` and `MetricLearner` make for it."""

import json

import numpy as np
import pytest
import torch

import quotorch as qt
from quotorch.manifolds import Quotient
from tests.helpers import close
from tests.nn.tiny_models import constrained, manifolds, tiny

TOPICS, FILLERS = ["card", "loan", "fee", "pin"], [f"w{number}" for number in range(11)]
LABELS = TOPICS * 12
TEXTS = [
    " ".join([topic, *np.random.default_rng(row).choice(FILLERS, 2)]) for row, topic in enumerate(LABELS)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from transformers import BertTokenizer

    folder = str(tmp_path_factory.mktemp("encoder"))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *TOPICS, *FILLERS]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder)
    tiny("bert").bert.save_pretrained(folder)
    return folder


def load(folder, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", local_files_only=True, **options)


def load_stock(folder):
    assert not [path for path in folder.rglob("*.json") if "quotorch" in path.read_text()]
    return load(folder)


@pytest.mark.filterwarnings("error:.*(constraint|manifold):UserWarning")
def test_heads_train_and_resume_under_its_trainer_and_are_restored(folder, tmp_path):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses, modules

    def trained(**options):
        torch.manual_seed(0)
        model = load(folder).extend(modules.Dense(*widths, False, None) for widths in ((8, 6), (6, 4)))
        model[-2].linear = qt.nn.StiefelLinear(8, 6)
        qt.nn.constrain(model[-1].linear, Quotient())
        qt.nn.rotate(model, name="*.0.attention.self.value.weight", blocks=2)
        start = {name: weight.detach().clone() for name, weight in constrained(model).items()}
        st.SentenceTransformerTrainer(
            model,
            st.SentenceTransformerTrainingArguments(
                tmp_path, max_steps=4, save_steps=2, use_cpu=True, report_to="none", disable_tqdm=True
            ),
            Dataset.from_dict({"anchor": TEXTS[:24], "positive": TEXTS[24:]}),
            loss=losses.MultipleNegativesRankingLoss(model),
            optimizer_cls_and_kwargs=(qt.optim.RiemannianAdam, {"lr": 0.01}),
        ).train(**options)
        assert [(model.get_parameter(name) - old).abs().max() > 1e-3 for name, old in start.items()] == [
            True
        ] * 3
        return model

    model = trained()
    assert qt.verify.check_model(model)
    resumed = trained(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    close(resumed.encode(TEXTS), model.encode(TEXTS), 1e-4)
    loaded = load(tmp_path / "checkpoint-4")
    assert manifolds(loaded) == manifolds(model)
    close(loaded.encode(TEXTS), resumed.encode(TEXTS))
    qt.nn.release(model).save_pretrained(str(tmp_path / "released"), create_model_card=False)
    close(load_stock(tmp_path / "released").encode(TEXTS), model.encode(TEXTS))


def test_a_head_without_the_bias_that_its_dense_was_built_with_still_loads(folder, tmp_path):
    from sentence_transformers.sentence_transformer.modules import Dense

    model = load(folder).append(Dense(8, 4))
    model[-1].linear = qt.nn.StiefelLinear(8, 4)
    model.save_pretrained(str(tmp_path), create_model_card=False)
    close(load(tmp_path).encode(TEXTS), model.encode(TEXTS))


def test_a_map_that_a_16_bit_model_would_round_is_named(folder):
    model = load(folder)
    learner = qt.MetricLearner(3, max_iterations=0).fit(model.encode(TEXTS), LABELS)
    with pytest.warns(UserWarning, match="computes in bfloat16"):
        learner.append_to(model.bfloat16())


@pytest.mark.parametrize(("normalize", "truncated"), [(True, None), (False, 6)])
def test_a_learner_is_appended_as_stock_modules(normalize, truncated, folder, tmp_path):
    model = load(folder, truncate_dim=truncated)
    features = model.encode(TEXTS)
    learner = qt.MetricLearner(3, normalize=normalize, max_iterations=0).fit(features, LABELS)
    learner.append_to(model).save_pretrained(str(tmp_path), create_model_card=False)
    loaded = load_stock(tmp_path)
    close(loaded.encode(TEXTS), learner.transform(features), 1e-4)
    assert loaded.similarity_fn_name == ("cosine" if normalize else "euclidean")
    with pytest.raises(ValueError, match="have 3 numbers"):
        learner.append_to(model)


@pytest.mark.usefixtures("features")
def test_a_text_run_is_exported_as_a_folder(folder, tmp_path):
    from click.testing import CliRunner

    from quotorch.cli import main

    rows = "".join(f"{text},{label}\n" for text, label in zip(TEXTS, LABELS, strict=True))
    (tmp_path / "texts.csv").write_text("message,label\n" + rows)
    qt.train("texts.csv", "run", text_column="message", text_model=folder, dim=3, head="stiefel", epochs=2)
    written = tmp_path / json.loads(CliRunner().invoke(main, ["export", "run", "--json"]).stdout)["out"]
    close(load_stock(written).encode(TEXTS), qt.load("run").embed(TEXTS), 1e-4)
    assert "exists already" in CliRunner().invoke(main, ["export", "run", "--out", "run"]).stderr
