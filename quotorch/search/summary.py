"""What an evaluation and an audit found, in words and tables, for the terminal and the pages alike."""

from collections import Counter
from typing import Any

from quotorch.runs.scores import Scores

Table = list[list[str]]
KINDS = {
    "wrong_label": "Likely wrong labels",
    "conflicting_duplicate": "Duplicates with different labels",
    "leaked_duplicate": "Duplicates across train and test",
}


def what_was_evaluated(result: dict[str, Any]) -> str:
    if result.get("gallery") is None:
        return f"{result['samples']:,} samples of {result['classes']:,} classes"
    said = (
        f"{result['samples']:,} queries of {result['classes']:,} classes, against {result['gallery']:,} items"
    )
    lost = result["queries_without_class"]
    return said + (f". {lost:,} are not scored, as their class is not in the gallery" if lost else "")


def named_scores(name: str, result: dict[str, Any]) -> dict[str, Scores]:
    return {name: result} | ({"untrained features": result["untrained"]} if result["untrained"] else {})


def about_the_gain(result: dict[str, Any]) -> list[str]:
    if not result.get("gain"):
        return []
    if result["gain"]["map_at_r"] is None:
        return [
            f"No gain can be told, as the model was trained on {result['trained_on']:,} of these "
            f"{result['samples']:,} samples. Give data that it has not seen."
        ]
    (low, high), (least, most) = (
        [100 * end for end in result["gain"][key]] for key in ("map_at_r", "recall_at_1")
    )
    verdict = "beats" if low > 0 else "is worse than" if high < 0 else "doesn't clearly differ from"
    return [
        f"In MAP@R the model {verdict} its untrained features. With 95 % confidence, it gains {low:+.1f} to "
        f"{high:+.1f} points of MAP@R, and {least:+.1f} to {most:+.1f} of R@1."
    ]


def worst_classes(result: dict[str, Any]) -> Table:
    keys = {"recall_at_1": "R@1", "map_at_r": "MAP@R"}
    keys |= {"untrained_map_at_r": "untrained MAP@R"} if result["untrained"] else {}
    rows = [
        [one["label"], f"{one['queries']:,}", *(f"{100 * one[key]:.1f}" for key in keys)]
        for one in result["worst_classes"]
    ]
    return [["worst classes", "queries", *keys.values()], *rows]


def confusions(result: dict[str, Any]) -> Table:
    rows = [[*one["labels"], f"{one['queries']:,}"] for one in result["confusions"]]
    return [["most confused", "with", "wrong first matches"], *rows]


def audit_counts(result: dict[str, Any]) -> Table:
    counts = Counter(one["kind"] for one in result["findings"])
    cells = {kind: f"{counts[kind]:,}" for kind in KINDS}
    if not result["divided"]:
        cells["leaked_duplicate"] = "no test part"
    return [[f"of {result['samples']:,} samples", "found"], *([KINDS[kind], cells[kind]] for kind in KINDS)]
