"""`quotorch verify`"""

from pathlib import Path

import click

from quotorch._util.errors import UserError
from quotorch.cli.options import Unranged, check_picture, echo_json, json_option, quiet_option

_SHAPE = (20, 4)
_METRICS = ("preconditioned", "scale-invariant", "euclidean")
_RETRACTION_ORDERS = {"qr": 1, "polar": 2, "cayley": 1}


@click.command()
@click.option("--device", default="cpu", show_default=True, help="Where to compute, such as cuda or cuda:1.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float64"]),
    default="float64",
    show_default=True,
    help="The number format to check.",
)
@click.option(
    "--seed",
    cls=Unranged,
    type=click.IntRange(0, 2**63),
    metavar="N",
    default=0,
    help="Decides the random points that are checked.  [default: 0]",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Draw into this file how each approximation's error falls with the size of the step.",
)
@json_option
@quiet_option("Print only the geometries that fail, and the verdict.")
def verify(device: str, dtype: str, seed: int, plot: Path | None, as_json: bool, quiet: bool) -> None:
    """Check the geometry numerically on this machine.

    Every manifold, metric and retraction is checked. The exit status is 1 if a check fails.
    """
    import torch

    from quotorch import manifolds
    from quotorch.manifolds import Grassmann, Oblique, Quotient, SpecialOrthogonal, Stiefel
    from quotorch.verify import check_manifold

    precision = getattr(torch, dtype)
    _require(device, dtype)
    if plot is not None:
        check_picture("--plot", plot)
    cases = [
        *((Quotient(metric=name), _SHAPE, precision, 1) for name in _METRICS),
        *((Stiefel(retraction=name), _SHAPE, precision, order) for name, order in _RETRACTION_ORDERS.items()),
        (Grassmann(), _SHAPE, precision, 2),
        (SpecialOrthogonal(), (4, 4), precision, 1),
        (Oblique(), _SHAPE, precision, 2),
        (manifolds.PositiveDefinite(), (4, 4), precision, 1),
        (manifolds.GeneralizedStiefel(torch.eye(_SHAPE[0]) + 0.1), _SHAPE, precision, 1),
        (manifolds.FixedRank(rows=12), _SHAPE, precision, 1),
        (Oblique(), _SHAPE, precision.to_complex(), 2),
        (Stiefel(), _SHAPE, precision.to_complex(), 1),
        (Grassmann(), _SHAPE, precision.to_complex(), 2),
    ]
    reports = []
    for manifold, shape, kind, order in cases:
        reports.append(check_manifold(manifold, shape, dtype=kind, device=device, seed=seed, order=order))
        if not as_json and not (quiet and reports[-1].passed):
            click.echo(f"{reports[-1]}\n")
    if plot is not None:
        from quotorch.verify._plot import save_slopes

        save_slopes(reports, plot)
    failed = [report.title for report in reports if not report.passed]
    if as_json:
        summary = {"passed": not failed, "device": device, "dtype": dtype, "plot": plot and str(plot)}
        echo_json({**summary, "reports": [report.as_dict() for report in reports]})
    else:
        if plot is not None:
            click.echo(f"Plot: {plot}")
        click.echo(f"FAILED: {'; '.join(failed)}" if failed else f"All {len(reports)} geometries passed.")
    if failed:
        raise SystemExit(1)


def _require(device: str, dtype: str) -> None:
    import torch

    try:
        torch.ones(1, dtype=getattr(torch, dtype), device=device).item()
    except Exception as error:  # each backend has its own kind of error
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise UserError(f"cannot compute in {dtype} on {device!r} ({reason}): try --device cpu") from error
