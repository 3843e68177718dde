import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_metric_learning import distances, losses, miners, reducers

from quotorch.losses import NCALoss, TripletLoss, _triplet
from tests.helpers import close, orthonormal
from tests.losses.helpers import label_lists, with_gradient

MININGS = ["semihard", "semihard-all", "hard", "all"]
LOSSES = [*(TripletLoss(margin=1.0, mining=mining) for mining in MININGS), NCALoss()]
SQUARED = distances.LpDistance(normalize_embeddings=False, power=2)


def looped_triplets(x, labels, margin, mining, most):
    terms, count = [], len(labels)
    for a in range(count):
        distance = (x - x[a]).square().sum(1)
        following = [(a + offset) % count for offset in range(1, count)]
        positives = [distance[p] for p in following if labels[p] == labels[a]][:most]
        negatives = [distance[n] for n in range(count) if labels[n] != labels[a]]
        if not positives or not negatives:
            continue
        if mining == "hard":
            pairs = [(max(positives), min(negatives))]
        elif mining == "semihard":
            pairs = [(p, min((n for n in negatives if n >= p), default=max(negatives))) for p in positives]
        else:
            pairs = [(p, n) for p in positives for n in negatives if mining == "all" or p < n < p + margin]
        terms += [(p - n + margin).relu() for p, n in pairs]
    return sum(terms) / len(terms) if terms else 0 * x.sum()


@pytest.mark.parametrize("mining", MININGS)
@pytest.mark.parametrize("most", [None, 2])
@given(labels=label_lists, seed=st.integers(0, 1000))
def test_triplet_equals_a_plain_loop(mining, most, dtype, device, labels, seed):
    x = torch.randn(len(labels), 3, generator=torch.Generator().manual_seed(seed)).to(device, dtype)
    ours = with_gradient(TripletLoss(margin=2.0, mining=mining, max_positives=most), x, torch.tensor(labels))
    looped = with_gradient(lambda x, labels: looped_triplets(x, labels, 2.0, mining, most), x, labels)
    for actual, expected in zip(ours, looped, strict=True):
        close(actual, expected)


@pytest.mark.parametrize("mining", MININGS)
@pytest.mark.parametrize("sizes", [(6, 5, 5), (35, 4, 1)], ids=["few positives", "many positives"])
def test_triplet_ties_follow_the_definition(mining, sizes):
    labels = torch.arange(3).repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    x = torch.randint(3, (len(labels), 2)).float()
    close(TripletLoss(margin=1.0, mining=mining)(x, labels), looped_triplets(x, labels, 1.0, mining, None))


@pytest.mark.parametrize("mining", MININGS)
def test_triplets_mined_a_few_anchors_at_a_time_equal_a_plain_loop(mining, monkeypatch):
    monkeypatch.setattr(_triplet, "_MINED_ENTRIES", 4 * 14)
    x, labels = (
        torch.randn(14, 3, dtype=torch.float64),
        torch.tensor([0, 1, 2, 3, 4, 4, 0, 0, 1, 0, 4, 2, 0, 9]),
    )
    ours = with_gradient(TripletLoss(margin=2.0, mining=mining), x, labels)
    looped = with_gradient(lambda x, labels: looped_triplets(x, labels, 2.0, mining, None), x, labels)
    for actual, expected in zip(ours, looped, strict=True):
        close(actual, expected)


@pytest.mark.parametrize(
    ("mining", "miner"),
    [
        ("semihard-all", miners.TripletMarginMiner(0.5, "semihard", distance=SQUARED)),
        ("hard", miners.BatchHardMiner(distance=SQUARED)),
        ("all", lambda *_: None),
    ],
)
def test_triplet_equals_pytorch_metric_learning(mining, miner):
    x, labels = torch.randn(90, 5, dtype=torch.float64), torch.randint(8, (90,))
    peer = losses.TripletMarginLoss(0.5, distance=SQUARED, reducer=reducers.MeanReducer())
    theirs = with_gradient(lambda x, labels: peer(x, labels, miner(x, labels)), x, labels)
    for actual, expected in zip(
        with_gradient(TripletLoss(margin=0.5, mining=mining), x, labels), theirs, strict=True
    ):
        close(actual, expected)


