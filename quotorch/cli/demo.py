"""`quotorch demo`"""

import dataclasses
from pathlib import Path

import click

from quotorch._util.errors import UserError
from quotorch._util.table import format_table
from quotorch.cli.options import (
    Unranged,
    check_picture,
    echo_json,
    json_option,
    quiet_option,
)

_TITLES = {"pca": "PCA, untrained", "plain": "plain", "quotient": "quotient", "stiefel": "Stiefel"}


@click.command()
@click.argument("name", type=click.Choice(["digits", "mnist", "stl10"]), default="digits")
@click.option(
    "--data",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder that holds the data set, or that it is downloaded to.  [default: data]",
)
@click.option(
    "--epochs",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many passes over the data.  [default: 60 for digits, 10 for mnist, 80 for stl10]",
)
@click.option(
    "--seed",
    cls=Unranged,
    type=click.IntRange(0, 2**62),
    default=0,
    metavar="N",
    help="Decides everything that is random.  [default: 0]",
)
@click.option(
    "--picture",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="The file for the picture of the embeddings.  [default: quotorch-NAME.png]",
)
@click.option("--device", help="Where to compute, such as cpu or cuda.  [default: a GPU if there is one]")
@json_option
@quiet_option()
def demo(
    name: str,
    folder: Path | None,
    epochs: int | None,
    seed: int,
    picture: Path | None,
    device: str | None,
    as_json: bool,
    quiet: bool,
) -> None:
    """Compare a plain layer with our two geometries.

    It trains a plain, a quotient and a Stiefel embedding from the same start. The digits come with
    scikit-learn. MNIST and STL-10 are downloaded if need be. For stl10, --data may also be a folder with
    `train` and `test` folders of class folders.
    """
    from quotorch._torch.machine import choose_machine
    from quotorch.demos import convolutional, data, linear, stl10
    from quotorch.demos.picture import save_tsne

    picture = picture or Path(f"quotorch-{name}.png")
    check_picture("--picture", picture)
    if name == "digits" and folder is not None:
        raise UserError("the digits demo reads no folder: did you mean `quotorch demo mnist --data ...`?")
    place = choose_machine(device).device
    folder = (folder or Path("data")).expanduser()
    if name == "stl10":
        split, recipe, compare = stl10.stl10(folder), convolutional.RECIPE, convolutional.compare
        title = f"{name}, five layers to {recipe.width} dimensions"
    else:
        split = data.digits() if name == "digits" else data.mnist(folder)
        recipe, compare = linear.RECIPES[name], linear.compare
        title = f"{name}, {split.train.shape[1]} pixels to {recipe.width} dimensions"
    recipe = dataclasses.replace(recipe, epochs=epochs or recipe.epochs)
    results = compare(split.to(place), recipe, seed=seed, progress=not quiet)

    if not quiet:
        click.echo("Drawing t-SNE", err=True)
    panels = {
        f"{_TITLES[key]}: {one.knn_error:.2%} error": one.test_embeddings for key, one in results.items()
    }
    save_tsne(panels, split.test_labels, split.classes, picture, title=title)
    if as_json:
        scores = {key: {"knn_error": one.knn_error, "seconds": one.seconds} for key, one in results.items()}
        echo_json({"demo": name, "results": scores, "picture": str(picture)})
        return
    rows = [
        (_TITLES[key], f"{one.knn_error:.2%}", f"{one.seconds:.1f} s" if one.seconds else "")
        for key, one in results.items()
    ]
    sizes = f"{len(split.train):,} training and {len(split.test):,} test images"
    click.echo(f"\n{title}, {sizes}\n")
    click.echo(format_table([("embedding", "1-NN error", "training"), *rows], align="<>>"))
    click.echo(f"\nPicture: {picture}")
