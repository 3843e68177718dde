"""MkDocs hooks: the pages that are generated, and formulas as MathML, which needs no script."""

import html
import re
from pathlib import Path

import click
from latex2mathml.converter import convert
from mkdocs.structure.files import File

import quotorch as qt
from quotorch.cli import main

ROOT = Path(__file__).parent.parent
PACKAGES = [name for name in qt.__all__ if (ROOT / "quotorch" / name).is_dir()]
TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}


def _top_page(name):
    """A file from the top of the repository, with its links as they are within the site."""
    text = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
    for file, page in TOP_PAGES.items():
        text = text.replace(f"]({file}", f"]({page}")
    return text


def _commands():
    parts = ["# Commands", "`quotorch --version` prints the version."]
    for name, command in main.commands.items():
        context = click.Context(command, info_name=f"quotorch {name}", terminal_width=100)
        parts += [f"## {name}", f"```text\n{command.get_help(context)}\n```"]
    return "\n\n".join(parts)


def _reference():
    top = [f"quotorch.{name}" for name in qt.__all__ if name not in PACKAGES]
    listed = {"quotorch": [*top, "quotorch.models.embedder.Embedder"]}
    for name in PACKAGES:
        listed[f"quotorch.{name}"] = [f"quotorch.{name}.{one}" for one in getattr(qt, name).__all__]
    pages = {
        f"reference/{module}.md": "\n\n".join([f"# {module}", *(f"::: {name}" for name in names)])
        for module, names in listed.items()
    }
    return {"reference/commands.md": _commands(), **pages}


def on_config(config):
    config.nav.insert(-1, {"Reference": list(_reference())})


def on_files(files, config):
    pages = {page: _top_page(name) for name, page in TOP_PAGES.items()} | _reference()
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))


def on_page_content(content, **_):
    def typeset(found):
        return convert(html.unescape(found[2]), display="block" if found[1] == "div" else "inline")

    return re.sub(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', typeset, content, flags=re.S)
