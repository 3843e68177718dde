"""Run the studies that the record lacks, and write the docs' tables from it."""

import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import click
import torch

from benchmarks.reproduce import rates, studies, tables
from benchmarks.reproduce.mnist import mnist_epoch_seconds
from benchmarks.reproduce.record import Record

_ROOT = Path(__file__).parents[2]
_OWN_RECORD = Path(__file__).with_name("results.jsonl")


def _run(names, store, data, jobs):
    # One thread a worker: small products gain more from two processes, and the scores don't depend on --jobs.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (1,)) as pool:
        work = [
            pool.submit(studies.work_on, name, piece, store, data)
            for name in names
            for piece in studies.pieces(name)
        ]
        try:
            for count, done in enumerate(as_completed(work), 1):
                click.echo("{}/{}  {}: {}".format(count, len(work), *done.result()), err=True)
        except BaseException:
            for worker in multiprocessing.active_children():
                worker.terminate()
            raise
    if "mnist" in names:  # last, so that nothing else runs
        Record(store, data).scores(mnist_epoch_seconds)


def _write_docs(record):
    made = tables.all_tables(record)
    for page in (_ROOT / name for name in tables.PAGES):
        page.write_text(tables.filled(page.read_text(encoding="utf-8"), made), encoding="utf-8")
    rates.save_chart(record, _ROOT / "docs/rates.png")
    click.echo(f"{made['verdicts']}\nThe docs are written.")


def _show(names, record):
    for name in names:
        if name == "rates":
            rates.save_chart(record, record.path.with_suffix(".png"))
            click.echo(f"Chart: {record.path.with_suffix('.png')}")
        else:
            click.echo(tables.study_table(studies.STUDIES[name], record))


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--only", "names", multiple=True, type=click.Choice(studies.NAMES), help="One study; repeat it."
)
@click.option("--jobs", type=click.IntRange(min=1), default=2, show_default=True, help="Runs at a time.")
@click.option(
    "--record",
    "store",
    type=click.Path(dir_okay=False, path_type=Path),
    default=_OWN_RECORD,
    help="The file of finished runs. A new one starts afresh, and leaves the docs alone.  "
    "[default: the project's own]",
)
def main(data, names, jobs, store):
    """Test the published claims. DATA holds MNIST/raw, and stl10, cub100 and omniglot with train and test."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are stopped too
    try:
        known = Record(store).runs
        _run(names or studies.NAMES, store, data, jobs)
    except ValueError as error:
        raise click.ClickException(str(error)) from error
    record = Record(store)
    if names:
        _show(names, record)
    elif store.resolve() == _OWN_RECORD.resolve():
        _write_docs(record)
    else:
        _show(studies.NAMES, record)
        click.echo(tables.all_tables(record)["verdicts"])
    hours = sum(run["seconds"] for run in record.used.values()) / 3600
    new = len(record.used.keys() - known.keys())
    click.echo(f"{len(record.used)} runs, {hours:.1f} core-hours. {new} were run now; the rest are recorded.")


if __name__ == "__main__":
    main()
