"""The spanning-tree, graph-consistency, N-pair and binomial losses."""

from itertools import combinations, permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import minimum_spanning_tree

from quotorch.losses import BinomialDevianceLoss, GraphConsistencyLoss, NPairLoss, SpanningTreeLoss
from quotorch.losses._prim import grow_trees
from tests.helpers import close, orthonormal
from tests.losses.helpers import label_lists, with_gradient

FORMS = ["matrix", "edges", "propagated"]


def two_streams(**options):
    loss = SpanningTreeLoss(boundary=2.0, **options)
    return lambda x, labels: loss(x[::2], labels[::2], x[1::2], labels[1::2])


def two_groups(**options):
    loss = GraphConsistencyLoss(sigma=4.0, **options)
    return lambda x, labels: loss(x.unflatten(0, (2, -1)), labels[: len(x) // 2])


LOSSES = {
    "npair": NPairLoss(),
    "binomial": BinomialDevianceLoss(),
    **{terms: two_streams(terms=terms) for terms in ("both", "graph", "shuffled")},
    **{form: two_groups(form=form) for form in FORMS},
}


def agree(ours, looped, x, labels):
    expected = with_gradient(lambda x, labels: looped(x, labels) + 0 * x.sum(), x.double(), labels)
    for actual, value in zip(with_gradient(ours, x, labels), expected, strict=True):
        close(actual, value)


def mean(terms):
    return sum(terms) / max(len(terms), 1)


def scipy_edges(x, labels):
    for label in set(labels):
        members = [i for i, other in enumerate(labels) if other == label]
        points = x.detach().cpu()[members]
        tree = minimum_spanning_tree((points[:, None] - points).norm(dim=2).numpy() + 1)  # 0 is no edge
        yield from ((members[i], members[j]) for i, j in zip(*tree.nonzero(), strict=True))


@pytest.mark.parametrize(
    ("terms", "positives"), [("both", "tree"), ("graph", "tree"), ("shuffled", "tree"), ("both", "all")]
)
@given(neat=label_lists, shuffled=label_lists)
def test_spanning_tree_equals_a_plain_loop(terms, positives, dtype, device, neat, shuffled):
    n, loss = len(neat), SpanningTreeLoss(boundary=1.5, margin=0.4, terms=terms, positives=positives)

    def looped(x, labels):
        def distance(pair):
            return (x[pair[0]] - x[pair[1]]).norm()

        def term(near, far):
            excess = [distance(pair) - 1.1 for pair in near] + [1.9 - distance(pair) for pair in far]
            return mean([value**2 for value in excess if value > 0])

        within = list(combinations(range(n), 2))
        edges = (
            scipy_edges(x, neat) if positives == "tree" else [(i, j) for i, j in within if neat[i] == neat[j]]
        )
        graph = term(edges, [(i, j) for i, j in within if neat[i] != neat[j]])
        others = range(n, len(x))
        mates = [[(i, j) for j in range(n) if labels[i] == neat[j]] for i in others]
        across = term(
            [min(pairs, key=distance) for pairs in mates if pairs],
            [(i, j) for i in others for j in range(n) if labels[i] != neat[j]],
        )
        return {"graph": graph, "shuffled": across, "both": graph + across}[terms]

    x = torch.randn(n + len(shuffled), 3, dtype=dtype, device=device)
    agree(lambda x, labels: loss(x[:n], neat, x[n:], shuffled), looped, x, neat + shuffled)


@given(labels=st.lists(st.integers(0, 3), min_size=1, max_size=40))
def test_trees_are_minimal_among_ties_and_with_spare_steps(labels, device):
    x, codes = torch.randint(3, (len(labels), 2), device=device).double(), torch.tensor(labels, device=device)
    distances, same = (x[:, None] - x).norm(dim=2), codes[:, None] == codes
    edges = grow_trees(distances, same, same.byte().argmax(1), len(x) - 1)
    assert minimum_spanning_tree(edges.cpu().numpy()).nnz == edges.sum() == len(x) - len(set(labels))
    close(distances[edges].sum(), sum(distances[edge] for edge in scipy_edges(x, labels)))


def test_spanning_tree_reads_no_value_off_the_cpu():
    x, labels = torch.empty(60, 8, device="meta"), torch.empty(60, dtype=torch.long, device="meta")
    assert SpanningTreeLoss()(x, labels, x, labels).shape == ()


@given(labels=label_lists)
def test_npair_equals_a_plain_loop(dtype, device, labels):
    def looped(x, labels):
        terms = []
        for a, p in permutations(range(len(x)), 2):
            if labels[a] == labels[p]:
                negatives = x[[label != labels[a] for label in labels]]
                terms.append((negatives @ x[a] - x[a] @ x[p]).exp().sum().log1p())
        return mean(terms)

    agree(NPairLoss(), looped, torch.randn(len(labels), 3, dtype=dtype, device=device), labels)


@given(labels=label_lists)
def test_binomial_deviance_equals_a_plain_loop(dtype, device, labels):
    def looped(x, labels):
        positive, negative = [], []
        for i, j in combinations(range(len(x)), 2):
            gap = x[i] @ x[j] / (x[i].norm() * x[j].norm()) - 0.5
            terms, factor = (positive, -2) if labels[i] == labels[j] else (negative, 50)
            terms.append((factor * gap).exp().log1p())
        return mean(positive) + mean(negative)

    agree(BinomialDevianceLoss(), looped, torch.randn(len(labels), 3, dtype=dtype, device=device), labels)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("groups", [2, 3])
def test_consistency_equals_a_plain_loop(form, groups, dtype, device):
    def looped(x, labels):
        graphs = [torch.stack([(-(g - row).square().sum(1) / 3).exp() for row in g]) for g in x]
        terms = []
        for a, b in combinations(range(groups), 2):
            gap = graphs[a] @ x[a] - graphs[b] @ x[b] if form == "propagated" else graphs[a] - graphs[b]
            if form == "edges":
                pairs = combinations(range(5), 2)
                terms.append(sum((2 if labels[i] == labels[j] else 0.5) * gap[i, j].abs() for i, j in pairs))
            else:
                terms.append(gap.square().sum().sqrt())
        return mean(terms)

    weights = {"same_class_weight": 2, "different_class_weight": 0.5} if form == "edges" else {}
    loss = GraphConsistencyLoss(sigma=3.0, form=form, **weights)
    agree(loss, looped, torch.randn(groups, 5, 3, dtype=dtype, device=device), [7, 2, 7, 2, 7])


@pytest.mark.parametrize("form", FORMS)
def test_identical_groups_give_zero(form, dtype, device):
    x = torch.randn(31, 7, dtype=dtype, device=device).repeat(3, 1, 1)
    value, gradient = with_gradient(GraphConsistencyLoss(sigma=9.0, form=form), x, torch.arange(31) % 4)
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize(
    ("name", "labels"), [("npair", [0, 1, 2, 3]), ("npair", [0] * 4), ("both", [0, 1, 2, 3])]
)
def test_nothing_to_learn_gives_a_zero_that_backpropagates(name, labels):
    value, gradient = with_gradient(LOSSES[name], 9 * torch.eye(4), torch.tensor(labels))
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
class TestEveryPairLoss:
    labels = torch.arange(16) % 3

    def test_gradcheck_and_rotation(self, loss):
        x = torch.randn(16, 3, dtype=torch.float64, requires_grad=True)
        assert loss(x, self.labels) > 0
        assert torch.autograd.gradcheck(lambda x: loss(x, self.labels), x)
        close(loss(x @ orthonormal(3, 3), self.labels), loss(x, self.labels))

    @pytest.mark.parametrize("size", [0.0, 1e-12, 1.0])
    def test_coinciding_rows_have_modest_gradients(self, loss, size):
        for rows in (3, 16):
            x = torch.randn(16, 3)
            x[:rows] = size
            assert with_gradient(loss, x, self.labels)[1].abs().max() < 10

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
    @pytest.mark.parametrize("row", [0, 15])
    def test_a_non_finite_embedding_shows(self, loss, bad, row):
        x = torch.rand(16, 3)
        x[row, 1] = bad
        for labels in (self.labels, torch.arange(16), torch.zeros(16).long()):
            assert not loss(x, labels).isfinite()

    @pytest.mark.parametrize("batch", [8, 32])
    def test_bfloat16_computes_in_float32(self, loss, batch, device):
        x, labels = torch.randn(batch, 4, device=device).bfloat16(), torch.arange(batch) % 3
        with torch.autocast(device.type, torch.bfloat16):
            assert loss(x, labels) == loss(x.float(), labels)
        close(with_gradient(loss, x, labels)[1], with_gradient(loss, x.float(), labels)[1], 0.02)

    def test_memory_is_quadratic(self, loss):
        with torch.profiler.profile(profile_memory=True) as profile:
            with_gradient(loss, torch.randn(240, 64), torch.arange(240) % 3)
        assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 16 * 240**2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SpanningTreeLoss(terms="neat"), "terms 'neat'"),
        (lambda: SpanningTreeLoss()(torch.ones(1, 2), [0], torch.ones(1, 3), [0]), "2 wide"),
        (lambda: BinomialDevianceLoss(boundary=30), "boundary is 30"),
        (lambda: GraphConsistencyLoss(same_class_weight=2), "form='edges'"),
        (lambda: GraphConsistencyLoss()(torch.ones(1, 2, 3), [0, 1]), "1 groups"),
        (lambda: GraphConsistencyLoss()(torch.ones(4, 3), [0, 1]), "unflatten"),
        (lambda: GraphConsistencyLoss()([torch.ones(2, 3), torch.ones(1, 3)], [0, 1]), "one shape"),
        (lambda: GraphConsistencyLoss()(torch.ones(2, 2, 3), [0, 1, 0, 1]), r"as \(2,\)"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
