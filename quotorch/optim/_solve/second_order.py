"""Whether a solver has stopped at a minimum, by second derivatives, and if not, where to go on."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from quotorch.optim._solve.problem import Iterate
from quotorch.optim._solve.scalars import dot, norm, root_of_dot
from quotorch.optim._solve.trust_region import truncated_cg

_LEAST_PRODUCTS = 4
_MOST_TRIALS = 40


def newton_step(at: Iterate, products: int) -> tuple[Tensor, float] | None:
    """Newton's step and the fall that it predicts, unless that is lost in rounding.

    A point can stand still far from a minimum: at a kink, or where rounding hides a shallow valley.
    """
    if not at.steepness > 0:
        return None
    eps, radius = at.problem.eps, (at.size or 1.0) / (norm(at.steepest_descent()) or 1.0)
    u, _, fall = truncated_cg(at, radius, 100 * eps, products)
    return None if fall <= 100 * eps * abs(at.value) else (u, fall)


def size_along(at: Iterate, u: Tensor) -> float:
    """The size of the entries that `u` moves. One huge entry must not make the others' steps look short."""
    sizes = at.space.join([chart.extent() for chart in at.charts]).abs()
    typical = sizes.sort().values[(len(sizes) - 1) * 3 // 4].item() or math.inf
    return dot(sizes.clamp_max(10 * typical), u.abs() / (norm(u) or 1.0))


def lowest_curvature(at: Iterate, products: int) -> tuple[float, Iterate | None]:
    """The least curvature that Lanczos's method sees, and a lower point if that curvature is negative.

    It is never below the Hessian's lowest eigenvalue, in the preconditioner's metric.
    """
    # Along a symmetry of the cost, the curvature is as large as the gradient that is left.
    of_symmetry = 3 * norm(at.ascent) / (at.size or 1.0)
    tridiagonal, lowest = np.zeros((products + 1, products + 1)), math.inf
    for k, (_, alpha, beta) in enumerate(islice(_lanczos(at), products)):
        tridiagonal[k, k], tridiagonal[k + 1, k] = alpha, beta
        values, vectors = np.linalg.eigh(tridiagonal[: k + 1, : k + 1])
        lowest, rounding = float(values[0]), 30 * at.problem.eps * np.abs(values).max()
        if lowest < -max(rounding, of_symmetry):
            # The basis was not kept, to save memory, so the same iteration runs again.
            terms = (
                float(weight) * z for weight, (z, _, _) in zip(vectors[:, 0], _lanczos(at), strict=False)
            )
            return lowest, _down_along(at, sum(terms, torch.zeros_like(at.differential)), lowest)
        has_settled = k + 1 >= _LEAST_PRODUCTS and beta * abs(vectors[-1, 0]) < 0.03 * lowest
        if has_settled or beta <= rounding:
            break
    return lowest, None


def lower_neighbour(at: Iterate) -> Iterate | None:
    """A step each way along a random direction. It leaves a kink or a saddle that no curvature shows."""
    u = at.tangent_(at.space.noise(seed=1))
    for sign in (1, -1):
        length = sign * at.problem.eps**0.25 * (at.size or 1.0) / (norm(u) or 1.0)
        points = at.retract(u, length)
        fall = at.value - at.problem.call(points).item()
        if fall > 2 * abs(length * at.slope(u)) + 10 * at.noise:
            return at.problem.evaluate(points, at)
    return None


def _lanczos(at: Iterate) -> Iterator[tuple[Tensor, float, float]]:
    """Each vector z of the basis, with the tridiagonal matrix's entries on its diagonal and below it."""
    q = at.project_covector(at.space.noise(seed=0))
    z, before = at.tangent_(at.precondition(q).clone()), torch.zeros_like(q)
    beta = root_of_dot(q, z) * (norm(q) > 1e-3)  # or there is no direction to move in
    while 0 < beta < math.inf:
        q, z = q / beta, z / beta
        product, alpha = at.hessian_and_curvature(z)
        if not math.isfinite(alpha):
            return
        before, q = q, product.sub(q, alpha=alpha).sub_(before, alpha=beta)
        current, z = z, at.tangent_(at.precondition(q).clone())
        beta = root_of_dot(q, z)
        yield current, alpha, beta if math.isfinite(beta) else 0.0


def _down_along(at: Iterate, u: Tensor, curvature: float) -> Iterate | None:
    """The longest step tried that achieves a quarter of the fall which the curvature predicts."""
    u = u if at.slope(u) <= 0 else -u
    length = max((at.size or 1.0) / (norm(u) or 1.0), math.sqrt(1000 * at.noise / -curvature))
    for _ in range(_MOST_TRIALS):
        predicted = -curvature * length * length / 2
        if predicted < at.noise:
            break
        end = at.step(u, length)
        if end is not None and at.value - end.value > max(predicted / 4, at.noise):
            return end
        length /= 3
    return None
