"""Roy et al.'s MNIST protocol: one layer from 784 to 20, batches of 100, margin 1, 5 triplets an anchor."""

import functools

import torch
from torch import nn

import quotorch as qt
from benchmarks.reproduce.protocol import Knob, Study, or_if_diverged
from benchmarks.timing import median_seconds
from quotorch.demos import data
from quotorch.demos.comparison import head_at, score
from quotorch.training.loop import Objective, train_epochs


@functools.lru_cache(1)
def _whole(folder):
    return data.mnist(folder)


@functools.lru_cache(2)
def _centered(folder, split):
    parts = _whole(folder)
    if split == "validation":
        parts = data.Split.holding_out(parts.train, parts.train_labels, 1 / 6)
    mean = parts.train.mean(0)
    return data.Split(parts.train - mean, parts.train_labels, parts.test - mean, parts.test_labels)


class _Autoencoder(nn.Module):
    """The paper says no more of it than its width. This one is linear, under the squared error."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.decoder = encoder, nn.Parameter(encoder.weight.detach().clone())

    def forward(self, pixels, _):
        codes = self.encoder(pixels)
        return (codes @ self.decoder - pixels).square().sum(1).mean(), codes


class _Batches:
    def __init__(self, parts, seed):
        self.parts = parts
        self.sampler = qt.samplers.ClassBalancedSampler(
            parts.train_labels, classes_per_batch=10, samples_per_class=10, seed=seed
        )

    def __len__(self):
        return len(self.sampler)

    def __iter__(self):
        for rows in map(torch.tensor, self.sampler):
            yield self.parts.train.index_select(0, rows), self.parts.train_labels[rows]


def _training(parts, seed, *, head, lr, epochs, metric=None, optimizer="sgd", gradient="riemannian"):
    start = nn.init.orthogonal_(torch.empty(20, 784), generator=torch.Generator().manual_seed(seed))
    layer = head_at(start, "plain" if head == "autoencoder" else head, metric=metric)
    loss = qt.losses.TripletLoss(margin=1.0, max_positives=5)
    objective = _Autoencoder(layer) if head == "autoencoder" else Objective(layer, loss)
    stepper = {
        "sgd": functools.partial(qt.optim.RiemannianSGD, momentum=0.9, gradient=gradient),
        "adam": qt.optim.RiemannianAdam,
        "rmsprop": qt.optim.RiemannianRMSprop,
    }[optimizer](objective.parameters(), lr)
    batches = _Batches(parts, seed)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(stepper, epochs * len(batches))
    return layer, train_epochs(objective, batches, stepper, epochs=epochs, scheduler=scheduler)


@or_if_diverged(error=90.0)
def mnist(folder, *, split, seed, head, **options):
    parts = _centered(folder, split)
    if head == "pixels":
        layer = nn.Identity()
    elif head == "pca":
        layer = qt.nn.QuotientLinear(784, 20).init_pca_(parts.train)
    else:
        layer, epochs = _training(parts, seed, head=head, **options)
        list(epochs)
    return {"error": 100 * score(layer, parts).knn_error}


_TRAINED = {
    "autoencoder": {"head": "autoencoder", "lr": Knob(0.003)},
    "plain": {"head": "plain", "lr": Knob(0.003)},
    "quotient, the printed update": {
        "head": "quotient",
        "metric": "scale-invariant",
        "gradient": "projected",
        "lr": Knob(0.003),
    },
    **{
        f"quotient, {metric}": {"head": "quotient", "metric": metric, "lr": Knob(0.003)}
        for metric in ("scale-invariant", "euclidean", "preconditioned")
    },
    "Stiefel": {"head": "stiefel", "lr": Knob(0.003)},
}
MNIST = Study(
    "mnist",
    mnist,
    {"error": "1-NN error"},
    {"raw pixels (784)": {"head": "pixels"}, "PCA": {"head": "pca"}, **_TRAINED},
    budget=6,
    seeds=3,
    options={"epochs": 10},
    shortened={"epochs": 5},
    sign=-1,
)


def mnist_epoch_seconds(folder):
    """All the layers take turns, an epoch each."""
    parts, epochs = _centered(folder, "test"), {}
    for name, options in _TRAINED.items():
        training = _training(parts, 0, **options | {"lr": 1e-4, "epochs": 100})[1]
        epochs[name] = functools.partial(next, training)
    return median_seconds(epochs, rounds=5)
