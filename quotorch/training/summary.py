"""A run's scores beside those of no training at all, and what they say."""

from typing import Any

from torch.nn.functional import normalize

from quotorch.training.fitting import Fit, Task
from quotorch.training.holdout import Holdout
from quotorch.training.run import FORMAT_VERSION
from quotorch.training.scoring import Scores

_NOTICEABLE = 0.001  # what the tables show


def summarize(task: Task, holdout: Holdout, result: Fit) -> dict[str, Any]:
    rows, features = holdout.validation, task.features[holdout.validation]
    mean, axes = task.principal_axes(holdout.training)
    scores = {
        "untrained": task.score(normalize(features), rows, learned=False),
        "pca": task.score(normalize((features - mean) @ axes.T), rows, learned=False),
        "trained": {k: v for k, v in result.history[result.best_epoch].items() if k not in ("epoch", "loss")},
    }
    values = {name: one[task.criterion_name] for name, one in scores.items()}
    helped = (
        result.best_epoch > 0 and values["trained"] >= max(values["untrained"], values["pca"]) + _NOTICEABLE
    )
    return {
        "format_version": FORMAT_VERSION,
        "features": features.shape[1],
        "dim": task.settings.dim,
        "held_out": holdout.kind,
        "training": {"samples": len(holdout.training), "classes": len(task.codes[holdout.training].unique())},
        "validation": {"samples": len(rows), "classes": len(task.codes[rows].unique())},
        "scores": scores,
        "criterion": task.criterion_name,
        "helped": helped,
        "best_epoch": result.best_epoch,
        "kept_before_switch": task.settings.loss == "wlmnc" and result.criterion.class_weights() is None,
        "refit": bool(task.settings.refit),
        "history": result.history,
    }


def named_scores(summary: dict[str, Any]) -> dict[str, Scores]:
    scores, dim = summary["scores"], summary["dim"]
    return {
        f"untrained features ({summary['features']})": scores["untrained"],
        f"PCA ({dim})": scores["pca"],
        f"trained ({dim})": scores["trained"],
    }


def what_was_scored(summary: dict[str, Any]) -> str:
    part = "{samples:,} samples of {classes:,} classes".format(**summary["validation"])
    return {
        "classes": f"Validation on {part} that training never saw",
        "samples": f"Validation on {part}, held out from the training classes",
        "nothing": f"Scores on the training data itself ({part}), which flatter the model",
    }[summary["held_out"]]


def verdict(summary: dict[str, Any]) -> list[str]:
    name = "few-shot accuracy" if summary["criterion"] == "accuracy" else "MAP@R"
    raw, pca, trained = (
        100 * summary["scores"][key][summary["criterion"]] for key in ("untrained", "pca", "trained")
    )
    best, epochs = summary["best_epoch"], len(summary["history"]) - 1
    figures = f"{name} is {trained:.1f}, against {raw:.1f} for the untrained features and {pca:.1f} for PCA."
    lines = [f"Training helped: {figures}" if summary["helped"] else f"Training didn't help: {figures}"]
    if summary["held_out"] == "nothing":
        return ["With nothing held out, it is unknown whether training helped. The last epoch is kept."]
    if best == 0:
        lines.append("No epoch beat the start, so the run keeps that.")
    else:
        lines.append(
            f"Epoch {best} of {epochs} was best on these same samples, so its score is a little optimistic."
        )
    if best and summary["kept_before_switch"]:
        lines.append("That was before the switch to WLMNC, so the model is LMNC's.")
    if best == epochs:
        lines.append("It was still improving: more --epochs may help.")
    if summary["refit"]:
        lines.append(
            "The saved model was then fitted in the same way to all the data, the held-out part included."
        )
    return lines
