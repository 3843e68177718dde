"""`quotorch train`"""

from pathlib import Path
from typing import Any

import click

from quotorch._errors import UserError
from quotorch._table import printable
from quotorch.cli.options import (
    PATH,
    Command,
    echo_json,
    is_first_rank,
    json_option,
    machine_options,
    needing_service,
)
from quotorch.training.settings import OPTIONS, Settings, flag


def settings_options(command: Command) -> Command:
    for name, option in reversed(OPTIONS.items()):
        spelling, kind = flag(name), option.kind
        if kind is bool:
            spelling += f"/--no-{name}"
        choices = click.Choice([one for one in kind if one != "custom"]) if isinstance(kind, tuple) else kind
        command = click.option(spelling, type=choices, default=None, help=option.help)(command)
    return command


@click.command()
@click.argument("data", type=PATH)
@click.option(
    "--out", type=PATH, required=True, metavar="RUN", help="The folder for the model and its report."
)
@click.option("--resume", is_flag=True, help="Go on with the run in --out, under its own settings.")
@click.option(
    "--server", metavar="URL", help="Train on this `quotorch serve`, with the token in QUOTORCH_TOKEN."
)
@settings_options
@machine_options
@json_option
def train(data: Path, out: Path, server: str | None, as_json: bool, **options: Any) -> None:
    """Learn an embedding from labelled images or features.

    DATA is a folder of class folders, a .csv of paths and labels, an .npz of features and labels,
    or CUB-200-2011, Cars196 or Stanford Online Products as published.
    """
    from quotorch.training import job, summary
    from quotorch.training.scoring import score_table

    result = job.train(data, out, **options) if server is None else _remotely(server, data, out, **options)
    if not is_first_rank():
        return
    if as_json:
        echo_json(result)
        return
    click.echo(f"\n{summary.what_was_scored(result)}:\n\n{score_table(summary.named_scores(result))}\n")
    click.echo("\n".join(summary.verdict(result)))
    click.echo(printable(f"Report: {out / 'report.html'}"))


def _remotely(server: str, data: Path, out: Path, *, resume: bool, **options: Any) -> dict[str, Any]:
    with needing_service():
        from quotorch.service.client import train_remotely

    for name in ("device", "precision", "workers"):
        if options.pop(name) is not None:
            raise UserError(f"{flag(name)} is the server's to choose: give it to `quotorch serve`")
    return train_remotely(server, data, out, Settings.of(options), resume=resume)
