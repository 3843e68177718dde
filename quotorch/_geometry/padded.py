"""A table of unit rows whose padding row is zero, and stays so."""

from collections.abc import Sequence
from typing import Any

import geoopt
from torch import Tensor

from quotorch._geometry.averages import blend
from quotorch._geometry.manifold import Manifold, Verdict


class Padded(Manifold):
    """Each row lies on `rows`, or is zero. The formulas get a unit row for a zero one, and leave it zero."""

    has_independent_rows = True

    def __init__(self, rows: geoopt.Manifold) -> None:
        super().__init__()
        self.rows, self.ndim, self.takes_complex = rows, rows.ndim, getattr(rows, "takes_complex", False)

    @property
    def name(self) -> str:
        return self.rows.name

    def projx(self, x: Tensor) -> Tensor:
        return self._through("projx", x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._through("proju", x, u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self._through("egrad2rgrad", x, u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self._through("retr", x, u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self._through("transp", x, _filled(y), v)

    def blend(self, x: Tensor, y: Tensor, weight: float) -> Tensor:
        return blend(self.rows, _filled(x), _filled(y), weight).where(x.any(-1, keepdim=True), 0)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return self.rows.inner(_filled(x), u, v, keepdim=keepdim)

    def dist(self, x: Tensor, y: Tensor, **options: Any) -> Tensor:
        return self.rows.dist(_filled(x), _filled(y), **options)

    def second_moment(self, x: Tensor, u: Tensor) -> Tensor:
        return getattr(self.rows, "second_moment", self.rows.component_inner)(_filled(x), u)

    def extra_repr(self) -> str:
        return self.rows.extra_repr()

    def _through(self, method: str, x: Tensor, *others: Tensor) -> Tensor:
        return getattr(self.rows, method)(_filled(x), *others).where(x.any(-1, keepdim=True), 0)

    def _check_shape(self, shape: Sequence[int], name: str) -> Verdict:
        return self.rows._check_shape(shape, name)

    def _check_point_on_manifold(self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5) -> Verdict:
        if ((~x.any(-1)).sum(-1) > 1).any():
            return False, "a row other than the padding row is zero"
        return self.rows._check_point_on_manifold(_filled(x), atol=atol, rtol=rtol)


def _filled(x: Tensor) -> Tensor:
    return x.where(x.any(-1, keepdim=True), x.shape[-1] ** -0.5)
