"""Rotation averaging: 100 orientations from noisy relative ones, with a proof that none fit them better."""

import quotorch as qt
import torch

torch.manual_seed(0)
count, rotations = 100, qt.manifolds.SpecialOrthogonal()
truth = rotations.random(count, 3, 3, dtype=torch.float64)
i = torch.arange(count).repeat(4)
j = (i + torch.randint(1, count, i.shape)) % count
measured = rotations.projx(truth[i].mT @ truth[j] + 0.1 * torch.randn(len(i), 3, 3))  # about RᵢᵀRⱼ


def cost(L):
    """Σ‖RᵢRᵢⱼ − Rⱼ‖², where L stacks the Rᵢᵀ. Blocks of three orthonormal rows, of any width, are allowed."""
    blocks = L.view(count, 3, -1)
    return (measured.mT @ blocks[i] - blocks[j]).square().sum()


result = qt.optim.minimize_psd(cost, 3 * count, blocks=3)  # from a random start
print(result)

blocks = result.factor[:, :3].reshape(count, 3, 3)
found = rotations.projx(blocks * blocks.det().median().sign()).mT  # the factor may be a mirror image
rounded = cost(found.mT.reshape(-1, 3)).item()
print(f"Rounded to rotations, the cost is {rounded:.6f}. No rotations have less than {result.bound:.6f}.")
assert result.certified
assert rounded - result.bound <= 1e-6 * rounded

turn = rotations.projx((truth @ found.mT).sum(0))  # one common rotation changes no measurement
assert rotations.dist(turn @ found, truth).mean() < 0.1
