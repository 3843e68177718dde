"""Few-shot accuracy over random episodes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from quotorch._torch.default_device import cpu_by_default, users_default_device
from quotorch._torch.precision import no_autocast
from quotorch._util.checks import check_count
from quotorch._util.labels import Labels, encode_labels
from quotorch.evaluation._inputs import Embeddings, checked_embeddings
from quotorch.samplers import EpisodeSampler

_CHUNK_ENTRIES = 2**22  # work in chunks of about this many coordinates and distances


@dataclass(frozen=True)
class FewShotScores:
    """What `few_shot` returns.

    Attributes:
        accuracy: The share of queries that are nearest to their own class.
        half_width: Half the width of the accuracy's 95 % interval, by Student's t over the episodes.
        episodes: How many episodes were scored.
    """

    accuracy: float
    half_width: float
    episodes: int


@cpu_by_default()
def few_shot(
    embeddings: Embeddings,
    labels: Labels,
    *,
    ways: int = 5,
    shots: int = 1,
    queries: int = 5,
    episodes: int = 1000,
    seed: int = 0,
    distance: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> FewShotScores:
    """Score how often a query is nearest to the mean of its own class, over random few-shot episodes.

    Ties count against the query, and the order of the rows doesn't matter.

    Args:
        embeddings: A tensor or array with a vector or a feature map for each sample.
        labels: An integer or a string for each embedding.
        ways: How many classes an episode has.
        shots: How many samples each class mean is made of.
        queries: How many other samples of each class are classified.
        episodes: How many episodes to draw.
        seed: The seed of the episodes.
        distance: A function of an episode's queries and class means that gives their (queries, ways)
            distances, such as a few-shot network's `pairwise`. The default is Euclidean.

    Returns:
        The accuracy, with its 95 % interval.
    """
    from scipy.special import stdtrit

    check_count("episodes", episodes, least=2)
    classes, (codes,) = encode_labels(labels)
    shape = embeddings.shape[1:]
    rows = embeddings.reshape(len(embeddings), math.prod(shape)) if len(shape) > 1 else embeddings
    x = checked_embeddings(rows, codes, "embeddings")
    # Episodes pick samples by row number. Number the rows in sorted order, so that their given order doesn't
    # matter.
    order = x.unique(dim=0, return_inverse=True)[1].argsort().cpu()
    names = [classes[code] for code in codes[order].tolist()]
    sampler = EpisodeSampler(
        names, ways=ways, shots=shots, queries=queries, episodes=episodes, seed=seed, world_size=1
    )
    drawn, accuracies = iter(sampler), []
    at_once = max(1, _CHUNK_ENTRIES // (ways * (shots + queries) * (x.shape[1] + ways)))
    with torch.no_grad(), no_autocast(x.device):
        while chunk := list(islice(drawn, at_once)):
            samples = x[order[torch.tensor(chunk)]].unflatten(1, (ways, shots + queries))
            means, asked = samples[:, :, :shots].mean(2), samples[:, :, shots:].flatten(1, 2)
            if distance is None:
                table = torch.cdist(asked, means, compute_mode="donot_use_mm_for_euclid_dist")
            else:
                table = _learned(distance, asked.unflatten(2, shape), means.unflatten(2, shape))
            accuracies.append(_accuracies(table))
    scores = torch.cat(accuracies)
    half_width = float(stdtrit(episodes - 1, 0.975)) * float(scores.std()) / math.sqrt(episodes)
    return FewShotScores(accuracy=float(scores.mean()), half_width=half_width, episodes=episodes)


def _learned(distance: Callable[[Tensor, Tensor], Tensor], queries: Tensor, means: Tensor) -> Tensor:
    with users_default_device():
        table = torch.stack([distance(*episode) for episode in zip(queries, means, strict=True)])
    expected = (queries.shape[1], means.shape[1])
    if table.shape[1:] != expected:
        raise ValueError(f"distance gave shape {tuple(table.shape[1:])}: give (queries, ways), {expected}")
    if table.isnan().any():
        raise ValueError("distance gave NaN, which cannot be ranked, and usually means training diverged")
    return table


def _accuracies(table: Tensor) -> Tensor:
    """Each episode's accuracy, from (episodes, queries, ways) distances whose queries come class by class."""
    by_class = table.unflatten(1, (table.shape[2], -1))
    own = by_class.diagonal(dim1=1, dim2=3).mT
    right = (by_class <= own[..., None]).sum(3) == 1
    return right.cpu().double().mean((1, 2))
