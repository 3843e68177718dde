"""`quotorch export`"""

from pathlib import Path

import click

from quotorch.cli import options as shared
from quotorch.cli.options import PATH


@click.command()
@click.argument("run", type=PATH)
@click.option("--out", type=PATH, help="The file to write.  [default: RUN/model.onnx]")
@shared.json_option
@shared.quiet_option("Don't say what was written.")
def export(run: Path, out: Path | None, as_json: bool, quiet: bool) -> None:
    """Save a trained model as one ONNX file.

    RUN is the folder that `train` wrote.
    """
    from quotorch.models.export import as_onnx
    from quotorch.runs import storage
    from quotorch.runs.folder import load

    out = out or run / "model.onnx"
    shared.check_suffix("--out", out, ".onnx")
    model = load(run)
    content, name, shape = as_onnx(model)
    storage.write_bytes(out, content)
    if as_json:
        shared.echo_json({"out": str(out), "input": name, "shape": shape})
    elif not quiet:
        scale = ", RGB from 0 to 1" if name == "images" else f", from {model.text.name}" if model.text else ""
        shared.echo_line(f"Wrote {out}. Its input `{name}` is float32 of shape {('batch', *shape)}{scale}.")
