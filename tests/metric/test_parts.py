"""The learner's parts against plain formulas."""

import numpy as np
import pytest
import scipy.linalg
import torch

from quotorch.evaluation._gain import gain_interval
from quotorch.evaluation._retrieval import score_queries
from quotorch.metric.copies import copies_in
from quotorch.metric.neighbourhoods import Chunk, Neighbourhoods
from quotorch.metric.projection import Fitter, Recipe
from quotorch.metric.selection import Trial
from quotorch.metric.splits import into_chunks, split
from tests.helpers import close


def plain_loss(z, classes, groups, temperature, contrast):
    total = 0
    for row in range(len(z)):
        others = groups != groups[row]
        log_p = (-(z[others] - z[row]).square().sum(1) / (2 * temperature)).log_softmax(0)
        own = log_p[classes[others] == classes[row]]
        if len(own):
            total = total - (1 - contrast) * own.logsumexp(0) - contrast * own.mean()
    return total


@pytest.mark.parametrize("unit_length", [True, False])
@pytest.mark.parametrize("contrast", [0.0, 0.3, 1.0])
def test_the_loss_and_its_gradient_equal_a_plain_loop(device, unit_length, contrast):
    sizes = [[1, 3, 270, 1, 20], [2, 5]]  # one class spans two blocks of rows
    classes = [torch.arange(len(one)).repeat_interleave(torch.tensor(one)) for one in sizes]
    chunks = [
        (torch.randn(len(one), 6, dtype=torch.float64), one, torch.randint(len(one), one.shape))
        for one in classes
    ]
    mapping = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
    embed = torch.nn.functional.normalize if unit_length else torch.clone
    expected = sum(plain_loss(embed(x @ mapping), *rest, 0.1, contrast) for x, *rest in chunks) / 302
    loss = Neighbourhoods(0.1, contrast, unit_length)
    actual = loss.of([Chunk(x.to(device), *rest) for x, *rest in chunks], mapping.to(device))
    close(actual, expected, 1e-10)
    close(*(torch.autograd.grad(value, mapping)[0] for value in (actual, expected)), 1e-10)


@pytest.mark.parametrize("shrinkage", [0.1, 1.0])
@pytest.mark.parametrize("columns", [6, 230])
def test_the_closed_form_solves_the_generalized_eigenproblem(shrinkage, columns):
    random, y = np.random.default_rng(0), np.arange(200) % 5
    X = (
        7
        + random.normal(size=(5, columns))[y]
        + random.normal(size=(200, 6)) @ random.normal(size=(6, columns))
    )
    within = sum(np.cov(X[y == label].T) for label in range(5)) / 5
    shrunk = (1 - shrinkage) * within + shrinkage * np.trace(within) / columns * np.eye(columns)
    spreads, directions = scipy.linalg.eigh(
        np.cov(X.T, bias=True), shrunk, subset_by_index=[columns - 3, columns - 1]
    )
    fitter = Fitter(torch.tensor(X), torch.tensor(y), torch.arange(200), width=3, seed=0, iterations=0)
    matrix = fitter.fit(Recipe(shrinkage=shrinkage)).matrix
    close(matrix.T @ matrix, directions @ directions.T / spreads.sum(), 1e-5)


def test_a_strong_pull_keeps_the_start_and_a_weak_one_lowers_the_loss():
    x, codes = torch.randn(200, 6), torch.arange(200) % 5
    fitter = Fitter(x + torch.randn(5, 6)[codes], codes, torch.arange(200), width=3, seed=0, iterations=20)
    start, held, free = (fitter.fit(Recipe(pull=pull)) for pull in (None, 1e4, 0.01))
    apart = [
        float((one.matrix.T @ one.matrix - start.matrix.T @ start.matrix).norm()) for one in (held, free)
    ]
    assert apart[0] < 1e-2 * apart[1]
    assert free.loss < held.loss - 0.01


@pytest.mark.parametrize("sizes", [[2] * 10_000, [9000, 9000], [15_000, *[3] * 2000, 1]], ids=len)
def test_chunks_are_even_and_keep_classmates_together(sizes):
    codes = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    chunks = into_chunks(codes, torch.arange(len(codes)), seed=0)
    assert torch.equal(torch.cat(chunks).sort().values, torch.arange(len(codes)))
    assert all(1800 <= len(chunk) <= 2200 for chunk in chunks)
    runs = [codes[chunk].unique_consecutive(return_counts=True) for chunk in chunks]
    assert all(len(classes) == len(classes.unique()) for classes, _ in runs)
    assert sum(int((counts == 1).sum()) for _, counts in runs) == sizes.count(1)


