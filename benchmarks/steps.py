"""Optimizer steps."""

import copy
import functools
import importlib.util

import geoopt
import geotorch
import torch

import quotorch as qt
from benchmarks.timing import median_seconds, print_rows
from quotorch._torch.devices import has_fast_bfloat16

SIZES = [(784, 20), (1024, 128), (2048, 512), (768, 768)]
SETTINGS = {"lr": 0.01, "momentum": 0.9}
PEER = "geoopt `Stiefel(canonical=False)`"


def problem(n, p, device):
    start = torch.linalg.qr(torch.randn(n, p)).Q.contiguous()
    return start.to(device), (torch.randn(n, p) / n**0.5).to(device)


def optimizer_of(kind, manifold, *problems, **settings):
    points = [geoopt.ManifoldParameter(start.clone(), manifold=manifold) for start, _ in problems]
    for point, (_, gradient) in zip(points, problems, strict=True):
        point.grad = gradient.clone()
    return kind(points, **settings or SETTINGS)


def ours(*problems):
    return optimizer_of(qt.optim.RiemannianSGD, qt.manifolds.Stiefel(), *problems)


def geoopts(*problems, canonical=False):
    return optimizer_of(geoopt.optim.RiemannianSGD, geoopt.Stiefel(canonical=canonical), *problems)


def _check_equal_to_geoopt(*problems):
    both = ours(*problems), geoopts(*problems)
    points = [optimizer.param_groups[0]["params"] for optimizer in both]
    for point in points[1]:
        both[1].state[point]["momentum_buffer"] = torch.zeros_like(point)  # geoopt starts it at the gradient
    for optimizer in both * 5:
        optimizer.step()
    torch.testing.assert_close(*map(torch.stack, points), atol=1e-5, rtol=0)


def _layer_step(gradient):
    layer = qt.nn.StiefelLinear(*gradient.shape, device=gradient.device)
    layer.weight.grad = gradient.T.contiguous()
    return qt.optim.RiemannianSGD([layer.weight], **SETTINGS).step


def _four_products(x, u):
    square, out = x.T @ u, torch.empty_like(x)

    def products():
        for _ in range(2):
            torch.mm(x, torch.mm(x.T, u, out=square), out=out)

    return products


def _pogo_step(start, gradient):
    from pogo import POGO, base

    point = torch.nn.Parameter(start.T.contiguous()[None])
    point.grad = gradient.T.contiguous()[None]
    return POGO([point], base.SGD(momentum=SETTINGS["momentum"]), SETTINGS["lr"]).step


def stiefel(device):
    for n, p in SIZES:
        one = problem(n, p, device)
        _check_equal_to_geoopt(one)
        contenders = {
            "quotorch": ours(one).step,
            "quotorch, in a `StiefelLinear`": _layer_step(one[1]),
            "four n×p×p products": _four_products(*one),
            PEER: geoopts(one).step,
        }
        if importlib.util.find_spec("pogo"):  # it is under the GPL, so no extra installs it
            contenders["pogo-torch"] = _pogo_step(*one)
        print_rows(f"Stiefel rSGD-M step, {n}×{p}", median_seconds(contenders, rounds=31, burst=0.05))


def mixed(device):
    """A call is 16 steps, so that it holds an exact one. The gradients change, as in training."""
    print(f"| this CPU has {'' if has_fast_bfloat16() else 'no '}bfloat16 instructions | | | |")
    for n, p in SIZES[1:]:
        one, gradients = problem(n, p, device), torch.randn(16, n, p, device=device) / n**0.5
        contenders = {}
        for name, kind, manifold in [
            ("quotorch, mixed", qt.optim.RiemannianSGD, qt.manifolds.Stiefel(precision="mixed")),
            ("quotorch, full", qt.optim.RiemannianSGD, qt.manifolds.Stiefel()),
            (PEER, geoopt.optim.RiemannianSGD, geoopt.Stiefel(canonical=False)),
        ]:
            optimizer = optimizer_of(kind, manifold, one, lr=0.005, momentum=0.9)
            contenders[name] = functools.partial(_steps_along, optimizer, gradients)
        print_rows(f"16 mixed-precision steps, {n}×{p}", median_seconds(contenders, rounds=11))


def _steps_along(optimizer, gradients):
    for gradient in gradients:
        optimizer.param_groups[0]["params"][0].grad = gradient.clone()  # geoopt writes into it
        optimizer.step()


def many(device):
    problems = [problem(64, 16, device) for _ in range(200)]
    _check_equal_to_geoopt(*problems)
    contenders = {"quotorch": ours(*problems).step, PEER: geoopts(*problems).step}
    print_rows("200 Stiefel matrices of 64×16", median_seconds(contenders, rounds=21))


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


