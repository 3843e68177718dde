"""The triplet loss and the retrieval scores against pytorch-metric-learning, and search against faiss."""

import functools
import tempfile

import faiss
import torch
from pytorch_metric_learning import distances, losses, miners
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator

import quotorch as qt
from benchmarks.timing import median_seconds, one_thread, print_rows

PEER = "pytorch-metric-learning"


def _value_and_gradient(loss, embeddings, labels):
    value = loss(embeddings, labels)
    return value, *torch.autograd.grad(value, embeddings)


def triplets(device):
    squared = distances.LpDistance(normalize_embeddings=False, power=2)
    miner = miners.TripletMarginMiner(0.2, "semihard", distance=squared)
    peer = losses.TripletMarginLoss(0.2, distance=squared)
    both = {
        "quotorch": qt.losses.TripletLoss(margin=0.2, mining="semihard-all"),
        PEER: lambda x, labels: peer(x, labels, miner(x, labels)),
    }
    for batch, per_class in [(128, 4), (512, 8)]:
        torch.manual_seed(0)
        x = torch.nn.functional.normalize(torch.randn(batch, 128)).to(device).requires_grad_()
        labels = torch.arange(batch, device=device) // per_class
        calls = {name: functools.partial(_value_and_gradient, loss, x, labels) for name, loss in both.items()}
        torch.testing.assert_close(calls["quotorch"](), calls[PEER](), atol=2e-5, rtol=1e-4)
        print_rows(f"`semihard-all`, batch {batch}", median_seconds(calls, rounds=21))


@one_thread()
def retrieval(device):
    torch.manual_seed(0)
    labels = torch.arange(20_000) // 5
    x = (torch.randn(4_000, 128)[labels] + 1.5 * torch.randn(20_000, 128)).to(device)
    names = ("precision_at_1", "mean_average_precision_at_r", "r_precision")
    calculator = AccuracyCalculator(include=names, k="max_bin_count", device=torch.device("cpu"))
    contenders = {
        "quotorch": lambda: qt.evaluation.retrieval(x, labels),
        f"{PEER} with faiss" + ("" if x.is_cpu else ", on the CPU"): lambda: calculator.get_accuracy(
            x.cpu(), labels
        ),
    }
    ours, theirs = (call() for call in contenders.values())
    expected = [theirs[name] for name in names]
    torch.testing.assert_close([ours.recall[1], ours.map_at_r, ours.r_precision], expected, atol=1e-4, rtol=0)
    print_rows("retrieval scores, 20,000×128", median_seconds(contenders, rounds=3))
    by_size = {}
    for size in (5, 200, 2000, 10_000):
        labels = torch.arange(20_000) // size
        x = (torch.randn(4_000, 128)[labels] + 1.5 * torch.randn(20_000, 128)).to(device)
        by_size[f"{size:,} a class"] = functools.partial(qt.evaluation.retrieval, x, labels)
    print_rows("the same, by the classes' size", median_seconds(by_size, rounds=3))


@one_thread()
def search(_):
    """On the CPU, where the index is. Our time includes embedding the queries and building the results."""
    features = torch.randn(1_001_000, 64)
    with tempfile.TemporaryDirectory() as run:
        qt.train((features[:2000], torch.arange(2000) % 10), run, epochs=1, validation=0, progress=False)
        index, model = qt.search.Index(run, features[1000:], device="cpu", progress=False), qt.load(run)
    flat = faiss.IndexFlatL2(64)
    flat.add(index.embeddings)
    faiss.cvar.distance_compute_blas_threshold = 20 * 64  # by default, 1,000 queries take 8 times as long
    for count in (1, 1000):
        queries = features[:count]
        contenders = {
            "quotorch": functools.partial(index.search, queries, k=10),
            "faiss `IndexFlatL2`": functools.partial(flat.search, model.embed(queries).numpy(), 10),
        }
        ours, (squares, _) = (call() for call in contenders.values())
        distances = torch.tensor([[match["distance"] for match in one["matches"]] for one in ours])
        torch.testing.assert_close(distances**2, torch.from_numpy(squares), atol=1e-5, rtol=0)
        print_rows(f"exact search of 1,000,000×64, {count:,} at once", median_seconds(contenders, rounds=5))
