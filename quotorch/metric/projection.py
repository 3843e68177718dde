"""One linear map, fitted under given settings."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import geoopt
import torch
from torch import Tensor

from quotorch._util.magnitudes import unit_length
from quotorch.manifolds import Quotient
from quotorch.metric.neighbourhoods import Chunk, Neighbourhoods
from quotorch.metric.splits import into_chunks
from quotorch.metric.whitening import Scatter
from quotorch.optim import minimize

_MOST_CHUNKS = 100  # 200,000 rows: more barely move a linear map, and they still shape the whitening
_FLAT = 1e-3  # a gradient below which the scores no longer change


@dataclass(frozen=True)
class Recipe:
    """The settings that the search chooses."""

    standardize: bool = False  # whether each column is first scaled to a variance of one
    shrinkage: float = 0.3  # of the within-class covariance towards the identity; 1 whitens nothing
    normalize: bool = True  # whether embeddings are scaled to length one
    pull: float | None = None  # λ, towards the closed-form start; None keeps the start itself
    temperature: float = 0.1
    contrast: float = 0.0


@dataclass(frozen=True)
class Projection:
    mean: Tensor
    matrix: Tensor  # (width, columns)
    normalize: bool
    loss: float | None = None  # where the solver ended, if it ran

    def __call__(self, x: Tensor) -> Tensor:
        mean, matrix = self.mean.to(x), self.matrix.to(x)
        z = torch.cat([(part - mean) @ matrix.T for part in x.split(8192)])
        return unit_length(z) if self.normalize else z


class ProjectionLayer(torch.nn.Module):
    """A projection as a torch module."""

    mean: Tensor

    def __init__(self, projection: Projection) -> None:
        super().__init__()
        self.normalize = projection.normalize
        self.register_buffer("mean", projection.mean.float())
        self.weight = torch.nn.Parameter(projection.matrix.float().contiguous())

    def forward(self, x: Tensor) -> Tensor:
        z = torch.nn.functional.linear(x - self.mean, self.weight)
        return torch.nn.functional.normalize(z, dim=-1) if self.normalize else z


class Fitter:
    """Fits maps to some rows of x. What several recipes share is computed once.

    With `spare`, a map that doesn't scale to length one leaves its last coordinate at zero.
    """

    def __init__(
        self,
        x: Tensor,
        codes: Tensor,
        rows: Tensor,
        *,
        width: int,
        seed: int,
        iterations: int,
        groups: Tensor | None = None,
        spare: bool = False,
    ) -> None:
        self.codes, self.groups = codes, torch.arange(len(codes)) if groups is None else groups
        self.width, self.spare, self.iterations = width, spare, iterations
        dealt = into_chunks(codes, rows, seed)
        self._chunk_rows = [chunk for chunk in dealt[:_MOST_CHUNKS] if len(chunk) > 1]
        self._scatter = functools.cache(
            lambda standardize: Scatter(x, codes, rows, standardize=standardize, width=width)
        )

    def fit(self, recipe: Recipe, on_step: Callable[..., None] | None = None) -> Projection:
        scatter, loss = self._scatter(recipe.standardize), None
        width = self.width - (self.spare and not recipe.normalize)
        whitening, factor = scatter.whitening.start(recipe.shrinkage, width)
        if recipe.pull is not None:
            chunks = [
                Chunk(scatter.coordinates(one), self.codes[one], self.groups[one]) for one in self._chunk_rows
            ]
            factor, loss = self._refined(chunks, whitening, factor, recipe, on_step)
        return Projection(scatter.mean, scatter.in_columns(whitening @ factor), recipe.normalize, loss)

    def _refined(
        self,
        chunks: list[Chunk],
        whitening: Tensor,
        start: Tensor,
        recipe: Recipe,
        on_step: Callable[..., None] | None,
    ) -> tuple[Tensor, float]:
        """Minimize loss(XWL) + λ‖LLᵀ − VVᵀ‖²/p on the quotient, from L = V."""
        assert recipe.pull is not None
        factor = geoopt.ManifoldParameter(start.clone(), manifold=Quotient(metric="euclidean"))
        loss = Neighbourhoods(recipe.temperature, recipe.contrast, recipe.normalize)
        width, weight = start.shape[1], recipe.pull

        def cost() -> Tensor:
            apart = (factor.T @ factor).square().sum() - 2 * (start.T @ factor).square().sum() + width
            return loss.of(chunks, whitening @ factor) + weight * apart / width

        def is_near(step: Any) -> bool:
            """A stop by the callback spares the solver's proof that this is a minimum."""
            if on_step is not None:
                on_step(step)
            return bool(step.gradient_norm < _FLAT)

        result = minimize(
            cost, [factor], tolerance=_FLAT / 10, max_iterations=self.iterations, callback=is_near
        )
        return factor.detach(), result.value
