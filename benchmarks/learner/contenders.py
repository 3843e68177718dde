"""Each contender takes a problem and a seed, and gives its embedding function. None sees the test data."""

import dataclasses
import itertools
from unittest import mock

import numpy as np
import torch
from pytorch_metric_learning import losses
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NeighborhoodComponentsAnalysis
from sklearn.preprocessing import normalize

import quotorch as qt
from quotorch.metric import projection
from quotorch.metric.selection import USUAL_ITERATIONS
from quotorch.metric.splits import some_rows, split

_NCA_ROWS = 10_003  # all of banking77. Its memory grows with the square of this.
_HEAD_STEPS, _STEPS_BETWEEN_SCORES = 1200, 200
_HEAD_LOSSES = (losses.MultiSimilarityLoss, lambda: losses.NCALoss(softmax_scale=5), losses.SupConLoss)
_HEAD_RATES = (3e-4, 3e-3)


def _codes(problem):
    return torch.from_numpy(np.unique(problem.train_labels, return_inverse=True)[1])


def _validation(problem, seed):
    codes = _codes(problem)
    parts = split(codes, torch.arange(len(codes)), 0.2, by_classes=problem.unseen_classes, seed=seed)
    return parts.fitted.numpy(), some_rows(codes, parts.scored, 4000, seed).numpy()


def _error(embeddings, labels):
    """The learner's own measure, so that all choose for the same thing."""
    scores = qt.evaluation.retrieval(embeddings, labels, ks=(1,))
    return 2 * np.log(1.001 - scores.recall[1]) + np.log(1.001 - scores.map_at_r)


def _best_of(fits, problem):
    """The fit that is best on held-out data, with or without scaling to length one, refitted."""
    (fitted, scored), x, y = _validation(problem, 0), problem.train, problem.train_labels
    errors = {}
    for fit in fits:
        embeddings = fit(x[fitted], y[fitted])(x[scored])
        errors |= {(fit, finish): _error(finish(embeddings), y[scored]) for finish in (np.asarray, normalize)}
    fit, finish = min(errors, key=errors.get)
    embed = fit(x, y)
    return lambda rows: finish(embed(rows))


def raw(problem, _):
    return _best_of([lambda *_: np.asarray], problem)


def pca(problem, _):
    return _best_of([lambda x, _: PCA(problem.width, random_state=0).fit(x).transform], problem)


def lda(problem, _):
    """It has at most one dimension fewer than there are classes."""

    def shrunk(share):
        def fit(x, y):
            width = min(problem.width, len(set(y)) - 1)
            return LinearDiscriminantAnalysis("eigen", share, n_components=width).fit(x, y).transform

        return fit

    return _best_of([shrunk(share) for share in (0.03, 0.3, 0.9)], problem)


def nca(problem, seed):
    codes = _codes(problem)
    rows = some_rows(codes, torch.arange(len(codes)), _NCA_ROWS, seed).numpy()
    learner = NeighborhoodComponentsAnalysis(problem.width, random_state=seed)
    return learner.fit(problem.train[rows], problem.train_labels[rows]).transform


def _head_training(x, codes, width, loss, rate, seed):
    """A linear layer from PCA under Adam. It yields its embedding function now and then."""
    start, x = PCA(width, random_state=0).fit(x), torch.from_numpy(x)
    weight = torch.nn.Parameter(torch.tensor(start.components_, dtype=torch.float32))
    optimizer, mean = torch.optim.Adam([weight], rate), torch.tensor(start.mean_, dtype=torch.float32)
    classes = min(16, len(codes.unique()))
    sampler = qt.samplers.ClassBalancedSampler(
        codes, classes_per_batch=classes, samples_per_class=128 // classes, allow_small=True, seed=seed
    )

    def embed(rows):
        return torch.nn.functional.normalize((torch.as_tensor(rows) - mean) @ weight.T)

    for step, batch in enumerate(itertools.chain.from_iterable(itertools.repeat(sampler)), 1):
        optimizer.zero_grad()
        loss(embed(x[batch]), codes[batch]).backward()
        optimizer.step()
        if step % _STEPS_BETWEEN_SCORES == 0:
            yield torch.no_grad()(embed)


def head(problem, seed):
    """The loss, the rate and the number of steps are chosen on held-out data."""
    (fitted, scored), x, codes, errors = _validation(problem, seed), problem.train, _codes(problem), {}
    for loss, rate in itertools.product(_HEAD_LOSSES, _HEAD_RATES):
        training = _head_training(x[fitted], codes[fitted], problem.width, loss(), rate, seed)
        for count, embed in zip(range(_HEAD_STEPS // _STEPS_BETWEEN_SCORES), training, strict=False):
            errors[loss, rate, count] = _error(embed(x[scored]), codes[scored])
    loss, rate, count = min(errors, key=errors.get)
    return next(itertools.islice(_head_training(x, codes, problem.width, loss(), rate, seed), count, None))


def learner(problem, seed):
    fitted = qt.MetricLearner(problem.width, unseen_classes=problem.unseen_classes, random_state=seed)
    return fitted.fit(problem.train, problem.train_labels)


def ablated(problem, seed, settings, metric="euclidean", **changes):
    """The learner's last fit again, under the settings that it chose but for some changes."""
    x, recipe = torch.from_numpy(problem.train), dataclasses.replace(projection.Recipe(**settings), **changes)
    fitter = projection.Fitter(
        x, _codes(problem), torch.arange(len(x)), width=problem.width, seed=seed, iterations=USUAL_ITERATIONS
    )
    manifold = qt.manifolds.Quotient(metric=metric) if metric else projection.geoopt.Euclidean(2)
    with mock.patch.object(projection, "Quotient", return_value=manifold):
        fitted = fitter.fit(recipe)
    return lambda rows: fitted(torch.from_numpy(rows))


# Those that nothing random moves run once.
PEERS = {
    "raw features": (raw, False),
    "PCA": (pca, False),
    "LDA": (lda, False),
    "scikit-learn's NCA": (nca, False),
    "tuned plain head": (head, True),
}
ABLATIONS = {
    "no solver (closed form)": {"pull": None},
    "no whitening": {"shrinkage": 1.0},
    "no pull": {"pull": 0.0},
    "no search": dataclasses.asdict(projection.Recipe(pull=0.1, contrast=0.3)),
    "no geometry": {"metric": None},
    "preconditioned metric": {"metric": "preconditioned"},
}
