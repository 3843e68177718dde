"""A fit's scores on the held-out data, beside those of the untrained features and of PCA."""

from torch.nn.functional import normalize

from quotorch.runs.formats import Part, Summary
from quotorch.training.fitting import Fit
from quotorch.training.task import Task

_NOTICEABLE = 0.001  # the smallest gain that the tables show


def summarize(task: Task, result: Fit) -> Summary:
    holdout, settings = task.plan.holdout, task.settings
    rows, features = holdout.validation, task.features[holdout.validation]
    mean, axes = task.principal_axes(holdout.training)
    scores = {
        "untrained": task.score(normalize(features), rows, learned=False),
        "pca": task.score(normalize((features - mean) @ axes.T), rows, learned=False),
        "trained": {k: v for k, v in result.history[result.best_epoch].items() if k not in ("epoch", "loss")},
    }
    untrained, pca, trained = (one[settings.judged_by] for one in scores.values())
    training, validation = (
        Part(samples=len(part), classes=len(task.codes[part].unique())) for part in (holdout.training, rows)
    )
    return Summary(
        features=features.shape[1],
        dim=settings.dim,
        held_out=holdout.kind,
        training=training,
        validation=validation,
        scores=scores,
        criterion=settings.judged_by,
        helped=result.best_epoch > 0 and trained >= max(untrained, pca) + _NOTICEABLE,
        best_epoch=result.best_epoch,
        kept_before_switch=result.criterion.awaits_switch(),
        refit=bool(settings.refit),
        history=result.history,
    )
