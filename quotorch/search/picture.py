"""A picture of queries and the images that they found."""

import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import ImageOps

from quotorch._util.files import save_figure
from quotorch._util.table import printable
from quotorch.data.decoding import open_image

MOST_PICTURED = 200


def save_results(results: Sequence[dict[str, Any]], path: Path) -> None:
    """Draw a row for each result of `Index.search`."""
    rows = [
        [(one["query"], _caption("query", Path(one["query"]).name)), *map(_panel, one["matches"])]
        for one in results
    ]
    save_picture(rows, path)


def _panel(match: dict[str, Any]) -> tuple[str, str]:
    return match["path"], _caption(f"{match['distance']:.3f}", match["label"] or Path(match["path"]).name)


def _caption(first: str, name: str) -> str:
    return "\n".join([first, *textwrap.wrap(printable(name), 26)[:2]])


def save_picture(rows: Sequence[Sequence[tuple[str, str]]], path: Path) -> None:
    """Draw a grid whose cells are pairs of an image's path and its caption."""
    figure = Figure(figsize=(1.8 * len(rows[0]), 2.2 * len(rows)), layout="constrained")
    for row, panels in zip(rows, figure.subplots(len(rows), len(rows[0]), squeeze=False), strict=True):
        for (image, caption), axes in zip(row, panels, strict=True):
            axes.imshow(ImageOps.pad(open_image(image, least=360), (180, 180), color="white"))
            axes.set_title(caption.encode(errors="replace").decode(), fontsize=8, parse_math=False)
            axes.set_axis_off()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        save_figure(figure, path, dpi=100)
