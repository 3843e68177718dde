"""The operations of one step from a point x, as they follow from a manifold's formulas.

They work in place. A *kernel* is a subclass that gives the same results faster. It is registered for the very
functions that it stands for, so a manifold that overrides one of them gets no kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from quotorch._geometry.manifold import EmbeddedManifold, Manifold, QuotientManifold, total_space

# name, like ↦ a tensor of the optimizer's state in that shape, zero at first
State = Callable[[str, Tensor], Tensor]

FORMULAS = ("egrad2rgrad", "proju", "retr", "transp", "retr_transp")
_KERNEL_KEY = (*FORMULAS, "proj_vertical", "damped_inverse_metric")
_KERNELS: dict[tuple[Any, ...], Callable[[Any, Tensor, bool, State | None], "Step | None"]] = {}


class Step:
    """For any geoopt manifold. It transports vectors as the point moves, so they stay tangent.

    Others may leave gradients and carried vectors unprojected, so call `project_` on every sum of them.
    """

    tolerance = 0.0  # the relative error of an approximate kernel
    # For a kernel that may serve step after step: it gets the attributes on which its choice depends.
    depends_on: Callable[[Any], Any] | None = None

    def __init__(self, manifold: Any, x: Tensor) -> None:
        self.manifold, self.x = manifold, x
        self.may_overwrite = not type(manifold).__module__.startswith("quotorch.")  # its methods' arguments

    def at(self, x: Tensor) -> "Step":
        """This step, now from another point of the same shape, dtype and device."""
        self.x = x
        return self

    def gradient(self, euclidean: Tensor, decay: float = 0.0, *, projected: bool = False) -> Tensor:
        """The Riemannian gradient, or the `projected` Euclidean one, with decay. It may be no copy."""
        convert = self.manifold.proju if projected else self.manifold.egrad2rgrad
        return convert(self.x, euclidean.add(self.x, alpha=decay))  # a copy, as some write into it

    def tangent_gradient(self, euclidean: Tensor, decay: float) -> Tensor:
        """The Riemannian gradient with decay, projected, as a tensor that the caller may overwrite."""
        gradient = self.gradient(euclidean, decay)
        return self.project_(gradient.clone() if gradient is euclidean else gradient)

    def project_(self, u: Tensor) -> Tensor:
        return u

    def retract_towards_(self, y: Tensor) -> None:
        """Move x by the tangent part of y − x."""
        self.retract_(self.manifold.proju(self.x, y - self.x), 1.0)

    def second_moment(self, u: Tensor) -> Tensor:
        return self.manifold.component_inner(self.x, u)

    def retract_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        """Move x along length · direction, and carry the other vectors to the new point."""
        step, y = direction * length, None
        for vector in carried:
            y, moved = self.manifold.retr_transp(self.x, step, vector)
            vector.copy_(moved)
        self.x.copy_(self.manifold.retr(self.x, step) if y is None else y)

    def project(self, u: Tensor) -> Tensor:
        """As `project_`, but it leaves its argument as it is."""
        return self.manifold.proju(self.x, u.clone() if self.may_overwrite else u)

    def retract(self, direction: Tensor, length: float) -> Tensor:
        """As `retract_`, but it leaves x as it is, and returns the new point."""
        return self.manifold.retr(self.x.clone() if self.may_overwrite else self.x, direction * length)

    def weingarten(self, u: Tensor, euclidean: Tensor) -> Tensor:
        """What the turning of the tangent space adds to the Euclidean Hessian's product with u."""
        with torch.enable_grad():
            x = self.x.clone().requires_grad_()
            projected = self.manifold.proju(x.clone(), u.clone())
            if not projected.requires_grad:
                return torch.zeros_like(u)
            return torch.autograd.grad(projected, x, euclidean, materialize_grads=True)[0]


