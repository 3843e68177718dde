"""The files that `evaluate` and `audit` write."""

import csv
import io
from pathlib import Path
from typing import Any

from quotorch._util.files import write_bytes
from quotorch.runs.pages import card, render
from quotorch.runs.scores import score_rows
from quotorch.search import summary
from quotorch.search.loaded_run import LoadedRun
from quotorch.search.query_gallery import QueryGallery

MOST_SHOWN = 100  # findings of each kind
_COLUMNS = ("kind", "id", "path", "label", "split", "suggested_label", "confidence")
_OTHER_COLUMNS = ("id", "path", "label", "split")
AUDIT_HEADER = ",".join([*_COLUMNS, *(f"other_{name}" for name in _OTHER_COLUMNS), "distance"]) + "\r\n"


def write_evaluation(path: Path, loaded: LoadedRun, result: dict[str, Any], task: QueryGallery) -> None:
    is_image, (distances, rows) = loaded.model.backbone is not None, task.found
    firsts = {tuple(task.classes[code] for code in pair): row for row, pair in reversed(task.mistakes())}

    def search_of(query: int) -> list[dict[str, Any]]:
        asked = task.queries.described(query)
        cards = [card("query", _name(asked, loaded), asked["label"], is_image=is_image)]
        for one in map(task.gallery.described, rows[query][distances[query].isfinite()].tolist()):
            kind = "hit" if one["label"] == asked["label"] else "miss"
            cards.append(card(kind, _name(one, loaded), one["label"], is_image=is_image))
        return cards

    page = render(
        "search/evaluation.html",
        name=loaded.name,
        scored=summary.what_was_evaluated(result),
        verdict=summary.about_the_gain(result),
        table=score_rows(summary.named_scores("the model", result)),
        worst=summary.worst_classes(result),
        confusions=summary.confusions(result),
        searches=[search_of(firsts[tuple(one["labels"])]) for one in result["confusions"]],
    )
    write_bytes(path, page.encode(errors="replace"))


def write_audit(table: Path, page: Path, loaded: LoadedRun, result: dict[str, Any]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    for one in result["findings"]:
        other = one["others"][0]
        cells = [
            *(one[name] for name in _COLUMNS),
            *(other[name] for name in _OTHER_COLUMNS),
            other["distance"],
        ]
        writer.writerow(map(_cell, cells))
    write_bytes(table, (AUDIT_HEADER + text.getvalue()).encode("utf-8-sig", errors="replace"))
    sections = {kind: [one for one in result["findings"] if one["kind"] == kind] for kind in summary.KINDS}
    html = render(
        "search/audit.html",
        name=loaded.name,
        counts=summary.audit_counts(result),
        table=table.name,
        sections=[
            {
                "kind": kind,
                "title": summary.KINDS[kind],
                "count": len(found),
                "rows": [_cards(one, loaded) for one in found[:MOST_SHOWN]],
            }
            for kind, found in sections.items()
            if found
        ],
    )
    write_bytes(page, html.encode(errors="replace"))


def _cards(finding: dict[str, Any], loaded: LoadedRun) -> list[dict[str, Any]]:
    def shown(item: dict[str, Any], kind: str) -> dict[str, Any]:
        title = f"id {item['id']}" + (f", in {item['split']}" if item["split"] else "")
        return card(
            kind, item["path"], item["label"], is_image=loaded.model.backbone is not None, title=title
        )

    first = shown(finding, "miss")
    if finding["kind"] == "wrong_label":
        first["label"] += f" → {finding['suggested_label']}? ({finding['confidence']:.0%})"
    return [first, *(shown(one, "query") for one in finding["others"])]


def _name(item: dict[str, str], loaded: LoadedRun) -> str:
    return item["path"] if loaded.model.backbone or loaded.model.text else f"id {item['id']}"


def _cell(value: str | float | None) -> str:
    """A spreadsheet runs a cell that begins as a formula does, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return "" if value is None else f"{value:.4f}"
    return (
        f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in ("\t", "\r") else value
    )
