"""`quotorch evaluate`"""

from pathlib import Path
from typing import Any

import click

from quotorch._util.errors import UserError
from quotorch._util.table import format_table
from quotorch.cli import options as shared
from quotorch.cli.options import COUNT, PATH
from quotorch.training.options import flag

_SEVERAL = click.IntRange(min=2)
_LISTED = 5  # the JSON and the report have more


@click.command()
@click.argument("run", type=PATH)
@click.argument("data", type=PATH, metavar="QUERIES")
@click.option(
    "--gallery",
    type=PATH,
    metavar="DATA",
    help="The labelled data that the queries search, or the index of it. All its parts are read.  "
    "[default: the queries search each other]",
)
@click.option(
    "--gallery-labels",
    type=PATH,
    metavar="FILE",
    help="The labels for a gallery that is an .npy of features.",
)
@click.option("--report", type=PATH, help="Also write the scores and some mistakes into this .html file.")
@click.option(
    "--clustering/--no-clustering",
    default=True,
    help="Score k-means on the queries too, as NMI and F1. It is slow with many classes.  [default: yes]",
)
@shared.split_option("test", "QUERIES")
@click.option(
    "-k",
    "ks",
    type=COUNT,
    multiple=True,
    metavar="K",
    help="Report Recall@K: how often the K nearest samples include one of the right class. "
    "Repeat it for several.  [default: 1, 2, 4 and 8]",
)
@click.option(
    "--ways",
    type=_SEVERAL,
    metavar="N",
    help="Score few-shot episodes of this many classes, and not searches. The next three options also "
    "switch to episodes.  [default: 5, if one of those is given]",
)
@click.option("--shots", type=COUNT, metavar="N", help="Examples of each class in an episode.  [default: 1]")
@click.option(
    "--queries", type=COUNT, metavar="N", help="Queries of each class in an episode.  [default: up to 5]"
)
@click.option("--episodes", type=_SEVERAL, metavar="N", help="How many episodes to draw.  [default: 2000]")
@click.option(
    "--group-column",
    metavar="NAME",
    help="The column that says what each sample came from, such as its speaker. A query never finds its own "
    "group.  [default: the run's, if the data has it]",
)
@shared.reading_options
@shared.machine_options
@shared.json_option
@shared.quiet_option()
def evaluate(run: Path, data: Path, ks: tuple[int, ...], as_json: bool, quiet: bool, **options: Any) -> None:
    """Score a trained model on labelled data, beside its untrained features.

    RUN is the folder that `train` wrote. QUERIES is any data that it reads. A table with the columns
    is_query and is_gallery holds its own gallery.
    """
    from quotorch.runs.scores import score_table
    from quotorch.search import scoring, summary

    episode = {
        name: value for name in ("ways", "shots", "queries", "episodes") if (value := options.pop(name))
    }
    if episode:
        given = {
            flag(name): options.pop(name) for name in ("gallery", "gallery_labels", "report", "group_column")
        }
        for option in filter(None, ["-k" if ks else None, *filter(given.get, given)]):
            raise UserError(
                f"{option} has no effect on few-shot episodes: drop it, or drop --ways and --shots"
            )
        del options["clustering"]
        result = scoring.evaluate_episodes(run, data, episode, progress=not quiet, **options)
    else:
        result = scoring.evaluate(run, data, ks=ks or (1, 2, 4, 8), progress=not quiet, **options)
    if as_json:
        shared.echo_json(result)
        return
    parts = [summary.what_was_evaluated(result), score_table(summary.named_scores(run.name, result))]
    parts += summary.about_the_gain(result)
    if result.get("worst_classes"):
        table = summary.worst_classes(result)
        parts.append(format_table(table[: _LISTED + 1], align="<>>>>"[: len(table[0])]))
    if result.get("confusions"):
        parts.append(format_table(summary.confusions(result)[: _LISTED + 1], align="<<>"))
    click.echo("\n\n".join(parts))
