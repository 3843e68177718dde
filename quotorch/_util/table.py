"""Aligned text tables."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Control characters in a file's name are shown, and not obeyed by the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def format_table(rows: Sequence[Sequence[str]], *, align: str) -> str:
    """The first row is the header. ``align`` has a ``<`` or a ``>`` for each column."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)
        ).rstrip()
        for row in rows
    ]
    return "\n".join([lines[0], "  ".join("-" * width for width in widths), *lines[1:]])
