"""Time quotorch against its peers, and print a Markdown table."""

import click
import torch

from benchmarks import (
    any_optimizer,
    batches,
    clients,
    growth,
    kernels,
    semidefinite,
    small_problems,
    solvers,
    steps,
    waiting,
)

SUITES = {
    suite.__name__: suite
    for suite in (
        *(
            steps.stiefel,
            steps.mixed,
            steps.many,
            steps.quotient,
            kernels.kernels,
            clients.triplets,
            clients.retrieval,
            clients.search,
        ),
        *(any_optimizer.any_optimizer, any_optimizer.sparse_table, any_optimizer.autoencoder),
        *(small_problems.small_problems, solvers.solvers, solvers.iteration, growth.solver_growth),
        *(batches.batches, batches.unrolling, growth.batch_growth, semidefinite.semidefinite),
        *(steps.plain, steps.resnet, steps.others, growth.growth, waiting.start_up, waiting.backbones),
    )
}


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--device", default="cpu", show_default=True)
def main(suites, device):
    print(f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads\n")
    print("| work | by | ms | time against the first row |\n|---|---|--:|--:|")
    for name in suites or SUITES:
        torch.manual_seed(0)
        SUITES[name](device)


main()
