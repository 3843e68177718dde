"""The scikit-learn transformer."""

import dataclasses
import warnings
from numbers import Integral
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from quotorch._torch.precision import no_autocast
from quotorch._util.arrays import as_tensor, stacked
from quotorch._util.checks import check_count
from quotorch._util.imports import publish
from quotorch._util.labels import in_numeric_order
from quotorch._util.magnitudes import Range, check_magnitudes, range_of, unit_length
from quotorch._util.old_formats import with_added_attributes
from quotorch.evaluation._gain import gain_interval
from quotorch.evaluation._retrieval import score_queries
from quotorch.metric.projection import Projection, ProjectionLayer, Recipe
from quotorch.metric.selection import USUAL_ITERATIONS, Search
from quotorch.metric.sentences import append_projection
from quotorch.metric.splits import Split, split, without_copies

_USUAL_WIDTH = 64
_JUDGED_SHARE = 0.2


@with_added_attributes
class MetricLearner(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learns a linear map under which samples of one class are near each other. There is nothing to tune.

    `fit` sets a fifth of the data aside, and chooses its settings by cross-validation on the rest. The
    fifth then says whether the map helps. At last the map is fitted to all the data.

    Args:
        n_components: The width of the embeddings. By default it is 64, or the features' width if less.
        unseen_classes: Set this if you will search among other classes than those of the training data.
            Whole classes are then held out, and not some samples of each.
        normalize: Whether the embeddings are scaled to length one, so that they suit a cosine index too.
            With `"auto"`, the held-out scores decide.
        max_iterations: The most steps of the solver in one fit. With 0, the map is the closed-form start.
        keep_extremes: Take features that lie far beyond the rest of their column as true values. By default
            `fit` and `transform` refuse them, as a mark for missing data such as −9999 spoils every distance.
        device: Where `fit` computes, such as `"cuda"`. The fitted map is kept as NumPy arrays.
        progress: Show progress bars on stderr.
        random_state: Decides which samples are held out.

    Attributes:
        components_: The map, of shape (n_components, features). An embedding is
            `components_ @ (x - mean_)`, scaled to length one if `settings_["normalize"]` is true.
        mean_: The mean of the features.
        settings_: The settings that were chosen.
        trials_: Each set of settings that was tried, with its cross-validated scores.
        held_out_: `"samples"` or `"classes"`, or None if there was too little data to hold any out.
        scores_: `recall_at_1` and `map_at_r` on the held-out data, under `"before"` and `"after"`. Before
            is the better of the features' Euclidean and cosine distances. None if nothing was held out.
        gain_: The 95 % interval of the gain in MAP@R, as (low, high), or None.
        helped_: Whether that interval is above zero.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        unseen_classes: bool = False,
        normalize: bool | str = "auto",
        max_iterations: int = USUAL_ITERATIONS,
        keep_extremes: bool = False,
        device: str | torch.device = "cpu",
        progress: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.unseen_classes = unseen_classes
        self.normalize = normalize
        self.max_iterations = max_iterations
        self.keep_extremes = keep_extremes
        self.device = device
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> "MetricLearner":
        """Choose the settings, judge them, and fit the map.

        Args:
            X: The features, a row a sample, as a NumPy array, a torch tensor or a data frame.
            y: The class of each row, as integers or strings.

        Returns:
            The learner itself.
        """
        with torch.inference_mode(False):
            search = self._search(X, y)
            rows = torch.arange(len(search.codes))
            judged = split(
                search.codes,
                without_copies(search.x, search.codes),
                _JUDGED_SHARE,
                by_classes=self.unseen_classes,
                seed=search.seed,
            )
            if self.unseen_classes and judged is not None and not judged.by_classes:
                message = "holding out whole classes takes four classes, so samples are held out instead"
                warnings.warn(message, stacklevel=2)
            with no_autocast(search.x.device):
                recipe, trials = search.choose(rows if judged is None else judged.fitted)
                self._judge(search, judged, recipe)
                projection = search.fit(rows, recipe, "refitting")
        self.settings_, self.trials_ = dataclasses.asdict(recipe), [trial.as_dict() for trial in trials]
        self.mean_, self.components_ = projection.mean.cpu().numpy(), projection.matrix.cpu().numpy()
        self._feature_range = range_of(search.x)
        self._n_features_out = search.width  # from which scikit-learn names the columns
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Embed samples. The Euclidean distance between two embeddings is the learned metric.

        Args:
            X: Features with the columns that `fit` had.

        Returns:
            An (n, n_components) array, in float32 for float32 or narrower features, and else in float64.
        """
        check_is_fitted(self, "components_")
        x = _finite_tensor(validate_data(self, _as_array(X), reset=False, **_FEATURES))
        self._check_magnitudes(x, self._feature_range)
        with no_autocast(x.device):
            return self._projection()(x).numpy()

    def to_torch(self) -> torch.nn.Module:
        """The map as a torch layer, in float32.

        Returns:
            A module that computes what `transform` does. Its `weight` can be trained further.
        """
        check_is_fitted(self, "components_")
        return ProjectionLayer(self._projection())

    def append_to(self, model: Any) -> Any:
        """Add the map to the end of the sentence-transformers model that made the features.

        Args:
            model: A `SentenceTransformer`. It is changed in place, and gets only that library's own modules,
                so what it saves loads without quotorch.

        Returns:
            The same model. Its `encode` now gives what `transform` made of its embeddings, and its
                `similarity` follows the learned metric.
        """
        check_is_fitted(self, "components_")
        projection = self._projection()
        append_projection(model, projection.matrix, projection.mean, normalize=projection.normalize)
        return model

    def report(self) -> str:
        """Say what was chosen, and whether it helped.

        Returns:
            A few lines of text.
        """
        check_is_fitted(self, "components_")
        chosen = "Settings: " + ", ".join(f"{name}={value}" for name, value in self.settings_.items())
        if self.scores_ is None or self.gain_ is None:
            return (
                f"There was too little data to hold any out, so it is unknown whether this helps.\n{chosen}"
            )
        before, after = self.scores_["before"], self.scores_["after"]
        low, high = (100 * end for end in self.gain_)
        lines = [
            f"{'It helped' if self.helped_ else 'It did not clearly help'}. On held-out {self.held_out_}, "
            f"MAP@R went from {before['map_at_r']:.1%} to {after['map_at_r']:.1%}, "
            f"and R@1 from {before['recall_at_1']:.1%} to {after['recall_at_1']:.1%}.",
            f"The 95 % interval of the gain in MAP@R is {low:+.1f} to {high:+.1f} points.",
            chosen,
        ]
        if before["map_at_r"] > 0.99:
            lines.append("The features are already nearly perfect here.")
        elif not self.helped_:
            wider = "a larger n_components, " if len(self.components_) < len(self.mean_) else ""
            lines.append(
                f"Try {wider}more labelled data or features from a stronger model, and check the labels."
            )
        return "\n".join(lines)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _search(self, X: Any, y: Any) -> Search:
        """Check the options and the data."""
        check_count("max_iterations", self.max_iterations, least=0)
        if self.normalize not in (True, False, "auto"):
            raise ValueError(f"normalize is {self.normalize!r}: give True, False or 'auto'")
        if self.unseen_classes not in (True, False):
            raise ValueError(f"unseen_classes is {self.unseen_classes!r}: give True or False")
        X, y = validate_data(self, _as_array(X), _as_array(y), **_FEATURES)
        x = _finite_tensor(X)
        self._check_magnitudes(x, None)
        check_classification_targets(y := np.array(y.tolist()) if y.dtype == object else y)
        classes, codes = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(
                f"y has only one class, {classes.tolist()[0]!r}: a metric is learned from two or more"
            )
        if len(classes) == len(y):
            raise ValueError(
                "every class in y has one sample: a metric is learned from samples that share a class"
            )
        width = min(_USUAL_WIDTH, x.shape[1]) if self.n_components is None else self.n_components
        check_count("n_components", width)
        if width > x.shape[1]:
            raise ValueError(f"n_components is {width}, but X has only {x.shape[1]} feature(s): lower it")
        try:
            device = torch.zeros(1, device=self.device).device
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"the device {self.device} is not available here: try device='cpu'") from error
        seed = self.random_state
        return Search(
            x.to("cpu" if device.type == "mps" else device),  # Apple's GPUs lack float64
            in_numeric_order(classes.tolist(), torch.from_numpy(codes).long()),
            width=int(width),
            unseen_classes=bool(self.unseen_classes),
            normalize=None if self.normalize == "auto" else bool(self.normalize),
            iterations=int(self.max_iterations),
            seed=int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31 - 1)),
            progress=bool(self.progress),
        )

    def _check_magnitudes(self, x: Tensor, trained_on: Range | None) -> None:
        if not self.keep_extremes:
            check_magnitudes(x, trained_on=trained_on, names=list(getattr(self, "feature_names_in_", ())))

    def _judge(self, search: Search, judged: Split | None, recipe: Recipe) -> None:
        self.held_out_: str | None = None
        self.scores_: dict[str, dict[str, float]] | None = None
        self.gain_: tuple[float, float] | None = None
        self.helped_ = False
        if judged is None:
            return
        x, codes = search.x[judged.scored], search.codes[judged.scored]
        plain = (score_queries(one, codes, 1) for one in (x, unit_length(x)))
        before = max(plain, key=lambda scores: float(scores.average_precision.mean()))
        after = score_queries(search.fit(judged.fitted, recipe, "fitting")(x), codes, 1)
        self.held_out_ = "classes" if judged.by_classes else "samples"
        self.scores_ = {
            name: {"recall_at_1": scores.recall[1], "map_at_r": scores.map_at_r}
            for name, scores in (("before", before.averaged([1])), ("after", after.averaged([1])))
        }
        gains = after.average_precision - before.average_precision
        self.gain_ = gain_interval(gains, after.codes, new_classes=judged.by_classes)
        self.helped_ = self.gain_[0] > 0

    def _projection(self) -> Projection:
        return Projection(
            torch.tensor(self.mean_), torch.tensor(self.components_), self.settings_["normalize"]
        )


# `_finite_tensor` checks for NaN instead, as it can name the cell.
_FEATURES: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}


def _as_array(values: Any) -> Any:
    """Tensors become arrays, and narrow numbers float32, which holds them in half of float64's memory."""
    values = stacked(values)
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    narrow = (
        isinstance(values, np.ndarray)
        and values.ndim == 2
        and values.dtype in (np.float16, np.uint8, np.int8)
    )
    return values.astype(np.float32) if narrow else values


def _finite_tensor(features: np.ndarray) -> Tensor:
    x = as_tensor(features)
    broken = (~(x.amax(1).isfinite() & x.amin(1).isfinite())).nonzero()
    if len(broken):
        row = int(broken[0])
        raise ValueError(
            f"X has NaN or infinity in {len(broken):,} of its rows, first in row {row}, column "
            f"{int((~x[row].isfinite()).nonzero()[0])}: remove those rows, or fill in the cells"
        )
    return x


publish("quotorch", MetricLearner)
