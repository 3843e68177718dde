"""What the HTML pages share. Each is one self-contained file, in which users' text is escaped."""

import base64
import io
import textwrap
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image, ImageOps

from quotorch._util.errors import UserError
from quotorch.data.decoding import open_image

_TITLES = {"query": "query", "hit": "✓ hit", "miss": "✗ miss"}


def render(template: str, **values: Any) -> str:
    """`template` is a path within the package."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent.parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template).render(values)


def card(kind: str, name: str, label: str, *, is_image: bool, title: str | None = None) -> dict[str, Any]:
    """One sample, in the frame of a "query", a "hit" or a "miss"."""
    shown = Path(name).name if is_image else textwrap.shorten(name, 200, placeholder=" …").lstrip(" …")
    return {
        "kind": kind,
        "title": title or _TITLES[kind],
        "label": label,
        "name": shown or name[:200],  # a text without spaces can't be shortened by words
        "image": _thumbnail(name) if is_image else None,
    }


def spread(count: int, most: int) -> list[int]:
    return [(2 * index + 1) * count // (2 * min(count, most)) for index in range(min(count, most))]


def _thumbnail(path: str) -> str | None:
    try:
        image = open_image(path, least=240)
    except UserError:  # an index outlives its images
        return None
    file = io.BytesIO()
    ImageOps.pad(image, (120, 120), Image.Resampling.BICUBIC, "white").save(file, "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