@pytest.mark.parametrize("by_classes", [True, False])
def test_four_folds_score_each_row_once_and_never_one_that_was_fitted(by_classes):
    codes, rows = torch.arange(400) % 20, torch.arange(80, 400)
    folds = [split(codes, rows, 0.25, by_classes=by_classes, seed=0, fold=fold) for fold in range(4)]
    assert torch.equal(torch.cat([fold.scored for fold in folds]).sort().values, rows)
    for fold in folds:
        assert torch.equal(torch.cat([fold.fitted, fold.scored]).sort().values, rows)
        assert bool(torch.isin(codes[fold.scored], codes[fold.fitted]).any()) != by_classes


@pytest.mark.parametrize("new_classes", [True, False])
def test_the_interval_covers_the_true_gain(new_classes):
    codes, centers, means, intervals = torch.arange(100) % 10, torch.randn(10, 4), [], []
    for _ in range(200):
        x = (torch.randn(10, 4) if new_classes else centers)[codes] + 0.5 * torch.randn(100, 4)
        before, after = (score_queries(one, codes).average_precision for one in (x[:, :2], x))
        means.append(float((after - before).mean()))
        intervals.append(
            gain_interval(after - before, codes if new_classes else None, new_classes=new_classes)
        )
    low, high = np.transpose(intervals)
    assert ((low < np.mean(means)) & (np.mean(means) < high)).mean() >= 0.9
    assert (high - low).mean() < 2 * 3.92 * np.std(means)  # at most twice as wide as it need be


def test_a_gain_counts_only_beyond_its_standard_error():
    def trial(missed):
        misses = torch.zeros(1000).index_fill(0, torch.arange(*missed), 1)
        return Trial(Recipe(), 1000, 0.9, misses, torch.full((1000,), 0.7), torch.arange(1000))

    before = trial((0, 100))
    assert trial((20, 117)).clear_gain_over(before) < 0  # 20 repaired and 17 broken
    error = np.std(np.arange(1000) < 50, ddof=1) / 1000**0.5
    assert trial((0, 50)).clear_gain_over(before) == pytest.approx(2 * (0.05 - error) / 0.08)


@pytest.mark.parametrize("by_classes", [True, False])
@pytest.mark.parametrize("kind", ["within classes", "across classes", "both"])
def test_no_group_is_on_both_sides(by_classes, kind):
    rows = torch.arange(600)
    codes, within, across = rows // 60, rows // 6, 1000 + rows % 12
    groups = {
        "within classes": within,
        "across classes": across,
        "both": within.where(rows % 60 < 30, across),
    }[kind]
    for fold in range(4):
        part = split(codes, rows, 0.25, by_classes=by_classes, seed=0, fold=fold, groups=groups)
        assert not torch.isin(groups[part.scored], groups[part.fitted]).any()
        assert bool(torch.isin(codes[part.scored], codes[part.fitted]).any()) != by_classes
        assert len(part.fitted) > 300 > len(part.scored) >= 30


@pytest.mark.parametrize(
    ("originals", "copies", "width", "noise"),
    [(60, 6, 30, 0.2), (200, 2, 30, 0.05), (200, 6, 4, 0.003), (20, 50, 30, 0.01), (1500, 4, 30, 0.05)],
)
def test_near_copies_are_found_and_nothing_else(originals, copies, width, noise):
    source = torch.arange(originals).repeat(copies)
    x = 100 + torch.randn(originals, width)[source] + noise * torch.randn(len(source), width)
    assert (copies_in(x, source % 2) == source).double().mean() > 0.97
    assert len(copies_in(x[:originals], source[:originals] % 2).unique()) > 0.98 * originals


def test_a_tight_class_with_a_wrong_label_is_no_set_of_copies():
    codes = torch.arange(100) // 10
    x = torch.randn(10, 30)[codes] + 0.01 * torch.randn(100, 30)
    assert torch.equal(copies_in(x, codes.roll(1)), torch.arange(100))
