"""Scoring a trained model on labelled data, beside the features that it started from."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quotorch import evaluation
from quotorch._torch.default_device import cpu_by_default
from quotorch._util.checks import check_count
from quotorch._util.errors import UserError
from quotorch._util.files import check_replaceable
from quotorch._util.magnitudes import unit_length
from quotorch._util.progress import Bar
from quotorch.data import Samples
from quotorch.data.notes import in_role
from quotorch.evaluation._gain import gain_interval
from quotorch.evaluation._retrieval import QueryScores, as_they_are, baseline
from quotorch.runs.scores import Scores, as_stored, few_shot_scores
from quotorch.search.items import Items
from quotorch.search.loaded_run import Data, Embedded, LoadedRun, Location
from quotorch.search.query_gallery import QueryGallery

_MOST_TRAINED_ON = 0.1  # of the queries. With more, the scores say little of new data.


@cpu_by_default()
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

    With a gallery, the gain's interval covers other queries against that same gallery. Without one it is
    twice as wide, as the queries search each other. A fine-tuned run is compared with the backbone that it
    began with, which may have to be downloaded. An item in both sets never finds itself. It is known by its
    label and embedding, with its id or its image file, or without those if most queries are such items.

    Args:
        run: The folder that `train` wrote.
        queries: Whatever the commands read, or `(X, y)` or `(X, y, ids)` in memory. A table with the columns
            `is_query` and `is_gallery` holds its own gallery, as in open-metric-learning, whose boxes and
            sequences are ignored.
        gallery: The data that the queries search, or an index of it. By default they search each other.
        ks: The values of K for Recall@K.
        clustering: Whether to score k-means on the queries too, which is slow with many classes.
        report: An `.html` file to write the scores and some mistakes into.
        split: Which part of divided queries to read: `"train"`, `"test"` or `"all"`.
        labels: The file of labels for queries in an `.npy`.
        gallery_labels: The file of labels for a gallery in an `.npy`.
        **options: Where to compute, and a table's columns, as for `Index`. With `group_column`, by
            default the run's, a query never finds its own group.

    Returns:
        What `quotorch evaluate --json` prints.
    """
    ks = list(ks)
    for k in ks:
        check_count("each of ks", k)
    loaded = LoadedRun(run, options)
    page = None if report is None else _page_path(report)
    asked, known = _read(loaded, queries, gallery, split, labels, gallery_labels)
    seen = _trained_on(loaded, asked.samples)
    groups = _groups(asked, known or asked)
    if (column := loaded.description.settings.get("group_column")) and not any(groups):
        message = (
            f"the data has no column {column!r}, so the scores count what a query finds of its own group"
        )
        warnings.warn(message, stacklevel=1)
    task = QueryGallery.of(
        asked.items,
        None if known is None else known.items,
        groups,
        by_file=loaded.model.backbone is not None,
        rounding=loaded.rounding,
    )
    raw, largest_k = _untrained(loaded, asked, known), max(ks, default=1)
    with Bar(
        total=1 + (raw is not None), desc="scoring", disable=not loaded.machine.progress, delay=1
    ) as bar:

        def table_of(scores: QueryScores, queries: Tensor) -> Scores:
            clusters = (
                dataclasses.asdict(evaluation.clustering(queries, asked.items.labels)) if clustering else {}
            )
            bar.update()
            return as_stored(scores.averaged(ks)) | clusters

        trained = task.score(asked.items.vectors, None if known is None else known.items.vectors, largest_k)
        result = table_of(trained, asked.items.vectors) | task.counts() | {"untrained": None, "gain": None}
        result["trained_on"] = None if seen is None else int(seen.sum())
        untrained = None
        if raw is not None:
            features, references = raw
            scale, untrained = baseline(
                lambda scale: task.score(
                    scale(features), None if references is None else scale(references), largest_k
                )
            )
            result["untrained"] = before = table_of(untrained, scale(features))
            result["gain"] = _gain(task, trained, untrained, seen)
            if scale is as_they_are:
                result["unscaled_map_at_r"] = before["map_at_r"]
    result |= {"worst_classes": task.worst_classes(trained, untrained), "confusions": task.confusions()}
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
    seen = _trained_on(loaded, asked.samples)
    sizes, shots = torch.tensor(list(Counter(asked.items.labels).values())), given.get("shots", 1)
    usual = {"ways": 5, "shots": shots, "queries": max(1, min(5, int(sizes.min()) - shots)), "episodes": 2000}
    vectors, classes = asked.items.vectors.to(loaded.machine.device), asked.items.labels
    scores = few_shot_scores(vectors, classes, loaded.model.comparer, **usual | given)
    raw = _untrained(loaded, asked, None)
    untrained = raw and max(
        (few_shot_scores(one, classes, **usual | given) for one in (unit_length(raw[0]), raw[0])),
        key=lambda scores: scores["accuracy"],
    )
    counts = {
        "samples": len(classes),
        "classes": len(sizes),
        "trained_on": None if seen is None else int(seen.sum()),
    }
    return scores | counts | {"untrained": untrained}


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
        asked = in_role(asked, "query", queries)
    if isinstance(known, Samples):
        known = in_role(known, "gallery", gallery)
    return loaded.embed(asked), None if known is None else loaded.embed(known)


