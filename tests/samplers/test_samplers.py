from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quotorch.samplers import ClassBalancedSampler

LABELS = np.repeat(np.arange(250) * 7 - 40, 4)


def flat(batches):
    return [index for batch in batches for index in batch]


@given(sizes=st.lists(st.integers(3, 40), min_size=4, max_size=15), seed=st.integers(0, 99))
def test_batches_are_balanced_and_cover_all_that_fits(sizes, seed):
    labels = np.random.default_rng(seed).permutation(
        [f"c{c}" for c, size in enumerate(sizes) for _ in range(size)]
    )
    sampler = ClassBalancedSampler(labels, classes_per_batch=4, samples_per_class=3, seed=seed)
    batches = list(sampler)
    assert len(batches) == len(sampler)
    for batch in batches:
        assert len(set(batch)) == 12
        assert list(Counter(labels[batch]).values()) == [3] * 4
    seen = Counter(labels[list(set(flat(batches)))])
    assert seen == {f"c{c}": min(size, 3 * len(batches)) for c, size in enumerate(sizes)}


def test_an_epoch_shows_everything_through_a_data_loader():
    loader = torch.utils.data.DataLoader(range(1000), batch_sampler=ClassBalancedSampler(LABELS))
    assert len(loader) == 16
    assert len(torch.cat(list(loader)).unique()) == 1000


def test_seeds_and_epochs():
    before = torch.get_rng_state()
    sampler, twin = ClassBalancedSampler(LABELS, seed=3), ClassBalancedSampler(torch.tensor(LABELS), seed=3)
    first, second = list(sampler), list(sampler)
    assert first != second
    assert first != list(ClassBalancedSampler(LABELS, seed=4))
    for epoch, expected in [(1, second), (0, first), (0, first)]:
        twin.set_epoch(epoch)
        assert list(twin) == expected
    assert torch.equal(before, torch.get_rng_state())


def test_ranks_get_disjoint_batches():
    one, two = (list(ClassBalancedSampler(LABELS[:896], rank=rank, world_size=2)) for rank in (0, 1))
    assert len(one) == len(two) == 7
    assert sorted(flat(one + two)) == list(range(896))


@pytest.mark.parametrize("taken", [0, 5, 16])
def test_resume(taken):
    unbroken = ClassBalancedSampler(LABELS, seed=1)
    expected = list(unbroken) + list(unbroken)
    sampler, resumed = ClassBalancedSampler(LABELS, seed=1), ClassBalancedSampler(LABELS)
    batches = [batch for _, batch in zip(range(taken), sampler, strict=False)]
    resumed.load_state_dict(sampler.state_dict())
    while len(batches) < len(expected):
        batches += list(resumed)
    assert batches == expected


def test_a_trainer_that_sets_the_epoch_after_workers_have_fetched():
    unbroken, sampler, resumed = (ClassBalancedSampler(LABELS) for _ in range(3))
    epochs = [list(unbroken) for _ in range(3)]
    assert list(sampler) == epochs[0]  # as by workers that fetch a whole epoch ahead
    sampler.sampler.set_epoch(0)
    resumed.load_state_dict(sampler.state_dict())
    batches = iter(resumed)
    fetched = [next(batches), next(batches)]
    resumed.sampler.set_epoch(1)
    assert fetched + list(batches) == epochs[1]

    batches = iter(sampler)
    assert [next(batches), next(batches)] == epochs[0][:2]
    sampler.sampler.set_epoch(2)
    with pytest.warns(UserWarning, match="fetched 2 batches of epoch 0 before the trainer set epoch 2"):
        assert list(batches) == epochs[2][2:]


def test_a_small_class_is_named_or_never_repeated():
    labels = ["wren"] * 4 + ["jay"] * 4 + ["dodo"]
    with pytest.raises(ValueError, match="class 'dodo' has 1 of the 4"):
        ClassBalancedSampler(labels, classes_per_batch=3)
    assert sorted(flat(ClassBalancedSampler(labels, classes_per_batch=3, allow_small=True))) == list(range(9))


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 0, 1, 1], {"classes_per_batch": 3}, "have 2 classes"),
        ([0.5, 1.5], {}, "integers or strings"),
        ([1, "1"], {}, "mix strings and integers"),
        (LABELS, {"rank": 2, "world_size": 2}, "rank is 2"),
        (LABELS, {"samples_per_class": 0}, "samples_per_class is 0"),
    ],
)
def test_impossible_requests(labels, options, message):
    with pytest.raises(ValueError, match=message):
        ClassBalancedSampler(labels, **options)


def test_classes_are_drawn_in_proportion_to_what_they_are_owed():
    labels = np.repeat(np.arange(4), [1, 2, 3, 4])
    options = {"classes_per_batch": 1, "samples_per_class": 1}
    orders = np.array(
        [labels[flat(ClassBalancedSampler(labels, seed=seed, **options))] for seed in range(800)]
    )
    for place in (0, 5, 9):  # as in a uniform shuffle
        np.testing.assert_allclose(np.bincount(orders[:, place]) / 800, [0.1, 0.2, 0.3, 0.4], atol=0.05)
