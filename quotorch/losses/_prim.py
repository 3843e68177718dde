"""Each class's minimum spanning tree, by Prim's algorithm for all classes at once."""

import torch
from torch import Tensor

from quotorch._torch.devices import reads_are_free

# Unless it reads the size of the largest class, Prim's algorithm must take one step for each sample. Above
# this many samples, waiting for that read on a GPU is quicker.
_LARGEST_UNCOUNTED = 128


def spanning_forest(distances: Tensor, same: Tensor) -> Tensor:
    """The trees' edges, as an (n, n) mask that holds each once. `same` says which pairs share a class."""
    roots, steps = same.byte().argmax(1), len(same) - 1  # enough for any labels
    if reads_are_free(same) or len(same) > _LARGEST_UNCOUNTED:
        roots, steps = roots.unique(), int(same.sum(1).max()) - 1
    return grow_trees(distances, same, roots, steps)


def grow_trees(distances: Tensor, same: Tensor, roots: Tensor, steps: int) -> Tensor:
    """In each step, add one node to the tree of each root. Repeated roots and spare steps change nothing."""
    lengths = distances.detach().nan_to_num(posinf=0.0).masked_fill_(~same, torch.inf)
    reach = lengths[roots]  # (trees, n): from each tree to each node
    # A node that is in a tree already ranks behind the rest of its class, but ahead of the other classes. So
    # a finished tree only picks its own nodes again.
    taken, last_resort = torch.zeros_like(reach), torch.finfo(reach.dtype).max
    added = [roots]
    for _ in range(steps):
        taken.scatter_(1, added[-1][:, None], last_resort)
        added.append(torch.maximum(reach, taken).argmin(1))
        reach = torch.minimum(reach, lengths[added[-1]])
    times = torch.arange(steps + 1, device=roots.device).repeat_interleave(len(roots))
    joined = times.new_full((len(same),), steps).scatter_reduce(0, torch.cat(added), times, "amin")
    # A node's edge leads to the nearest of the classmates that joined before it.
    return nearest_of(lengths, same & (joined < joined[:, None]))


def nearest_of(distances: Tensor, allowed: Tensor) -> Tensor:
    """A mask of each row's nearest allowed column, if it has one."""
    nearest = distances.detach().masked_fill(~allowed, torch.inf).argmin(1, keepdim=True)
    return torch.zeros_like(allowed).scatter(1, nearest, True) & allowed
