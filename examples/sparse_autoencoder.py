"""Find 48 directions in 32 dimensions from sums of a few. Without unit columns, the codes would shrink."""

import quotorch as qt
import torch
from torch import nn

torch.manual_seed(0)
truth = nn.functional.normalize(torch.randn(48, 32))
encoder, decoder = nn.Linear(32, 96), nn.Linear(96, 32, bias=False)
qt.nn.constrain(decoder, qt.manifolds.Oblique(dim=-2))

optimizer = qt.optim.RiemannianAdam([*encoder.parameters(), *decoder.parameters()], lr=0.01)
for _ in range(800):
    data = (torch.rand(256, 48) < 0.05) * torch.rand(256, 48) @ truth
    codes = encoder(data).relu()
    optimizer.zero_grad()
    ((decoder(codes) - data).square().sum() + 0.2 * codes.sum()).backward()
    optimizer.step()

cosines = (truth @ decoder.weight).amax(1)
print(f"{(cosines > 0.95).sum()} of 48 directions were found, with a mean cosine of {cosines.mean():.3f}")
assert torch.allclose(decoder.weight.norm(dim=0), torch.ones(96))
assert cosines.mean() > 0.95
