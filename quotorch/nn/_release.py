"""Take a model off its manifolds."""

import copy

from quotorch._torch.sharding import is_sharded
from quotorch._util.old_formats import drop_old_attributes
from quotorch.nn._constrain import AnyModule
from quotorch.nn._huggingface.merging import check_foldable
from quotorch.nn._huggingface.offloading import refuse_offloaded
from quotorch.nn._huggingface.saving import forget_records
from quotorch.nn._layer import ManifoldLayer
from quotorch.nn._owned_parameters import disown, untag
from quotorch.nn._rotation import fold_rotation, is_rotated


def release(model: AnyModule) -> AnyModule:
    """Copy a model into stock torch modules and plain parameters, for deployment.

    Each layer's `scale` or `rotation` is folded into its weight. A layer subclass of your own keeps its
    class.

    Args:
        model: Any module that is not sharded. It is left as it is.

    Returns:
        A copy with the same outputs, which needs no quotorch to load or to export.
    """
    if any(map(is_sharded, model.parameters())):
        raise ValueError(
            "the model is sharded: load its full state dict into an unsharded one, and release that"
        )
    refuse_offloaded(model.modules(), "release")
    check_foldable(model)
    plain = copy.deepcopy(model)
    forget_records(plain)
    for module in plain.modules():
        disown(module)
        drop_old_attributes(module)
    for parameter in plain.parameters():
        untag(parameter)
    for module in plain.modules():
        if isinstance(module, ManifoldLayer):
            module._become_stock()
        elif is_rotated(module):
            fold_rotation(module)
    return plain
