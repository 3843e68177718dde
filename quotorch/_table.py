"""Aligned text tables."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], *, align: str) -> str:
    """The first row is the header. ``align`` has a ``<`` or a ``>`` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)
        ).rstrip()
        for row in rows
    ]
    return "\n".join([lines[0], "  ".join("-" * width for width in widths), *lines[1:]])
