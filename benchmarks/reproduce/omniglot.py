"""Both few-shot networks from scratch on Omniglot at 28×28, under each of their three losses."""

import functools

import torch

import quotorch as qt
from benchmarks.reproduce.protocol import Knob, Study, or_if_diverged
from quotorch.data import read_samples
from quotorch.data.images import Preprocessing
from quotorch.training.loop import Objective, train_epochs
from quotorch.training.settings import Settings

_WIDTH = 32
_QUERIES = 3


@functools.cache
def _drawings(folder, part):
    samples = read_samples(folder / "omniglot" / part)
    steps = Preprocessing(28, 1.0, (0.0,), (1.0,))
    ink = 1 - torch.stack([steps.centered(steps.open(path))[:1] for path in samples.names]) / 255
    return ink, samples.codes(), [label.split("/")[0] for label in samples.labels]


def _divided(folder, split):
    ink, codes, alphabets = _drawings(folder, "train")
    if split == "test":
        return (ink, codes), _drawings(folder, "test")[:2]
    every_sixth = set(sorted(set(alphabets))[::6])
    held = torch.tensor([alphabet in every_sixth for alphabet in alphabets])
    return (ink[~held], codes[~held]), (ink[held], codes[held])


@torch.no_grad()
def _embed(encoder, images):
    embeddings = torch.cat([encoder.eval()(part) for part in images.split(100)])
    encoder.train()
    return embeddings


class _Batches:
    def __init__(self, images, codes, sampler, criterion):
        self.images, self.codes, self.sampler, self.criterion = images, codes, sampler, criterion

    def __len__(self):
        return len(self.sampler)

    def __iter__(self):
        encoder = self.criterion.network.encoder
        for step, rows in enumerate(self.sampler):
            self.criterion.before_step(
                step / len(self), self.codes, lambda at: _embed(encoder, self.images[at])
            )
            yield self.images[rows], self.codes[rows]


@or_if_diverged(twenty=5.0, five=20.0)
def omniglot(folder, *, split, seed, network, ways, episodes, lr, **loss):
    (images, codes), (judged, judged_codes) = _divided(folder, split)
    torch.manual_seed(seed)
    encoder = qt.nn.ConvNet4(width=_WIDTH, feature_maps=network == "relation")
    if network == "relation":
        net = qt.nn.RelationNetwork(encoder, shape=(_WIDTH, 7, 7), hidden=_WIDTH)
    else:
        net = qt.nn.PrototypicalNetwork(encoder)
    shape = {"ways": ways, "shots": 1, "queries": _QUERIES}
    settings = Settings(method="episodic", network=network, dim=_WIDTH, seed=seed, **shape, **loss)
    criterion = settings.for_method().criterion(net, None)
    batches = _Batches(
        images, codes, qt.samplers.EpisodeSampler(codes, **shape, episodes=episodes, seed=seed), criterion
    )
    optimizer = qt.optim.RiemannianAdam(net.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, episodes)
    list(train_epochs(Objective(encoder, criterion), batches, optimizer, epochs=1, scheduler=scheduler))
    score = functools.partial(
        qt.evaluation.few_shot, _embed(encoder, judged), judged_codes, queries=1, distance=net.pairwise
    )
    scores = {"twenty": 100 * score(ways=20, episodes=100 if split == "validation" else 250).accuracy}
    return scores if split == "validation" else scores | {"five": 100 * score(ways=5, episodes=1000).accuracy}


def _contenders(network, ways, baseline, margin, **its_knobs):
    options = {"network": network, "ways": ways}
    return {
        f"{network}, {baseline}": {**options, "loss": "baseline", **its_knobs},
        f"{network}, LMNC": {**options, "loss": "lmnc", "margin": Knob(margin)},
        f"{network}, WLMNC": {**options, "loss": "wlmnc", "margin": Knob(margin)},
    }


OMNIGLOT = Study(
    "omniglot",
    omniglot,
    {"twenty": "20-way 1-shot", "five": "5-way 1-shot"},
    _contenders("prototypical", 20, "cross-entropy", 0.1, temperature=Knob(1.0))
    | _contenders("relation", 10, "squared error", 0.1),
    budget=9,
    seeds=3,
    options={"episodes": 800, "lr": Knob(0.003)},
    shortened={"episodes": 250},
)
