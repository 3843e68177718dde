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
@click.argument("name", type=click.Choice(["digits", "mnist", "stl10"]), default="digits")
@click.option(
    "--data",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the data is, or is downloaded to.  [default: data]",
)
@click.option("--epochs", type=click.IntRange(min=1), help="Train for this long instead.")
@click.option(
    "--seed", type=click.IntRange(0, 2**62), default=0, help="Seeds all that is random.  [default: 0]"
)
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

    The digits come with scikit-learn. MNIST and STL-10 are downloaded if need be. For stl10, --data
    may also hold `train` and `test` folders of class folders.
    """
    from quotorch.demos import convolutional, data, linear, stl10
    from quotorch.demos.picture import save_tsne

    picture = picture or Path(f"quotorch-{name}.png")
    check_suffix("--picture", picture, ".png", ".jpg", ".jpeg", ".pdf", ".svg")
    if name == "digits" and folder is not None:
        raise UserError("the digits demo reads no folder: did you mean `quotorch demo mnist --data ...`?")
    picture.parent.mkdir(parents=True, exist_ok=True)
    folder = (folder or Path("data")).expanduser()
    if name == "stl10":
        split, recipe, compare = stl10.stl10(folder), convolutional.RECIPE, convolutional.compare
        title = f"{name}, five layers to {recipe.width} dimensions"
    else:
        split = data.digits() if name == "digits" else data.mnist(folder)
        recipe, compare = linear.RECIPES[name], linear.compare
        title = f"{name}, {split.train.shape[1]} pixels to {recipe.width} dimensions"
    recipe = dataclasses.replace(recipe, epochs=epochs or recipe.epochs)
    results = compare(split, recipe, seed=seed)

    click.echo("Drawing t-SNE", err=True)
    panels = {
        f"{_TITLES[key]}: {one.knn_error:.2%} error": one.test_embeddings for key, one in results.items()
    }
    save_tsne(panels, split.test_labels, split.classes, picture, title=title)
    if as_json:
        scores = {key: {"knn_error": one.knn_error, "seconds": one.seconds} for key, one in results.items()}
        click.echo(json.dumps({"demo": name, "results": scores, "picture": str(picture)}))
        return
    rows = [
        (_TITLES[key], f"{one.knn_error:.2%}", f"{one.seconds:.1f} s" if one.seconds else "")
        for key, one in results.items()
    ]
    sizes = f"{len(split.train):,} training and {len(split.test):,} test images"
    click.echo(f"\n{title}, {sizes}\n")
    click.echo(format_table([("embedding", "1-NN error", "training"), *rows], align="<>>"))
    click.echo(f"\nPicture: {picture}")
