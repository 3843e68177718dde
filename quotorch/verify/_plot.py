"""The slope plot: a panel for each Taylor test."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from quotorch._util.files import save_figure
from quotorch.verify._check import Check
from quotorch.verify._slope import Curve


class Plottable(Protocol):
    """What the plot needs of a `Report`."""

    @property
    def title(self) -> str: ...

    @property
    def checks(self) -> Sequence[Check]: ...


def save_slopes(reports: Sequence[Plottable], path: str | os.PathLike[str]) -> None:
    panels = [(one.title, check, check.curve) for one in reports for check in one.checks if check.curve]
    if not panels:
        raise ValueError("this report has no slope to plot: check_manifold and check_gradient measure them")
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(5.4 * columns, 4 * rows), layout="constrained")
    for index, (title, check, curve) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, index)
        _draw(axes, curve, "tab:blue" if check.verdict == "passed" else "tab:red")
        axes.set_title(f"{title}\n{check.name}: {check.verdict} ({check.note})", fontsize=9)
    save_figure(figure, Path(path), dpi=110)


def _draw(axes: Axes, curve: Curve, colour: str) -> None:
    steps, errors = np.array(curve.steps), np.array(curve.errors)
    shown = np.isfinite(errors) & (errors > 0)
    axes.set(xscale="log", yscale="log", xlabel="step length t", ylabel="Taylor error")
    axes.set_xlim(steps[-1] / 2, 2)
    axes.grid(alpha=0.3)
    if not shown.any():
        axes.text(0.5, 0.5, "no finite error above zero", ha="center", transform=axes.transAxes)
        return
    axes.plot(steps[shown], errors[shown], ".-", color="0.55", label="measured")
    axes.set_ylim(errors[shown].min() / 10, errors[shown].max() * 10)
    if curve.slope is not None and shown[curve.fitted].all():
        near, error = steps[curve.fitted], errors[curve.fitted]
        axes.plot(near, error, "o", color=colour, label="fitted")
        line = error[0] * (steps / near[0]) ** curve.expected
        axes.plot(steps, line, "k--", linewidth=1, label=f"slope {curve.expected}")
    axes.legend(loc="upper left", frameon=False)
