"""A linear map as modules of sentence-transformers' own, so that the model loads without quotorch."""

import warnings
from typing import Any

import torch
from torch import Tensor


def append_projection(model: Any, matrix: Tensor, mean: Tensor, *, normalize: bool) -> None:
    """Make a `SentenceTransformer` give matrix @ (x − mean), where it gave x."""
    if not all(hasattr(model, name) for name in ("encode", "append", "truncate_dim")):
        raise TypeError(f"model is a {type(model).__name__}: give a SentenceTransformer")
    dense_class, normalize_class = _module_classes()
    width = _full_width(model)
    given = min(width, model.truncate_dim or width)
    if given != matrix.shape[1]:
        raise ValueError(
            f"the model's embeddings have {given} numbers, but the map was fitted to {matrix.shape[1]}: "
            "give the model that made the features, and append to it only once"
        )
    matrix, mean = matrix.detach().double(), mean.detach().double()
    with torch.random.fork_rng(devices=[]):
        dense = dense_class(
            width,
            len(matrix),
            activation_function=torch.nn.Identity(),
            # `encode` truncates after the last module, so the map must now ignore those columns itself.
            init_weight=torch.nn.functional.pad(matrix, (0, width - given)).contiguous(),
            init_bias=-matrix @ mean,
        )
    dtype = next((one.dtype for one in model.parameters() if one.is_floating_point()), torch.float32)
    if dtype.itemsize < 4:
        warnings.warn(
            f"the model computes in {str(dtype).removeprefix('torch.')}, and so will the map. It magnifies "
            "rounding errors, so the embeddings may be far from the fitted ones: use the model in float32",
            stacklevel=3,
        )
    for module in (dense.to(model.device, dtype), *[normalize_class()] * normalize):
        model.append(module.train(model.training))
    model.truncate_dim = None
    model.similarity_fn_name = "cosine" if normalize else "euclidean"


def _full_width(model: Any) -> int:
    was_training, truncated = model.training, model.truncate_dim
    model.truncate_dim = None
    try:
        return int(model.encode(["width"], show_progress_bar=False, convert_to_tensor=True).shape[1])
    finally:
        model.train(was_training).truncate_dim = truncated


def _module_classes() -> tuple[Any, Any]:
    try:
        from sentence_transformers.sentence_transformer.modules import Dense, Normalize
    except ImportError:  # their older place
        from sentence_transformers.models import Dense, Normalize  # type: ignore[no-redef]
    return Dense, Normalize
