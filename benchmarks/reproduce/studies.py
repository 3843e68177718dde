"""All the studies, and the pieces of work that can run side by side."""

import itertools

from benchmarks.reproduce import cub, rates
from benchmarks.reproduce.mnist import MNIST
from benchmarks.reproduce.omniglot import OMNIGLOT
from benchmarks.reproduce.protocol import HEADS, outcome
from benchmarks.reproduce.record import Record
from benchmarks.reproduce.stl10 import STL10

STUDIES = {
    study.name: study
    for study in (STL10, OMNIGLOT, MNIST, cub.STARTS, cub.STREAMS, cub.CONSISTENCY, cub.PEERS, cub.EPISODES)
}
NAMES = (*STUDIES, "rates")


def pieces(name):
    if name == "rates":
        return list(itertools.product(rates.SWEEPS, rates.OPTIMIZERS, HEADS))
    return list(STUDIES[name].contenders)


def work_on(name, piece, path, data):
    record = Record(path, data)
    if name == "rates":
        rates.scores(*piece, record)
    else:
        outcome(STUDIES[name], piece, record)
    return name, piece
