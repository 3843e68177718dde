"""What a run's scores say, in words."""

from quotorch.runs.formats import Summary
from quotorch.runs.scores import Scores


def named_scores(summary: Summary) -> dict[str, Scores]:
    scores, dim = summary.scores, summary.dim
    return {
        f"untrained features ({summary.features})": scores["untrained"],
        f"PCA ({dim})": scores["pca"],
        f"trained ({dim})": scores["trained"],
    }


def what_was_scored(summary: Summary) -> str:
    part = f"{summary.validation.samples:,} samples of {summary.validation.classes:,} classes"
    return {
        "classes": f"Validation on {part} that training never saw",
        "samples": f"Validation on {part}, held out from the training classes",
        "nothing": f"Scores on the training data itself ({part}), which flatter the model",
    }[summary.held_out]


def verdict(summary: Summary) -> list[str]:
    name = "few-shot accuracy" if summary.criterion == "accuracy" else "MAP@R"
    raw, pca, trained = (
        100 * summary.scores[key][summary.criterion] for key in ("untrained", "pca", "trained")
    )
    best, epochs = summary.best_epoch, len(summary.history) - 1
    figures = f"{name} is {trained:.1f}, against {raw:.1f} for the untrained features and {pca:.1f} for PCA."
    lines = [f"Training helped: {figures}" if summary.helped else f"Training didn't help: {figures}"]
    if summary.held_out == "nothing":
        return ["With nothing held out, it is unknown whether training helped. The last epoch is kept."]
    if best == 0:
        lines.append("No epoch beat the start, so the run keeps that.")
    else:
        lines.append(
            f"Epoch {best} of {epochs} was best on these same samples, so its score is a little optimistic."
        )
    if best and summary.kept_before_switch:
        lines.append("That was before the switch to WLMNC, so the model is LMNC's.")
    if best == epochs:
        lines.append("It was still improving: more --epochs may help.")
    if summary.refit:
        lines.append(
            "The saved model was then fitted in the same way to all the data, the held-out part included."
        )
    return lines
