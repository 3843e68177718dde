"""Options and output that the commands share. Nothing here loads torch, so that `--help` is instant."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from quotorch._util.errors import UserError
from quotorch._util.files import PICTURE_MARK, check_replaceable
from quotorch._util.table import printable
from quotorch.training.options import TABLES, flag
from quotorch.training.settings import OPTIONS, kind_of

Command = TypeVar("Command", bound=Callable[..., Any])
PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)
MACHINE_OPTIONS = ("device", "precision", "workers")
_COLUMN_OPTIONS = [
    name for name in OPTIONS if name.endswith(("_column", "_columns")) and name != "group_column"
]
# Those that are not read too, so that they are refused and not taken for sentences.
_DATA_FILE = re.compile(
    r"\.([ct]sv|tab|txt|parquet|pq|np[yz]|(nd)?jsonl?|xlsx?|arrow|feather|pkl|h5|gz|zip)$"
)
MACHINE_TOPIC, OUTPUT_TOPIC = "Where it runs", "Output"


class TopicOption(click.Option):
    """An option that `TopicCommand` lists under a heading."""

    def __init__(self, *arguments: Any, topic: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.topic = topic


class Unranged(click.Option):
    """An option whose help leaves out its range, because the upper end is too large to be of interest."""

    def get_help_extra(self, ctx: click.Context) -> Any:
        return {key: value for key, value in super().get_help_extra(ctx).items() if key != "range"}


class TopicCommand(click.Command):
    """Groups the help by topic, in the order in which the topics first appear."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        topics: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                topic = parameter.topic if isinstance(parameter, TopicOption) else OUTPUT_TOPIC
                topics.setdefault(topic, []).append(record)
        for topic, records in topics.items():
            with formatter.section(topic):
                formatter.write_dl(records)


def topic_option(topic: str, *spellings: str, **details: Any) -> Callable[[Command], Command]:
    return click.option(*spellings, cls=TopicOption, topic=topic, **details)


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")


def quiet_option(help: str = "Show no progress. Results, warnings and errors are still printed.") -> Any:
    return click.option("-q", "--quiet", is_flag=True, help=help)


def split_option(default: str, data: str = "DATA") -> Any:
    return click.option(
        "--split",
        type=click.Choice(["train", "test", "all"]),
        default=default,
        show_default=True,
        help=f"Which part to read, if {data} is divided into train and test.",
    )


def machine_options(command: Command) -> Command:
    for option in (
        topic_option(
            MACHINE_TOPIC,
            "--workers",
            type=click.IntRange(min=0),
            metavar="N",
            help="How many workers load images.  [default: none on a CPU, up to 8 for a GPU]",
        ),
        topic_option(
            MACHINE_TOPIC,
            "--precision",
            type=click.Choice(["float32", "bfloat16", "float16"]),
            help="The number format that the backbone computes in. On a CPU with bfloat16 instructions, "
            "that format is faster, and scores about the same.  "
            "[default: that of the index or the run; to train, bfloat16 on a GPU that has it, else float32]",
        ),
        topic_option(
            MACHINE_TOPIC,
            "--device",
            help="Where to compute, such as cpu, cuda or cuda:1.  [default: a GPU if there is one]",
        ),
    ):
        command = option(command)
    return command


def setting_option(name: str) -> Callable[[Command], Command]:
    """The flag of one of the settings."""
    kind = kind_of(name)
    return topic_option(
        OPTIONS[name].topic,
        f"{flag(name)}/{flag(f'no_{name}')}" if kind is bool else flag(name),
        type=click.Choice(kind) if isinstance(kind, list) else kind,
        metavar=None if isinstance(kind, list) else {int: "N", float: "X", str: "NAME"}.get(kind),
        default=None,
        help=OPTIONS[name].described(),
    )


labels_option: Any = topic_option(
    TABLES,
    "--labels",
    type=PATH,
    metavar="FILE",
    help="The labels for an .npy of features: another .npy, a text file with one on each line, or a table.",
)


def reading_options(command: Command) -> Command:
    command = topic_option(
        TABLES,
        "--id-column",
        metavar="NAME",
        help="The column of your own ids.  [default: one named id or the like; else an image's path, or the "
        "row's number]",
    )(command)
    for name in reversed([*_COLUMN_OPTIONS, "exact_labels", "keep_extremes"]):
        command = setting_option(name)(command)
    return labels_option(command)


def query_arguments(command: Command) -> Command:
    command = click.option(
        "--sentences", is_flag=True, help="Take each QUERY as a sentence, even if it ends like a file's name."
    )(command)
    return click.argument("queries", nargs=-1, required=True, metavar="QUERY...")(command)


def as_queries(arguments: Sequence[str], *, sentences: bool, is_text: bool) -> list[str | Path]:
    """A run on text takes an argument for a sentence, unless it ends in a data file's suffix."""
    if sentences and not is_text:
        raise UserError("--sentences needs a run on text: drop it")
    queries: list[str | Path] = []
    for argument in arguments:
        is_file = not sentences and _DATA_FILE.search(argument.rstrip().lower())
        if is_file and is_text and not os.path.exists(os.path.expanduser(argument)):
            raise UserError(f"{argument} does not exist: if it is a sentence, give --sentences")
        queries.append(Path(argument) if is_file else argument)
    return queries


@contextlib.contextmanager
def needing_service() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f'this needs {error.name}: in quotorch\'s folder, run `pip install ".[service]"`'
        ) from error


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def echo_json(value: Any) -> None:
    click.echo(json.dumps(value))


def echo_line(text: str) -> None:
    """Print a line that holds a user's text, such as a file's name."""
    click.echo(printable(text))


def is_row_name(name: str) -> bool:
    return re.fullmatch(r"row \d+", name) is not None


def item_name(name: str, its_id: str, most: int | None = 60) -> str:
    """What to call a sample in a table: its path or text, or for a row of features its id."""
    if is_row_name(name):
        return f"id {its_id}"
    return (
        name if most is None or len(name) <= most else f"{name[: most // 2 - 2]}...{name[-most // 2 + 1 :]}"
    )


def check_suffix(option: str, path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise UserError(f"{option} is {path}: end its name in {' or '.join(suffixes)}")
    if path.is_dir():
        raise UserError(f"{option} is {path}, which is a folder: give a file's name")


def check_picture(option: str, path: Path) -> None:
    """Refuse the file now, and not after the work."""
    check_suffix(option, path, ".png", ".jpg", ".jpeg", ".pdf", ".svg")
    check_replaceable(path, PICTURE_MARK, "picture")
    path.parent.mkdir(parents=True, exist_ok=True)
