"""Max-cut: a semidefinite relaxation bounds every cut, and random hyperplanes round its solution to one."""

import quotorch as qt
import torch

torch.manual_seed(0)
nodes = 300
i, j = (torch.rand(nodes, nodes) < 0.02).triu(1).nonzero().T  # the edges' ends

# With entries of ±1 in one column, this is minus the number of edges that are cut. Any unit rows are allowed.
result = qt.optim.minimize_psd(lambda L: -(L[i] - L[j]).square().sum() / 4, nodes, diagonal=1)
print(result)
assert result.certified

sides = result.factor @ torch.randn(result.rank, 1000, dtype=torch.float64) > 0
cut = (sides[i] != sides[j]).sum(0).max().item()
print(f"The best of 1,000 roundings cuts {cut} of {len(i)} edges. No cut has more than {int(-result.bound)}.")
assert 0.878 * -result.bound < cut <= -result.bound  # Goemans and Williamson's guarantee for the mean
