"""What a fitted learner says of itself."""

from typing import Any

_NEARLY_PERFECT = 0.99
# The score that the interval is for, and another one, each with its key.
_OF_CLASSES = (("MAP@R", "map_at_r"), ("R@1", "recall_at_1"))
_OF_PAIRS = (("nDCG@10", "ndcg"), ("recall@10", "recall"))


def report_of(
    settings: dict[str, Any],
    held_out: str | None,
    scores: dict[str, dict[str, float]] | None,
    gain: tuple[float, float] | None,
    *,
    narrowed: bool,
) -> str:
    chosen = "Settings: " + ", ".join(f"{name}={value}" for name, value in settings.items())
    unchanged = "The features are returned as they are" + ", scaled to length one" * settings["normalize"]
    if scores is None or gain is None:
        lines = [
            "There was too little data, or too few groups, to hold any out, so it is unknown whether this "
            "helps."
        ]
        return "\n".join([*lines, f"{unchanged}." if settings["shrinkage"] is None else chosen])
    (name, key), (other_name, other) = _OF_PAIRS if held_out == "queries" else _OF_CLASSES
    before, after, (low, high) = scores["before"], scores["after"], gain
    if settings["shrinkage"] is None:
        lines = [f"It did not help: no map gained. {unchanged}, with an {name} of {after[key]:.1%}."]
        if after[key] < before[key]:
            lines.append(f"Without the `normalize` that you gave, it is {before[key]:.1%}.")
    else:
        verdict = "It helped" if low > 0 else "It did not help" if high < 0 else "It did not clearly help"
        lines = [
            f"{verdict}. On held-out {held_out}, {name} went from {before[key]:.1%} to {after[key]:.1%}, "
            f"and {other_name} from {before[other]:.1%} to {after[other]:.1%}.",
            f"The 95 % interval of the gain in {name} is {100 * low:+.1f} to {100 * high:+.1f} points.",
            chosen,
        ]
    if before[key] > _NEARLY_PERFECT:
        lines.append("The features are already nearly perfect here.")
    elif low <= 0:
        wider = "a larger n_components, " * narrowed
        lines.append(
            f"Try {wider}more labelled data or groups, or features from a stronger model, "
            "and check the labels."
        )
    return "\n".join(lines)
