"""`quotorch demo`"""

import dataclasses
import json
from pathlib import Path

import click

from quotorch._errors import UserError
from quotorch._table import format_table
from quotorch.cli.options import check_suffix

_TITLES = {"pca": "PCA, untrained", "plain": "plain", "quotient": "quotient", "stiefel": "Stiefel"}


@click.command()
@click.argument("name", type=click.Choice(["digits", "mnist"]), default="digits")
@click.option(
    "--data",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where MNIST is, or is downloaded to.  [default: data]",
)
@click.option("--epochs", type=click.IntRange(min=1), help="Train for this long instead.")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seeds the batches.")
@click.option(
    "--picture",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Where the t-SNE picture goes.  [default: quotorch-NAME.png]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with errors as fractions.")
def demo(
    name: str, folder: Path | None, epochs: int | None, seed: int, picture: Path | None, as_json: bool
) -> None:
    """Train a plain, a quotient and a Stiefel embedding from the same start, and compare them.

    The digits come with scikit-learn. MNIST is downloaded if need be.
    """
    from quotorch.demos import data, linear
    from quotorch.demos.picture import save_tsne

    picture = picture or Path(f"quotorch-{name}.png")
    check_suffix("--picture", picture, ".png", ".jpg", ".jpeg", ".pdf", ".svg")
    if name == "digits" and folder is not None:
        raise UserError("the digits demo reads no folder: did you mean `quotorch demo mnist --data ...`?")
    picture.parent.mkdir(parents=True, exist_ok=True)
    split = data.digits() if name == "digits" else data.mnist((folder or Path("data")).expanduser())
    recipe = linear.RECIPES[name]
    recipe = dataclasses.replace(recipe, epochs=epochs or recipe.epochs)
    results = linear.compare(split, recipe, seed=seed)

    title = f"{name}, {split.train.shape[1]} → {recipe.width}"
    click.echo("Drawing t-SNE", err=True)
    panels = {
        f"{_TITLES[key]}: {one.knn_error:.2%} error": one.test_embeddings for key, one in results.items()
    }
    save_tsne(panels, split.test_labels, picture, title=title)
    if as_json:
        scores = {key: {"knn_error": one.knn_error, "seconds": one.seconds} for key, one in results.items()}
        click.echo(json.dumps({"demo": name, "results": scores, "picture": str(picture)}))
        return
    rows = [
        (_TITLES[key], f"{one.knn_error:.2%}", f"{one.seconds:.1f} s" if one.seconds else "")
        for key, one in results.items()
    ]
    sizes = f"{len(split.train):,} training and {len(split.test):,} test images"
    click.echo(f"\n{name}, {split.train.shape[1]} pixels to {recipe.width} dimensions, {sizes}\n")
    click.echo(format_table([("embedding", "1-NN error", "training"), *rows], align="<>>"))
    click.echo(f"\nPicture: {picture}")
