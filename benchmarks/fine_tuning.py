"""Fine-tune a sentence model on banking77 under its own trainer, with and without constraints.

DATA is a folder with train.csv and test.csv. Each arm keeps its checkpoints and its result under OUT.
"""

import csv
import json
import random
from collections import defaultdict
from pathlib import Path

import click
import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Dense
from transformers import TrainerCallback

import quotorch as qt
from benchmarks.timing import median_seconds

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ARMS = ["plain", "stiefel-head", "quotient-head", "stiefel-attention", "rotated-attention"]
# These were fixed before any run, and are the same for every arm.
STEPS, PAIRS, RATE, DECAY, WIDTH = 100, 16, 1e-4, 0.01, 64
OURS = (qt.optim.RiemannianAdam, {"lr": RATE, "decoupled_weight_decay": True, "fused": True})


def build(arm):
    """Every arm starts with the same random orthonormal head."""
    model = SentenceTransformer(MODEL, device="cpu")
    torch.manual_seed(0)
    start = qt.manifolds.Stiefel().random(384, WIDTH).T.detach().as_subclass(torch.Tensor).contiguous()
    head = Dense(384, WIDTH, bias=False, activation_function=torch.nn.Identity(), init_weight=start)
    model.append(head)
    if arm != "plain":
        manifold = qt.manifolds.Quotient() if arm == "quotient-head" else qt.manifolds.Stiefel()
        qt.nn.constrain(head.linear, manifold)
    for name in ("*.query.weight", "*.key.weight"):
        if arm == "stiefel-attention":
            qt.nn.constrain(model, qt.manifolds.Stiefel(), name=name, blocks=12)
        elif arm == "rotated-attention":
            qt.nn.rotate(model, name=name, blocks=12)
    return model


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row["category"] for row in rows]


def pairs(data):
    """Two texts of one class in each row."""
    texts, labels = read(data / "train.csv")
    classes, draw = defaultdict(list), random.Random(0)
    for text, label in zip(texts, labels, strict=True):
        classes[label].append(text)
    rows = [draw.sample(classes[label], 2) for label in draw.choices(sorted(classes), k=STEPS * PAIRS)]
    return Dataset.from_dict({"anchor": [row[0] for row in rows], "positive": [row[1] for row in rows]})


def scores(model, data):
    texts, labels = read(data / "test.csv")
    embeddings = model.encode(texts, convert_to_tensor=True, normalize_embeddings=True)
    found = qt.evaluation.retrieval(
        embeddings, torch.tensor([sorted(set(labels)).index(one) for one in labels])
    )
    return {"recall_at_1": found.recall[1], "map_at_r": found.map_at_r}


class Interrupt(TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = True


def fit(arm, data, folder, *, interrupt=False, resume=False):
    model = build(arm)
    arguments = SentenceTransformerTrainingArguments(
        str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=PAIRS,
        learning_rate=RATE,
        weight_decay=DECAY,
        warmup_steps=STEPS // 10,
        save_steps=STEPS // 2,
        save_total_limit=1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    SentenceTransformerTrainer(
        model,
        arguments,
        pairs(data),
        loss=MultipleNegativesRankingLoss(model),
        optimizer_cls_and_kwargs=None if arm == "plain" else OURS,
        callbacks=[Interrupt()] if interrupt else [],
    ).train(resume_from_checkpoint=resume or None)
    return model


def constrained(model):
    return {name: weight for name, weight in model.named_parameters() if hasattr(weight, "manifold")}


def finish(folder, result):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "result.json").write_text(json.dumps(result))
    print(folder.name, json.dumps(result))


@click.group()
def main():
    pass


DATA = click.argument("data", type=click.Path(exists=True, path_type=Path))
OUT = click.argument("out", type=click.Path(path_type=Path))


@main.command()
@DATA
@OUT
def untrained(data, out):
    """Score the model before any training, with its new head."""
    finish(out / "untrained", {arm: scores(build(arm), data) for arm in ("plain", "stiefel-attention")})


@main.command()
@DATA
@OUT
@click.argument("arm", type=click.Choice(ARMS))
def train(data, out, arm):
    """Train and score one arm. Then save it, and load it with stock sentence-transformers."""
    model = fit(arm, data, out / arm)
    model.save_pretrained(str(out / arm / "final"), create_model_card=False)
    loaded, texts = (
        SentenceTransformer(str(out / arm / "final"), device="cpu"),
        read(data / "test.csv")[0][:64],
    )
    rows = qt.verify.check_model(model).checks
    result = scores(model, data) | {
        "drift": max(row.residual or 0 for row in rows),
        "moved": sorted(round(one.manifold.moved or 0, 3) for one in constrained(model).values()),
        "reloaded": float(abs(loaded.encode(texts) - model.encode(texts)).max()),
        "restored": [len(constrained(qt.nn.restore(loaded))), len(constrained(model))],
    }
    finish(out / arm, result)


@main.command()
@DATA
@OUT
@click.argument("arm", type=click.Choice(ARMS))
def resume(data, out, arm):
    """Stop an arm halfway, resume it in a new model, and compare its weights with the unbroken run's."""
    folder = out / f"{arm}-resumed"
    fit(arm, data, folder, interrupt=True)
    resumed = qt.nn.release(fit(arm, data, folder, resume=True)).state_dict()
    unbroken = SentenceTransformer(str(out / arm / "final"), device="cpu").state_dict()
    finish(
        folder,
        {"difference": max(float((resumed[name] - one).abs().max()) for name, one in unbroken.items())},
    )


@main.command()
@DATA
def time(data):
    """Time a whole step of each arm on one batch, in turns."""
    batch = pairs(data)[:PAIRS]

    def stepper(arm):
        model = build(arm).train()
        loss, features = (
            MultipleNegativesRankingLoss(model),
            [model.preprocess(one) for one in batch.values()],
        )
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        kind, options = (torch.optim.AdamW, {"lr": RATE, "fused": True}) if arm == "plain" else OURS
        optimizer = kind(trained, **options, weight_decay=DECAY)

        def step():
            optimizer.zero_grad()
            loss([dict(one) for one in features], None).backward()
            optimizer.step()

        return step

    times = median_seconds({arm: stepper(arm) for arm in ARMS}, rounds=5)
    for arm, seconds in times.items():
        print(f"{arm}: {seconds * 1e3:.0f} ms, {seconds / times['plain']:.2f}×")


if __name__ == "__main__":
    main()
