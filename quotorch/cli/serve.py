"""`quotorch serve`"""

from pathlib import Path
from typing import Any

import click

from quotorch.cli.options import PATH, Command, Unranged, machine_options, needing_service, quiet_option
from quotorch.service.limits import Limits

_LIMITS = {
    "upload_mb": "Refuse an upload of more megabytes than this.",
    "unpacked_mb": "Refuse an upload that unpacks to more megabytes than this.",
    "text_mb": "Refuse an upload whose texts and labels have more million characters than this.",
    "memory_mb": "Stop a job that takes more megabytes of memory than this, or 80% of what is free.",
    "files": "Refuse an archive with more files and folders, or features with more rows, than this.",
    "queue": "Refuse a job while this many are waiting or running.",
    "job_size": "Refuse a job whose samples times its epochs are more than this.",
}


def _limit_options(command: Command) -> Command:
    for name, words in reversed(_LIMITS.items()):
        command = click.option(
            f"--max-{name.replace('_', '-')}",
            name,
            cls=Unranged,
            type=click.IntRange(1, 10**15),
            metavar="N",
            default=getattr(Limits, name),
            help=f"{words}  [default: {getattr(Limits, name):,}]",
        )(command)
    return command


@click.command()
@click.option(
    "--store",
    type=PATH,
    required=True,
    metavar="DIR",
    help="The folder that keeps the jobs and their models.",
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. 0.0.0.0 lets other machines connect.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    metavar="N",
    help="The port to listen on. 0 picks a free one.  [default: 8000]",
)
@click.option(
    "--backbone",
    "backbones",
    multiple=True,
    metavar="NAME",
    help=f"A backbone that clients may choose. Repeat it for several.  "
    f"[default: {', '.join(Limits.backbones)}]",
)
@click.option(
    "--text-model",
    "text_models",
    multiple=True,
    metavar="NAME",
    help=f"A text model that clients may choose. Repeat it for several.  [default: {Limits.text_models[0]}]",
)
@_limit_options
@machine_options
@quiet_option("Don't print the token, nor the address unless --port is 0.")
def serve(
    store: Path,
    host: str,
    port: int,
    backbones: tuple[str, ...],
    text_models: tuple[str, ...],
    quiet: bool,
    **options: Any,
) -> None:
    """Run a server that trains for other machines.

    They run `quotorch train --server URL`, with this server's token in QUOTORCH_TOKEN. If that variable
    is not set here, the server makes a token and keeps it in the store's file `token`. It prints the
    token only to a terminal.
    """
    with needing_service():
        from quotorch.service import server

    limits = Limits(**{name: options.pop(name) for name in _LIMITS})
    networks = {"backbones": backbones, "text_models": text_models}
    server.serve(store, host, port, limits, options, networks=networks, quiet=quiet)
