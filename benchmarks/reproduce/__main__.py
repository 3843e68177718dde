"""Run the studies that the record lacks, and write the docs' tables from it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import click
import torch

from benchmarks.reproduce import rates, studies, tables
from benchmarks.reproduce.mnist import mnist_epoch_seconds
from benchmarks.reproduce.record import Record

_ROOT = Path(__file__).parents[2]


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
        finally:
            pool.shutdown(cancel_futures=True)
    if "mnist" in names:  # last, so that nothing else runs
        Record(store, data).scores(mnist_epoch_seconds)


def _write_docs(record):
    made = tables.all_tables(record)
    for page in (_ROOT / name for name in tables.PAGES):
        page.write_text(tables.filled(page.read_text(encoding="utf-8"), made), encoding="utf-8")
    rates.save_chart(record, _ROOT / "docs/rates.png")
    hours = sum(run["seconds"] for run in record.used.values()) / 3600
    click.echo(f"{made['verdicts']}\n{len(record.used)} runs, {hours:.1f} core-hours. The docs are written.")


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
    default=Path(__file__).with_name("results.jsonl"),
    help="The file of finished runs. A new one starts afresh.  [default: the project's own]",
)
def main(data, names, jobs, store):
    """Test the published claims. DATA holds MNIST/raw, and stl10, cub100 and omniglot with train and test."""
    try:
        _run(names or studies.NAMES, store, data, jobs)
    except ValueError as error:
        raise click.ClickException(str(error)) from error
    record = Record(store)
    if not names:
        _write_docs(record)
    for name in names:
        if name == "rates":
            rates.save_chart(record, store.with_suffix(".png"))
            click.echo(f"Chart: {store.with_suffix('.png')}")
        else:
            click.echo(tables.study_table(studies.STUDIES[name], record))


if __name__ == "__main__":
    main()
