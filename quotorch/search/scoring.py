"""Scoring a trained model on labelled data."""

import dataclasses
import warnings

from torch import Tensor

from quotorch import evaluation
from quotorch.data import Samples
from quotorch.models.embedder import Embedder
from quotorch.runs.folder import Run
from quotorch.runs.scores import Scores, few_shot_scores, retrieval_scores


def warn_if_trained_on(run: Run, samples: Samples) -> None:
    readings = (samples, dataclasses.replace(samples, groups=None))
    if run.describe().data_fingerprint in {one.paired().fingerprint() for one in readings}:
        warnings.warn("this is the data that the run was trained on, so the scores flatter it", stacklevel=1)


def search_scores(embeddings: Tensor, samples: Samples, ks: tuple[int, ...]) -> Scores:
    """Each sample searches all the others, and k-means clusters them."""
    scores = retrieval_scores(embeddings, samples.labels, ks)
    clusters = evaluation.clustering(embeddings, samples.labels)
    if lone := int((samples.codes().bincount() == 1).sum()):
        warnings.warn(
            f"{lone} classes have one sample, which is searched for but never a query", stacklevel=1
        )
    return scores | {"nmi": clusters.nmi, "f1": clusters.f1}


def episode_scores(model: Embedder, embeddings: Tensor, samples: Samples, given: dict[str, int]) -> Scores:
    """The accuracy on few-shot episodes. `given` holds some of ways, shots, queries and episodes."""
    shots = given.get("shots", 1)
    queries = max(1, min(5, int(samples.codes().bincount().min()) - shots))
    usual = {"ways": 5, "shots": shots, "queries": queries, "episodes": 2000}
    return few_shot_scores(embeddings, samples.labels, model.comparer, **usual | given)
