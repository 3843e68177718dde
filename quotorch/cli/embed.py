"""`quotorch embed`"""

from pathlib import Path
from typing import Any

import click

from quotorch._util.errors import UserError
from quotorch.cli import options as shared
from quotorch.cli.options import PATH


@click.command()
@click.argument("run", type=PATH)
@click.argument("data", type=PATH, required=False)
@click.option("--out", type=PATH, default="embeddings.npz", show_default=True, help="The file to write.")
@click.option(
    "--update",
    is_flag=True,
    help="Add DATA to the index that is already at --out. Each item replaces those that have its id.",
)
@click.option(
    "--remove",
    multiple=True,
    metavar="ID",
    help="Remove the item with this id from the index at --out. Repeat it for several. DATA may be left out.",
)
@click.option(
    "--overwrite",
    is_flag=True,
    help="Replace whatever is at --out. By default, only an index that loses no item is replaced.",
)
@shared.split_option("all")
@shared.reading_options
@shared.machine_options
@shared.json_option
@shared.quiet_option()
def embed(
    run: Path,
    data: Path | None,
    out: Path,
    update: bool,
    remove: tuple[str, ...],
    overwrite: bool,
    as_json: bool,
    quiet: bool,
    **options: Any,
) -> None:
    """Save a trained model's embeddings of some data, as an index.

    RUN is the folder that `train` wrote, and DATA needs no labels. The file is an .npz with the arrays
    `embeddings`, `ids`, `labels` and `paths`. `search` and `classify` take it as their gallery, and then
    don't need DATA.
    """
    from quotorch.search.index import Index
    from quotorch.search.index_file import check_is_vacant_or_index
    from quotorch.search.updating import update_file

    shared.check_suffix("--out", out, ".npz")
    if data is None and not remove:
        raise click.UsageError("Missing argument 'DATA'.")
    if data is not None and out.exists() and data.exists() and out.samefile(data):
        raise UserError(f"--out is {out}, which is the input: give another name")
    changes: dict[str, int] = {}
    if update or remove:
        if overwrite:
            raise UserError(
                "--overwrite replaces the index that --update and --remove change: drop one of them"
            )
        index, changes = update_file(run, out, data, remove, progress=not quiet, **options)
    else:
        if not overwrite:
            check_is_vacant_or_index(out)  # now, and not after the work
        index = Index(run, data, progress=not quiet, **options)
        index._loaded.check_columns_were_used()
        index.save(out, overwrite=overwrite)
    count, dim = index.embeddings.shape
    if as_json:
        shared.echo_json({"out": str(out), "samples": count, "dim": dim} | changes)
    else:
        changed = ", ".join(f"{number:,} {what}" for what, number in changes.items())
        shared.echo_line(f"Wrote {count:,} embeddings of width {dim} to {out}" + (changed and f": {changed}"))
