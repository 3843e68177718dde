"""The globally best metric M = LLᵀ for handwritten digits, under LMNN's loss with a smooth hinge."""

import quotorch as qt
import torch
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

X, y = map(torch.as_tensor, load_digits(return_X_y=True))
train, labels, test, truth = X[:600] / 16, y[:600], X[600:] / 16, y[600:]
distances, same = torch.cdist(train, train).fill_diagonal_(torch.inf), labels[:, None] == labels
targets = distances.masked_fill(~same, torch.inf).topk(3, largest=False).indices
impostors = distances.masked_fill(same, torch.inf).topk(10, largest=False).indices


def cost(L):
    Z = train @ L
    near, far = ((Z[:, None] - Z[others]).square().sum(2) for others in (targets, impostors))
    hinge = torch.nn.functional.softplus(1 + near[:, :, None] - far[:, None, :], beta=4, threshold=40)
    return 0.1 * near.mean() + hinge.mean() + 0.001 * L.square().sum()  # the last term is M's trace


result = qt.optim.minimize_psd(cost, 64)
print(result)
assert result.certified
assert result.rank < 32

learner = qt.MetricLearner().fit(train.numpy(), labels.numpy())
maps = {"raw": lambda x: x, "convex": lambda x: x @ result.factor.numpy(), "MetricLearner": learner.transform}
for name, embed in maps.items():
    nearest = KNeighborsClassifier(1).fit(embed(train.numpy()), labels.numpy())
    print(f"{name}: a 1-NN error of {1 - nearest.score(embed(test.numpy()), truth.numpy()):.1%}")
