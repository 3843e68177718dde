"""The few-shot networks and score."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import Identity

from quotorch.evaluation import few_shot
from quotorch.losses import LMNCLoss
from quotorch.nn import ConvNet4, PrototypicalNetwork, RelationNetwork
from quotorch.samplers import EpisodeSampler
from tests.helpers import close

NETWORKS = {
    "prototypical": lambda: PrototypicalNetwork(ConvNet4(width=8)),
    "relation on vectors": lambda: RelationNetwork(ConvNet4(width=8), shape=8),
    "relation on maps": lambda: RelationNetwork(
        ConvNet4(width=8, feature_maps=True), shape=(8, 4, 4), hidden=8
    ),
}
NAMES = ["wren", "jay", "wren", "dodo", "wren"]


def blobs(*shape, noise):
    labels = torch.arange(80) % 8
    return torch.randn(8, *shape)[labels] + noise * torch.randn(80, *shape), labels


def test_conv_net_shapes():
    assert ConvNet4()(torch.rand(2, 1, 28, 28)).shape == (2, 64)
    assert ConvNet4(channels=3, width=4)(torch.rand(2, 3, 84, 40)).shape == (2, 4 * 5 * 2)
    assert ConvNet4(width=4, feature_maps=True)(torch.rand(2, 1, 28, 28)).shape == (2, 4, 7, 7)


def test_prototypical_distances_equal_a_plain_loop(dtype, device):
    support, queries = (torch.randn(2, 5, 6, dtype=dtype, device=device) + 10).unbind()
    means = [support[3], support[1], support[::2].mean(0)]
    expected = [torch.stack([(query - mean).square().sum() / 6 for mean in means]) for query in queries]
    close(PrototypicalNetwork(Identity())(support, NAMES, queries), torch.stack(expected))


def test_baseline_losses():
    distances, targets = torch.tensor([[0.5, 0.25]]), torch.tensor([1])
    prototypical = PrototypicalNetwork(Identity(), temperature=0.25)
    close(prototypical.baseline_loss(distances, targets), np.log1p(np.exp(-1)))
    close(RelationNetwork(Identity()).baseline_loss(distances, targets), (0.5**2 + 0.25**2) / 2)


def test_the_relation_of_zero_vectors_has_modest_gradients():
    network, x = RelationNetwork(Identity(), shape=8), torch.zeros(4, 8, requires_grad=True)
    network.baseline_loss(network(x[:2], [0, 1], x[2:]), torch.arange(2)).backward()
    assert x.grad.abs().max() < 5


@pytest.mark.parametrize("build", NETWORKS.values(), ids=NETWORKS)
class TestEveryNetwork:
    def test_all_ways_to_the_distances_agree(self, build, device):
        network, (support, queries) = build().to(device).eval(), torch.rand(2, 5, 1, 16, 16, device=device)
        distances = network(support, NAMES, queries)
        nearest = [sorted(set(NAMES))[column] for column in distances.argmin(1)]
        embedded, asked = network.encoder(support), network.encoder(queries)
        close(network.distances(embedded, NAMES, asked), distances)
        network.train().encoder.blocks[0].eval()
        modes = [module.training for module in network.modules()]
        close(network.pairwise(asked, embedded[[3, 1]]), distances[:, :2])
        assert network.classify(support, NAMES, queries) == nearest
        assert modes == [module.training for module in network.modules()]

    @pytest.mark.slow
    @pytest.mark.parametrize("margin", [False, True], ids=["baseline", "lmnc"])
    def test_learns(self, build, margin):
        network, (images, labels) = build(), blobs(1, 16, 16, noise=0.7)
        loss = LMNCLoss() if margin else network.baseline_loss
        optimizer = torch.optim.Adam(network.parameters(), 0.01)

        def accuracy():
            embeddings = network.encoder(images)
            return few_shot(embeddings, labels, episodes=20, distance=network.pairwise).accuracy

        before = accuracy()
        for batch in EpisodeSampler(labels, ways=5, queries=2, episodes=50):
            rows = images[batch].unflatten(0, (5, 3))
            distances = network(rows[:, 0], range(5), rows[:, 1:].flatten(0, 1))
            optimizer.zero_grad()
            loss(distances, torch.arange(10) // 2).backward()
            optimizer.step()
        assert accuracy() > max(before + 0.1, 0.85)

    def test_bfloat16(self, build):
        images = torch.rand(5, 1, 16, 16).bfloat16()
        distances = build().bfloat16()(images, NAMES, images)
        assert distances.dtype == torch.float32
        assert distances.isfinite().all()


def test_few_shot_equals_a_plain_loop(dtype, device):
    x, labels = blobs(3, noise=1.0)
    order = x[:, 0].argsort()
    x, labels = x[order].to(device, dtype), labels[order]
    options, accuracies = {"ways": 4, "shots": 2, "queries": 3, "episodes": 30, "seed": 5}, []
    for batch in EpisodeSampler(labels, **options):
        rows = x[batch].view(4, 5, 3)
        means = rows[:, :2].mean(1)
        right = [int((means - query).norm(dim=1).argmin()) == k for k in range(4) for query in rows[k, 2:]]
        accuracies.append(np.mean(right))
    scores = few_shot(x, labels, **options)
    low, high = stats.ttest_1samp(accuracies, 0).confidence_interval()
    assert scores.accuracy == pytest.approx((low + high) / 2)
    assert scores.half_width == pytest.approx((high - low) / 2)
    assert few_shot(x, labels, distance=torch.cdist, **options) == scores
    shuffle = torch.randperm(80)
    assert few_shot(x[shuffle].cpu().numpy(), labels[shuffle], **options) == scores


def test_collapsed_embeddings_score_zero():
    assert few_shot(torch.ones(80, 3), torch.arange(80) % 8, episodes=5).accuracy == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ConvNet4()(x.view(5, 1, 2, 2)), "at least 16 pixels"),
        (lambda x: RelationNetwork(Identity())(x, NAMES, x), r"shape=\(4,\)"),
        (lambda x: PrototypicalNetwork(Identity())(x, NAMES[:2], x), "5 support samples have 2 labels"),
        (lambda x: PrototypicalNetwork(Identity())(x, NAMES, x[0]), "one shape"),
        (lambda x: PrototypicalNetwork(Identity()).classify(x, NAMES, x * torch.nan), "not finite"),
        (lambda x: few_shot(x, NAMES, ways=2), "class 'dodo' has 1 of the 6"),
        (lambda x: few_shot(x * torch.nan, NAMES), "NaN"),
        (lambda x: few_shot(*blobs(2, noise=1), distance=lambda a, b: b @ a.T), r"\(queries, ways\)"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.rand(5, 4))
