"""`check_manifold`: its options, and the list of checks."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral

import geoopt
import torch
from torch import Tensor

from quotorch._util.checks import check_choice, check_count
from quotorch.verify import _descent, _motion, _quotient, _stepping, _tangent
from quotorch.verify._check import CHECKED_DTYPES, Check, Measure, describe, run_check, tolerance_for, worst
from quotorch.verify._group import Action, Layout
from quotorch.verify._points import first_point, membership, points_around
from quotorch.verify._probe import Probe, name_of
from quotorch.verify._rank import projection_rank
from quotorch.verify._report import Report
from quotorch.verify._state import seeded

PointCheck = Callable[[Probe, Tensor], Measure]


def check_manifold(
    manifold: geoopt.Manifold,
    shape: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    point: Tensor | None = None,
    dimension: int | None = None,
    group: Action | str | None = "auto",
    order: int = 1,
    steps: int = 300,
    tolerance: float | None = None,
) -> Report:
    """Check that a manifold's methods make one consistent geometry.

    A row is the worst of up to three points: a drawn one, one a step away, and its negative. The slow rows
    (projection rank, drift and rank loss) use only the last. Below, P is `proju` and g is `inner`.

    - *membership*: the point is on the manifold, and `projx` brings a disturbed one back.
    - *tangency*: Pu is tangent.
    - *metric symmetry*: g(u, v) = g(v, u), and `inner(x, u)` is g(u, u).
    - *metric positivity*: g is positive on a Krylov space of up to 8 dimensions. The residual is its
      condition number.
    - *component inner*, *second moment*: each broadcasts against u, is quadratic, and is positive where u is
      not zero.
    - *projection idempotent*: PPu = Pu.
    - *projection self-adjoint*: ⟨Pu, v⟩ = ⟨u, Pv⟩, in g or in the dot product.
    - *projection rank*: P's rank is that of `projx`'s derivative, less the dimension of the group's orbits.
    - *gradient*: `egrad2rgrad(x, ∇)` is tangent, and its g-product with a tangent u is ⟨∇, u⟩.
    - *retraction membership*, *at zero*: `retr` ends on the manifold, and `retr(x, 0)` is x.
    - *retraction first order*: ‖`retr(x, tu)` − x − tu‖ falls as t².
    - *retraction second order*: its tangent part falls as t³. This needs g to be the dot product.
    - *transport tangency*, *at zero*, *linearity*, *continuity*: for each of `transp`, `transp_follow_retr`
      and `retr_transp` that exists. Each must tend to the identity as the step shrinks, without a jump.
    - *drift*: a walk by `retr` alone stays on the manifold, and never jumps.
    - *geodesics*: those of `expmap`, `logmap` and `dist` that exist agree with `retr` and `inner` over a
      short step, and with each other over a long one. The residual is a multiple of what is allowed.
    - *damped gradient*: on quotorch's quotient, a step's direction solves g(v, w) + η⟨v, w⟩ = ⟨∇, w⟩ for
      every w, with η zero or the gradient's length.
    - *kernel*: the kernel that a step would run at this shape, dtype and device gives the methods' gradient,
      retraction and transport, in both memory layouts. The mixed one may be off by 2 % of a step.
    - *rank loss*: on a quotient whose points can lose rank, over 50 steps from near a best point of half the
      rank, the cost under each optimizer stays below 1e-4, or below ten times that under `torch.optim`. A
      step along the exact gradient fails it.
    - *group invariance*: `inner`, `proju`, `egrad2rgrad`, `retr` and `transp` commute with the group.
    - *horizontal vs vertical*: Pu is g-orthogonal to the orbits. P removes their directions, and
      `proj_vertical` keeps them.

    The residual of "on the manifold" is the larger of two numbers: how far `projx` moves the point, and the
    least tolerance, down to the dtype's ε, at which `check_point_on_manifold` accepts it. "Tangent" is
    measured likewise.

    Ranks are counted for points of up to 1,024 entries. Above that, power iteration looks for a direction,
    outside the orbits, that only one of P and `projx`'s derivative keeps. `dimension` is then compared with
    P's trace, which is exact up to 8,192 entries. Beyond that it is an estimate, so a quotient needs `group`
    too. At an ill-conditioned point in float32, the finite differences of `projx` can cross the manifold's
    edge. Then use float64, or another `point`.

    Args:
        manifold: An instance of any geoopt manifold.
        shape: The shape of the points to check at.
        dtype: float32, float64, complex64 or complex128. The default is that of `point`, or of the manifold's
            own tensors, or else float64.
        device: The device to check on. The default is that of `point`, or of the manifold's own tensors, or
            else the CPU.
        seed: The seed of the points and vectors.
        point: The point to check at. By default the manifold's `random` draws it, or `projx` makes it from
            noise if there is no `random`.
        dimension: The dimension of one point's tangent space, in real numbers. By default it is measured from
            `projx`.
        group: The group that a quotient divides by. `"orthogonal"` is x ↦ xR, and `"auto"` chooses that if
            the manifold has a `proj_vertical`. For another group, give a function `group(x, t)` that applies
            to x a random element at a distance of about t from the identity. It must be linear in x and
            smooth in t, and keep x's dtype. Its random draws are repeated where the same element is needed
            twice.
        order: The order of the retraction. With 2, the second order is checked too.
        steps: The length of the random walk that measures drift from the manifold.
        tolerance: The largest residual that passes. The default is 1e-4 in float32 and 1e-9 in float64.

    Returns:
        A report with one row for each property.
    """
    shape = _valid_shape(manifold, shape, point)
    check_count("seed", seed, least=0)
    check_count("steps", steps)
    if dimension is not None:
        check_count("dimension", dimension, least=0)
    if order not in (1, 2):
        raise ValueError(f"order is {order!r}: give 1 or 2")
    manifold, dtype, device = _placed(manifold, point, dtype, device)
    probe, layout = Probe(manifold, tolerance_for(dtype, tolerance)), Layout(manifold)
    action = _action(group, layout, shape)
    second = {"retraction second order": partial(_motion.retraction_order, order=2)} if order == 2 else {}
    rank = partial(projection_rank, action=action, layout=layout, dimension=dimension)
    drift = partial(_motion.drift, steps=steps)
    checks: dict[str, PointCheck] = {
        "membership": membership,
        "tangency": _tangent.tangency,
        "metric symmetry": _tangent.metric_symmetry,
        "metric positivity": _tangent.metric_positivity,
        "component inner": _stepping.component_inner,
        "projection idempotent": _tangent.projection_idempotence,
        "projection self-adjoint": _tangent.projection_self_adjointness,
        "projection rank": rank,
        "gradient": _tangent.gradient_consistency,
        "retraction membership": _motion.retraction_membership,
        "retraction at zero": _motion.retraction_at_zero,
        "retraction first order": partial(_motion.retraction_order, order=1),
        **second,
        "transport tangency": _motion.transport_tangency,
        "transport at zero": _motion.transport_at_zero,
        "transport continuity": _motion.transport_continuity,
        "transport linearity": _motion.transport_linearity,
        "drift": drift,
        "geodesics": _motion.geodesics,
        "second moment": _stepping.second_moment,
        "damped gradient": _stepping.damped_gradient,
        "kernel": _stepping.kernel,
        "rank loss": _descent.rank_loss,
        "group invariance": partial(_quotient.group_invariance, action=action, layout=layout),
        "horizontal vs vertical": partial(_quotient.horizontal_vertical, action=action, layout=layout),
    }
    title = f"{name_of(manifold)}, {shape}, {str(dtype).removeprefix('torch.')}, {device}"
    with seeded(seed, device), torch.inference_mode(False), torch.no_grad():
        try:
            x = first_point(probe, shape, dtype, device) if point is None else _plain(point, dtype, device)
        except Exception as error:
            rest = [Check(name, "skipped", note="there is no point to check at") for name in checks]
            return Report(title, (Check("membership", "failed", note=describe(error)), *rest[1:]))
        points = points_around(probe, x)
        rows = []
        for name, check in checks.items():
            # The slow checks get only one point.
            at = points[-1:] if check in (rank, drift, _descent.rank_loss) else points
            rows.append(run_check(name, partial(_worst_at, at, check, probe), probe.tolerance))
    failed = [row for row in rows if row.verdict == "failed"]
    if failed:  # a fault spoils the later checks that rest on its method, so the first names the cause
        cause = next((row for row in failed if "`" in row.note), failed[0])
        title += ": " + (cause.note if "`" in cause.note else f"{cause.name} fails")
    return Report(title, tuple(rows))


def _worst_at(points: list[Tensor], check: PointCheck, probe: Probe) -> Measure:
    return worst(check(probe, x) for x in points)


def _plain(point: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    return point.detach().as_subclass(Tensor).to(device, dtype, copy=True)


def _valid_shape(manifold: geoopt.Manifold, shape: Sequence[int], point: Tensor | None) -> tuple[int, ...]:
    if not isinstance(manifold, geoopt.Manifold):
        raise TypeError(f"manifold is {manifold!r}: give an instance of geoopt.Manifold")
    if not isinstance(shape, Sequence) or not all(isinstance(n, Integral) and n > 0 for n in shape):
        raise ValueError(f"shape is {shape!r}: give a tuple of positive whole numbers, such as (20, 4)")
    shape = tuple(map(int, shape))
    if manifold.ndim is not None:
        ok, reason = manifold.check_point(torch.empty(shape, device="meta"), explain=True)
        if not ok:
            raise ValueError(f"no point of this manifold has shape {shape}: {reason}")
    if point is not None and (not isinstance(point, Tensor) or point.shape != shape):
        raise ValueError(f"point is not a tensor of shape {shape}: give one, or leave it out")
    return shape


def _placed(
    manifold: geoopt.Manifold,
    point: Tensor | None,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
) -> tuple[geoopt.Manifold, torch.dtype, torch.device]:
    """The manifold, dtype and device to check with. A manifold with tensors is copied and moved to those."""
    own = [one for one in (*manifold.buffers(), *manifold.parameters()) if one.is_floating_point()]
    like = (
        point if point is not None else own[0] if own else torch.empty(0, dtype=torch.float64, device="cpu")
    )
    dtype, device = dtype or like.dtype, torch.device(device or like.device)
    if dtype not in CHECKED_DTYPES:
        raise ValueError(f"dtype is {dtype!r}: give torch.float32 or torch.float64, or their complex types")
    if device.type == "meta":
        raise ValueError("the meta device holds no numbers: check on the CPU")
    # Raise here for a missing device, which is no fault of the manifold.
    torch.empty(0, dtype=dtype, device=device)
    return copy.deepcopy(manifold).to(device, dtype) if own else manifold, dtype, device


def _action(group: Action | str | None, layout: Layout, shape: tuple[int, ...]) -> Action | None:
    if group is None or callable(group):
        return group
    check_choice("group", group, ("auto", "orthogonal"))
    if group == "auto" and hasattr(layout.base, "_random_symmetry"):
        return lambda x, t: layout.from_matrix(layout.base._random_symmetry(layout.to_matrix(x), t))
    if group == "auto":
        return layout.rotate if layout.is_quotient and layout.base.ndim == 2 else None
    if len(shape) < 2:
        raise ValueError(f"the orthogonal group acts on matrices, but shape is {shape}: give a function")
    return layout.rotate
