"""`quotorch embed`"""

from pathlib import Path
from typing import Any

import click

from quotorch._errors import UserError
from quotorch.cli import options as shared
from quotorch.cli.options import PATH


@click.command()
@click.argument("run", type=PATH)
@click.argument("data", type=PATH)
@click.option("--out", type=PATH, default="embeddings.npz", show_default=True, help="The file to write.")
@shared.split_option("all")
@shared.reading_options
@shared.machine_options
@shared.json_option
@shared.quiet_option()
def embed(run: Path, data: Path, out: Path, split: str, as_json: bool, quiet: bool, **options: Any) -> None:
    """Save a trained model's embeddings of some data.

    RUN is the folder that `train` wrote, and DATA needs no labels. The file is an .npz with the arrays
    `embeddings`, `paths` and `labels`.
    """
    import numpy as np

    from quotorch.runs import storage
    from quotorch.search.embedding import embed_samples

    shared.check_suffix("--out", out, ".npz")
    if out.exists() and data.exists() and out.samefile(data):
        raise UserError(f"--out is {out}, which is the input: give another name")
    read = shared.reader(run, options)
    model, machine = shared.opened(run, options, quiet)
    samples = read(data, split=split, labelled=False)
    embeddings = embed_samples(model, samples, machine).numpy()
    with storage.replacing(out) as scratch, scratch.open("wb") as file:
        np.savez(file, embeddings=embeddings, paths=samples.names, labels=samples.labels)
    if as_json:
        shared.echo_json({"out": str(out), "samples": len(samples), "dim": embeddings.shape[1]})
    else:
        shared.echo_line(f"Wrote {len(samples):,} embeddings of width {embeddings.shape[1]} to {out}")