def _read_queries(
    loaded: LoadedRun, data: Data, split: str, labels: Location | None, *, may_lack_ids: bool
) -> Samples | Items:
    part = "test if divided" if split == "test" else split
    return loaded.read(data, labelled=True, split=part, labels=labels, may_lack_ids=may_lack_ids)


def _groups(*sets: Embedded) -> list[list[str] | None]:
    """Those of the queries and of the gallery. Groups on one side alone would keep nothing apart."""
    for one in sets:
        if one.samples is not None:
            one.samples.group_numbers()  # refuses a blank
    groups = [one.samples.notes.get("group") if one.samples else None for one in sets]
    if any(groups) and not all(groups):
        has, lacks = ("the queries", "the gallery") if groups[0] else ("the gallery", "the queries")
        raise UserError(
            f"there are groups in {has} and none in {lacks}, so a query could find its own group: give both "
            "as data with that column, which an index doesn't keep, or drop the column"
        )
    return groups


def _trained_on(loaded: LoadedRun, samples: Samples | None) -> Tensor | None:
    """Which samples the model was trained on, if that can be told. It warns of many."""
    if samples is None:
        return None
    digests, description = loaded.run.training_digests(), loaded.description
    if digests is not None:
        seen = torch.isin(samples.digests(), digests)
    else:  # a run that stored none knows its data only as a whole
        readings = [samples, dataclasses.replace(samples, groups=None)]
        if description.data_fingerprint not in {one.paired().fingerprint() for one in readings}:
            return None
        seen = torch.ones(len(samples), dtype=torch.bool)
    if seen.sum() > _MOST_TRAINED_ON * len(seen):
        warnings.warn(
            f"{int(seen.sum()):,} of the {len(seen):,} samples are data that the run was trained on, so the "
            "scores flatter it",
            stacklevel=1,
        )
    return seen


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


def _gain(
    task: QueryGallery, trained: QueryScores, untrained: QueryScores, seen: Tensor | None
) -> dict[str, list[float] | None]:
    """The intervals, from the queries that the model has not `seen`. None if it has seen many."""
    gains = {
        "map_at_r": trained.average_precision - untrained.average_precision,
        "recall_at_1": (trained.first_hit == 1).double() - (untrained.first_hit == 1).double(),
    }
    new = torch.ones_like(trained.rows, dtype=torch.bool) if seen is None else ~seen[trained.rows]
    if (~new).sum() > _MOST_TRAINED_ON * len(new):
        return dict.fromkeys(gains)
    numbers = task.apart[0][trained.rows]
    units = torch.where(numbers < 0, -1 - trained.rows, numbers)[new]  # a group is one observation
    fixed_gallery = task.gallery is not task.queries
    return {
        name: list(gain_interval(each[new], units, fixed_gallery=fixed_gallery))
        for name, each in gains.items()
    }


def _page_path(report: Location) -> Path:
    path = Path(report).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UserError(f"--report is {path}: give a file whose name ends in .html")
    check_replaceable(path, "quotorch evaluation</title>", "evaluation")
    return path
