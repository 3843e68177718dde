"""What every check returns."""

import math
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

from quotorch._table import format_table
from quotorch.verify._check import Check


@dataclass(frozen=True, repr=False)
class Report:
    """Checks and their verdicts. It prints as a table, and ``report[name]`` is one row.

    A row has ``name``, ``residual``, ``tolerance``, ``note`` and a ``verdict``, which is
    ``"passed"``, ``"failed"`` or ``"skipped"``. A skipped row is ``undecided`` if its check
    applies but cannot tell right from wrong.
    """

    title: str
    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        """No check failed or was undecided, and at least one ran."""
        if any(check.undecided for check in self.checks):
            return False
        return {check.verdict for check in self.checks} - {"skipped"} == {"passed"}

    @property
    def failures(self) -> list[str]:
        """The names of the checks that failed."""
        return [check.name for check in self.checks if check.verdict == "failed"]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Save the Taylor errors against the step length, in the format that the name's ending gives."""
        from quotorch.verify._plot import save_slopes

        save_slopes([self], path)

    def as_dict(self) -> dict[str, Any]:
        """Plain data for JSON, which has no NaN or infinity: such a residual is None."""
        rows = [
            {
                "name": check.name,
                "residual": check.residual if math.isfinite(check.residual or 0) else None,
                "tolerance": check.tolerance,
                "verdict": check.verdict,
                "undecided": check.undecided,
                "note": check.note,
            }
            for check in self.checks
        ]
        return {"title": self.title, "passed": self.passed, "checks": rows}

    def __bool__(self) -> bool:
        return self.passed  # or `assert report` could never fail

    def __getitem__(self, name: str) -> Check:
        for check in self.checks:
            if check.name == name:
                return check
        raise KeyError(f"no check is named {name!r}: there are {[check.name for check in self.checks]}")

    def __repr__(self) -> str:
        rows = [
            (
                check.name,
                _number(check.residual),
                _number(check.tolerance),
                "FAILED" if check.verdict == "failed" else check.verdict,
                check.note,
            )
            for check in self.checks
        ]
        table = format_table([("check", "residual", "tolerance", "verdict", "note"), *rows], align="<>><<")
        counts = Counter(check.verdict for check in self.checks)
        summary = ", ".join(f"{counts[one]} {one}" for one in ("failed", "passed", "skipped") if counts[one])
        if undecided := [check.name for check in self.checks if check.undecided]:
            summary += f": undecided on {', '.join(undecided)}"
        elif not self.passed and not self.failures:
            summary += ": nothing was checked"
        return f"{self.title}\n\n{table}\n\n{summary}"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}" if value else "0"
