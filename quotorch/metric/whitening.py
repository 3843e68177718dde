"""The closed-form start: whiten by the shrunk within-class covariance, and keep the leading directions."""

import torch
from torch import Tensor

from quotorch._torch.precision import widest

_ROWS_AT_ONCE = 4096
_MOST_DIRECTIONS = 1024  # wider features are first reduced to this many principal directions
_BASIS_ROWS = 8192  # from which those directions are found


class Scatter:
    """The covariances of some rows, in one pass over them, and in coordinates of a safe size.

    Attributes:
        mean: The rows' mean.
        scale: What each column is divided by, after centring.
        basis: The directions that are kept of very wide features, as columns, or None if all are kept.
    """

    def __init__(self, x: Tensor, codes: Tensor, rows: Tensor, *, standardize: bool, width: int) -> None:
        self.x, self.width = x, width
        self.mean, spread = column_statistics(x, rows)
        typical = spread.square().mean().sqrt().expand_as(spread)
        self.scale = torch.where(spread > 0, spread if standardize else typical, torch.inf)
        self.basis: Tensor | None = None
        if x.shape[1] > max(_MOST_DIRECTIONS, 2 * width):
            self.basis = self._leading_directions(rows)
        within, self._total = self._covariances(codes, rows)
        self._variances, self._axes = torch.linalg.eigh(within)

    def coordinates(self, rows: Tensor) -> Tensor:
        """These rows, centred and scaled, in float32."""
        scaled = ((self.x[rows] - self.mean.to(self.x.dtype)) / self.scale.to(self.x.dtype)).float()
        return scaled if self.basis is None else scaled @ self.basis

    def start(self, shrinkage: float) -> tuple[Tensor, Tensor]:
        """The whitening W = ((1 − a)·S + a·mean(diag S)·I)^(−1/2), and the top directions V after it.

        W is scaled so that the rows of XWV have a mean squared length of one.
        """
        variances = self._variances.clamp_min(0)
        # Where classes have no spread of their own, there is nothing to whiten.
        floor = max(float(variances.mean()), 1e-6 * float(self._total.diagonal().mean()), 1e-30)
        whitening = self._axes * ((1 - shrinkage) * variances + shrinkage * floor).rsqrt()
        spreads, directions = torch.linalg.eigh(whitening.T @ self._total @ whitening)
        length = float(spreads[-self.width :].sum().clamp_min(0).sqrt()) or 1.0
        return (whitening / length).float(), directions[:, -self.width :].flip(1).float().contiguous()

    def in_columns(self, mapping: Tensor) -> Tensor:
        """A map of the coordinates, as a (width, columns) matrix for the centred rows of x."""
        mapping = mapping if self.basis is None else self.basis @ mapping
        matrix = (widest(mapping) / self.scale[:, None]).T
        return torch.nn.functional.pad(matrix, (0, 0, 0, self.width - len(matrix)))

    def _leading_directions(self, rows: Tensor) -> Tensor:
        sample = self.coordinates(rows[:: -(-len(rows) // _BASIS_ROWS)])
        count = max(_MOST_DIRECTIONS, 2 * self.width)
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
    """Each column's mean and standard deviation. The deviation of a constant column is exactly zero."""
    first, parts = widest(x[rows[0]]), rows.split(_ROWS_AT_ONCE)
    mean = first + sum((widest(x[part]) - first).sum(0) for part in parts) / len(rows)
    squares = torch.stack([(widest(x[part]) - mean).square().sum(0) for part in parts]).sum(0)
    return mean, (squares / len(rows)).sqrt()
