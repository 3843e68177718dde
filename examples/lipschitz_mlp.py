"""A network that cannot stretch distances, so a margin between its logits proves that it is robust."""

import quotorch as qt
import torch
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
(train, test), images = torch.randperm(len(labels)).split(1400), images.float() / 16
layers = nn.ModuleList(nn.Linear(64, width) for width in (64, 64, 10))
qt.nn.constrain(layers, qt.manifolds.Stiefel(), name="*.weight")


def logits_of(x):
    for layer in layers[:-1]:
        x = layer(x).unflatten(1, (-1, 2)).sort().values.flatten(1)  # sorting pairs stretches nothing
    return layers[-1](x)


optimizer = torch.optim.AdamW(layers.parameters(), lr=0.02)
for _ in range(200):
    batch = train[torch.randint(len(train), (128,))]
    optimizer.zero_grad()
    nn.functional.multi_margin_loss(logits_of(images[batch]), labels[batch], margin=0.7).backward()
    optimizer.step()

# A change of length r moves the difference of two logits by at most √2·r.
top, guesses = logits_of(images[test]).topk(2)
is_right = guesses[:, 0] == labels[test]
is_certified = is_right & (top[:, 0] - top[:, 1] > 2**0.5 * 0.3)
print(f"{is_right.float().mean():.1%} are right, and {is_certified.float().mean():.1%} provably within 0.3")
assert qt.verify.check_model(layers)
assert is_certified.float().mean() > 0.7
