"""The two-stream, matched-groups and episode samplers."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quotorch.samplers import EpisodeSampler, MatchedGroupsSampler, TwoStreamSampler

LABELS = np.repeat(np.arange(40) * 7 - 40, 6)
SAMPLERS = {
    "two-stream": partial(TwoStreamSampler, classes_per_batch=4, samples_per_class=6),
    "matched": partial(MatchedGroupsSampler, groups=3, classes_per_batch=4, samples_per_class=2),
    "episodes": partial(EpisodeSampler, ways=4, shots=2, queries=4, episodes=10),
}


@st.composite
def uneven_labels(draw):
    sizes = draw(st.lists(st.integers(12, 30), min_size=4, max_size=9))
    return np.random.default_rng(0).permutation(np.repeat([f"c{size}" for size in range(len(sizes))], sizes))


def assert_a_class_a_row(table):
    assert (table == table[:, :1]).all()
    assert len(set(table[:, 0])) == len(table)


@given(labels=uneven_labels())
def test_two_streams_are_neat_then_shuffled(labels):
    for batch in SAMPLERS["two-stream"](labels):
        assert len(set(batch)) == len(batch) == 48
        assert_a_class_a_row(labels[batch[:24]].reshape(4, 6))


def test_a_recurring_neat_batch_meets_new_shuffled_ones():
    assert len(SAMPLERS["two-stream"](LABELS)) == 10
    batches = list(SAMPLERS["two-stream"](LABELS, batches=110))
    assert list(Counter(tuple(batch[:24]) for batch in batches).values()) == [11] * 10
    assert len(set(map(tuple, batches))) == 110
    for stream in np.hsplit(np.array(batches), 2):
        assert len(np.unique(stream)) == 240
    assert min(len(set(LABELS[batch[24:]])) for batch in batches) > 10


@given(labels=uneven_labels())
def test_groups_match(labels):
    for batch in SAMPLERS["matched"](labels):
        groups = labels[batch].reshape(3, 4, 2)
        assert len(set(batch)) == 24
        assert (groups == groups[0]).all()
        assert_a_class_a_row(groups[0])


@given(labels=uneven_labels())
def test_episodes_come_class_by_class(labels):
    for batch in SAMPLERS["episodes"](labels):
        assert len(set(batch)) == 24
        assert_a_class_a_row(labels[batch].reshape(4, 6))


@pytest.mark.parametrize("build", SAMPLERS.values(), ids=SAMPLERS)
class TestEverySampler:
    def test_seeds_and_epochs(self, build):
        sampler = build(LABELS, seed=3)
        first = list(sampler)
        assert first == list(build(LABELS, seed=3))
        assert first not in (list(sampler), list(build(LABELS, seed=4)))

    def test_ranks_take_turns(self, build):
        whole = list(build(LABELS))
        assert len(set(map(tuple, whole))) == 10
        assert [list(build(LABELS, rank=rank, world_size=2)) for rank in (0, 1)] == [whole[::2], whole[1::2]]

    def test_resume(self, build):
        sampler, resumed = build(LABELS, seed=1), build(LABELS)
        list(sampler)
        second_epoch = iter(sampler)
        next(second_epoch)
        resumed.load_state_dict(sampler.state_dict())
        assert [list(resumed), list(resumed)] == [list(second_epoch), list(sampler)]

    def test_impossible_requests(self, build):
        with pytest.raises(ValueError, match=r"class 'dodo' has 5 of the 6 .* drop the class$"):
            build(list("abcd") * 20 + ["dodo"] * 5)
        with pytest.raises(ValueError, match="is 4, but the labels have 3 classes"):
            build(list("abc") * 20)


def test_two_streams_need_enough_samples_for_both():
    with pytest.raises(ValueError, match="need 48 samples, but there are 42"):
        SAMPLERS["two-stream"](LABELS[:42])
