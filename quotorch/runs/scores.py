"""Scores as they are stored and printed."""

from typing import Any

from torch import Tensor

from quotorch import evaluation
from quotorch._util.errors import UserError
from quotorch._util.table import format_table

Scores = dict[str, Any]


def retrieval_scores(embeddings: Tensor, labels: Any, ks: tuple[int, ...] = (1, 2, 4, 8)) -> Scores:
    try:
        return as_stored(evaluation.retrieval(embeddings, labels, ks=ks))
    except ValueError as error:
        raise UserError(str(error)) from error


def as_stored(scores: evaluation.RetrievalScores) -> Scores:
    recall = {str(k): value for k, value in scores.recall.items()}
    return {"recall": recall, "map_at_r": scores.map_at_r, "r_precision": scores.r_precision}


def few_shot_scores(embeddings: Tensor, labels: Any, comparer: Any = None, **episode: int) -> Scores:
    """Episodes are classified by the comparer's learned distance if it has one, and else by class means."""
    learned = comparer is not None and any(True for _ in comparer.parameters())
    try:
        scores = evaluation.few_shot(
            embeddings, labels, distance=comparer.pairwise if learned else None, **episode
        )
    except ValueError as error:
        raise UserError(str(error)) from error
    return {"accuracy": scores.accuracy, "half_width": scores.half_width, **episode}


def columns(scores: Scores) -> dict[str, str]:
    cells = {f"R@{k}": value for k, value in scores.get("recall", {}).items()}
    titles = {"map_at_r": "MAP@R", "r_precision": "R-precision", "nmi": "NMI", "f1": "F1"}
    cells |= {title: scores[key] for key, title in titles.items() if key in scores}
    shown = {title: f"{100 * value:.1f}" for title, value in cells.items()}
    if "accuracy" in scores:
        title = f"{scores['ways']}-way {scores['shots']}-shot"
        shown[title] = f"{100 * scores['accuracy']:.1f} ± {100 * scores['half_width']:.1f}"
    return shown


def score_rows(named: dict[str, Scores]) -> list[list[str]]:
    cells = {name: columns(scores) for name, scores in named.items()}
    titles = list(next(iter(cells.values())))
    return [["in %", *titles], *([name, *row.values()] for name, row in cells.items())]


def score_table(named: dict[str, Scores]) -> str:
    rows = score_rows(named)
    return format_table(rows, align="<" + ">" * (len(rows[0]) - 1))
