"""Choose each head's learning rate for a demo, on a sixth of its training set. The test set is not used."""

import dataclasses
from pathlib import Path

import click

from quotorch.demos import data, linear
from quotorch.demos.comparison import HEADS

RATES = (0.03, 0.1, 0.3, 1.0, 3.0)


@click.command()
@click.argument("name", type=click.Choice(list(linear.RECIPES)))
@click.option("--data", "folder", type=click.Path(path_type=Path), default="data")
@click.option("--seeds", default=1)
def main(name, folder, seeds):
    whole = data.digits() if name == "digits" else data.mnist(folder)
    split = data.Split.holding_out(whole.train, whole.train_labels, 1 / 6)
    print("| rate | " + " | ".join(HEADS) + " |\n|---|---|---|---|")
    for rate in RATES:
        recipe = dataclasses.replace(linear.RECIPES[name], rates=dict.fromkeys(HEADS, rate))
        runs = [linear.compare(split, recipe, seed=seed, progress=False) for seed in range(seeds)]
        errors = [sum(run[head].knn_error for run in runs) / seeds for head in HEADS]
        print(f"| {rate} | " + " | ".join(f"{100 * error:.2f}" for error in errors) + " |", flush=True)


if __name__ == "__main__":
    main()
