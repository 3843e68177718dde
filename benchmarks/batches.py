"""`minimize_each` against a loop over `minimize`, and its gradients against those of unrolled steps."""

import geoopt
import torch

import quotorch as qt
from benchmarks.timing import one_thread, print_rows, seconds_of

_RATE = 0.08  # of the unrolled steps: the best of 0.02, 0.04, 0.08, 0.12 and 0.16 for 100 of them


def _eigenproblems(count, n, device):
    """The two lowest eigenvectors of matrices whose scales run from 1e-2 to 1e2."""
    like = {"dtype": torch.float64, "device": device}
    noise = torch.randn(count, n, n, **like) * torch.logspace(-2, 2, count, **like)[:, None, None]
    return noise + noise.mT, qt.manifolds.Grassmann().random(count, n, 2, **like)


def _solve(solver, matrices, start):
    x = geoopt.ManifoldParameter(start.clone(), manifold=qt.manifolds.Grassmann())
    return solver(lambda: (x * (matrices @ x)).sum((-2, -1)), x)


def eigenproblems_together(count, n):
    problem = _eigenproblems(count, n, "cpu")

    def solve():
        assert _solve(qt.optim.minimize_each, *problem).converged.all()

    return solve


def batches(device):
    matrices, starts = _eigenproblems(1000, 10, device)
    least = torch.linalg.eigvalsh(matrices)[:, :2].sum(1)
    torch.testing.assert_close(_solve(qt.optim.minimize_each, matrices, starts).value, least)
    on_cpu = list(zip(matrices.cpu(), starts.cpu(), strict=True))  # one small problem is faster there
    contenders = {
        "minimize_each": lambda: _solve(qt.optim.minimize_each, matrices, starts),
        "a loop over minimize, on the CPU": lambda: [_solve(qt.optim.minimize, *one) for one in on_cpu],
    }
    with one_thread():
        print_rows(
            "1,000 eigenproblems of 10×10", {name: seconds_of(call, 1) for name, call in contenders.items()}
        )


def rotation_layer(unrolled, scenes, matches, rate=_RATE):
    """The fit of `examples/learned_weights.py`: a function for its loss's gradient in the weights."""
    torch.manual_seed(0)
    rotations = qt.manifolds.SpecialOrthogonal()
    (truth, other), is_wrong = rotations.random(2, scenes, 3, 3), torch.rand(scenes, matches, 1) < 0.4
    points, noise, hints = torch.randn(scenes, matches, 7).split([3, 3, 1], 2)
    targets = (points @ other).where(is_wrong, points @ truth) + 0.05 * noise
    weights = (hints - 2 * is_wrong).softmax(1).requires_grad_()
    start = rotations.projx(points.mT @ (weights.detach() * targets))

    def lengths(R):
        return ((points @ R - targets).square().sum(2, True) + 0.01).sqrt()

    def by_unrolling():
        R = start
        for _ in range(unrolled):  # with the gradient written by hand, and Cayley's retraction
            gradient = R.mT @ points.mT @ (weights / lengths(R) * (points @ R - targets))
            half = rate / 4 * (gradient - gradient.mT)
            R = R @ torch.linalg.solve(torch.eye(3) + half, torch.eye(3) - half)
        return torch.autograd.grad((R - truth).square().sum(), weights)[0]

    def implicitly():
        R = geoopt.ManifoldParameter(start.clone(), manifold=rotations)
        result = qt.optim.minimize_each(lambda: (weights * lengths(R)).sum((1, 2)), R, differentiable=True)
        loss = (result.solution[0] - truth)[result.has_gradient].square().sum()
        return torch.autograd.grad(loss, weights)[0]

    return by_unrolling if unrolled else implicitly


def unrolling(_):
    """How many unrolled steps give the gradient of the solution."""
    exact = rotation_layer(0, 1000, 30)()
    print("\n| unrolled steps | scenes whose gradient is over 1 % off |\n|--:|--:|")
    for count in (10, 30, 100, 300):
        errors = (rotation_layer(count, 1000, 30)() - exact).norm(dim=1) / exact.norm(dim=1)
        print(f"| {count} | {(errors > 0.01).float().mean():.1%} |")
