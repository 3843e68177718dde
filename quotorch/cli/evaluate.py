"""`quotorch evaluate`"""

from pathlib import Path
from typing import Any

import click

from quotorch._errors import UserError
from quotorch.cli import options as shared
from quotorch.cli.options import COUNT, PATH

_SEVERAL = click.IntRange(min=2)


@click.command()
@click.argument("run", type=PATH)
@click.argument("data", type=PATH)
@shared.split_option("test")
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
@shared.reading_options
@shared.machine_options
@shared.json_option
@shared.quiet_option()
def evaluate(
    run: Path, data: Path, split: str, ks: tuple[int, ...], as_json: bool, quiet: bool, **options: Any
) -> None:
    """Score a trained model on labelled data.

    RUN is the folder that `train` wrote. Each sample of DATA searches all the others.
    """
    from quotorch.runs.folder import Run
    from quotorch.runs.scores import score_table
    from quotorch.search import scoring
    from quotorch.search.embedding import embed_samples

    episode = {
        name: value for name in ("ways", "shots", "queries", "episodes") if (value := options.pop(name))
    }
    if episode and ks:
        raise UserError("-k has no effect on few-shot episodes: drop it, or drop --ways and --shots")
    read = shared.reader(run, options)
    model, machine = shared.opened(run, options, quiet)
    samples = read(data, split=split)
    embeddings = embed_samples(model, samples, machine)
    scoring.warn_if_trained_on(Run(run), samples)
    if episode:
        scores = scoring.episode_scores(model, embeddings.to(machine.device), samples, episode)
    else:
        scores = scoring.search_scores(embeddings, samples, ks or (1, 2, 4, 8))
    classes = len(set(samples.labels))
    if as_json:
        shared.echo_json(scores | {"samples": len(samples), "classes": classes})
    else:
        click.echo(f"{len(samples):,} samples of {classes:,} classes\n\n{score_table({run.name: scores})}")