@given(labels=label_lists)
def test_nca_equals_a_plain_loop(dtype, device, labels):
    def looped(x, labels):
        errors = []
        for i, label in enumerate(labels):
            weights = {j: (-(x[i] - x[j]).square().sum() / 2).exp() for j in range(len(x)) if j != i}
            own = [weight for j, weight in weights.items() if labels[j] == label]
            errors += [1 - sum(own) / sum(weights.values())] if own else []
        return sum(errors) / len(errors) if errors else 0 * x.sum()

    x = torch.randn(len(labels), 3, dtype=dtype, device=device)
    ours = with_gradient(NCALoss(temperature=2.0), x, torch.tensor(labels))
    for actual, expected in zip(ours, with_gradient(looped, x, labels), strict=True):
        close(actual, expected)


@pytest.mark.parametrize("loss", LOSSES, ids=str)
class TestEveryLoss:
    labels = torch.arange(12) % 3

    def test_gradcheck_and_invariance(self, loss):
        x = torch.randn(12, 4, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(lambda x: loss(x, self.labels), x)
        close(loss(x @ orthonormal(4, 4), self.labels), loss(x, self.labels))
        close(loss(x.float() + 1000, self.labels), loss(x, self.labels), 1e-3)

    def test_no_positive_pair_gives_a_zero_that_backpropagates(self, loss):
        value, gradient = with_gradient(loss, torch.randn(4, 3), torch.arange(4))
        assert value == 0
        assert not gradient.any()

    def test_identical_and_zero_rows_have_modest_gradients(self, loss):
        for x in (torch.ones(12, 3), torch.cat([torch.zeros(2, 3), torch.randn(10, 3)])):
            assert with_gradient(loss, x, self.labels)[1].abs().max() < 5

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    def test_a_non_finite_embedding_shows(self, loss, bad):
        x = torch.randn(12, 3)
        x[5, 1] = bad
        assert not loss(x, self.labels).isfinite()
        assert not loss(x, torch.arange(12)).isfinite()

    @pytest.mark.parametrize("batch", [8, 32])
    def test_bfloat16_and_autocast_compute_in_float32(self, loss, batch, device):
        x, labels = torch.randn(batch, 4, device=device).bfloat16(), torch.arange(batch) % 4
        with torch.autocast(device.type, torch.bfloat16):
            value, gradient = with_gradient(loss, x, labels)
        assert value == loss(x.float(), labels)
        assert gradient.dtype == torch.bfloat16

    def test_memory_is_quadratic(self, loss):
        with torch.profiler.profile(profile_memory=True) as profile:
            with_gradient(loss, torch.randn(600, 4), torch.arange(600) % 3)
        assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 16 * 600**2

    def test_bad_batches_are_explained(self, loss):
        for x, labels, message in [
            (torch.randn(4, 2), torch.arange(5), r"\(5,\) for 4 embeddings"),
            (torch.randn(4), torch.arange(4), r"\(batch, width\)"),
            (torch.randn(4, 2), torch.rand(4), "integers"),
            (torch.randn(2, 2), ["a", "b"], "integer labels"),
        ]:
            with pytest.raises(ValueError, match=message):
                loss(x, labels)


@pytest.mark.parametrize("option", [{"mining": "easy"}, {"margin": -1}, {"max_positives": 0}])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        TripletLoss(**option)


@pytest.mark.parametrize("mining", MININGS)
def test_an_outlier_spoils_no_other_triplet_and_an_overflow_shows(mining):
    x, labels = torch.randn(33, 16), torch.arange(-1, 32) // 4
    x[0] = 1e5
    loss = TripletLoss(mining=mining)
    close(loss(x, labels), looped_triplets(x.double(), labels, 0.2, mining, None), 1e-4)
    x[0] = 1e20
    assert not loss(x, labels).isfinite()


@pytest.mark.parametrize("sizes", [[4] * 6, [2] * 5, [12], [3, 3, 6], [4, 2, 6], [1] * 4])
def test_small_balanced_batches_are_mined_as_any_other(sizes, dtype, monkeypatch):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    x = (torch.randint(4, (len(labels), 3)) / 4).to(dtype).requires_grad_()  # with many ties
    loss = TripletLoss(margin=0.25, mining="semihard-all")
    ours = loss(x, labels)
    monkeypatch.setattr("quotorch.losses._triplet.weigh_small_batch_", lambda *_: None)
    torch.testing.assert_close(ours, expected := loss(x, labels))
    torch.testing.assert_close(*(torch.autograd.grad(one, x) for one in (ours, expected)))
