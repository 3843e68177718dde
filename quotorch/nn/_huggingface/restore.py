"""Bring back the constraints that a Hugging Face model was saved with."""

from torch import nn

from quotorch.nn._constrain import AnyModule
from quotorch.nn._huggingface.records import apply_entries
from quotorch.nn._huggingface.saving import forget_records, recorded


def restore(model: AnyModule) -> AnyModule:
    """Constrain a loaded model as it was when `save_pretrained` saved it.

    Loading does this by itself once quotorch is imported, so call it only on a model that was loaded before
    that. The outputs stay the same. A weight that has left its manifold since, or whose manifold is a class
    of your own, stays plain, and a warning names it. Call this before you build the optimizer.

    Args:
        model: A model that Transformers, PEFT or sentence-transformers has loaded, or a module that holds
            one. It is changed in place. One that was saved without constraints is left as it is.

    Returns:
        The same model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}: give the loaded model, as `from_pretrained` returns it"
        )
    restore_loaded(model, is_whole=True)
    return model


def restore_loaded(model: nn.Module, *, is_whole: bool) -> None:
    """A transformer that is not the whole model keeps the record of the modules that will stand beside it."""
    if wanted := list(recorded(model)):
        apply_entries(model, wanted)
    forget_records(model, of_modules_too=is_whole)
