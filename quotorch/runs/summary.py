"""What a run's scores say, in words."""

from quotorch.data.samples import Columns, some_of
from quotorch.runs.formats import Summary
from quotorch.runs.scores import Scores

_NEARLY_PERFECT = 0.99


def named_scores(summary: Summary) -> dict[str, Scores]:
    scores, dim = summary.scores, summary.dim
    return {
        f"untrained features ({summary.features})": scores["untrained"],
        f"PCA ({dim})": scores["pca"],
        f"trained ({dim})": scores["trained"],
    }


def what_was_read(columns: Columns) -> str:
    kind = (
        "images"
        if columns.path
        else "text"
        if columns.text
        else "embeddings"
        if columns.embedding
        else "features"
    )
    inputs = some_of([repr(name) for name in columns.inputs()], 6)
    return f"Read the labels from the column {columns.label!r}, and the {kind} from {inputs}."


def what_was_scored(summary: Summary) -> str:
    part = f"{summary.validation.samples:,} samples of {summary.validation.classes:,} classes"
    return {
        "classes": f"Validation on {part} that training never saw",
        "samples": f"Validation on {part}, held out from the training classes",
        "nothing": f"Scores on the training data itself ({part}), which flatter the model",
    }[summary.held_out]


def verdict(summary: Summary) -> list[str]:
    """The first sentence says whether training helped."""
    if summary.held_out == "nothing":
        return ["With nothing held out, it is unknown whether training helped."]
    name = "few-shot accuracy" if summary.criterion == "accuracy" else "MAP@R"
    raw, pca, trained = (100 * scores[summary.criterion] for scores in named_scores(summary).values())
    unclear = "didn't clearly help" if trained > max(raw, pca) else "didn't help"
    lines = [
        f"Training {'helped' if summary.helped else unclear}: {name} is {trained:.1f}, against {raw:.1f} for "
        f"the untrained features and {pca:.1f} for PCA."
    ]
    if summary.gain is not None:
        low, high = (100 * end for end in summary.gain["map_at_r"])
        lines.append(
            f"The gain in MAP@R over the untrained features is {low:+.1f} to {high:+.1f} points (95 % "
            "interval, "
            "from data that chose nothing)."
        )
    lines += _about_epochs(summary) if summary.chosen is None else []
    if not summary.helped:
        lines.append(f"What to try: {'; '.join(_remedies(summary, trained > max(raw, pca)))}.")
    if summary.refit:
        lines.append(
            "The saved model was then fitted in the same way to all the data, the held-out part included."
        )
    return lines


def _about_epochs(summary: Summary) -> list[str]:
    best, epochs = summary.best_epoch, len(summary.history) - 1
    if best == 0:
        return ["No epoch beat the start, so the run keeps that."]
    lines = [
        f"Epoch {best} of {epochs} was best on the table's samples, so its score there is a little "
        "optimistic."
    ]
    if summary.kept_before_switch:
        lines.append("That was before the switch to WLMNC, so the model is LMNC's.")
    if best == epochs:
        lines.append("It was still improving: more --epochs may help.")
    return lines


def _remedies(summary: Summary, ahead: bool) -> list[str]:
    """`ahead` is whether the trained model scored best, though perhaps by luck."""
    if summary.scores["untrained"][summary.criterion] > _NEARLY_PERFECT:
        return ["nothing, as the untrained features are already nearly perfect here"]
    more = "more classes" if summary.held_out == "classes" else "more samples or groups in each class"
    remedies = [f"{more}, or a larger --validation, to tell a gain from luck" if ahead else more]
    if summary.dim < summary.features:
        remedies.append(f"a larger --dim than {summary.dim}")
    if summary.chosen is None:
        remedies.append("another --lr, or --method learner, which needs none")
    return [*remedies, "features from a stronger model", "checking that the labels belong to their samples"]
