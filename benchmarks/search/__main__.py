"""The figures of the page on searching. DATA holds banking77 and cub100, as for `benchmarks.real_runs`.

unrelated.txt has 100 questions that are not about banking. A language model wrote them.
"""

from pathlib import Path

import click
import numpy as np
import torch
from torch.nn.functional import normalize

import quotorch as qt
from quotorch._torch.machine import choose_machine
from quotorch.data import read_samples
from quotorch.models.backbones import build_backbone
from quotorch.models.features import features_of
from quotorch.models.names import MINILM
from quotorch.models.text import TextEncoder

ACCEPT = 0.95


def _features(data, name, part):
    if name == "banking77":
        samples = read_samples(data / name / f"{part}.npz")
        return samples.features, np.array(samples.labels)
    samples, backbone = (
        read_samples(data / name / part),
        build_backbone("resnet18.a1_in1k", pretrained=True, size=224),
    )
    return features_of(backbone, samples.names, choose_machine("cpu")), np.array(samples.labels)


def _trained(runs, name, x, y):
    """A finished run is used again, so an interrupted benchmark goes on where it was."""
    qt.train((x, y), runs / name, resume=(runs / name).exists(), progress=False)
    return runs / name


def _percent(*shares):
    return " | ".join(f"{100 * float(np.mean(share)):.1f}" for share in shares)


def _classify_rows(title, run, gallery, known, strangers):
    index = qt.search.Index(run, gallery, progress=False)
    answers, everything = index.classify(known[0], accept=ACCEPT), index.classify(known[0], accept=1)
    labels = np.array([one["label"] for one in answers])
    refused = [one["label"] is None for one in index.classify(strangers, accept=ACCEPT)]
    right = np.array([one["label"] for one in everything]) == known[1]
    accepted, confidence = [label is not None for label in labels], [one["confidence"] for one in everything]
    print(f"| {title} | the run | {_percent(accepted, refused, labels == known[1], right, confidence)} |")
    # The raw features get the threshold that accepts exactly as many of these very queries.
    near, far = (torch.cdist(normalize(one), normalize(gallery[0])).min(1) for one in (known[0], strangers))
    threshold = near.values.quantile(float(np.mean(accepted)))
    right, accepted = gallery[1][near.indices] == known[1], (near.values <= threshold).numpy()
    shares = _percent(accepted, (far.values > threshold).numpy(), right & accepted, right)
    print(f"| | raw features | {shares} | |")


def classify(data, runs):
    print(
        "| strangers | by | accepted | strangers refused | right | right, refusing none | mean confidence |"
    )
    train, test = (_features(data, "banking77", part) for part in ("train", "test"))
    questions = (Path(__file__).parent / "unrelated.txt").read_text(encoding="utf-8").splitlines()
    unrelated = TextEncoder.named(MINILM).features(questions, torch.device("cpu"))
    _classify_rows("Banking77: unrelated", _trained(runs, "banking77", *train), train, test, unrelated)
    kept = np.random.default_rng(0).permutation(np.unique(train[1]))[15:]
    gallery, known = ([one[np.isin(part[1], kept)] for one in part] for part in (train, test))
    run, strangers = _trained(runs, "banking62", *gallery), test[0][~np.isin(test[1], kept)]
    _classify_rows("Banking77: 15 intents held out", run, tuple(gallery), known, strangers)
    x, y = _features(data, "cub100", "train")
    asked = np.random.default_rng(0).random(len(y)) < 0.25
    gallery, strangers = (x[~asked], y[~asked]), _features(data, "cub100", "test")[0]
    _classify_rows(
        "cub100: 50 other species",
        _trained(runs, "cub100", *gallery),
        gallery,
        (x[asked], y[asked]),
        strangers,
    )


def audit(data, runs):
    print("| data | wrong labels are | flagged | precision | recall | right suggestion |")
    for name in ("banking77", "cub100"):
        x, y = _features(data, name, "train")
        run = (
            runs / name if (runs / name).exists() else _trained(runs, name, x, y)
        )  # it only names the features
        classes, codes = np.unique(y, return_inverse=True)
        means = normalize(torch.stack([x[codes == code].mean(0) - x.mean(0) for code in range(len(classes))]))
        similar = (means @ means.T).topk(2).indices[:, 1].numpy()
        for kind in ("random", "the most similar class"):
            rows = []
            for seed in range(3):
                random = np.random.default_rng(seed)
                planted = random.permutation(len(y)) < round(0.05 * len(y))
                wrong = (codes + random.integers(1, len(classes), len(y))) % len(classes)
                given = classes[np.where(planted, wrong if kind == "random" else similar[codes], codes)]
                findings = qt.search.audit(run, (x, given), progress=False)["findings"]
                flagged = {
                    int(one["id"]): one["suggested_label"] for one in findings if one["kind"] == "wrong_label"
                }
                hits = [label == y[row] for row, label in flagged.items() if planted[row]]
                rows.append(
                    (len(flagged), len(hits) / len(flagged), len(hits) / planted.sum(), np.mean(hits))
                )
            count, *shares = np.mean(rows, 0)
            print(f"| {name} | {kind} | {count:.0f} | {_percent(*shares)} |", flush=True)


@click.command()
@click.argument("table", type=click.Choice(["classify", "audit"]))
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--runs", type=click.Path(path_type=Path), default="runs/search", help="Where the runs are kept."
)
def main(table, data, runs):
    (classify if table == "classify" else audit)(data, runs)


main()
