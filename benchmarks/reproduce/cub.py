"""Heads from 512 to 64 dimensions on ResNet-18's features of cub100, trained as `quotorch train` does."""

import functools

import geoopt
import torch
from pytorch_metric_learning import losses as peer
from torch import nn

import quotorch as qt
from benchmarks.reproduce.protocol import HEADS, Knob, Study, or_if_diverged
from quotorch._torch.machine import choose_machine
from quotorch._util.old_formats import old_split
from quotorch.data import Samples, read_samples
from quotorch.models.backbones import build_backbone
from quotorch.models.features import features_of
from quotorch.training.fitting import TaskBatches, fit
from quotorch.training.loop import Objective, train_epochs
from quotorch.training.plan import make_plan
from quotorch.training.settings import Settings
from quotorch.training.task import prepare

_MACHINE = choose_machine("cpu", progress=False)


@functools.cache
def features(folder, part):
    backbone = build_backbone("resnet18.a1_in1k", pretrained=True, size=None)
    images = read_samples(folder / "cub100" / part)
    return Samples(images.names, images.labels, features_of(backbone, images.names, _MACHINE))


def _divided(folder, split, seed):
    training = features(folder, "train")
    if split == "test":
        return training, features(folder, "test")
    _, fitted, scored = old_split(training.codes(), 0.3, seed, None, by_classes=True)  # as in the record
    return training.take(fitted), training.take(scored)


def _peer_loss(name, options, classes):
    """Takes the loss's own options out of ``options``."""
    if name == "contrastive":
        return peer.ContrastiveLoss(options.pop("pos_margin"), options.pop("neg_margin"))
    if name == "multi-similarity":
        return peer.MultiSimilarityLoss(beta=options.pop("beta"), base=options.pop("base"))
    # Only the class weights' directions count. From the library's spread of 1, Adam hardly turns them.
    start = functools.partial(nn.init.normal_, std=options.pop("spread"))
    return peer.ArcFaceLoss(
        classes, 64, margin=options.pop("degrees"), scale=options.pop("scale"), weight_init_func=start
    )


def _fit_with_geoopt(task, rows, frame_lr):
    """The same factored layer, start, batches and loop, with geoopt's manifold and optimizer.

    Its Adam gives the whole frame a step of length `lr`, and each scale one too, so they need a rate each.
    """
    s, head = task.settings, task.model.head
    head.layer = _GeooptLayer(head.layer.weight.detach())
    criterion = s.criterion(task.model.comparer, None)
    groups = [{"params": [head.layer.frame], "lr": frame_lr}, {"params": [head.layer.scale]}]
    optimizer = geoopt.optim.RiemannianAdam(groups, lr=s.lr)
    batches = TaskBatches(task, rows, criterion, s.epochs, 0)
    list(train_epochs(Objective(head, criterion), batches, optimizer, epochs=s.epochs))


