"""`quotorch audit`"""

from pathlib import Path
from typing import Any

import click

from quotorch._util.table import format_table
from quotorch.cli import options as shared
from quotorch.cli.options import PATH


@click.command()
@click.argument("run", type=PATH)
@click.argument("data", type=PATH)
@click.option(
    "--test",
    type=PATH,
    metavar="DATA",
    help="The test part, if DATA is not already divided into train and test.",
)
@click.option(
    "--out",
    type=PATH,
    default="audit.csv",
    show_default=True,
    help="The table to write. The page is written beside it, with .html for .csv.",
)
@shared.reading_options
@shared.machine_options
@shared.json_option
@shared.quiet_option()
def audit(run: Path, data: Path, as_json: bool, quiet: bool, **options: Any) -> None:
    """List likely wrong labels and harmful duplicates in labelled data.

    RUN is the folder that `train` wrote, and DATA is any data that it reads. Duplicates are listed if their
    labels differ, or if one is for training and the other for testing. DATA itself is not changed.
    """
    from quotorch.search import auditing, summary

    result = auditing.audit(run, data, progress=not quiet, **options)
    if as_json:
        shared.echo_json(result)
    else:
        click.echo(f"{format_table(summary.audit_counts(result), align='<>')}\n")
        shared.echo_line(f"Wrote {result['table']}, and {result['page']}, which shows them side by side.")
