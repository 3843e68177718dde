"""`quotorch classify`"""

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
    "--accept",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="SHARE",
    default=0.95,
    show_default=True,
    help="About this share of the queries of known classes gets a label. A lower one turns away more "
    "strangers, and 1 labels everything.",
)
@click.option(
    "--calibration",
    type=PATH,
    metavar="DATA",
    help="Samples of the gallery's classes that the model was not trained on, from which to find the "
    "threshold.  [default: what train measured on its held-out data]",
)
@click.option(
    "-k", "count", type=COUNT, metavar="K", default=3, help="How many matches --json lists.  [default: 3]"
)
@shared.split_option("all", "GALLERY")
@shared.reading_options
@shared.machine_options
@shared.json_option
@shared.quiet_option()
def classify(
    run: Path,
    gallery: Path,
    queries: tuple[str, ...],
    sentences: bool,
    accept: float,
    calibration: Path | None,
    count: int,
    as_json: bool,
    quiet: bool,
    **options: Any,
) -> None:
    """Give each query the label of its nearest item, or "none of these".

    RUN is the folder that `train` wrote. GALLERY is labelled data, or the index that `embed` made of it.
    Each QUERY is an image, a sentence for a run on text, or any data that `train` reads.
    """
    from quotorch.search.index import Index

    index = Index(run, gallery, progress=not quiet, **options)
    asked = shared.as_queries(queries, sentences=sentences, is_text=index._loaded.is_text)
    results = [
        one
        for query in asked
        for one in index.classify(query, accept=accept, calibration=calibration, k=count)
    ]
    index._loaded.check_columns_were_used()
    if as_json:
        shared.echo_json({"results": results})
        return
    rows = [("query", "label", "confidence", "distance", "nearest item")]
    for one in results:
        nearest, refused = one["matches"][0], one["label"] is None
        evidence = shared.item_name(nearest["path"], nearest["id"])
        rows.append(
            (
                shared.item_name(one["query"], one["id"]),
                "none of these" if refused else one["label"],
                "" if refused else f"{one['confidence']:.2f}",
                f"{nearest['distance']:.3f}",
                f"{evidence} ({nearest['label']})" if refused else evidence,
            )
        )
    click.echo(format_table(rows, align="<<>><"))
    if results and (threshold := results[0]["threshold"]) is not None:
        accepted = sum(one["label"] is not None for one in results)
        click.echo(
            f"\nLabelled {accepted:,} of {len(results):,}: those within a distance of {threshold:.3f}."
        )
