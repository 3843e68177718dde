"""Three optimizers on a 1-Lipschitz MLP for MNIST, each with five rates to choose from."""

import statistics
import time

import click
import torch
from torch import nn
from torchvision.datasets import MNIST

import quotorch as qt

RADIUS, EPOCHS, BATCH = 0.5, 2, 250
RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
OPTIMIZERS = {
    "RiemannianAdam": qt.optim.RiemannianAdam,
    "AdamW": torch.optim.AdamW,
    "Muon": lambda weights, lr: torch.optim.Muon(weights, lr, adjust_lr_fn="match_rms_adamw"),
}


class SortPairs(nn.Module):
    def forward(self, x):
        first, second = x.chunk(2, 1)
        return torch.cat([first.maximum(second), first.minimum(second)], 1)


def trained(kind, rate, seed, images, labels):
    torch.manual_seed(seed)
    layers = [nn.Linear(784, 128), SortPairs(), nn.Linear(128, 128), SortPairs(), nn.Linear(128, 10)]
    model = qt.nn.constrain(nn.Sequential(*layers), qt.manifolds.Stiefel(), name="*.weight")
    # Muon takes only matrices, so every contender has the same Adam for the biases.
    optimizers = [
        kind([layer.weight for layer in layers[::2]], lr=rate),
        torch.optim.Adam([layer.bias for layer in layers[::2]], lr=1e-2),
    ]
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(images)).split(BATCH)]
    schedules = [torch.optim.lr_scheduler.LinearLR(one, 1.0, 0.0, len(batches)) for one in optimizers]
    for rows in batches:
        model.zero_grad()
        nn.functional.multi_margin_loss(model(images[rows]), labels[rows]).backward()
        for one in (*optimizers, *schedules):
            one.step()
    assert qt.verify.check_model(model)
    return model


@torch.no_grad()
def certified(model, images, labels):
    top, guesses = model(images).topk(2)
    return ((guesses[:, 0] == labels) & (top[:, 0] - top[:, 1] > 2**0.5 * RADIUS)).float().mean().item()


@click.command()
@click.argument("folder")
def main(folder):
    """FOLDER holds MNIST. The rate is chosen on the last 10,000 training images."""
    (images, labels), test = (
        (part.data.flatten(1) / 255, part.targets) for part in (MNIST(folder), MNIST(folder, train=False))
    )
    train, validation = (images[:50_000], labels[:50_000]), (images[50_000:], labels[50_000:])
    for name, kind in OPTIMIZERS.items():
        rate = max(RATES, key=lambda rate, kind=kind: certified(trained(kind, rate, 0, *train), *validation))
        started = time.process_time()
        scores = [100 * certified(trained(kind, rate, seed, *train), *test) for seed in (1, 2, 3)]
        seconds = (time.process_time() - started) / 3
        print(
            f"| {name} | {rate:g} | {statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f} % | "
            f"{seconds:.1f} s |"
        )


if __name__ == "__main__":
    main()
