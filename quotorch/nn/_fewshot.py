"""Few-shot networks: prototypical (Snell et al., 2017) and relation (Sung et al., 2018)."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from quotorch._torch.precision import no_autocast, working_dtype
from quotorch._util.checks import check_count, check_positive
from quotorch._util.labels import Labels, encode_labels

_CHUNK_ENTRIES = 2**22  # outside training, work in chunks of about this many numbers


class ConvNet4(nn.Module):
    """The usual few-shot encoder: four blocks of 3×3 convolution, batch norm, 2×2 max-pooling and ReLU.

    Args:
        channels: The number of channels of the images.
        width: The number of channels of each block.
        feature_maps: Pool in the first two blocks only, and return maps, as the relation network needs.
    """

    def __init__(self, *, channels: int = 1, width: int = 64, feature_maps: bool = False) -> None:
        super().__init__()
        check_count("channels", channels)
        check_count("width", width)
        self.channels = channels
        self.feature_maps = feature_maps
        self.blocks = nn.Sequential(
            *(_block(width if i else channels, width, pool=i < 2 or not feature_maps) for i in range(4))
        )

    def forward(self, images: Tensor) -> Tensor:
        """Embed a batch of images.

        Args:
            images: A tensor of shape (n, channels, h, w).

        Returns:
            Vectors of shape (n, width·⌊h/16⌋·⌊w/16⌋) or, with `feature_maps`, maps of shape (n, width, ⌊h/4⌋,
                ⌊w/4⌋).
        """
        least = 4 if self.feature_maps else 16
        if images.dim() != 4 or images.shape[1] != self.channels or min(images.shape[2:]) < least:
            raise ValueError(
                f"images have shape {tuple(images.shape)}: "
                f"give (n, {self.channels}, height, width), at least {least} pixels a side"
            )
        # Pooling is several times faster with the channels last.
        maps = self.blocks(torch.empty_like(images, memory_format=torch.channels_last).copy_(images))
        return maps if self.feature_maps else maps.flatten(1)


class _FewShotNetwork(nn.Module):
    """Represents each class by the mean embedding of its support samples, and compares queries with those."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def _compare(self, queries: Tensor, centers: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, support: Tensor, support_labels: Labels, queries: Tensor) -> Tensor:
        """Compute the distance from each query to each class. Support and queries are encoded as one batch.

        Args:
            support: A batch of labelled samples.
            support_labels: An integer or a string for each of them.
            queries: A batch of samples to classify.

        Returns:
            The distances, of shape (queries, classes). The columns follow the sorted labels.
        """
        if support.shape[1:] != queries.shape[1:]:
            raise ValueError(
                f"the support has shape {tuple(support.shape)} and the queries {tuple(queries.shape)}: "
                "give both as batches of samples of one shape"
            )
        embeddings = self.encoder(torch.cat([support, queries]))
        return self.distances(embeddings[: len(support)], support_labels, embeddings[len(support) :])

    def distances(self, support: Tensor, support_labels: Labels, queries: Tensor) -> Tensor:
        """Compute the same distances as `forward`, from samples that are encoded already.

        Args:
            support: The embeddings of labelled samples.
            support_labels: An integer or a string for each of them.
            queries: The embeddings to classify.

        Returns:
            The distances, of shape (queries, classes). The columns follow the sorted labels.
        """
        return self._compare(queries, _class_means(support, support_labels)[1])

    def pairwise(self, queries: Tensor, centers: Tensor) -> Tensor:
        """Compare two sets of embeddings, in evaluation mode and without gradients.

        Args:
            queries: A batch of embeddings.
            centers: Another batch, such as class means.

        Returns:
            The distances, of shape (queries, centers).
        """
        with _evaluating(self):
            return torch.cat([self._compare(part, centers) for part in _chunks(queries, centers.numel())])

    def classify(self, support: Tensor, support_labels: Labels, queries: Tensor) -> list[Any]:
        """Label samples by a few examples of each class, in evaluation mode and without gradients.

        Args:
            support: A batch of labelled samples. A class may have any number of them.
            support_labels: An integer or a string for each of them.
            queries: A batch of samples to classify.

        Returns:
            The label of each query's nearest class.
        """
        with _evaluating(self):
            support, queries = (
                torch.cat([self.encoder(part) for part in _chunks(x, 64 * math.prod(x.shape[1:]))])
                for x in (support, queries)
            )
        classes, centers = _class_means(support, support_labels)
        distances = self.pairwise(queries, centers)
        if not distances.isfinite().all():
            raise ValueError("the distances are not finite: check the inputs and the weights for NaN")
        return [classes[column] for column in distances.argmin(1).tolist()]


