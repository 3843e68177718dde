"""Scoring a trained model on labelled data, beside the features that it started from."""

import contextlib
import dataclasses
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quotorch import evaluation
from quotorch._util.checks import check_count
from quotorch._util.errors import UserError
from quotorch._util.files import check_replaceable
from quotorch._util.magnitudes import unit_length
from quotorch._util.progress import Bar
from quotorch.data import Samples
from quotorch.data.groups import in_groups
from quotorch.data.notes import in_role
from quotorch.evaluation._gain import gain_interval
from quotorch.evaluation._retrieval import QueryScores
from quotorch.runs.scores import Scores, as_stored, few_shot_scores
from quotorch.search.items import Items
from quotorch.search.loaded_run import Data, Embedded, LoadedRun, Location
from quotorch.search.query_gallery import QueryGallery

_NOTICEABLE = 0.001  # the smallest difference that the tables show


def evaluate(
    run: Location,
    queries: Data,
    *,
    gallery: Data | None = None,
    ks: Iterable[int] = (1, 2, 4, 8),
    clustering: bool = True,
    report: Location | None = None,
    split: str = "test",
    labels: Location | None = None,
    gallery_labels: Location | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score a run's searches on labelled data, as `quotorch evaluate` does.

    Args:
        run: The folder that `train` wrote.
        queries: Whatever the commands read, or `(X, y)` or `(X, y, ids)` in memory. A table with the columns
            `is_query` and `is_gallery` holds its own gallery.
        gallery: The data that the queries search, or an index of it. By default they search each other.
        ks: The values of K for Recall@K.
        clustering: Whether to score k-means on the queries too, which is slow with many classes.
        report: An `.html` file to write the scores and some mistakes into.
        split: Which part of divided queries to read: `"train"`, `"test"` or `"all"`.
        labels: The file of labels for queries in an `.npy`.
        gallery_labels: The file of labels for a gallery in an `.npy`.
        **options: Where to compute, and a table's columns, as for `Index`.

    Returns:
        What `quotorch evaluate --json` prints.
    """
    ks = list(ks)
    for k in ks:
        check_count("each of ks", k)
    loaded = LoadedRun(run, options)
    page = None if report is None else _page_path(report)
    asked, known = _read(loaded, queries, gallery, split, labels, gallery_labels)
    task = QueryGallery.of(
        asked.items, None if known is None else known.items, by_file=loaded.model.backbone is not None
    )
    spaces = [(asked.items.vectors, None if known is None else known.items.vectors)]
    raw = _untrained(loaded, asked, known)
    if raw is not None:
        spaces.append((unit_length(raw[0]), None if raw[1] is None else unit_length(raw[1])))
    scored, tables = [], []
    with Bar(
        total=len(spaces) * (1 + clustering), desc="scoring", disable=not loaded.machine.progress, delay=1
    ) as bar:
        for space in spaces:
            scored.append(task.score(*space, max(ks, default=1)))
            tables.append(as_stored(scored[-1].averaged(ks)))
            bar.update()
            if clustering:
                tables[-1] |= dataclasses.asdict(evaluation.clustering(space[0], asked.items.labels))
                bar.update()
    result = tables[0] | task.counts() | {"untrained": None, "gain": None}
    if raw is not None:
        result |= {"untrained": tables[1], "gain": _gain(*scored, fixed_gallery=known is not None)}
        result |= _unscaled(task, raw, tables[1]["map_at_r"])
    result |= {"worst_classes": task.worst_classes(*scored), "confusions": task.confusions()}
    if page is not None:
        from quotorch.search.pages import write_evaluation

        write_evaluation(page, loaded, result, task)
    return result


def evaluate_episodes(
    run: Location, data: Data, given: dict[str, int], split: str, labels: Location | None, **options: Any
) -> Scores:
    """The accuracy on few-shot episodes. `given` holds some of ways, shots, queries and episodes."""
    loaded = LoadedRun(run, options)
    read = _read_queries(loaded, data, split, labels, may_lack_ids=False)
    loaded.check_columns_were_used()
    asked = loaded.embed(read)
    _warn_if_trained_on(loaded, asked.samples)
    sizes, shots = torch.tensor(list(Counter(asked.items.labels).values())), given.get("shots", 1)
    usual = {"ways": 5, "shots": shots, "queries": max(1, min(5, int(sizes.min()) - shots)), "episodes": 2000}
    vectors, classes = asked.items.vectors.to(loaded.machine.device), asked.items.labels
    scores = few_shot_scores(vectors, classes, loaded.model.comparer, **usual | given)
    raw = _untrained(loaded, asked, None)
    untrained = raw and few_shot_scores(unit_length(raw[0]), classes, **usual | given)
    return scores | {"samples": len(classes), "classes": len(sizes), "untrained": untrained}


def _read(
    loaded: LoadedRun,
    queries: Data,
    gallery: Data | None,
    split: str,
    labels: Location | None,
    gallery_labels: Location | None,
) -> tuple[Embedded, Embedded | None]:
    if gallery is None and gallery_labels is not None:
        raise UserError("--gallery-labels needs --gallery")
    asked = _read_queries(loaded, queries, split, labels, may_lack_ids=gallery is not None)
    known = None
    if gallery is not None:
        known = loaded.read(gallery, labelled=True, labels=gallery_labels, may_lack_ids=True)
        loaded.check_labels_agree(known.labels, asked.labels)
    elif isinstance(asked, Samples) and {"isquery", "isgallery"} & set(asked.notes):
        known, gallery = asked, queries
    loaded.check_columns_were_used()
    if isinstance(asked, Samples):
        _warn_if_trained_on(loaded, asked)
        asked = in_role(asked, "query", queries)
    if isinstance(known, Samples):
        known = in_role(known, "gallery", gallery)
    return loaded.embed(asked), None if known is None else loaded.embed(known)


def _read_queries(
    loaded: LoadedRun, data: Data, split: str, labels: Location | None, *, may_lack_ids: bool
) -> Samples | Items:
    part = "test if divided" if split == "test" else split
    return loaded.read(data, labelled=True, split=part, labels=labels, may_lack_ids=may_lack_ids)


def _warn_if_trained_on(loaded: LoadedRun, samples: Samples | None) -> None:
    if samples is None:
        return
    description = loaded.description
    readings = [samples, dataclasses.replace(samples, groups=None)]
    if description.settings.get("grouped"):
        with contextlib.suppress(UserError):
            readings.append(in_groups(samples))
    if description.data_fingerprint in {one.paired().fingerprint() for one in readings}:
        warnings.warn("this is the data that the run was trained on, so the scores flatter it", stacklevel=1)


def _untrained(
    loaded: LoadedRun, asked: Embedded, known: Embedded | None
) -> tuple[Tensor, Tensor | None] | None:
    reason = "an index holds none: give the data itself"
    try:
        if asked.samples is not None and (known is None or known.samples is not None):
            features = loaded.untrained_features(asked)
            assert features is not None
            return features, None if known is None else loaded.untrained_features(known)
    except UserError as error:
        reason = str(error)
    warnings.warn(f"the untrained features are not scored, as {reason}", stacklevel=1)
    return None


def _gain(trained: QueryScores, untrained: QueryScores, *, fixed_gallery: bool) -> dict[str, list[float]]:
    gains = {
        "map_at_r": trained.average_precision - untrained.average_precision,
        "recall_at_1": (trained.first_hit == 1).double() - (untrained.first_hit == 1).double(),
    }
    return {
        name: list(gain_interval(each, trained.codes, new_classes=False, fixed_gallery=fixed_gallery))
        for name, each in gains.items()
    }


def _unscaled(task: QueryGallery, raw: tuple[Tensor, Tensor | None], scaled: float) -> dict[str, float]:
    """The untrained features' MAP@R as they are, if scaling them to length one made it worse."""
    lengths = raw[0].norm(dim=1)
    if float(lengths.max()) < 1.01 * float(lengths.min()):
        return {}
    unscaled = float(task.score(*raw, 1).average_precision.mean())
    return {"unscaled_map_at_r": unscaled} if unscaled > scaled + _NOTICEABLE else {}


def _page_path(report: Location) -> Path:
    path = Path(report).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UserError(f"--report is {path}: give a file whose name ends in .html")
    check_replaceable(path, "quotorch evaluation</title>", "evaluation")
    return path
