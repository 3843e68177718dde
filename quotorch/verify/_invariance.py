"""`check_invariance`: whether a loss sees a weight L only through LLᵀ, so that the quotient suits it."""

import math
import statistics
from functools import partial

import torch
from torch import Tensor, nn

from quotorch._geometry.parameters import manifold_of
from quotorch._torch.precision import widest
from quotorch.verify._check import Check, FaultError, Measure, SkipError, run_check, tolerance_for
from quotorch.verify._group import Layout
from quotorch.verify._objective import Loss, Objective, objectives
from quotorch.verify._probe import noise_like, size
from quotorch.verify._report import Report
from quotorch.verify._state import seeded

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TABLES = (nn.Embedding, nn.EmbeddingBag)


@torch.inference_mode(False)
def check_invariance(
    subject: nn.Module | Tensor,
    loss: Loss,
    *,
    weight: nn.Module | str | None = None,
    seed: int = 0,
    tolerance: float | None = None,
) -> Report:
    """Check that a loss stays the same when a layer's outputs are rotated or reflected.

    If it does, that layer can be put on the quotient.

    The weight L is replaced by LR, and any bias is left as it is. The *rotation* and *reflection* rows need
    the loss to stay the same, relative to its size or to what other changes of L do to it. The *vertical
    gradient* row needs Lᵀ∇ to be symmetric, so that the projection discards none of the gradient. A layer
    that widens gets a failed *shape* row.

    Args:
        subject: A model, or a tensor L of shape (..., n, p), which is compared with LR for orthogonal R.
        loss: A function of the subject that returns its loss on one fixed batch.
        weight: The weight to check, as a layer of the model, a layer's name or a parameter's name. The
            default is each weight on a quotient or, if there is none, the last linear, convolution or
            embedding layer.
        seed: The seed of the rotations, and of any random draws in the loss.
        tolerance: The largest relative change that passes. The default is 1e-4 in float32 and 1e-9 in
            float64.

    Returns:
        A report with rows for a rotation, a reflection and the vertical gradient of each weight.
    """
    rows: list[Check] = []
    for objective in objectives(subject, loss, weight, seed, _default_weights):
        x, layout = objective.x, _layout(objective)
        limit = tolerance_for(x.dtype, tolerance)
        value, gradient = objective.value(x), objective.gradient(x)
        with seeded(seed + 1, x.device):  # seed + 1, or rotations could repeat the loss's own draws
            # Measure how much other changes of the weight move the loss. If they don't, an unchanged loss
            # proves nothing.
            others = [x + noise_like(x) * (size(x) / 2) for _ in range(3)]
            response = statistics.median(abs(objective.value(other) - value) for other in others)
            change = partial(_change, objective, layout, value, response, limit)
            checks = {
                "rotation": partial(change, t=2.0),
                "reflection": partial(change, t=1.0),
                "vertical gradient": partial(_vertical_share, x, gradient, layout, response),
            }
            rows += [run_check(f"{objective.name}: {name}", one, limit) for name, one in checks.items()]
        n, p = layout.to_matrix(x).shape[-2:]
        if p > n:
            note = f"a quotient layer cannot widen {n} to {p}"
            rows.append(Check(f"{objective.name}: shape", "failed", note=note))
    return Report(f"{type(subject).__name__}: invariance of the loss under O(p)", tuple(rows))


def _default_weights(model: nn.Module) -> list[str]:
    weights = dict(model.named_parameters())
    quotients = [name for name, one in weights.items() if Layout(manifold_of(one)).is_quotient]
    layers = [name for name, one in model.named_modules() if isinstance(one, _LAYERS + _TABLES)]
    names = [f"{name}.weight".lstrip(".") for name in layers]
    known = dict(model.named_parameters(remove_duplicate=False))
    return quotients or [name for name in names if name in known][-1:]


def _layout(objective: Objective) -> Layout:
    """The layout in which the weight is a matrix with one column for each of the layer's outputs."""
    layout, shape = Layout(objective.manifold), objective.x.shape
    if len(shape) < 2:
        raise ValueError(f"{objective.name} has shape {tuple(shape)}: O(p) acts on a matrix")
    if layout.is_quotient or isinstance(objective.subject, Tensor):
        return layout
    owner = objective.subject.get_submodule(objective.name.rpartition(".")[0])
    plain = Layout(None)
    bare_point = objective.manifold is not None and layout.base is objective.manifold
    if not isinstance(owner, _TABLES) and (isinstance(owner, _LAYERS) or not bare_point):
        groups = getattr(owner, "groups", 1) if isinstance(owner, _LAYERS) else 1
        plain.to_matrix = lambda weight: weight.reshape(groups, shape[0] // groups, -1).mT
        plain.from_matrix = lambda matrix: matrix.mT.reshape(shape)
    return plain


def _change(
    objective: Objective, layout: Layout, value: float, response: float, tolerance: float, *, t: float
) -> Measure:
    if t != 1 and layout.to_matrix(objective.x).shape[-1] == 1:
        raise SkipError("one output has no rotations")
    values = [objective.value(layout.rotate(objective.x, t)) for _ in range(3)]
    if not all(map(math.isfinite, [value, *values])):
        raise FaultError(f"the loss is not finite: it goes from {value:g} to {max(values):g}")
    # The median, as rounding can tip a near tie in a miner.
    other = sorted(values, key=lambda one: abs(one - value))[1]
    scale = max(abs(value), abs(other), response if math.isfinite(response) else 0.0)
    if max(abs(other - value), response) <= tolerance * scale:
        raise SkipError("the loss hardly depends on this weight: try another batch, or float64")
    change, note = abs(other - value) / scale, f"the loss of {value:.6g} changes by {other - value:+.1e}"
    remedy = ": drop the terms that depend on the basis, such as an L1 penalty, or use Stiefel"
    return Measure(change, note + remedy * (change > tolerance))


def _vertical_share(x: Tensor, gradient: Tensor, layout: Layout, response: float) -> Measure:
    """Along LΛ the loss changes at the rate ⟨Lᵀ∇, Λ⟩, so invariance makes Lᵀ∇ symmetric."""
    if not gradient.any():
        raise SkipError("the gradient is zero")
    if not gradient.isfinite().all():
        raise FaultError("the gradient holds NaN or infinity")
    matrix, gradient = widest(layout.to_matrix(x)), widest(layout.to_matrix(gradient))
    if matrix.shape[-1] == 1:
        raise SkipError("one output has no rotations")
    overlap = matrix.mH @ gradient
    scale = float(torch.linalg.matrix_norm(matrix, 2).max()) * size(gradient)
    if not scale:
        raise SkipError("the weight is zero")
    # At a minimum the gradient is rounding noise, which points anywhere.
    return Measure(size(overlap - overlap.mH) / 2 / max(scale, response))
