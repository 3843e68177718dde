"""A trained model as one ONNX file, or as a folder for sentence-transformers."""

import contextlib
import dataclasses
import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from quotorch._util.errors import UserError
from quotorch._util.files import replacing
from quotorch.metric.sentences import append_projection
from quotorch.models.embedder import Embedder
from quotorch.models.text import no_progress_bar
from quotorch.nn import release

ONNX_MARK = "Exported by quotorch"


def as_onnx(model: Embedder) -> tuple[bytes, str, tuple[int, ...]]:
    """The file's content, the name of its input and the shape of one sample. It takes any batch size."""
    if importlib.util.find_spec("onnxscript") is None:
        raise UserError("export needs ONNX: `pip install onnx onnxscript`")
    steps = None if model.backbone is None else model.backbone.preprocessing
    name = "features" if steps is None else "images"
    shape = (model.architecture.features,) if steps is None else (3, steps.size, steps.size)
    with _quiet():
        program = torch.onnx.export(
            release(model).eval(),
            (torch.rand(2, *shape),),
            input_names=[name],
            output_names=["embeddings"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    program.model.doc_string = ONNX_MARK
    if steps is not None:
        program.model.metadata_props["preprocessing"] = json.dumps(dataclasses.asdict(steps))
    return program.model_proto.SerializeToString(), name, shape


def write_sentence_model(model: Embedder, folder: Path) -> None:
    """Save a text model with its head. The folder is whole or absent, and takes the place of no files."""
    assert model.text is not None
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists already: remove it, or give --out a new or empty folder")
    encoder, head = model.text.own_copy(), release(model.head)
    append_projection(encoder, head.layer.weight, head.center, normalize=True)
    with replacing(folder) as scratch, no_progress_bar():
        # The card would be the text model's own, and describe other embeddings.
        encoder.save(str(scratch), create_model_card=False)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own internals, about which a user can do nothing."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
