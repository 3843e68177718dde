"""Each claim, as comparisons of two contenders, with the figures that were published for it."""

import itertools
import statistics
from dataclasses import dataclass

from benchmarks.reproduce import rates
from benchmarks.reproduce.protocol import HEADS, outcome
from benchmarks.reproduce.studies import STUDIES
from benchmarks.reproduce.verdicts import Interval, gain

_UNKNOWN = "none at hand"


@dataclass(frozen=True)
class Comparison:
    test: str
    published: str
    ours: tuple[float, float]  # the means of the one that should win, and of the other
    gain: Interval


def _compared(test, published, better, worse, sign):
    means = statistics.mean(better), statistics.mean(worse)
    return Comparison(test, published, means, gain(better, worse, sign))


def claims(record):
    """The comparisons of each claim."""

    def against(name, better, worse, test, published=_UNKNOWN):
        study = STUDIES[name]
        scores = (outcome(study, one, record).of(next(iter(study.measures))) for one in (better, worse))
        return _compared(test, published, *scores, study.sign)

    return {
        "Geometry beats a plain layer": list(_geometry(against)),
        "Geometry forgives the learning rate": list(_forgiveness(record)),
        "Two streams beat one": list(_streams(against)),
        "Trees beat all pairs": list(_trees(against)),
        "LMNC beats the baseline loss": list(_margins(against, "LMNC", None, "+1.86 on miniImageNet")),
        "WLMNC beats LMNC": list(_margins(against, "WLMNC", "LMNC", "+0.60 on miniImageNet")),
        "Graph consistency improves a loss": [
            against("cub-consistency", f"{loss} + consistency", loss, f"cub100 MAP@R: {loss}")
            for loss in ("triplet", "N-pair", "binomial")
        ],
        "Our best beats the usual choices": list(_peers(against, record)),
    }


def _geometry(against):
    for layer, published in (
        ("quotient, the printed update", "9.93 against 14.84"),
        ("quotient, scale-invariant", "9.93 against 14.84"),
        ("quotient, preconditioned", _UNKNOWN),
        ("Stiefel", "9.75 against 14.84"),
    ):
        yield against("mnist", layer, "plain", f"MNIST error: {layer}", published)
    for layer, published in (("quotient", "48.5 against 42.7"), ("Stiefel", "48.6 against 42.7")):
        yield against("stl10", layer, "plain", f"STL-10 accuracy: {layer}", published)
    for start in ("random start", "PCA start"):
        for layer in ("quotient", "Stiefel"):
            yield against(
                "cub-heads", f"{layer}, {start}", f"plain, {start}", f"cub100 MAP@R: {layer}, {start}"
            )


def _forgiveness(record):
    for (title, sweep), optimizer in itertools.product(rates.SWEEPS.items(), rates.OPTIMIZERS):
        means = {head: rates.over_best_decades(title, optimizer, head, record) for head in HEADS}
        for head in ("quotient", "Stiefel"):
            test = f"{title} over three decades: {head}, {optimizer}"
            yield _compared(test, _UNKNOWN, means[head], means["plain"], sweep.sign)


def _streams(against):
    for positives, published in (("trees", "R@1 55.1 against 51.2 on CUB"), ("all pairs", _UNKNOWN)):
        two, one = f"two streams, {positives}", f"one stream, {positives}"
        yield against("cub-streams", two, one, f"cub100 MAP@R, with {positives}", published)


def _trees(against):
    for streams, published in (("one stream", "R@1 51.2 against 48.2 on CUB"), ("two streams", _UNKNOWN)):
        trees, pairs = f"{streams}, trees", f"{streams}, all pairs"
        yield against("cub-streams", trees, pairs, f"cub100 MAP@R, with {streams}", published)


def _margins(against, loss, rival, published):
    """Without a ``rival``, against each network's baseline loss."""
    for study, setting, baseline, test, figure in (
        ("omniglot", "prototypical", "cross-entropy", "Omniglot 20-way accuracy: prototypical", published),
        ("omniglot", "relation", "squared error", "Omniglot 20-way accuracy: relation", _UNKNOWN),
        ("cub-episodes", "1-shot", "cross-entropy", "cub100 5-way accuracy: 1-shot", published),
        ("cub-episodes", "5-shot", "cross-entropy", "cub100 5-way accuracy: 5-shot", _UNKNOWN),
    ):
        yield against(study, f"{setting}, {loss}", f"{setting}, {rival or baseline}", test, figure)


def _peers(against, record):
    study = STUDIES["cub-peers"]
    ours = [name for name in study.contenders if name.startswith(("Stiefel", "quotient"))]
    best = max(ours, key=lambda name: outcome(study, name, record).validation)
    for rival in study.contenders:
        if rival.startswith(("plain", "geoopt")):
            yield against("cub-peers", best, rival, f"cub100 MAP@R: *{best}* against *{rival}*")