class PrototypicalNetwork(_FewShotNetwork):
    """A few-shot classifier that gives each query to the nearest class mean (Snell et al., 2017).

    Its distance d is the squared Euclidean distance, divided by the embeddings' width. That is reconstructed
    from the prose of Bao, Huang and Xiang (2021), whose margin is in these units.

    Args:
        encoder: Any module that turns a batch of samples into embeddings.
        temperature: The logits of `baseline_loss` are −d / temperature. Snell et al. use 1 / width.
    """

    def __init__(self, encoder: nn.Module, *, temperature: float = 1.0) -> None:
        super().__init__(encoder)
        check_positive("temperature", temperature)
        self.temperature = temperature

    def _compare(self, queries: Tensor, centers: Tensor) -> Tensor:
        _check_shape(queries, tuple(centers.shape[1:]), "embed queries and support alike")
        dtype = working_dtype(torch.promote_types(queries.dtype, centers.dtype))
        with no_autocast(queries.device):
            origin = centers.detach().to(dtype).mean(0)  # centred, ‖q‖² + ‖c‖² − 2qᵀc cancels fewer digits
            q, c = ((x.to(dtype) - origin).flatten(1) for x in (queries, centers))
            squared = torch.addmm(q.square().sum(1, keepdim=True) + c.square().sum(1), q, c.T, alpha=-2)
            return squared.clamp_min(0) / q.shape[1]

    def baseline_loss(self, distances: Tensor, targets: Tensor) -> Tensor:
        """Compute the paper's loss: the cross-entropy of the logits −d / temperature.

        Args:
            distances: The network's output, of shape (queries, classes).
            targets: For each query, the column of its class.

        Returns:
            The mean over the queries.
        """
        return functional.cross_entropy(distances / -self.temperature, targets.to(distances.device))


class RelationNetwork(_FewShotNetwork):
    """A few-shot classifier that learns how to compare a query with a class mean (Sung et al., 2018).

    A learned module scores each pair with r from 0 to 1, and the distance is d = 1 − r. It is not symmetric.

    The module for vectors is quotorch's own. For a class mean c and a query q, a perceptron sees c, q, c·q
    and (c − q)², entry by entry and scaled by the pair's size. A learned multiple of the squared distance is
    subtracted from its score, so it acts as a metric from the start. The score changes when the embeddings
    are rotated, and a quotient head cannot learn such a rotation.

    Args:
        encoder: Any module that turns a batch of samples into embeddings.
        shape: The shape of one embedding. (channels, height, width) gives the paper's module: two
            convolutional blocks on the concatenated maps, then two linear layers. A single width gives a
            perceptron.
        hidden: The width of the module's layers.
    """

    def __init__(self, encoder: nn.Module, *, shape: int | tuple[int, ...] = 64, hidden: int = 64) -> None:
        super().__init__(encoder)
        self.shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        if len(self.shape) not in (1, 3):
            raise ValueError(f"shape is {shape!r}: give a width, or (channels, height, width)")
        for size in self.shape:
            check_count("each size in shape", size)
        check_count("hidden", hidden)
        self.relation = (_VectorRelation if len(self.shape) == 1 else _MapRelation)(self.shape, hidden)

    def _compare(self, queries: Tensor, centers: Tensor) -> Tensor:
        for x in (queries, centers):
            _check_shape(x, self.shape, f"build the network with shape={tuple(x.shape[1:])}")
        weight = next(self.relation.parameters())
        q, c = torch.broadcast_tensors(queries.to(weight)[:, None], centers.to(weight))
        logits = self.relation(q.flatten(0, 1), c.flatten(0, 1)).view(q.shape[:2])
        return (-logits.to(working_dtype(logits.dtype))).sigmoid()

    def baseline_loss(self, distances: Tensor, targets: Tensor) -> Tensor:
        """Compute the paper's loss: the squared error of r against 1 for a query's class and 0 for others.

        Args:
            distances: The network's output, of shape (queries, classes).
            targets: For each query, the column of its class.

        Returns:
            The mean over all pairs of a query and a class.
        """
        wanted = functional.one_hot(targets.to(distances.device), distances.shape[1])
        return (1 - distances - wanted).square().mean()


