"""`check_hessian`: f(Retr(tu)) = f(x) + ⟨df, Retr(tu) − x⟩ + t²/2·⟨Hess f[u], u⟩ + O(t³).

The middle term follows the retraction's own curve, so the test holds for one of first order too.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import geoopt
import torch
from torch import Tensor
from torch.nn import Module

from quotorch.optim._solve.problem import Iterate, Problem
from quotorch.optim._solve.start import first_iterate
from quotorch.optim._solve.variables import Variable
from quotorch.verify._check import Measure, UndecidedError, run_check, slope_measure, tolerance_for
from quotorch.verify._gradient import check_subjects
from quotorch.verify._objective import Loss, Objective
from quotorch.verify._probe import dot, noise_like, pairings, size
from quotorch.verify._report import Report
from quotorch.verify._slope import rounding_noise, taylor_curve
from quotorch.verify._state import seeded


@torch.inference_mode(False)
def check_hessian(
    subject: Module | Tensor,
    loss: Loss,
    *,
    weight: Module | str | None = None,
    manifold: geoopt.Manifold | None = None,
    seed: int = 0,
) -> Report:
    """Check the Hessian of a loss, as autograd gives it to the trust regions of `minimize`.

    With the Hessian's term, the error of the predicted loss must fall with the cube of the step's length. The
    Hessian must also be symmetric.

    For y = retr(x, tu), that error is f(y) − f(x) − ⟨df, y − x⟩ − t²/2·⟨Hess f[u], u⟩, so the test holds for
    a retraction of first order too. Where the metric is not the dot product,
    the product differs from the Riemannian Hessian by a multiple of the gradient.

    Args:
        subject: A model, or a tensor.
        loss: A function of the subject that returns its loss on one fixed batch.
        weight: The weight to check, as a layer of the model, a layer's name or a parameter's name. The
            default is each constrained weight or, if there is none, each trainable parameter.
        manifold: The manifold to check on. The default is the weight's own, or else Euclidean space.
        seed: The seed of the directions, and of any random draws in the loss.

    Returns:
        A report with a row for the slope and a row for the symmetry of each weight.
    """
    rows = []
    for objective in check_subjects(subject, loss, weight, manifold, seed):
        x = objective.x
        for name, check in {"slope": _taylor_test, "symmetry": _symmetry}.items():
            # Seed + 1, or directions could repeat the loss's own draws.
            with seeded(seed + 1, x.device), torch.no_grad():
                measure = partial(_at_start, objective, manifold or objective.manifold, check)
                rows.append(run_check(f"{objective.name}: {name}", measure, tolerance_for(x.dtype, None)))
    return Report(f"{type(subject).__name__}: Hessian of the loss", tuple(rows))


def _at_start(
    objective: Objective, manifold: geoopt.Manifold | None, check: Callable[[Iterate], Measure]
) -> Measure:
    x = objective.x.clone().requires_grad_()
    problem = Problem(
        lambda: objective.evaluate(x), [Variable(x, manifold, objective.name)], second_order=True
    )
    problem.has_second_derivatives = False  # or a custom function's would be replaced by differences
    return check(first_iterate(problem, [one.start() for one in problem.variables]))


def _tangent(at: Iterate) -> Tensor:
    u = at.tangent_(noise_like(at.differential))
    if size(u) < 1e-3 / math.sqrt(u.numel()):
        raise UndecidedError("the manifold has no direction to move in")
    return at.tangent_(u / size(u))


def _taylor_test(at: Iterate) -> Measure:
    u = _tangent(at)
    product = at.exact_hessian(u)
    # Along a random direction the curvature may cancel. Along the Hessian's product it is large.
    steps = [u] + ([at.tangent_(product / size(product))] if size(product) > 0 else [])
    # Keep each step under about 1/2 in the metric, so that none reaches the edge of a Poincaré ball.
    steps = [
        step * min(at.size or 1.0, 1.0, abs(dot(step, at.precondition(step))) ** 0.5 or 1.0) / 2
        for step in steps
    ]
    curvatures = [dot(step, at.exact_hessian(step)) for step in steps]
    origin = at.space.join(at.points)

    def remainder(step: Tensor, curvature: float, t: float) -> float:
        points = at.retract(step, t)
        rise = at.problem.call(points).item() - at.value
        return rise - dot(at.differential, at.space.join(points) - origin) - t * t * curvature / 2

    def error(t: float) -> float:
        # Step both ways, because on one side alone the terms in t³ and t⁴ can cancel.
        pairs = list(zip(steps, curvatures, strict=True))
        return math.hypot(*(remainder(*pair, sign * t) for pair in pairs for sign in (1, -1)))

    noise = max(rounding_noise(error, at.problem.eps * (at.size or 1.0) / size(steps[0])), at.rounding / 8)
    # geoopt's hyperboloid clamps the length of a short step, which leaves an error of the first order.
    curvature = max(map(abs, curvatures))
    curve = taylor_curve(error, expected=3, noise=noise, slack=1e-7 * curvature)
    found = slope_measure(curve)
    # A wrong Hessian's error fades as t². That of a kink ends at once, where steps fall short of it.
    end = curve.fitted.stop
    if not found.residual <= (found.tolerance or 0) and 0 < end < len(curve.steps):
        left = curve.errors[end] + noise
        if curve.errors[end - 1] > 30 * left:
            if left > 1e-2 * curve.steps[end] ** 2 * curvature:
                raise UndecidedError("a kink near the point hides the second derivative: try other data")
            return replace(found, residual=0.0, note="a kink bends the slope; shorter steps agree")
    # A pass counts only if a wrong second derivative would have shown at the shortest fitted step.
    shortest = curve.steps[max(curve.fitted.stop - 1, 0)]
    quadratic = shortest * shortest * curvature / 2
    if found.residual <= (found.tolerance or 0) and 0 < quadratic < 200 * noise:
        raise UndecidedError(f"rounding hides the second derivative in {u.dtype}: try float64, or other data")
    return found


def _symmetry(at: Iterate) -> Measure:
    us = [_tangent(at) for _ in range(3)]
    products = [at.exact_hessian(u) for u in us]
    matrix = pairings(dot, us, products)
    # The cost's curvature and the manifold's may cancel, and leave only their rounding.
    terms = math.hypot(*map(size, at.euclidean)) / (at.size or 1.0)
    scale = max(*map(size, products), terms) / math.sqrt(us[0].numel())
    return Measure(size(matrix - matrix.T) / (max(size(matrix), scale) or 1.0))
