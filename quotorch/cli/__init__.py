"""The `quotorch` command."""

import sys
import warnings
from typing import Any

import click
from tqdm import tqdm

from quotorch import __version__
from quotorch._errors import UserError
from quotorch.cli.demo import demo


class _Commands(click.Group):
    """Shows users' mistakes and warnings as one line each, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except (UserError, OSError) as error:
                raise click.ClickException(" ".join(str(error).splitlines())) from error


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tqdm.write(f"Warning: {message}", file=sys.stderr)


@click.group(cls=_Commands, commands=[demo], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="quotorch")
def main() -> None:
    """Riemannian optimization for metric learning."""