class _GeooptLayer(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.frame = geoopt.ManifoldParameter(weight.T.contiguous(), manifold=geoopt.Stiefel(canonical=False))
        self.scale = nn.Parameter(torch.ones(len(weight)))

    def forward(self, inputs):
        return inputs @ self.frame * self.scale


def _embeddings(
    folder, split, seed, *, start="pca", library="quotorch", peer_loss=None, frame_lr=None, **options
):
    training, judged = _divided(folder, split, seed)
    torch.manual_seed(seed)
    custom = peer_loss and _peer_loss(peer_loss, options, len(set(training.labels)))
    given = Settings.of({**options, "seed": seed, "validation": 0} | ({"loss": "custom"} if custom else {}))
    task, rows = prepare(make_plan(training, given), _MACHINE, custom), torch.arange(len(training))
    if start == "random":
        nn.init.orthogonal_(task.model.head.layer.weight, generator=torch.Generator().manual_seed(seed))
    if library == "geoopt":
        _fit_with_geoopt(task, rows, frame_lr)
    elif library is not None:
        fit(task, rows, epochs=task.settings.epochs)
    return task.model.embed(judged.features), judged.labels


@or_if_diverged(map_at_r=0.0, recall=0.0)
def cub(folder, *, split, seed, start="pca", **options):
    if start == "features":
        judged = _divided(folder, split, seed)[1]
        embeddings, labels = nn.functional.normalize(judged.features), judged.labels
    else:
        embeddings, labels = _embeddings(folder, split, seed, start=start, **options)
    scores = qt.evaluation.retrieval(embeddings, labels, ks=(1,))
    return {"map_at_r": 100 * scores.map_at_r, "recall": 100 * scores.recall[1]}


@or_if_diverged(accuracy=20.0)
def cub_episodes(folder, *, split, seed, **options):
    embeddings, labels = _embeddings(folder, split, seed, method="episodic", ways=5, **options)
    scores = qt.evaluation.few_shot(embeddings, labels, ways=5, shots=options["shots"], episodes=2000)
    return {"accuracy": 100 * scores.accuracy}


def _study(name, contenders, *, budget, **options):
    measures = {"map_at_r": "MAP@R", "recall": "R@1"}
    return Study(name, cub, measures, contenders, budget, seeds=5, options={"epochs": 15, **options})


def _tenths(start, first, last):
    return Knob(start, tuple(tenth / 10 for tenth in range(first, last + 1)))


def _doublings(start):
    return Knob(start, tuple(start * 2.0**power for power in range(-5, 6)))


_RATE = Knob(1e-3)
_LOSSES = {
    "triplet": {"loss": "triplet", "margin": _doublings(0.5)},
    "N-pair": {"loss": "npair", "temperature": _doublings(0.2)},
    "binomial": {"loss": "binomial"},
}
_NCA = {"lr": _RATE, "temperature": _doublings(0.2)}
_SIMILARITY = {
    "peer_loss": "multi-similarity",
    "lr": _RATE,
    "beta": _doublings(50),
    "base": _tenths(0.5, 0, 10),
}

STARTS = _study(
    "cub-heads",
    {
        f"{title}, {words} start": {"head": head, "start": words.lower()}
        for words in ("random", "PCA")
        for title, head in HEADS.items()
    },
    budget=4,
    **{"loss": "triplet", "margin": 0.5, "samples_per_class": 4, "optimizer": "rmsprop", "lr": Knob(3e-4)},
)
STREAMS = _study(
    "cub-streams",
    {
        "two streams, trees": {},
        "two streams, all pairs": {"positives": "all"},
        "one stream, trees": {"terms": "graph"},
        "one stream, all pairs": {"terms": "graph", "positives": "all"},
        "the shuffled term alone": {"terms": "shuffled"},
    },
    budget=10,
    **{"method": "two-stream", "boundary": _tenths(0.9, 3, 15), "lr": _RATE, "margin": _doublings(0.2)},
)
CONSISTENCY = _study(
    "cub-consistency",
    {
        name + suffix: {"lr": _RATE, **extra, **loss}
        for name, loss in _LOSSES.items()
        # Two groups of 4 a class are as large a batch as one of 8.
        for suffix, extra in (("", {}), (" + consistency", {"consistency": Knob(0.01)}))
    },
    budget=14,
)
PEERS = _study(
    "cub-peers",
    {
        "untrained features (512)": {"start": "features"},
        "PCA": {"library": None},
        "Stiefel, NCA": {"head": "stiefel", **_NCA},
        "quotient, NCA": {"head": "quotient", **_NCA},
        "plain, NCA": {"head": "plain", **_NCA},
        "geoopt's Stiefel and Adam, NCA": {"library": "geoopt", "frame_lr": Knob(0.1), **_NCA},
        "plain, contrastive": {
            **{"head": "plain", "peer_loss": "contrastive", "lr": _RATE},
            **{"neg_margin": _tenths(1.0, 2, 16), "pos_margin": _tenths(0.0, 0, 10)},
        },
        "plain, multi-similarity": {"head": "plain", **_SIMILARITY},
        "plain, ArcFace": {
            **{"head": "plain", "peer_loss": "arcface", "lr": _RATE},
            **{"spread": Knob(0.1), "scale": _doublings(16), "degrees": _doublings(28.6)},
        },
        "Stiefel, multi-similarity": {"head": "stiefel", **_SIMILARITY},
    },
    budget=20,
)
EPISODES = Study(
    "cub-episodes",
    cub_episodes,
    {"accuracy": "5-way accuracy"},
    {
        f"{shots}-shot, {title}": {"shots": shots, "loss": loss, "lr": _RATE, **knob}
        for shots in (1, 5)
        for title, loss, knob in (
            ("cross-entropy", "baseline", {"temperature": _doublings(0.2)}),
            ("LMNC", "lmnc", {"margin": _doublings(0.01)}),
            ("WLMNC", "wlmnc", {"margin": _doublings(0.01)}),
        )
    },
    budget=7,
    seeds=5,
    options={"epochs": 8},
)
