"""The five-layer net of Roy et al., trained from scratch with each of three last layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from quotorch.demos.comparison import Recipe, Result, head_at, score, train_for
from quotorch.demos.data import Split
from quotorch.nn._pca import principal_directions
from quotorch.optim import RiemannianAdam

# Each last layer has the rate that was best for it on a held-out part of the training set.
RECIPE = Recipe(32, 5, 80, {"plain": 3e-4, "quotient": 1e-4, "stiefel": 3e-3})
_BODY_RATE = 2e-3
_TEMPERATURE = 0.25
_SIDE = 32  # of the net's input
_FEATURES = 256


class View(nn.Module):
    """Crops each image to the net's size. In training, the crop, its mirroring and its light are random."""

    def forward(self, images: Tensor) -> Tensor:
        count = len(images)
        warps = 0.9 * torch.eye(2, 3).repeat(count, 1, 1)
        if self.training:
            zoom = torch.empty(count, 1, 1).uniform_(0.75, 1.0)
            warps[..., :2] = zoom * (torch.eye(2) + torch.empty(count, 2, 2).uniform_(-0.1, 0.1))
            warps[..., 2:] = (1.1 - zoom) * torch.empty(count, 2, 1).uniform_(-1, 1)
            warps[:, 0] *= torch.randint(2, (count, 1)) * 2 - 1
            contrast, brightness = torch.empty(2, count, 1, 1, 1).uniform_(-1, 1).to(images)
            images = (images - 0.5) * (1 + 0.3 * contrast) + 0.5 + 0.15 * brightness
        grid = functional.affine_grid(warps.to(images), [count, 3, _SIDE, _SIDE], align_corners=False)
        crops = functional.grid_sample(images - 0.5, grid, padding_mode="reflection", align_corners=False)
        return crops.contiguous(memory_format=torch.channels_last)


def five_layers(kind: str, width: int) -> nn.Sequential:
    """The paper gives the kernels and the pooling. The widths and the batch norms are ours."""
    body = nn.Sequential(
        *(nn.Conv2d(3, 32, 5, padding=2, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 5, padding=2, bias=False), nn.BatchNorm2d(32), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(32, 128, 5, bias=False), nn.BatchNorm2d(128), nn.ReLU()),
        *(nn.Conv2d(128, _FEATURES, 4, bias=False), nn.BatchNorm2d(_FEATURES), nn.ReLU(), nn.Flatten()),
    ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    start = nn.init.orthogonal_(torch.empty(width, _FEATURES))
    return nn.Sequential(View(), body, head_at(start, kind))


class ProxyObjective(nn.Module):
    """Proxy-NCA: a softmax over the cosines to one learned proxy of each class.

    The proxies are features, which pass through the last layer too, so the loss depends on LLᵀ alone.
    """

    def __init__(self, net: nn.Sequential, proxies: Tensor) -> None:
        super().__init__()
        self.net = net
        self.proxies = nn.Parameter(proxies)

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = functional.normalize(self.net(images))
        cosines = embeddings @ functional.normalize(self.net[-1](self.proxies)).T
        return functional.cross_entropy(cosines / _TEMPERATURE, labels, label_smoothing=0.1), embeddings


def compare(data: Split, recipe: Recipe, *, seed: int = 0, progress: bool = True) -> dict[str, Result]:
    """PCA of the pixels, and the net with each head of the recipe."""
    pixels = View().eval()
    flat = pixels(data.train).flatten(1)
    axes = principal_directions(flat, flat.shape[1], min(recipe.width, len(flat))).float()
    results = {"pca": score(lambda images: pixels(images).flatten(1) @ axes.T, data)}
    for kind in recipe.rates:
        results[kind] = trained(data, recipe, kind, seed=seed, progress=progress)
    return results


@torch.random.fork_rng(devices=[])
def trained(data: Split, recipe: Recipe, kind: str, *, seed: int, progress: bool) -> Result:
    torch.default_generator.manual_seed(seed)  # all is drawn on the CPU, whatever the device
    net = five_layers(kind, recipe.width)
    torch.default_generator.manual_seed(seed + 1)  # the same crops for every head, whatever building it drew
    objective = ProxyObjective(net, 0.1 * torch.randn(len(data.classes), _FEATURES)).to(data.train.device)
    body = [*net[1].parameters(), objective.proxies]
    optimizer = RiemannianAdam(body, _BODY_RATE)
    optimizer.add_param_group({"params": net[2].parameters(), "lr": recipe.rates[kind]})
    seconds = train_for(objective, optimizer, data, recipe, seed=seed, label=kind if progress else None)
    net.eval()
    return score(lambda images: functional.normalize(net(images) + net(images.flip(3))), data, seconds)
