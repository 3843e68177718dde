"""One self-contained HTML page about a run."""

import base64
import io
from typing import Any

import torch
from matplotlib import colormaps, colors
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from quotorch.data import Samples
from quotorch.runs.formats import Summary
from quotorch.runs.pages import card, render, spread
from quotorch.runs.scores import score_rows
from quotorch.runs.summary import named_scores, verdict, what_was_scored

_QUERIES, _NEIGHBOURS = 10, 6
_MAP_CLASSES, _MAP_POINTS = 20, 1000


def render_report(
    name: str,
    summary: Summary,
    settings: dict[str, Any],
    held: Samples,
    embeddings: Tensor,
    class_weights: Tensor | None,
) -> str:
    """`held` are the samples that were scored, and `embeddings` are theirs."""
    tsne, legend = _tsne(embeddings, held.labels)
    return render(
        "runs/report.html",
        name=name,
        scored=what_was_scored(summary),
        table=score_rows(named_scores(summary)),
        verdict=verdict(summary),
        curves=_curves(summary) if summary.chosen is None else _trials(summary),
        chosen=summary.chosen,
        tsne=tsne,
        legend=legend,
        searches=_searches(embeddings, held),
        weights=_weights(class_weights),
        settings=settings,
    )


def _curves(summary: Summary) -> str:
    history, key = summary.history, summary.criterion
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    loss, score = figure.subplots(1, 2)
    loss.plot(range(1, len(history)), [entry["loss"] for entry in history[1:]], marker=".")
    score.plot([100 * entry[key] for entry in history], marker=".", label="trained")
    for scores, label, style in [
        (summary.scores["untrained"], "untrained features", "--"),
        (summary.scores["pca"], "PCA", ":"),
    ]:
        score.axhline(100 * scores[key], color="grey", linestyle=style, label=label)
    score.plot(summary.best_epoch, 100 * summary.scores["trained"][key], "o", label="kept")
    figure.legend(loc="outside lower right", ncols=4, frameon=False)
    titles = ("training loss", "few-shot accuracy, %" if key == "accuracy" else "MAP@R, %")
    for axes, title in zip((loss, score), titles, strict=True):
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _png(figure)


def _trials(summary: Summary) -> str | None:
    if not summary.trials or summary.chosen is None:
        return None
    figure = Figure(figsize=(6.4, 4.4), layout="constrained")
    axes = figure.subplots()
    first = [one for one in summary.trials if one["rows"] == summary.trials[0]["rows"]]
    kinds = [
        ("closed form", ".", [one for one in first if one["pull"] is None]),
        ("refined by the solver", "+", [one for one in first if one["pull"] is not None]),
        ("tried again on more data", "x", summary.trials[len(first) :]),
        ("chosen", "o", [one for one in summary.trials if one.items() >= summary.chosen.items()]),
    ]
    for label, marker, trials in kinds:
        if trials:
            points = ([100 * one[key] for one in trials] for key in ("map_at_r", "recall_at_1"))
            axes.plot(
                *points,
                marker,
                label=label,
                markersize=11 if label == "chosen" else 7,
                fillstyle="none" if label == "chosen" else "full",
            )
    axes.set(xlabel="MAP@R, %", ylabel="R@1, %")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return _png(figure)


def _tsne(embeddings: Tensor, labels: list[str]) -> tuple[str | None, dict[str, str]]:
    """The picture and each class's colour. The page shows the names, as the plot's font lacks letters."""
    from sklearn.manifold import TSNE

    classes = sorted(set(labels))
    shown = [classes[index] for index in spread(len(classes), _MAP_CLASSES)]
    palette = [colors.to_hex(colormaps["tab20"](2 * index % 20 + index // 10)) for index in range(len(shown))]
    legend = dict(zip(shown, palette, strict=True))
    rows = [row for row, label in enumerate(labels) if label in legend]
    rows = [rows[index] for index in spread(len(rows), _MAP_POINTS)]
    if len(embeddings[rows].unique(dim=0)) < 3:
        return None, {}
    tsne = TSNE(perplexity=min(30, (len(rows) - 1) / 3), max_iter=500, random_state=0)
    figure = Figure(figsize=(6.4, 5.6), layout="constrained")
    axes = figure.subplots()
    points = tsne.fit_transform(embeddings[rows].numpy())
    axes.scatter(points[:, 0], points[:, 1], c=[legend[labels[row]] for row in rows], s=18, linewidths=0)
    axes.set(xticks=[], yticks=[])
    return _png(figure), legend


def _searches(embeddings: Tensor, held: Samples) -> list[list[dict[str, Any]]]:
    """Evenly spread queries, each followed by its neighbours."""
    names, labels = held.names, held.labels
    queries = spread(len(names), _QUERIES)
    distances = torch.cdist(embeddings[queries].double(), embeddings.double())
    found = distances.topk(min(_NEIGHBOURS + 1, len(names)), largest=False).indices.tolist()

    def shown(row: int, query: int) -> dict[str, Any]:
        kind = "query" if row == query else "hit" if labels[row] == labels[query] else "miss"
        return card(kind, names[row], labels[row], is_image=held.kind == "images")

    return [
        [shown(row, query) for row in [query, *[row for row in rows if row != query][:_NEIGHBOURS]]]
        for query, rows in zip(queries, found, strict=True)
    ]


def _weights(omega: Tensor | None) -> dict[str, Any] | None:
    if omega is None:
        return None
    figure = Figure(figsize=(6.4, 5.4), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(
        axes.imshow(omega.masked_fill(torch.eye(len(omega), dtype=torch.bool), torch.nan).numpy()), label="ω"
    )
    axes.set(xlabel="the other class", ylabel="the query's class")
    return {"image": _png(figure), "classes": len(omega)}


def _png(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
