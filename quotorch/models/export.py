"""A trained model as one ONNX file."""

import contextlib
import dataclasses
import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator

import torch

from quotorch._errors import UserError
from quotorch.models.embedder import Embedder
from quotorch.nn import release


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
    if steps is not None:
        program.model.metadata_props["preprocessing"] = json.dumps(dataclasses.asdict(steps))
    return program.model_proto.SerializeToString(), name, shape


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
