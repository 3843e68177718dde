"""LMNC and WLMNC."""

import math
import pickle

import pytest
import torch
from safetensors.torch import load, load_file, save, save_file

from quotorch.losses import LMNCLoss, WLMNCLoss
from quotorch.losses._centers import Centers
from quotorch.nn import PrototypicalNetwork, RelationNetwork
from tests.helpers import close, orthonormal
from tests.losses.helpers import with_gradient

TARGETS = torch.tensor([0, 2, 1, 1, 0, 2, 2])
CLASSES = torch.tensor([40, 10, 20])
LABELS = torch.arange(20) % 5 * 10


def switched(embeddings, **options):
    loss = WLMNCLoss(**options).to(embeddings.device)
    loss.switch()
    loss.refresh(embeddings, LABELS)
    return loss


def episode(loss, value):
    """One whose LMNC loss, with β = 1, is ``value``."""
    return loss(torch.full((7, 3), float(value)), TARGETS, CLASSES)


def same_state(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


@pytest.mark.parametrize("kind", ["lmnc", "unswitched", "wlmnc", "learned"])
def test_equals_a_plain_loop(kind, dtype, device):
    x = torch.randn(20, 4, dtype=dtype, device=device)
    relation = RelationNetwork(torch.nn.Identity(), shape=4).to(device, dtype)

    def omega(own, other):
        a, b = (x[CLASSES[column] == LABELS].mean(0, keepdim=True) for column in (own, other))
        distance = relation.pairwise(a, b) if kind == "learned" else (a - b).square().mean()
        return math.exp(-float(distance) / (2 * 0.7**2)) if kind in ("wlmnc", "learned") else 1

    def looped(d, targets):
        total = 0
        for row, k in zip(d, targets, strict=True):
            pushes = [omega(k, j) * (0.3 + row[k] - row[j]).relu() for j in range(3) if j != k]
            total = total + 0.1 * row[k] + 0.9 * sum(pushes)
        return total / len(d)

    def ours(d, targets):
        if kind == "lmnc":
            return LMNCLoss(margin=0.3, beta=0.1)(d, targets)
        distance = relation.pairwise if kind == "learned" else None
        options = {"margin": 0.3, "beta": 0.1, "sigma": 0.7, "distance": distance}
        return (WLMNCLoss(**options) if kind == "unswitched" else switched(x, **options))(d, targets, CLASSES)

    d = torch.rand(7, 3, dtype=dtype, device=device)
    for pair in zip(with_gradient(ours, d, TARGETS), with_gradient(looped, d, TARGETS), strict=True):
        close(*pair, 1e-6 if dtype == torch.float64 else None)  # σ is stored in float32


@pytest.mark.parametrize("weighted", [False, True])
class TestBothLosses:
    def loss(self, weighted, rotation=None):
        """Of three support embeddings followed by seven queries."""
        pool = torch.randn(20, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
        loss = switched(pool if rotation is None else pool @ rotation) if weighted else LMNCLoss()
        network = PrototypicalNetwork(torch.nn.Identity())
        return lambda x, targets: loss(network(x[:3], [0, 1, 2], x[3:]), targets, *[CLASSES][:weighted])

    def test_gradcheck_and_rotation(self, weighted):
        x, rotation = torch.randn(10, 4, dtype=torch.float64, requires_grad=True), orthonormal(4, 4)
        loss = self.loss(weighted)
        assert torch.autograd.gradcheck(lambda x: loss(x, TARGETS), x)
        close(self.loss(weighted, rotation)(x @ rotation, TARGETS), loss(x, TARGETS), 1e-6)

    def test_degenerate_embeddings(self, weighted):
        loss, x = self.loss(weighted), torch.randn(10, 4)
        x[:4] = 0
        for rows in (x, torch.ones(10, 4)):
            assert with_gradient(loss, rows, TARGETS)[1].abs().max() < 5
        for bad in (torch.nan, torch.inf):
            x[5, 0] = bad
            assert not loss(x, TARGETS).isfinite()

    def test_bfloat16_computes_in_float32(self, weighted, device):
        loss, x = self.loss(weighted), torch.randn(10, 4, device=device).bfloat16()
        with torch.autocast(device.type, torch.bfloat16):
            value = loss(x, TARGETS)
        assert value == loss(x.float(), TARGETS)


def test_one_way_gives_zero_and_an_infinite_distance_shows():
    value, gradient = with_gradient(LMNCLoss(beta=0), torch.rand(3, 1), [0, 0, 0])
    assert value == 0
    assert not gradient.any()
    assert not LMNCLoss()(torch.tensor([[0.1, torch.inf]]), [0]).isfinite()


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_sigma_suits_the_data(scale):
    weights = switched(scale * torch.randn(20, 4)).weights()
    close(weights.diagonal(), torch.ones(5))
    close(weights[~torch.eye(5, dtype=torch.bool)].log().neg().median(), -math.log(0.7))
    close(switched(torch.ones(20, 4)).weights(), torch.ones(5, 5))


@pytest.mark.parametrize("shape", [(6,), (2, 4, 4)])
def test_a_learned_distance_is_asymmetric_and_leaves_the_network_alone(shape):
    network = RelationNetwork(torch.nn.Identity(), shape=shape)
    before = load(save(network.state_dict()))
    loss = switched(torch.randn(20, *shape), distance=network.pairwise)
    assert not torch.equal(loss.weights(), loss.weights().T)
    close(loss.weights(CLASSES), loss.weights()[CLASSES // 10][:, CLASSES // 10])
    assert network.training
    assert same_state(before, network.state_dict())
    assert not list(loss.parameters())


def test_switch_and_refresh_schedule():
    loss = WLMNCLoss(beta=1, window=2, tolerance=0.1, refresh_every=3)
    for value in [9, 9, 5, torch.nan, 5, 4.6]:
        episode(loss, value)
        episode(loss.eval(), 100)
        assert not loss.train().weighted
        assert not loss.refresh_due
    episode(loss, 4.6)
    assert loss.weighted
    close(episode(loss.eval(), 2), 2.0)
    with pytest.raises(RuntimeError, match="refresh"):
        episode(loss.train(), 1)
    refreshes = []
    for step in range(8):
        loss.switch()
        if loss.refresh_due:
            loss.refresh(torch.randn(20, 4), LABELS)
            refreshes.append(step)
        episode(loss, 1)
    assert refreshes == [0, 3, 6]


def test_a_fresh_loss_resumes_at_any_episode():
    unbroken, resumed = (WLMNCLoss(window=2, refresh_every=3) for _ in range(2))
    for step in range(10):
        distances, embeddings = torch.rand(7, 3) * 3**step, torch.randn(20, 4)
        values = []
        for loss in (unbroken, resumed):
            if loss.refresh_due:
                loss.refresh(embeddings, LABELS)
            values.append(loss(distances, TARGETS, CLASSES))
        assert values[0] == values[1]
        stored, resumed = save(resumed.state_dict()), WLMNCLoss(window=2, refresh_every=3)
        resumed.load_state_dict(load(stored))
    assert resumed.centers.shape == (5, 4)
    assert same_state(unbroken.state_dict(), resumed.state_dict())


@pytest.mark.parametrize("hooked", [True, False], ids=["of today", "without the load hook"])
def test_an_unpickled_loss_loads_centres_of_any_shape(hooked, monkeypatch):
    with monkeypatch.context() as patch:
        if not hooked:
            patch.setattr(Centers, "_resize_on_loading", lambda _: None)
        stored = pickle.dumps(WLMNCLoss())
    loss = pickle.loads(stored)
    loss.load_state_dict(switched(torch.randn(20, 4)).state_dict())
    assert loss.centers.shape == (5, 4)


def run_rank(rank, folder):
    torch.set_num_threads(1)  # a fork has none of its parent's threads
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2
    )
    loss = WLMNCLoss(beta=1, window=1)
    # Alone, rank 0 would switch after the second episode and rank 1 never.
    for value in [[1, 1, 9], [9, 5, 1]][rank]:
        assert not loss.weighted
        episode(loss, value)
    loss.refresh(torch.arange(20.0)[:, None].split(13)[rank], LABELS.split(13)[rank])
    save_file(loss.state_dict(), folder / str(rank))
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_ranks_switch_together_and_pool_their_centres(tmp_path):
    torch.multiprocessing.start_processes(run_rank, (tmp_path,), nprocs=2, start_method="fork")
    states, loss = [load_file(tmp_path / rank) for rank in "01"], WLMNCLoss()
    assert same_state(*states)
    loss.load_state_dict(states[0])
    assert loss.weighted
    close(loss.centers[:, 0], torch.arange(5) + 7.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LMNCLoss(beta=2), "beta is 2"),
        (lambda: LMNCLoss()(torch.rand(3), [0]), r"\(queries, ways\)"),
        (lambda: LMNCLoss()(torch.rand(2, 3), [0]), "one integer a query"),
        (lambda: LMNCLoss()(torch.rand(2, 3), [0, 17]), "target is 17"),
        (lambda: WLMNCLoss(distance=torch.nn.Identity()), "network.pairwise"),
        (lambda: WLMNCLoss()(torch.rand(7, 3), TARGETS, [1, 2]), r"as \(3,\)"),
        (lambda: switched(torch.rand(20, 2))(torch.rand(7, 3), TARGETS, [0, 10, 99]), "class 99"),
        (lambda: switched(torch.full((20, 2), torch.nan)), "diverged"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