class _MapRelation(nn.Module):
    def __init__(self, shape: tuple[int, ...], hidden: int) -> None:
        super().__init__()
        channels, height, width = shape
        if min(height, width) < 4:
            raise ValueError(f"shape is {shape}: the module pools twice, so give maps of at least 4×4")
        self.blocks = nn.Sequential(
            _block(2 * channels, hidden, pool=True), _block(hidden, hidden, pool=True)
        )
        features = hidden * (height // 4) * (width // 4)
        self.score = nn.Sequential(nn.Flatten(), nn.Linear(features, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, q: Tensor, c: Tensor) -> Tensor:
        return self.score(self.blocks(torch.cat([c, q], 1).contiguous(memory_format=torch.channels_last)))


class _VectorRelation(nn.Module):
    """A perceptron on (c, q, c·q, (c − q)²).

    A multiple of the squared distance is subtracted from its score, so that it ranks as a metric does even
    before training.
    """

    def __init__(self, shape: tuple[int, ...], hidden: int) -> None:
        super().__init__()
        self.score = nn.Sequential(nn.Linear(4 * shape[0], hidden), nn.ReLU(), nn.Linear(hidden, 1))
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, q: Tensor, c: Tensor) -> Tensor:
        # Divide by the pair's own size, because encoders differ in the scale of their outputs.
        unit = ((q.square() + c.square()).mean(1, keepdim=True) / 2 + 1e-4).rsqrt()
        q, c = q * unit, c * unit
        gaps = (c - q).square()
        learned = self.score(torch.cat([c, q, c * q, gaps], 1))
        return learned + 4 * self.gain * (0.5 - gaps.mean(1, keepdim=True))


def _block(channels: int, width: int, *, pool: bool) -> nn.Sequential:
    # Max-pooling and ReLU commute, and in this order ReLU has a quarter of the work.
    pooling = nn.MaxPool2d(2) if pool else nn.Identity()
    convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width), pooling, nn.ReLU())


def _class_means(support: Tensor, labels: Labels) -> tuple[list[Any], Tensor]:
    classes, (codes,) = encode_labels(labels)
    if len(codes) != len(support) or not classes:
        raise ValueError(f"{len(support)} support samples have {len(codes)} labels: give one a sample")
    rows = support.flatten(1).to(working_dtype(support.dtype))
    members = functional.one_hot(codes).T.to(rows)
    with no_autocast(support.device):
        return classes, (members @ rows / members.sum(1, keepdim=True)).unflatten(1, support.shape[1:])


def _check_shape(embeddings: Tensor, shape: tuple[int, ...], remedy: str) -> None:
    if embeddings.shape[1:] != shape:
        raise ValueError(f"an embedding has shape {tuple(embeddings.shape[1:])}, not {shape}: {remedy}")


def _chunks(rows: Tensor, entries_a_row: int) -> tuple[Tensor, ...]:
    return rows.split(max(1, _CHUNK_ENTRIES // max(1, entries_a_row)))


@contextlib.contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    """Run in evaluation mode without gradients. Each module gets its own mode back, as some may be frozen."""
    training = [module for module in network.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
