"""What every check returns."""

import math
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

from quotorch._util.table import format_table
from quotorch.verify._check import Check


@dataclass(frozen=True, repr=False)
class Report:
    """The verdicts of some checks. It prints as a table, and is true if it `passed`.

    `report[name]` is one row. A row has a `name`, a `residual`, a `tolerance`, a `note` and a `verdict`,
    which is `"passed"`, `"failed"` or `"skipped"`. A skipped row is also `undecided` if its check applies,
    but could not tell right from wrong.

    Attributes:
        title: What was checked.
        checks: The rows, in order.
    """

    title: str
    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        """Whether at least one check ran, and none failed or was undecided."""
        if any(check.undecided for check in self.checks):
            return False
        return {check.verdict for check in self.checks} - {"skipped"} == {"passed"}

    @property
    def failures(self) -> list[str]:
        """The names of the checks that failed."""
        return [check.name for check in self.checks if check.verdict == "failed"]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Save a plot of each Taylor test's error against the step length.

        Args:
            path: The file to write. Its ending, such as `.png`, chooses the format.
        """
        from quotorch.verify._plot import save_slopes

        save_slopes([self], path)

    def as_dict(self) -> dict[str, Any]:
        """Convert the report to plain data for JSON.

        Returns:
            The `title`, `passed` and the `checks`. A residual that is not finite becomes None, as JSON has no
                NaN or infinity.
        """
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
        return self.passed  # without this, `assert report` could never fail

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
