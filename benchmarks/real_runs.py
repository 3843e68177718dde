"""`quotorch train` on real data: the figures of the page on training.

DATA holds cub100, stl10 and omniglot, each as train and test folders of class folders, and
banking77, with train and test as .csv and as .npz files.
"""

import csv
import tempfile
from pathlib import Path

import click
from torch.nn.functional import normalize

import quotorch as qt
from quotorch._torch.machine import choose_machine
from quotorch.data import read_samples
from quotorch.models.features import features_of
from quotorch.search.embedding import embed_features, features_for

RESNET = {"backbone": "resnet18.a1_in1k"}
BATCHES = {"method": "batch"}
# Every nth class, and how many images of each.
PARTS = {"cub100": (1, None), "stl10": (1, 100), "omniglot": (12, None)}


def _part(data, name, split, scratch):
    samples, (step, most) = read_samples(data / name / split), PARTS[name]
    by_class = {}
    for path, label in zip(samples.names, samples.labels, strict=True):
        by_class.setdefault(label, []).append((Path(path).resolve(), label))
    table = scratch / f"{name}-{split}.csv"
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(row for rows in list(by_class.values())[::step] for row in rows[:most])
    return table


def _cell(recall, map_at_r):
    return f"{100 * recall:.1f} / {100 * map_at_r:.1f}"


def _on_test_data(data, name):
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        qt.train(_part(data, name, "train", scratch), scratch / "run", progress=False, **RESNET, **BATCHES)
        model, test = qt.load(scratch / "run"), read_samples(_part(data, name, "test", scratch))
    features = features_of(model.backbone, test.names, choose_machine("cpu", progress=False))
    scores = [qt.evaluation.retrieval(x, test.labels) for x in (normalize(features), model.head(features))]
    cells = " | ".join(_cell(one.recall[1], one.map_at_r) for one in scores)
    print(
        f"| {name} | {len(test):,} | {model.backbone.preprocessing.mirror} | {cells} |",
        flush=True,
    )


def _by_default(data, parts, **settings):
    with tempfile.TemporaryDirectory() as run:
        summary = qt.train(data / parts.format("train"), run, progress=False, **settings)
        model, test = qt.load(run), read_samples(data / parts.format("test"))
    machine = choose_machine("cpu", progress=False)
    features = features_for(model, test, machine, cached=True)
    scores = qt.evaluation.retrieval(embed_features(model, features, machine), test.labels)
    low, high = (100 * end for end in summary["gain"]["map_at_r"])
    cells = [parts, settings, f"{low:+.1f} to {high:+.1f}", _cell(scores.recall[1], scores.map_at_r)]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


@click.command()
@click.argument("table", type=click.Choice(["defaults", "batches", "backbones"]))
@click.argument("data", type=click.Path(exists=True, path_type=Path))
def main(table, data):
    """Print R@1 / MAP@R of the untrained features and of the trained model."""
    if table == "defaults":
        _by_default(data, "banking77/{}.npz", dim=32)
        for unseen_classes in (True, False):
            _by_default(data, "cub100/{}", unseen_classes=unseen_classes, **RESNET)
        _by_default(data, "banking77/{}.csv", dim=32)
    elif table == "batches":
        for name in PARTS:
            _on_test_data(data, name)
    else:  # a default is at stake, so the test data stays out of it
        for backbone in ("dinov2-small", "resnet18.a1_in1k"):
            with tempfile.TemporaryDirectory() as run:
                scores = qt.train(
                    data / "cub100/train", run, backbone=backbone, mirror=False, progress=False, **BATCHES
                )["scores"]
            cells = (
                _cell(scores[key]["recall"]["1"], scores[key]["map_at_r"]) for key in ("untrained", "trained")
            )
            print(f"| {backbone} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
