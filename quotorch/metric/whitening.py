"""The closed-form start: whiten by the shrunk within-class covariance, and keep the leading directions."""

import functools

import torch
from torch import Tensor

from quotorch._torch.precision import widest

_ROWS_AT_ONCE = 4096
_MOST_DIRECTIONS = 1024  # wider features are first reduced to this many principal directions
_BASIS_ROWS = 8192  # from which those directions are found
_UNEVEN = 3  # columns are worth standardizing if one's spread is this many times another's
_ROUNDED_VALUES = 16  # rounding gives a constant at most so many values, in float32


class Whitening:
    """From the covariance S of what should not matter, such as that within classes, and the total one.

    `columns` is the dimension of the whole space, of which the two may leave out directions without variance.
    """

    def __init__(self, within: Tensor, total: Tensor, columns: int) -> None:
        variances, self._axes = torch.linalg.eigh(within)
        self._variances, self._total = variances.clamp_min(0), total
        # Where classes have no spread of their own, there is nothing to whiten.
        self._floor = max(float(within.trace()) / columns, 1e-6 * float(total.trace()) / columns, 1e-30)
        self._decomposed = functools.lru_cache(1)(self._decompose)

    def start(self, shrinkage: float, width: int) -> tuple[Tensor, Tensor]:
        """The whitening W = ((1 − a)·S + a·mean(diag S)·I)^(−1/2), and the top directions V after it.

        W is scaled so that the rows of XWV have a mean squared length of one.
        """
        whitening, spreads, directions = self._decomposed(shrinkage)
        length = float(spreads[-width:].sum().clamp_min(0).sqrt()) or 1.0
        return (whitening / length).float(), directions[:, -width:].flip(1).float().contiguous()

    def _decompose(self, shrinkage: float) -> tuple[Tensor, Tensor, Tensor]:
        whitening = self._axes * ((1 - shrinkage) * self._variances + shrinkage * self._floor).rsqrt()
        return whitening, *torch.linalg.eigh(whitening.T @ self._total @ whitening)


class Scatter:
    """The covariances of some rows, in one pass over them, and in coordinates of a safe size.

    Attributes:
        mean: The rows' mean.
        scale: What each column is divided by, after centring.
        basis: The directions that are kept of wide features, as columns, or None if all are kept.
    """

    def __init__(self, x: Tensor, codes: Tensor, rows: Tensor, *, standardize: bool, width: int) -> None:
        self.x, self.width = x, width
        self.mean, spread = column_statistics(x, rows)
        self.scale = column_scale(spread, standardize=standardize)
        self.basis: Tensor | None = None
        most = min(x.shape[1], max(_MOST_DIRECTIONS, 2 * width))
        if len(rows) + width < most:  # their span has all that they show, and other directions fill the width
            spanning = torch.cat([self.coordinates(rows), torch.eye(width, x.shape[1], device=x.device)])
            self.basis = torch.linalg.qr(spanning.T).Q
        elif x.shape[1] > most:
            self.basis = self._leading_directions(rows, most)
        self.whitening = Whitening(*self._covariances(codes, rows), most)

    def coordinates(self, rows: Tensor) -> Tensor:
        """These rows, centred and scaled, in float32."""
        scaled = ((self.x[rows] - self.mean.to(self.x.dtype)) / self.scale.to(self.x.dtype)).float()
        return scaled if self.basis is None else scaled @ self.basis

    def in_columns(self, mapping: Tensor) -> Tensor:
        """A map of the coordinates, as a (width, columns) matrix for the centred rows of x."""
        mapping = mapping if self.basis is None else self.basis @ mapping
        matrix = (widest(mapping) / self.scale[:, None]).T
        return torch.nn.functional.pad(matrix, (0, 0, 0, self.width - len(matrix)))

    def _leading_directions(self, rows: Tensor, count: int) -> Tensor:
        sample = self.coordinates(rows[:: -(-len(rows) // _BASIS_ROWS)])
        if len(sample) > count:  # subspace iteration, from evenly spread rows
            spanning = sample[torch.linspace(0, len(sample) - 1, count).long()]
            for _ in range(3):
                spanning = (sample @ torch.linalg.qr(spanning.T).Q).T @ sample
            sample = spanning
        return torch.linalg.qr(sample.T).Q

    def _covariances(self, codes: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Within the classes, and in all."""
        _, classes, sizes = codes[rows].unique(return_inverse=True, return_counts=True)
        order, count = (
            classes.argsort(stable=True),
            len(self.mean) if self.basis is None else self.basis.shape[1],
        )
        classes, sizes = classes[order].to(self.x.device), sizes.to(self.x.device)
        sums, total = self.mean.new_zeros(len(sizes), count), self.mean.new_zeros(count, count)
        for part, its_classes in zip(
            rows[order].split(_ROWS_AT_ONCE), classes.split(_ROWS_AT_ONCE), strict=True
        ):
            block = widest(self.coordinates(part))
            total.addmm_(block.T, block)
            sums.index_add_(0, its_classes, block)
        within = total - (sums / sizes[:, None]).T @ sums
        return within / max(len(rows) - len(sizes), 1), total / len(rows)


def column_statistics(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and standard deviation. That is zero if the column is constant but for rounding."""
    first, parts = widest(x[rows[0]]), rows.split(_ROWS_AT_ONCE)
    mean = first + sum((widest(x[part]) - first).sum(0) for part in parts) / len(rows)
    spread = (sum((widest(x[part]) - mean).square().sum(0) for part in parts) / len(rows)) ** 0.5
    spread = torch.where(spread > 1e-14 * mean.abs(), spread, 0)
    # So small a spread is rounding if it has few values, and those are no counts. Around zero, it may be
    # what is left of a difference of numbers near one.
    tiny = (spread > 0) & (spread < 2e-6 * mean.abs().maximum(spread.max().clamp_max(1)))
    for column in tiny.nonzero()[:, 0].tolist():
        values = x[rows, column].unique()
        if len(values) <= min(_ROUNDED_VALUES, len(rows) // 2) and not values.equal(values.round()):
            spread[column] = 0
    return mean, spread


def column_scale(spread: Tensor, *, standardize: bool) -> Tensor:
    """What to divide each column by. A constant one is ignored."""
    return torch.where(spread > 0, spread if standardize else spread.square().mean().sqrt(), torch.inf)


def are_uneven(spread: Tensor) -> bool:
    spread = spread[spread > 0]
    return len(spread) > 0 and bool(spread.max() > _UNEVEN * spread.min())
