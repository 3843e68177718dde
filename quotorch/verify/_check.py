"""One row of a report: a measurement, its tolerance, and the verdict."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from quotorch._util.checks import check_positive
from quotorch.verify._slope import Curve

# A wrong term lowers a Taylor slope by 1, so a slope may fall this far short and still pass.
SLOPE_TOLERANCE = 0.3
CHECKED_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


class SkipError(Exception):
    """The check cannot apply. The message says why."""


class UndecidedError(SkipError):
    """The check applies, but cannot tell right from wrong. Its report does not pass."""


class FaultError(Exception):
    """The check fails before there is a residual. The message gives the cause."""


@dataclass(frozen=True)
class Measure:
    """What a check measured. It has its own `tolerance` if the dtype's does not apply to its residual."""

    residual: float
    note: str = ""
    tolerance: float | None = None
    curve: Curve | None = None


@dataclass(frozen=True)
class Check:
    """One row of a `Report`."""

    name: str
    verdict: str  # "passed", "failed" or "skipped"
    residual: float | None = None
    tolerance: float | None = None
    note: str = ""
    curve: Curve | None = None
    undecided: bool = False


def tolerance_for(dtype: torch.dtype, chosen: float | None) -> float:
    """The chosen tolerance, or else the dtype's.

    That leaves room for rounding errors that a condition number of a few hundred has amplified. A 16-bit
    dtype gets twice its own ε.
    """
    if chosen is not None:
        check_positive("tolerance", chosen)
        return chosen
    return {torch.float64: 1e-9, torch.float32: 1e-4}.get(dtype.to_real(), 2 * torch.finfo(dtype).eps)


def worst(measures: Iterable[Measure]) -> Measure:
    return max(measures, key=lambda one: math.inf if math.isnan(one.residual) else one.residual)


def slope_measure(curve: Curve) -> Measure:
    """Measure how far a Taylor slope falls short of the expected one."""
    if curve.slope is None:
        return Measure(0.0, "exact to rounding", SLOPE_TOLERANCE, curve)
    shortfall = 0.0 if curve.slope >= curve.expected else curve.expected - curve.slope
    return Measure(shortfall, f"slope {curve.slope:.2f}, needs {curve.expected}", SLOPE_TOLERANCE, curve)


def run_check(name: str, measure: Callable[[], Measure], tolerance: float) -> Check:
    try:
        found = measure()
    except SkipError as reason:
        return Check(name, "skipped", note=str(reason), undecided=isinstance(reason, UndecidedError))
    except Exception as error:  # whatever the code under test raises is a finding
        return Check(name, "failed", tolerance=tolerance, note=describe(error))
    limit = tolerance if found.tolerance is None else found.tolerance
    check = Check(name, "passed", found.residual, limit, found.note, found.curve)
    if math.isnan(found.residual):
        return replace(check, verdict="failed", note=found.note or "the residual is NaN")
    return check if found.residual <= limit else replace(check, verdict="failed")


def describe(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, FaultError) else f"{type(error).__name__}: {text}".rstrip(": ")
