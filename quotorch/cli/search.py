"""`quotorch search`"""

from pathlib import Path
from typing import Any

import click

from quotorch._errors import UserError
from quotorch._table import format_table
from quotorch.cli import options as shared
from quotorch.cli.options import COUNT, PATH


@click.command()
@click.argument("run", type=PATH)
@click.argument("gallery", type=PATH)
@click.argument("queries", nargs=-1, required=True, metavar="QUERY...")
@click.option(
    "-k", "count", type=COUNT, metavar="K", default=5, help="How many matches each query gets.  [default: 5]"
)
@click.option("--picture", type=PATH, help="Also draw the queries and their matches into this image file.")
@shared.reading_options
@shared.machine_options
@shared.json_option
@shared.quiet_option()
def search(
    run: Path,
    gallery: Path,
    queries: tuple[str, ...],
    count: int,
    picture: Path | None,
    as_json: bool,
    quiet: bool,
    **options: Any,
) -> None:
    """Find the samples of a gallery that are nearest to a query.

    RUN is the folder that `train` wrote. GALLERY is any data that `train` reads, and each QUERY is an
    image, a sentence for a run on text, or such data too. Neither needs labels.
    """
    from quotorch.search.exact import search_samples
    from quotorch.search.picture import MOST_PICTURED, save_results
    from quotorch.search.queries import read_query

    read = shared.reader(run, options)
    model, machine = shared.opened(run, options, quiet)
    asked = [read_query(query, model, read) for query in queries]
    known = read(gallery, labelled=False)
    if picture is not None:
        names = [name for samples in asked for name in samples.names]
        shared.check_suffix("--picture", picture, *shared.PICTURE_SUFFIXES)
        if model.backbone is None or len(names) * min(count, len(known)) > MOST_PICTURED:
            raise UserError(f"--picture draws images, and at most {MOST_PICTURED} results")
        if picture.resolve() in {Path(name).resolve() for name in names + known.names}:
            raise UserError(f"--picture is {picture}, which is one of the images: give another name")
    results = search_samples(model, asked, known, count, machine)
    if picture is not None:
        save_results(results, picture)
    if as_json:
        shared.echo_json({"results": results})
        return
    for result in results:
        rows = [
            (str(place), f"{match['distance']:.3f}", match["label"], match["path"])
            for place, match in enumerate(result["matches"], 1)
        ]
        header = ("#", "distance", "label", "text" if known.is_text else "path")
        shared.echo_line(result["query"])
        click.echo(f"{format_table([header, *rows], align='>><<')}\n")
