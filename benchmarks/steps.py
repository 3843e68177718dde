"""Optimizer steps."""

import quotorch as qt  # isort: skip (first, as it quiets geoopt's import)

import geoopt
import geotorch
import torch

from benchmarks.timing import median_seconds, print_rows

SIZES = [(784, 20), (1024, 128), (2048, 512)]
SETTINGS = {"lr": 0.01, "momentum": 0.9}


def _problem(n, p, device):
    torch.manual_seed(0)
    start = torch.linalg.qr(torch.randn(n, p)).Q.contiguous()
    return start.to(device), (torch.randn(n, p) / n**0.5).to(device)


def _optimizer(kind, manifold, start, gradient):
    point = geoopt.ManifoldParameter(start.clone(), manifold=manifold)
    point.grad = gradient.clone()
    return kind([point], **SETTINGS), point


def _layer_step(layer, gradient):
    layer.weight.grad = gradient.T.contiguous()
    return qt.optim.RiemannianSGD([layer.weight], **SETTINGS).step


def _parametrized_step(constrain, gradient):
    """A parametrization pays in the forward and backward passes, so its step includes them."""
    layer = torch.nn.Linear(*gradient.shape, bias=False, device=gradient.device)
    constrain(layer, "weight")
    optimizer = torch.optim.SGD(layer.parameters(), **SETTINGS)

    def step():
        optimizer.zero_grad()
        layer.weight.backward(gradient.T)
        optimizer.step()

    return step


def _check_equal_to_geoopt(start, gradient):
    ours, our_point = _optimizer(qt.optim.RiemannianSGD, qt.manifolds.Stiefel(), start, gradient)
    peer, peer_point = _optimizer(
        geoopt.optim.RiemannianSGD, geoopt.Stiefel(canonical=False), start, gradient
    )
    peer.state[peer_point]["momentum_buffer"] = torch.zeros_like(start)  # geoopt starts it at the gradient
    for _ in range(5):
        ours.step()
        peer.step()
    torch.testing.assert_close(our_point.data, peer_point.data, atol=1e-5, rtol=0)


def stiefel(device):
    for n, p in SIZES:
        problem = start, gradient = _problem(n, p, device)
        _check_equal_to_geoopt(start, gradient)
        theirs = geoopt.optim.RiemannianSGD
        contenders = {
            "quotorch": _optimizer(qt.optim.RiemannianSGD, qt.manifolds.Stiefel(), *problem)[0].step,
            "quotorch, in a `StiefelLinear`": _layer_step(qt.nn.StiefelLinear(n, p, device=device), gradient),
            "geoopt `Stiefel(canonical=False)`": _optimizer(
                theirs, geoopt.Stiefel(canonical=False), *problem
            )[0].step,
        }
        print_rows(f"Stiefel rSGD-M step, {n}×{p}", median_seconds(contenders, rounds=41, burst=0.05))


def others(device):
    """Apart from `stiefel`, as these take seconds a step."""
    for n, p in SIZES:
        problem = _, gradient = _problem(n, p, device)
        contenders = {
            "quotorch": _optimizer(qt.optim.RiemannianSGD, qt.manifolds.Stiefel(), *problem)[0].step,
            "geoopt `Stiefel()`": _optimizer(geoopt.optim.RiemannianSGD, geoopt.Stiefel(), *problem)[0].step,
            "torch `orthogonal`": _parametrized_step(torch.nn.utils.parametrizations.orthogonal, gradient),
            "geotorch `orthogonal`": _parametrized_step(geotorch.orthogonal, gradient),
        }
        print_rows(f"Stiefel rSGD-M step, {n}×{p}", median_seconds(contenders, rounds=3))


def quotient(device):
    problem = _problem(1024, 128, device)
    manifolds = {"quotorch's Stiefel": qt.manifolds.Stiefel()}
    for metric in ("preconditioned", "scale-invariant", "euclidean"):
        manifolds[f"quotient, {metric}"] = qt.manifolds.Quotient(metric=metric)
    contenders = {}
    for name, manifold in manifolds.items():
        optimizer, _ = _optimizer(qt.optim.RiemannianSGD, manifold, *problem)
        optimizer.param_groups[0]["lr"] = (
            1e-5  # the gradient never changes, and nothing bounds a quotient point
        )
        contenders[name] = optimizer.step
    print_rows("rSGD-M step, 1024×128", median_seconds(contenders, rounds=15), ours="quotorch's Stiefel")


def plain(device):
    from torchvision.models import resnet18

    for ours, theirs, options in [
        (qt.optim.RiemannianSGD, torch.optim.SGD, SETTINGS),
        (qt.optim.RiemannianAdam, torch.optim.Adam, {}),
        (qt.optim.RiemannianRMSprop, torch.optim.RMSprop, {}),
    ]:
        parameters = list(resnet18().to(device).parameters())
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        name = theirs.__name__
        contenders = {
            "quotorch": ours(parameters, **options).step,
            "torch": theirs(parameters, **options).step,
        }
        print_rows(f"{name} step, plain ResNet-18", median_seconds(contenders))
