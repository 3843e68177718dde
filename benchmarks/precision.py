"""What bfloat16 does to scores and drift. Its paths are forced, so this runs on any CPU, and times nothing.

DATA holds MNIST as torchvision stores it, and cub100 as folders of class folders.
"""

import importlib.util
from pathlib import Path

import click
import geoopt
import numpy as np
import torch
from scipy.linalg import hadamard
from torch.nn.functional import cross_entropy, normalize
from torchvision.datasets import MNIST

import quotorch as qt
from quotorch._torch.machine import choose_machine
from quotorch.data import read_samples
from quotorch.manifolds import _kernels
from quotorch.models.backbones import build_backbone
from quotorch.models.features import features_of

SGD = {"lr": 0.02, "momentum": 0.9}


def _drift(point):
    wide = point.detach().double()
    return float((wide.mT @ wide - torch.eye(wide.shape[-1])).abs().max())


def _ours(start, precision, **settings):
    point = geoopt.ManifoldParameter(start.clone(), manifold=qt.manifolds.Stiefel(precision=precision))
    return point, qt.optim.RiemannianSGD([point], **settings or SGD), lambda: point


def _pogo(start):
    from pogo import POGO, base

    point = torch.nn.Parameter(start.T.contiguous()[None])
    return point, POGO([point], base.SGD(momentum=SGD["momentum"]), SGD["lr"]), lambda: point[0].T


def training(data):
    """Two epochs of a 784-128-10 network whose first layer is orthonormal, at three seeds."""
    (x, y), (test_x, test_y) = (
        (one.data.flatten(1) / 255, one.targets) for one in (MNIST(data), MNIST(data, train=False))
    )
    arms = {"full": lambda start: _ours(start, "full"), "mixed": lambda start: _ours(start, "mixed")}
    for name, build in (arms | ({"pogo-torch": _pogo} if importlib.util.find_spec("pogo") else {})).items():
        scores, worst = [], 0.0
        for seed in range(3):
            torch.manual_seed(seed)
            (_, optimizer, weight), head = (
                build(qt.manifolds.Stiefel().random(784, 128).data),
                torch.nn.Linear(128, 10),
            )
            optimizers = (optimizer, torch.optim.SGD(head.parameters(), **SGD))
            for rows in torch.cat([torch.randperm(len(x)) for _ in range(2)]).split(128):
                cross_entropy(head((x[rows] @ weight()).relu()), y[rows]).backward()
                for one in optimizers:
                    one.step()
                    one.zero_grad()
                worst = max(worst, _drift(weight()))
            scores.append(float((head((test_x @ weight()).relu()).argmax(1) == test_y).double().mean()))
        print(f"| {name} | {', '.join(f'{100 * one:.2f}' for one in scores)} | {worst:.1e} |", flush=True)


def drift(_):
    """10,000 steps, whose rate goes up and down between 1e-4 and 1."""
    for name in ("random", "Hadamard"):
        for kind in ("changing", "constant"):
            torch.manual_seed(0)
            start = (
                qt.manifolds.Stiefel().random(256, 128).data
                if name == "random"
                else torch.tensor(hadamard(256)) / 16
            )
            (point, optimizer, _), worst = _ours(start, "mixed"), 0.0
            for step in range(10_000):
                if kind == "changing" or step % 500 == 0:
                    point.grad = torch.randn(start.shape) / 16
                optimizer.param_groups[0]["lr"] = 10 ** (-2 - 2 * np.cos(step / 300))
                optimizer.step()
                worst = max(worst, _drift(point))
            print(f"| {name} | {kind} gradients | {worst:.1e} |", flush=True)


def features(data):
    """R@1 and MAP@R of ResNet-18's features of ten training species."""
    samples = read_samples(data / "cub100/train")
    samples = samples.take((samples.codes() < 10).nonzero()[:, 0])
    backbone = build_backbone("resnet18.a1_in1k", pretrained=True, size=None)
    for backbone.precision in (torch.float32, torch.bfloat16):
        x = normalize(features_of(backbone, samples.names, choose_machine("cpu", progress=False)))
        scores = qt.evaluation.retrieval(x, samples.labels)
        print(f"| {backbone.precision} | {100 * scores.recall[1]:.2f} | {100 * scores.map_at_r:.2f} |")


@click.command()
@click.argument("table", type=click.Choice(["training", "drift", "features"]))
@click.argument("data", type=click.Path(exists=True, path_type=Path))
def main(table, data):
    _kernels.has_fast_bfloat16 = lambda: True
    {"training": training, "drift": drift, "features": features}[table](data)


main()
