"""`quotorch train`"""

from pathlib import Path
from typing import Any

import click

from quotorch._util.errors import UserError
from quotorch.cli import options as shared
from quotorch.cli.options import MACHINE_TOPIC, PATH, Command, topic_option
from quotorch.training.options import COMMON, TOPICS, flag
from quotorch.training.settings import OPTIONS, Settings


def _settings_options(command: Command) -> Command:
    topics = [*TOPICS, *(option.topic for option in OPTIONS.values())]
    by_topic = sorted(OPTIONS, key=lambda name: topics.index(OPTIONS[name].topic))
    for name in reversed(by_topic):
        command = shared.setting_option(name)(command)
    return command


@click.command(cls=shared.TopicCommand)
@click.argument("data", type=PATH)
@topic_option(
    COMMON,
    "--out",
    type=PATH,
    required=True,
    metavar="RUN",
    help="A new folder for the model and its report.",
)
@topic_option(
    COMMON,
    "--resume",
    is_flag=True,
    help="Go on with the unfinished run in --out, under the settings that it was begun with.",
)
@_settings_options
@shared.labels_option
@shared.machine_options
@topic_option(
    MACHINE_TOPIC,
    "--server",
    metavar="URL",
    help="Train on the `quotorch serve` at this address. Put its token in QUOTORCH_TOKEN.  "
    "[default: train here]",
)
@topic_option(
    MACHINE_TOPIC,
    "--allow-http",
    is_flag=True,
    help="Send the token and the data unencrypted to an http:// server on another machine.",
)
@shared.json_option
@shared.quiet_option()
def train(
    data: Path, out: Path, server: str | None, allow_http: bool, as_json: bool, quiet: bool, **options: Any
) -> None:
    """Learn an embedding from labelled images, text or features.

    DATA is a folder with a folder of images for each class, an .npz of features and labels, an .npy of
    features with --labels, or a .csv or .parquet table. A table has labels, and image paths, text,
    embeddings or columns of numbers. CUB-200-2011, Cars196 and Stanford Online Products are read as
    published.

    Only --out is needed, because training chooses its own settings. An option that would have no effect
    is refused.
    """
    from quotorch.runs import summary as words
    from quotorch.runs.folder import Run
    from quotorch.runs.scores import score_table
    from quotorch.training import job

    if server is None and allow_http:
        raise UserError("--allow-http goes with --server: drop it")
    if server is None:
        result = job.train(data, out, progress=not quiet, **options)
    else:
        result = _remotely(server, allow_http, data, out, progress=not quiet, **options)
    if not shared.is_first_rank():
        return
    if as_json:
        shared.echo_json(result)
        return
    summary, columns = Run(out).summary(), Run(out).describe().columns
    if columns is not None:
        shared.echo_line(words.what_was_read(columns))
    click.echo(f"\n{words.what_was_scored(summary)}:\n\n{score_table(words.named_scores(summary))}\n")
    click.echo("\n".join(words.verdict(summary)))
    shared.echo_line(f"Report: {out / 'report.html'}")


def _remotely(
    server: str,
    allow_http: bool,
    data: Path,
    out: Path,
    *,
    resume: bool,
    progress: bool,
    labels: Path | None,
    **options: Any,
) -> dict[str, Any]:
    with shared.needing_service():
        from quotorch.service.client import train_remotely

    for name in shared.MACHINE_OPTIONS:
        if options.pop(name) is not None:
            raise UserError(f"{flag(name)} is the server's to choose: give it to `quotorch serve`")
    return train_remotely(
        server,
        data,
        out,
        Settings.of(options),
        labels=labels,
        resume=resume,
        progress=progress,
        allow_http=allow_http,
    )
