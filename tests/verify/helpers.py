"""Short calls of `check_manifold`, and manifolds as a user might write them."""

from unittest import mock

import geoopt

from quotorch.verify import _manifold, check_manifold
from quotorch.verify._check import Check, run_check


def check(manifold, shape=(5, 3), **options):
    return check_manifold(manifold, shape, **{"steps": 5, **options})


def check_only(wanted, manifold, shape=(5, 3), **options):
    """`check` for a test that reads one row. It skips the others, which take most of the time."""

    def run_if_wanted(name, measure, tolerance):
        return run_check(name, measure, tolerance) if name == wanted else Check(name, "skipped")

    with mock.patch.object(_manifold, "run_check", run_if_wanted):
        return check(manifold, shape, **options)


def faulty(base, **methods):
    return type("Faulty", (base,), methods)()


class Globe(geoopt.Manifold):
    """A user's sphere: no name, no `random`, and tests that accept anything."""

    ndim = 1

    def inner(self, x, u, v=None, *, keepdim=False):
        return (u * (u if v is None else v)).sum(-1, keepdim=keepdim)

    def projx(self, x):
        return x.div_(x.norm(dim=-1, keepdim=True))  # writes into its argument

    def proju(self, x, u):
        return u - x * (x * u).sum(-1, keepdim=True)

    def egrad2rgrad(self, x, u):
        return self.proju(x, u)

    def retr(self, x, u):
        return self.projx(x + u)

    def transp(self, x, y, v):
        return self.proju(y, v)

    def _check_point_on_manifold(self, x, *vector, **_):
        return True, None

    expmap = retr
    _check_vector_on_tangent = _check_point_on_manifold


class Grassmann(geoopt.EuclideanStiefel):
    def proju(self, x, u):
        return u - x @ (x.mT @ u)

    egrad2rgrad = proju