def others(device):
    """Apart from `stiefel`, as these take seconds a step."""
    for n, p in SIZES[:3]:
        one = problem(n, p, device)
        contenders = {
            "quotorch": ours(one).step,
            "geoopt `Stiefel()`": geoopts(one, canonical=True).step,
            "torch `orthogonal`": _parametrized_step(torch.nn.utils.parametrizations.orthogonal, one[1]),
            "geotorch `orthogonal`": _parametrized_step(geotorch.orthogonal, one[1]),
        }
        print_rows(f"Stiefel rSGD-M step, {n}×{p}", median_seconds(contenders, rounds=3))


def quotient(device):
    """Each geometry under rSGD-M and under Adam. The quotient's point has a condition number of 3, or 100."""
    start, gradient = problem(1024, 128, device)
    skewed = (start * torch.linspace(1, 3, 128, device=device)) @ problem(128, 128, device)[0]
    cases = {"Stiefel": (qt.manifolds.Stiefel(), (start, gradient))}
    for metric in ("preconditioned", "scale-invariant", "euclidean"):
        cases[f"quotient, {metric}"] = qt.manifolds.Quotient(metric=metric), (skewed, gradient)
    ill = (start * torch.logspace(0, 2, 128, device=device)) @ problem(128, 128, device)[0]
    cases["quotient, preconditioned, condition 100"] = qt.manifolds.Quotient(), (ill, gradient)
    lr = 1e-5  # the gradient never changes, and nothing bounds a quotient point
    contenders = {}
    for name, case in cases.items():
        contenders[name] = optimizer_of(qt.optim.RiemannianSGD, *case, lr=lr, momentum=0.9).step
        contenders[f"Adam, {name}"] = optimizer_of(qt.optim.RiemannianAdam, *case, lr=lr).step
    times = median_seconds(contenders, rounds=31, burst=0.04)
    print_rows("rSGD-M step, 1024×128", {name: times[name] for name in cases})
    for name in cases:
        print_rows(f"{name}, 1024×128", {"rSGD-M": times[name], "Adam": times[f"Adam, {name}"]})


def plain(device):
    from torchvision.models import resnet18

    for name, options in [("SGD", SETTINGS), ("Adam", {}), ("RMSprop", {})]:
        parameters = list(resnet18().to(device).parameters())
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        kinds = {"torch": getattr(torch.optim, name), "quotorch": getattr(qt.optim, f"Riemannian{name}")}
        contenders = {maker: kind(parameters, **options).step for maker, kind in kinds.items()}
        print_rows(f"{name} step, plain ResNet-18", median_seconds(contenders))


def resnet(device):
    """A whole step varies by more than what differs, so the parts that differ are timed too."""
    from torchvision.models import resnet18

    triplet, tree = qt.losses.TripletLoss(), qt.losses.SpanningTreeLoss(boundary=10.0)
    images, labels = torch.randn(64, 3, 224, 224, device=device), torch.arange(64, device=device) % 32 // 4
    model = resnet18(num_classes=64).to(device)
    with_head, orthogonal = copy.deepcopy(model), copy.deepcopy(model)
    with_head.fc = qt.nn.StiefelLinear(512, 64, device=device)
    for layer in orthogonal.modules():
        if isinstance(layer, torch.nn.Conv2d):
            qt.nn.constrain(layer, qt.manifolds.Stiefel())
    cases = {
        "plain": (model, torch.optim.SGD, triplet),
        "Stiefel head": (with_head, qt.optim.RiemannianSGD, triplet),
        "every convolution on Stiefel": (orthogonal, qt.optim.RiemannianSGD, triplet),
        "two streams": (model, torch.optim.SGD, lambda x, y: tree(x[:32], y[:32], x[32:], y[32:])),
    }
    whole, parts, features = {}, {}, torch.randn(64, 512, device=device)
    for name, (network, kind, loss) in cases.items():
        optimizer = kind(network.parameters(), lr=1e-4, momentum=0.9)

        def step(network=network, optimizer=optimizer, loss=loss):
            optimizer.zero_grad()
            loss(network(images), labels).backward()
            optimizer.step()

        def part(network=network, optimizer=optimizer, loss=loss):
            loss(network.fc(features), labels).backward()
            optimizer.step()

        whole[name], parts[name] = step, part
    times = median_seconds(whole, rounds=5)
    print_rows("ResNet-18 training step, batch 64", times)
    extra = median_seconds(parts, rounds=11)
    added = {name: times["plain"] + extra[name] - extra["plain"] for name in cases}
    print_rows("the plain step, plus what head, loss and optimizer add", added)
