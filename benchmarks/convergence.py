"""Draw how each solver converges on the three problems: `python -m benchmarks.convergence FILE`."""

import click
import geoopt
import torch
from matplotlib.figure import Figure

import quotorch as qt
from benchmarks.solvers import PROBLEMS

_METHODS = {"L-BFGS": "lbfgs", "conjugate gradients": "cg", "trust regions": "trust-region"}


@click.command()
@click.argument("path", type=click.Path(dir_okay=False))
def main(path):
    figure = Figure(figsize=(10.5, 5.6), layout="constrained")
    grid = figure.subplots(2, len(PROBLEMS), sharey=True)
    for build, (by_step, by_time) in zip(PROBLEMS, grid.T, strict=True):
        torch.manual_seed(0)
        problem = build("cpu")
        for label, method in _METHODS.items():
            x = geoopt.ManifoldParameter(problem.start.clone(), manifold=problem.manifold)
            options = {"method": method, "tolerance": 1e-9}
            qt.optim.minimize(lambda p=problem, x=x: p.cost(x), x, max_iterations=1, **options)  # a warm-up
            x.data.copy_(problem.start)
            result = qt.optim.minimize(lambda p=problem, x=x: p.cost(x), x, max_iterations=3000, **options)
            norms = [step.gradient_norm for step in result.history]
            by_step.semilogy(norms, label=label)
            by_time.semilogy([step.seconds for step in result.history], norms)
        by_step.set(title=problem.title, xlabel="iterations")
        by_time.set(xlabel="seconds")
    for axes in grid.flat:
        axes.grid(alpha=0.3)
    grid[0, 0].legend(frameon=False)
    figure.supylabel("norm of the gradient", fontsize="medium")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
