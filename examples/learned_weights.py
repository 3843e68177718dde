"""A network learns which point matches to trust, from the error of the rotations that are fitted to them."""

import quotorch as qt
import geoopt
import torch

torch.manual_seed(0)
SO3 = qt.manifolds.SpecialOrthogonal()


def errors(weigh, scenes):
    """A scene has 30 matches. 40 % belong to an object that turns otherwise, as four features hint."""
    (truth, other), is_wrong = SO3.random(2, scenes, 3, 3), torch.rand(scenes, 30, 1) < 0.4
    points, noise, features = torch.randn(scenes, 30, 10).split([3, 3, 4], 2)
    targets = (points @ other).where(is_wrong, points @ truth) + 0.05 * noise
    weights = weigh(features + is_wrong).softmax(1)
    R = geoopt.ManifoldParameter(SO3.projx(points.mT @ (weights.detach() * targets)), manifold=SO3)

    def cost():  # a sum of smoothed distances, whose minimum has no closed form
        return (weights * ((points @ R - targets).square().sum(2, True) + 0.01).sqrt()).sum((1, 2))

    result = qt.optim.minimize_each(cost, R, differentiable=True)
    return SO3.dist(result.solution[0], truth)[result.has_gradient]


network = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
optimizer = torch.optim.Adam(network.parameters(), lr=0.03)
for _ in range(20):
    optimizer.zero_grad()
    errors(network, 64).mean().backward()
    optimizer.step()

with torch.no_grad():
    learned, equal = (errors(weigh, 1000) for weigh in (network, lambda x: 0 * x[..., :1]))
for name, one in (("learned", learned), ("equal", equal)):
    print(f"{name} weights: {len(one)} solved, {one.mean():.3f} off on average, {(one > 0.5).sum()} far off")
assert learned.mean() < equal.mean() / 5
