"""The `quotorch` command."""

import io
import re
import sys
import warnings
from typing import Any

import click

from quotorch import __version__
from quotorch._util.errors import UserError
from quotorch._util.table import printable
from quotorch.cli.audit import audit
from quotorch.cli.classify import classify
from quotorch.cli.demo import demo
from quotorch.cli.embed import embed
from quotorch.cli.evaluate import evaluate
from quotorch.cli.export import export
from quotorch.cli.options import is_first_rank
from quotorch.cli.search import search
from quotorch.cli.serve import serve
from quotorch.cli.train import train
from quotorch.cli.verify import verify

_NO_MEMORY = r"out of memory|can't allocate memory|not enough memory|bad_alloc"  # as torch words it


class _Commands(click.Group):
    """Shows users' mistakes and warnings as one line each, with no traceback."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):  # a Windows pipe can't encode every label or file name
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            warnings.filterwarnings("ignore", "Image size .* decompression bomb")  # we have our own limit
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except (UserError, OSError) as error:
                raise click.ClickException(_one_line(error)) from error
            except (MemoryError, RuntimeError) as error:
                if not (isinstance(error, MemoryError) or re.search(_NO_MEMORY, str(error))):
                    raise
                raise click.ClickException(
                    "there is not enough memory: try less data, smaller batches, or another --device"
                ) from error
            except click.UsageError as error:
                error.ctx = None  # or it prints the usage too
                raise


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    from quotorch._util.progress import Bar  # it prints around the progress bars

    if is_first_rank():
        Bar.write(f"Warning: {_one_line(message)}", file=sys.stderr)
        sys.stderr.flush()


def _one_line(message: object) -> str:
    return printable(" ".join(line.strip() for line in str(message).splitlines()))


@click.group(
    cls=_Commands,
    commands=[demo, verify, train, evaluate, embed, search, classify, audit, export, serve],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="quotorch")
def main() -> None:
    """Learn embeddings for search, with Riemannian optimization.

    Try `quotorch demo` first. `quotorch COMMAND --help` explains each command.
    """
