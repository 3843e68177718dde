"""A function that serves as a loss can hide state from the optimizer, the checkpoint and the refit."""

import threading
import warnings

import torch
from torch import Tensor, nn

from quotorch._util.errors import UserError
from quotorch.training.methods.base import Loss


def check_all_are_trained(loss: Tensor, objective: nn.Module, earlier: set[Tensor]) -> set[Tensor]:
    """Refuse weights, such as proxies, that the graph shows and the objective doesn't hold.

    A plain tensor may have been made for this step alone. It counts as a weight if it is also among the
    `earlier` ones, which are those that this returned for another step.
    """
    seen, nodes = set(), [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    leaves = (getattr(node, "variable", None) for node in seen)
    untrained_leaves = {leaf for leaf in leaves if isinstance(leaf, Tensor)} - set(objective.parameters())
    shapes = [tuple(one.shape) for one in untrained_leaves if isinstance(one, nn.Parameter) or one in earlier]
    if shapes:
        raise UserError(
            f"the loss has weights of shape {max(shapes)} that would never be trained: give a torch module "
            "that holds them as parameters, or freeze them with requires_grad_(False)"
        )
    return untrained_leaves


class WatchedFunction:
    """A loss that is no module. It warns if its first call changes the buffers of a module that it calls."""

    def __init__(self, function: Loss) -> None:
        self.function, self.checked = function, False

    def __call__(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        if self.checked:
            return self.function(embeddings, labels)
        self.checked, thread = True, threading.get_ident()
        before: dict[nn.Module, list[Tensor]] = {}

        def note(module: nn.Module, _: object) -> None:
            if threading.get_ident() == thread and module not in before:
                before[module] = [buffer.clone() for buffer in module.buffers(recurse=False)]

        with nn.modules.module.register_module_forward_pre_hook(note):
            loss = self.function(embeddings, labels)
        for module, buffers in before.items():
            pairs = zip(buffers, module.buffers(recurse=False), strict=False)
            if not all(torch.equal(old.to(new), new) for old, new in pairs):
                warnings.warn(
                    f"the loss calls a {type(module).__name__}, whose memory of earlier batches is neither "
                    "reset for the refit nor saved for resuming: give a torch module that holds it",
                    stacklevel=1,
                )
        return loss
