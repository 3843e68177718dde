"""Take a model off its manifolds."""

import copy

import geoopt
from torch import nn

from quotorch._sharding import is_sharded
from quotorch.nn._constrain import AnyModule
from quotorch.nn._layer import ManifoldLayer
from quotorch.nn._ownership import disown


def release(model: AnyModule) -> AnyModule:
    """Copy a model into stock torch modules and plain parameters, for deployment.

    Each layer's `scale` is folded into its weight. A layer subclass of your own keeps its class.

    Args:
        model: Any module that is not sharded. It is left as it is.

    Returns:
        A copy with the same outputs, which needs no quotorch to load or to export.
    """
    if any(map(is_sharded, model.parameters())):
        raise ValueError(
            "the model is sharded: load its full state dict into an unsharded one, and release that"
        )
    plain = copy.deepcopy(model)
    for module in plain.modules():
        disown(module)
    for parameter in plain.parameters():
        if isinstance(parameter, geoopt.ManifoldParameter):
            parameter.__class__ = nn.Parameter
            del parameter.manifold
    for module in plain.modules():
        if isinstance(module, ManifoldLayer):
            module._become_stock()
    return plain
