"""Options and output that the commands share."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

from quotorch._errors import UserError

Command = TypeVar("Command", bound=Callable[..., Any])
PATH = click.Path(path_type=Path)

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object; scores are fractions."
)


def machine_options(command: Command) -> Command:
    for option in (
        click.option(
            "--workers", type=click.IntRange(min=0), help="Processes that load images. Default: by device."
        ),
        click.option(
            "--precision",
            type=click.Choice(["float32", "bfloat16", "float16"]),
            help="The backbone's. Default: bfloat16 on a GPU that has it.",
        ),
        click.option("--device", help="Default: a GPU if there is one."),
    ):
        command = option(command)
    return command


@contextlib.contextmanager
def needing_service() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f'this needs {error.name}: `pip install "quotorch[service]"`') from error


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def echo_json(value: Any) -> None:
    click.echo(json.dumps(value))


def check_suffix(option: str, path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise UserError(f"{option} is {path}: end its name in {' or '.join(suffixes)}")
    if path.is_dir():
        raise UserError(f"{option} is {path}, which is a folder: give a file's name")
