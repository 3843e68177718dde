"""`quotorch serve`"""

import dataclasses
from pathlib import Path
from typing import Any

import click

from quotorch.cli.options import PATH, Command, machine_options, needing_service
from quotorch.service.limits import Limits

_LIMITS = {
    "upload_mb": "The largest upload.",
    "unpacked_mb": "The most that an upload may unpack to.",
    "files": "The most entries of an archive, or rows of features.",
    "queue": "The most jobs that wait or run.",
    "job_size": "The most samples × epochs of a job.",
}


def _limit_options(command: Command) -> Command:
    for name, words in reversed(_LIMITS.items()):
        command = click.option(
            f"--max-{name.replace('_', '-')}",
            name,
            type=click.IntRange(1, 10**15),
            metavar="N",
            default=getattr(Limits, name),
            show_default=True,
            help=words,
        )(command)
    return command


@click.command()
@click.option(
    "--store", type=PATH, required=True, metavar="DIR", help="The folder for jobs and their models."
)
@click.option("--host", default="127.0.0.1", show_default=True, help="0.0.0.0 lets other machines connect.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0: any free one."
)
@click.option(
    "--backbone",
    "backbones",
    multiple=True,
    help=f"One that clients may choose; repeat it. Default: {', '.join(Limits.backbones)}.",
)
@_limit_options
@machine_options
def serve(store: Path, host: str, port: int, backbones: tuple[str, ...], **options: Any) -> None:
    """Train for other machines, which run `quotorch train --server URL`.

    They need the token in QUOTORCH_TOKEN. Without that, one is generated and shown.
    """
    from quotorch.training.machine import choose_machine

    with needing_service():
        from quotorch.service import admission, server

    limits = Limits(**{name: options.pop(name) for name in _LIMITS})
    choose_machine(**options)  # a mistake shows now, and not in every job
    for name in backbones:
        admission.backbone_shape(name, None)
    limits = dataclasses.replace(limits, backbones=backbones or limits.backbones)
    server.serve(store, host, port, limits, options, click.echo)
