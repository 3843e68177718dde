"""`quotorch export`"""

from pathlib import Path

import click

from quotorch._util.files import check_replaceable, write_bytes
from quotorch.cli import options as shared
from quotorch.cli.options import PATH


@click.command()
@click.argument("run", type=PATH)
@click.option(
    "--out",
    type=PATH,
    help="The file or folder to write.  [default: RUN/model.onnx; for text, RUN/sentence-model]",
)
@shared.json_option
@shared.quiet_option("Don't say what was written.")
def export(run: Path, out: Path | None, as_json: bool, quiet: bool) -> None:
    """Save a trained model in a form that loads without quotorch.

    RUN is the folder that `train` wrote. A model of images or features becomes one ONNX file. A model of text
    becomes a folder for sentence-transformers; if --out ends in .onnx, only its head is written, as ONNX.
    """
    from quotorch.models.export import ONNX_MARK, as_onnx, write_sentence_model
    from quotorch.runs.folder import load

    model = load(run)
    if model.text is not None and (out is None or out.suffix.lower() != ".onnx"):
        out = out or run / "sentence-model"
        write_sentence_model(model, out)
        if as_json:
            shared.echo_json({"out": str(out), "input": "text", "shape": []})
        elif not quiet:
            shared.echo_line(f"Wrote {out}. Load it with `SentenceTransformer({str(out)!r})`.")
        return
    out = out or run / "model.onnx"
    shared.check_suffix("--out", out, ".onnx")
    check_replaceable(out, ONNX_MARK, "model")
    content, name, shape = as_onnx(model)
    write_bytes(out, content)
    if as_json:
        shared.echo_json({"out": str(out), "input": name, "shape": shape})
    elif not quiet:
        scale = ", RGB from 0 to 1" if name == "images" else f", from {model.text.name}" if model.text else ""
        shared.echo_line(f"Wrote {out}. Its input `{name}` is float32 of shape {('batch', *shape)}{scale}.")
