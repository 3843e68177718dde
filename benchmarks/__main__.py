"""Time quotorch against its peers, and print a Markdown table."""

import click
import torch

from benchmarks import clients, steps

SUITES = {
    "stiefel": steps.stiefel,
    "others": steps.others,
    "quotient": steps.quotient,
    "plain": steps.plain,
    "triplets": clients.triplets,
    "retrieval": clients.retrieval,
    "memory": clients.memory,
}


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--device", default="cpu", show_default=True)
def main(suites, device):
    print(f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads, float32\n")
    print("| work | by | ms | time against the first row |\n|---|---|--:|--:|")
    for name in suites or SUITES:
        SUITES[name](device)


main()
