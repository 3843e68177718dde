"""`quotorch evaluate`, `embed`, `search` and `export`"""

import dataclasses
import textwrap
import warnings
from pathlib import Path
from typing import Any

import click
import numpy as np

from quotorch import evaluation
from quotorch._errors import UserError
from quotorch._table import format_table, printable
from quotorch.cli.options import PATH, check_suffix, echo_json, json_option, machine_options

_COUNT = click.IntRange(min=1)
_SPLITS = click.Choice(["train", "test", "all"])
_SPLIT_HELP = "The part to take, of data that comes divided."


def _opened(run: Path, options: dict[str, Any]) -> tuple[Any, Any]:
    from quotorch.training.machine import choose_machine
    from quotorch.training.run import load

    machine = choose_machine(**options)
    return load(run, device=machine.device), machine


@click.command()
@click.argument("run", type=PATH)
@click.argument("data", type=PATH)
@click.option("--split", type=_SPLITS, default="test", show_default=True, help=_SPLIT_HELP)
@click.option("-k", "ks", type=_COUNT, multiple=True, help="A K of Recall@K; repeat it. Default: 1, 2, 4, 8.")
@click.option(
    "--ways", type=click.IntRange(min=2), help="Score few-shot episodes of this many classes instead."
)
@click.option("--shots", type=_COUNT, help="Examples a class in an episode. Default: 1.")
@click.option(
    "--queries", type=_COUNT, help="Queries a class in an episode. Default: 5, or fewer if need be."
)
@click.option("--episodes", type=click.IntRange(min=2), help="Default: 2000.")
@machine_options
@json_option
def evaluate(run: Path, data: Path, split: str, ks: tuple[int, ...], as_json: bool, **options: Any) -> None:
    """Score a run's model on labelled data: each sample searches the others."""
    from quotorch.training import scoring
    from quotorch.training.data import read_samples
    from quotorch.training.run import Run
    from quotorch.training.search import embed_samples

    episode = {
        name: value for name in ("ways", "shots", "queries", "episodes") if (value := options.pop(name))
    }
    if episode and ks:
        raise UserError("-k has no effect on few-shot episodes: drop it, or drop --ways and --shots")
    model, machine = _opened(run, options)
    samples = read_samples(data, split=split)
    embeddings = embed_samples(model, samples, machine)
    readings = (samples, dataclasses.replace(samples, groups=None))
    if Run(run).describe()["data_fingerprint"] in {one.paired().fingerprint() for one in readings}:
        warnings.warn("this is the data that the run was trained on, so the scores flatter it", stacklevel=1)
    sizes = samples.codes().bincount()
    if episode:
        shots = episode.get("shots", 1)
        usual = {
            "ways": 5,
            "shots": shots,
            "queries": max(1, min(5, int(sizes.min()) - shots)),
            "episodes": 2000,
        }
        scores = scoring.few_shot_scores(
            embeddings.to(machine.device), samples.labels, model.comparer, **usual | episode
        )
    else:
        scores = scoring.retrieval_scores(embeddings, samples.labels, ks or (1, 2, 4, 8))
        clusters = evaluation.clustering(embeddings, samples.labels)
        scores |= {"nmi": clusters.nmi, "f1": clusters.f1}
        if lone := int((sizes == 1).sum()):
            warnings.warn(
                f"{lone} classes have one sample, which is searched for but never a query", stacklevel=1
            )
    if as_json:
        echo_json(scores | {"samples": len(samples), "classes": len(sizes)})
    else:
        click.echo(
            f"{len(samples):,} samples of {len(sizes):,} classes\n\n{scoring.score_table({run.name: scores})}"
        )


