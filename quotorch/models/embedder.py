"""The model that `train` makes and `load` returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from quotorch._torch.default_device import cpu_by_default
from quotorch._util.arrays import as_tensor, stacked
from quotorch._util.errors import UserError
from quotorch._util.magnitudes import Range, check_magnitudes, unit_length
from quotorch._util.old_formats import with_added_attributes
from quotorch.data.decoding import DOUBT, upright_rgb
from quotorch.data.frames import Frame, column_names
from quotorch.data.images import warn_of_doubts
from quotorch.data.samples import Columns, tidy
from quotorch.models.backbones import Backbone
from quotorch.models.text import TextEncoder

Inputs = Sequence[str | os.PathLike[str] | Image.Image] | Any
_HEIGHT = 3  # at a third of it from the centre, radial distances shrink by 5 % more than the others


def build_layer(kind: str, features: int, dim: int, *, metric: str | None = None) -> nn.Linear:
    if kind == "plain":
        return nn.Linear(features, dim, bias=False)
    from quotorch.nn import QuotientLinear, StiefelLinear  # geoopt loads with them, which takes a second

    if kind == "quotient":
        return QuotientLinear(features, dim, metric=metric or "preconditioned")
    return StiefelLinear(features, dim)


def _by_position(values: Any) -> Any:
    """A pandas Series or DataFrame as a list or an array, as its index is no part of it."""
    if isinstance(values, Tensor | list | tuple):
        return values
    if not hasattr(values, "__array__"):
        return list(values)
    array = np.array(stacked(values), order="C")
    if array.dtype.kind not in "OUT":
        return array
    return (array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array).tolist()


@dataclass(frozen=True)
class Architecture:
    backbone: str | None  # None for a model of features
    pretrained: bool
    features: int
    dim: int
    head: str
    metric: str | None
    relation: bool
    constant: bool = False  # whether the last of the `dim` coordinates is a constant, before the scaling


@with_added_attributes
class Head(nn.Module):
    """Centre the features, project them, and scale the result to length one.

    The scaling forgets how far a point is from the centre, unless a constant coordinate is added first. That
    puts the points on a small cap of the sphere, where their distances keep nearly their ratios.
    """

    center: Tensor
    height: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(architecture.features))
        self.constant = architecture.constant
        self.layer = build_layer(
            architecture.head,
            architecture.features,
            architecture.dim - self.constant,
            metric=architecture.metric,
        )
        if self.constant:
            self.register_buffer("height", torch.ones(1))

    def forward(self, features: Tensor) -> Tensor:
        projected = self.layer(features - self.center)
        if self.constant:
            projected = torch.cat([projected, self.height.expand(projected.shape[0], 1)], 1)
        return unit_length(projected)

    @torch.no_grad()
    def fit_height(self, features: Tensor) -> None:
        """Make the constant, if there is one, large beside the projections of these features."""
        if self.constant:
            projected = self.layer(features.to(self.center.device) - self.center).cpu().double()
            self.height.fill_(_HEIGHT * float(projected.square().sum(1).mean().sqrt()) or 1.0)


@with_added_attributes
class Embedder(nn.Module):
    """The model that `train` saves and `load` returns. Its embeddings have length one.

    Called as a torch module, it takes features or, if it has a backbone, (n, 3, size, size) RGB images
    with values from 0 to 1. So does its ONNX file. To prepare an image, follow `preprocessing`, in `run.json`
    and in the ONNX metadata: cut out the middle, and resize it to `size` with the filter `interpolation`.

    | `crop_mode` | the middle is |
    |---|---|
    | `"center"` | a square, `crop` times the shorter side |
    | `"squash"` | `crop` times each side |
    | `"border"` | a square, `crop` times the longer side, filled out with the colour `mean` |

    An image file of more than 8 bits doesn't say which level is white, so every command guesses that for each
    image. For integers it is the least of 255, 1,023, 4,095, 16,383 and 65,535 that holds the peak, or else
    the peak. For floats 1 is tried first, and levels up to a quarter past black or white are clipped. NaN,
    lower levels and a peak between 1.25 and 16 are refused. One level at least 4 times all others counts as
    hot pixels or missing data. A warning names an image if that level was clipped, if 99 % of its levels are
    under a quarter of white, or if white is not 65,535 (for floats, also 1 or 255). Only the high 8 of 16
    bits of colour are read from a PIL image that you opened, a PPM of text, or a TIFF with CMYK, separate
    planes or premultiplied alpha.
    """

    def __init__(
        self,
        architecture: Architecture,
        backbone: Backbone | None,
        text: TextEncoder | None = None,
        columns: tuple[str, ...] = (),
        feature_range: Range | None = None,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.text = text
        self._columns = columns  # the names of the features, if it was trained on a table
        self._feature_range = feature_range
        self.backbone = backbone
        self.head = Head(architecture)
        if architecture.relation:
            from quotorch.nn import RelationNetwork

            self.comparer = RelationNetwork(nn.Identity(), shape=architecture.dim)

    def __getattr__(self, name: str) -> Any:
        """A comparer without weights is made when it is needed, so that a search starts without geoopt."""
        if name != "comparer" or self.architecture.relation:
            return super().__getattr__(name)
        from quotorch.nn import PrototypicalNetwork

        return PrototypicalNetwork(nn.Identity())

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(inputs if self.backbone is None else self.backbone(inputs))

    @torch.no_grad()
    @cpu_by_default()
    def embed(self, inputs: Inputs, *, keep_extremes: bool = False) -> Tensor:
        """Embed samples as users have them.

        Args:
            inputs: What the model was trained on: image files or PIL images, texts, or an array of features.
                If it was trained on named columns, those of a data frame are found by their names.
                An array, or a frame with none of the names, is taken by position.
            keep_extremes: Take features far beyond those of the training data as true values. By default they
                are refused, as they may be marks for missing data.

        Returns:
            The (n, dim) embeddings, on the CPU.
        """
        was_training, device = self.training, self.head.center.device
        if isinstance(inputs, str | os.PathLike | Image.Image):
            inputs = [inputs]
        if column_names(inputs):
            inputs = Frame(inputs, before=Columns(features=self._columns)).inputs()
        inputs = _by_position(inputs)
        if self.text is not None:
            texts: list[Any] = list(inputs)
            if not all(isinstance(text, str) for text in texts):
                raise UserError("this model was trained on text: give a list of strings")
            inputs = self.text.features([tidy(text.strip()) for text in texts], device, cached=False)
        elif self.backbone is None and len(inputs):
            inputs = self._features(inputs)
            if not keep_extremes:
                self._check_magnitudes(inputs)
        try:
            self.eval()
            parts = [
                self(self._batch(inputs[i : i + 32]).to(device)).cpu() for i in range(0, len(inputs), 32)
            ]
        finally:
            self.train(was_training)
        return torch.cat([torch.empty(0, self.architecture.dim), *parts])

    @cpu_by_default()
    def classify(self, support: Inputs, support_labels: Any, queries: Inputs) -> list[Any]:
        """Label queries from a few examples of each class.

        Args:
            support: The examples, in any form that `embed` takes.
            support_labels: The label of each example.
            queries: The samples to label.

        Returns:
            One of `support_labels` for each query.
        """
        return self.comparer.classify(self.embed(support), _by_position(support_labels), self.embed(queries))

    def _features(self, inputs: Inputs) -> Tensor:
        if isinstance(inputs[0], str | os.PathLike | Image.Image):
            raise UserError("this model was trained on features: give an array of them")
        features = as_tensor(inputs).float()
        if features.dim() != 2 or features.shape[1] != self.architecture.features:
            raise UserError(f"this model takes features of shape (n, {self.architecture.features})")
        return features

    def _check_magnitudes(self, features: Tensor) -> None:
        check_magnitudes(features, trained_on=self._feature_range, names=self._columns)

    def _batch(self, inputs: Any) -> Tensor:
        if self.backbone is None:
            return inputs
        if not all(isinstance(one, str | os.PathLike | Image.Image) for one in inputs):
            raise UserError(
                "`embed` takes paths or PIL images: for a tensor of pixels, call the model itself"
            )
        steps = self.backbone.preprocessing
        images = [
            upright_rgb(one) if isinstance(one, Image.Image) else steps.open(os.fspath(one)) for one in inputs
        ]
        names = (str(getattr(one, "filename", "") or one) for one in inputs)
        warn_of_doubts({name: image.info.get(DOUBT) for name, image in zip(names, images, strict=True)})
        return torch.stack([steps.centered(image) for image in images]) / 255
