"""A linear map as modules of sentence-transformers' own, so that the model loads without quotorch."""

import warnings
from typing import Any

import torch
from torch import Tensor


def append_projection(
    model: Any, matrix: Tensor, mean: Tensor, *, normalize: bool, unit_inputs: bool = False
) -> None:
    """Make a `SentenceTransformer` give matrix @ (x − mean), where it gave x.

    With `unit_inputs`, x is first scaled to length one, as `encode` does when it is asked to.
    """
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

    def dense(weight: Tensor, bias: Tensor) -> Any:
        with torch.random.fork_rng(devices=[]):
            linear = {"activation_function": torch.nn.Identity(), "init_bias": bias}
            return dense_class(weight.shape[1], len(weight), init_weight=weight.contiguous(), **linear)

    modules = []
    if given < width:  # `encode` truncates after the last module, so a module must now do that
        modules.append(dense(torch.eye(given, width), torch.zeros(given)))
    if unit_inputs and not isinstance([*model, *modules][-1], normalize_class):
        modules.append(normalize_class())
    modules += [dense(matrix, -matrix @ mean), *[normalize_class()] * normalize]
    dtype = next((one.dtype for one in model.parameters() if one.is_floating_point()), torch.float32)
    if dtype.itemsize < 4:
        warnings.warn(
            f"the model computes in {str(dtype).removeprefix('torch.')}, and so will the map. It magnifies "
            "rounding errors, so the embeddings may be far from the fitted ones: use the model in float32",
            stacklevel=3,
        )
    for module in modules:
        model.append(module.to(model.device, dtype).train(model.training))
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
