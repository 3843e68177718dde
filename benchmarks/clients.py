"""The triplet loss and the retrieval scores, against pytorch-metric-learning."""

import functools

import torch
from pytorch_metric_learning import distances, losses, miners
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator

import quotorch as qt
from benchmarks.timing import median_seconds, print_rows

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
    print_rows("retrieval scores, 20,000×128", median_seconds(contenders, rounds=5))