class ProjectingStep(Step):
    """For quotorch's manifolds. Where gradient and transport are the projection, one `proju` does for all."""

    def gradient(self, euclidean: Tensor, decay: float = 0.0, *, projected: bool = False) -> Tensor:
        if projected or inherits(self.manifold, EmbeddedManifold, "egrad2rgrad"):
            return euclidean.add(self.x, alpha=decay) if decay else euclidean
        return super().gradient(euclidean, decay)

    def project_(self, u: Tensor) -> Tensor:
        return u.copy_(self.manifold.proju(self.x, u))

    def retract_towards_(self, y: Tensor) -> None:
        self.retract_(self.project_(y - self.x), 1.0)

    def second_moment(self, u: Tensor) -> Tensor:
        if inherits(self.manifold, Manifold, "component_inner"):
            return self.manifold.second_moment(self.x, u)
        return super().second_moment(u)

    def retract_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        # Stiefel's own `retr_transp` is for samplers, and differs from the projection only to second order.
        is_own = getattr(self.manifold.retr_transp, "__module__", "").startswith(("geoopt.", "quotorch."))
        is_projection = is_own and inherits(self.manifold, EmbeddedManifold, "transp")
        super().retract_(direction, length, *(() if is_projection else carried))


class QuotientStep(ProjectingStep):
    """It follows the damped gradient, and projects only if asked to: a vertical part does no harm."""

    def __init__(self, manifold: Any, x: Tensor, projects: bool = False) -> None:
        self.manifold, self.x, self.projects = manifold, x, projects

    def gradient(self, euclidean: Tensor, decay: float = 0.0, *, projected: bool = False) -> Tensor:
        gradient = euclidean if projected else self._damped(euclidean)
        # Decay does not go through the metric: x is horizontal already, and xG⁻¹ explodes as x shrinks.
        return gradient.add(self.x, alpha=decay) if decay else gradient

    def project_(self, u: Tensor) -> Tensor:
        return super().project_(u) if self.projects else u

    def retract_(self, direction: Tensor, length: float | Tensor, *carried: Tensor) -> None:
        if not inherits(self.manifold, QuotientManifold, "proju", "retr", "transp", "retr_transp"):
            with total_space(not self.projects):
                super().retract_(direction, length, *carried)
        elif isinstance(length, Tensor):
            self.x.add_(direction * length)
        else:
            self.x.add_(direction, alpha=length)

    def retract(self, direction: Tensor, length: float) -> Tensor:
        self.at(self.x.clone()).retract_(direction, length)
        return self.x

    def _damped(self, euclidean: Tensor) -> Tensor:
        if not inherits(self.manifold, QuotientManifold, "egrad2rgrad"):
            with total_space():
                return self.manifold.egrad2rgrad(self.x, euclidean.clone())
        return self.manifold.damped_inverse_metric(self.x, euclidean)(euclidean)


def step_at(manifold: Any, x: Tensor, *, projects: bool = False, state: State | None = None) -> Step:
    """The kernel that suits `x`, or else the formulas. Only with a `state` may a kernel be approximate."""
    choose = _KERNELS.get(_formulas_of(manifold))
    kernel = None if choose is None else choose(manifold, x, projects, state)
    return step_by_formulas(manifold, x, projects=projects) if kernel is None else kernel


def step_by_formulas(manifold: Any, x: Tensor, *, projects: bool = False) -> Step:
    if isinstance(manifold, QuotientManifold):
        return QuotientStep(manifold, x, projects)
    return (ProjectingStep if isinstance(manifold, Manifold) else Step)(manifold, x)


def register_kernels(
    choose: Callable[[Any, Tensor, bool, State | None], Step | None], *manifolds: Manifold
) -> None:
    _KERNELS.update(dict.fromkeys(map(_formulas_of, manifolds), choose))


def inherits(manifold: Any, base: type, *formulas: str) -> bool:
    """Whether the manifold has these formulas as `base` has them."""
    for name in formulas:
        if name in vars(manifold) or getattr(type(manifold), name) is not getattr(base, name):
            return False
    return True


def _formulas_of(manifold: Any) -> tuple[Any, ...]:
    own, kind = vars(manifold), type(manifold)
    return tuple([own[name] if name in own else getattr(kind, name, None) for name in _KERNEL_KEY])