@click.command()
@click.argument("run", type=PATH)
@click.argument("data", type=PATH)
@click.option("--out", type=PATH, default="embeddings.npz", show_default=True)
@click.option("--split", type=_SPLITS, default="all", show_default=True, help=_SPLIT_HELP)
@machine_options
@json_option
def embed(run: Path, data: Path, out: Path, split: str, as_json: bool, **options: Any) -> None:
    """Write an .npz with the arrays `embeddings`, `paths` and `labels`. DATA needs no labels."""
    from quotorch.training import storage
    from quotorch.training.data import read_samples
    from quotorch.training.search import embed_samples

    check_suffix("--out", out, ".npz")
    if out.exists() and data.exists() and out.samefile(data):
        raise UserError(f"--out is {out}, which is the input: give another name")
    model, machine = _opened(run, options)
    samples = read_samples(data, split=split, labelled=False)
    embeddings = embed_samples(model, samples, machine).numpy()
    with storage.replacing(out) as scratch, scratch.open("wb") as file:
        np.savez(file, embeddings=embeddings, paths=samples.names, labels=samples.labels)
    if as_json:
        echo_json({"out": str(out), "samples": len(samples), "dim": embeddings.shape[1]})
    else:
        click.echo(printable(f"Wrote {len(samples):,} embeddings of width {embeddings.shape[1]} to {out}"))


@click.command()
@click.argument("run", type=PATH)
@click.argument("gallery", type=PATH)
@click.argument("queries", type=PATH, nargs=-1, required=True, metavar="QUERY...")
@click.option("-k", "count", type=_COUNT, default=5, show_default=True, help="Results a query.")
@click.option("--picture", type=PATH, help="Also draw the results into this file.")
@machine_options
@json_option
def search(
    run: Path,
    gallery: Path,
    queries: tuple[Path, ...],
    count: int,
    picture: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Find the images of GALLERY that are nearest to each QUERY, which is an image or a folder."""
    import torch

    from quotorch.training.data import read_samples
    from quotorch.training.search import MOST_PICTURED, embed_samples, nearest, save_picture

    model, machine = _opened(run, options)
    asked = [read_samples(path, labelled=False) for path in queries]
    names, known = (
        [name for samples in asked for name in samples.names],
        read_samples(gallery, labelled=False),
    )
    if picture is not None:
        check_suffix("--picture", picture, ".png", ".jpg", ".jpeg", ".pdf", ".svg")
        if model.backbone is None or len(names) * min(count, len(known)) > MOST_PICTURED:
            raise UserError(f"--picture draws images, and at most {MOST_PICTURED} results")
        if picture.resolve() in {Path(name).resolve() for name in names + known.names}:
            raise UserError(f"--picture is {picture}, which is one of the images: give another name")
    embeddings = torch.cat([embed_samples(model, samples, machine) for samples in asked])
    distances, rows = nearest(embeddings, embed_samples(model, known, machine), count)
    results = [
        [
            {"path": known.names[row], "label": known.labels[row], "distance": d}
            for d, row in zip(*one, strict=True)
        ]
        for one in zip(distances.tolist(), rows.tolist(), strict=True)
    ]
    found = list(zip(names, results, strict=True))
    if picture is not None:
        save_picture(
            [[(name, _caption("query", Path(name).name)), *map(_panel, hits)] for name, hits in found],
            picture,
        )
    if as_json:
        echo_json({"results": [{"query": name, "matches": hits} for name, hits in found]})
        return
    for name, hits in found:
        table = [
            (str(i), f"{hit['distance']:.3f}", hit["label"], hit["path"]) for i, hit in enumerate(hits, 1)
        ]
        click.echo(
            f"{printable(name)}\n{format_table([('#', 'distance', 'label', 'path'), *table], align='>><<')}\n"
        )


def _panel(hit: dict[str, Any]) -> tuple[str, str]:
    return hit["path"], _caption(f"{hit['distance']:.3f}", hit["label"] or Path(hit["path"]).name)


def _caption(first: str, name: str) -> str:
    return "\n".join([first, *textwrap.wrap(printable(name), 26)[:2]])


@click.command()
@click.argument("run", type=PATH)
@click.option("--out", type=PATH, help="Default: RUN/model.onnx.")
@json_option
def export(run: Path, out: Path | None, as_json: bool) -> None:
    """Write a run's model as one ONNX file."""
    from quotorch.training.export import export_onnx
    from quotorch.training.run import load

    out = out or run / "model.onnx"
    check_suffix("--out", out, ".onnx")
    name, shape = export_onnx(load(run), out)
    if as_json:
        echo_json({"out": str(out), "input": name, "shape": shape})
    else:
        scale = ", RGB from 0 to 1" if name == "images" else ""
        click.echo(
            printable(f"Wrote {out}. Its input `{name}` is float32 of shape {('batch', *shape)}{scale}.")
        )
