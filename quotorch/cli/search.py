"""`quotorch search`"""

from pathlib import Path
from typing import Any

import click

from quotorch._util.table import format_table
from quotorch.cli import options as shared
from quotorch.cli.options import COUNT, PATH


@click.command()
@click.argument("run", type=PATH)
@click.argument("gallery", type=PATH)
@shared.query_arguments
@click.option(
    "-k", "count", type=COUNT, metavar="K", default=5, help="How many matches each query gets.  [default: 5]"
)
@click.option("--picture", type=PATH, help="Also draw the queries and their matches into this image file.")
@shared.split_option("all", "GALLERY")
@shared.reading_options
@shared.machine_options
@shared.json_option
@shared.quiet_option()
def search(
    run: Path,
    gallery: Path,
    queries: tuple[str, ...],
    sentences: bool,
    count: int,
    picture: Path | None,
    as_json: bool,
    quiet: bool,
    **options: Any,
) -> None:
    """Find the samples of a gallery that are nearest to a query.

    RUN is the folder that `train` wrote. GALLERY is any data that `train` reads, or the index that `embed`
    made of it. Each QUERY is an image, a sentence for a run on text, or such data too. None needs labels.
    """
    from quotorch.search.index import Index

    if picture is not None:
        shared.check_picture("--picture", picture)
    index = Index(run, gallery, progress=not quiet, **options)
    asked = shared.as_queries(queries, sentences=sentences, is_text=index._loaded.is_text)
    results = [result for query in asked for result in index.search(query, k=count)]
    index._loaded.check_columns_were_used()
    if picture is not None:
        index._draw(results, picture)
    if as_json:
        shared.echo_json({"results": results})
        return
    for result in results:
        shared.echo_line(shared.item_name(result["query"], result["id"], most=None))
        click.echo(f"{_table(result['matches'])}\n")


def _table(matches: list[dict[str, Any]]) -> str:
    """A row of features has no name, and an image's id is mostly the end of its path."""
    columns = {"label": "label", "id": "id", "path": "item"}
    if all(shared.is_row_name(one["path"]) for one in matches):
        del columns["path"]
    elif all(one["path"].endswith(one["id"]) for one in matches):
        del columns["id"]
    rows = [
        [str(place), f"{one['distance']:.3f}", *(one[key] for key in columns)]
        for place, one in enumerate(matches, 1)
    ]
    return format_table([["#", "distance", *columns.values()], *rows], align=">>" + "<" * len(columns))
