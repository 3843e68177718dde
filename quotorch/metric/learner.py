"""The scikit-learn transformer."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from quotorch._torch.default_device import cpu_by_default
from quotorch._torch.precision import no_autocast
from quotorch._util.checks import check_count
from quotorch._util.imports import publish
from quotorch._util.labels import in_numeric_order
from quotorch._util.magnitudes import Range, check_magnitudes, range_of
from quotorch._util.old_formats import with_added_attributes
from quotorch._util.progress import Bar
from quotorch.evaluation._gain import gain_interval
from quotorch.evaluation._relevance import checked_pairs
from quotorch.evaluation._retrieval import baseline
from quotorch.metric.inputs import FEATURE_CHECKS, as_array, finite_tensor, group_numbers
from quotorch.metric.pair_selection import PairSearch
from quotorch.metric.pairs import Pairs
from quotorch.metric.projection import Projection, ProjectionLayer, Recipe
from quotorch.metric.report import report_of
from quotorch.metric.selection import USUAL_ITERATIONS, Search
from quotorch.metric.sentences import append_projection
from quotorch.metric.splits import Split, groups_of

_USUAL_WIDTH = 64
_JUDGED_SHARE = 0.2


@with_added_attributes
class MetricLearner(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learns a linear map under which search finds what belongs together. There is nothing to tune.

    `fit` learns from classes, and `fit_pairs` from queries with their matching documents. Both choose their
    settings by cross-validation, judge them on held-out data, and at last fit the map to all the data.

    Args:
        n_components: The width of the embeddings. By default `fit` takes 64, or the features' width if less,
            and `fit_pairs` searches it.
        unseen_classes: Set this if you will search among other classes than those of the training data.
            Whole classes are then held out, and not some samples of each.
        normalize: Whether the embeddings are scaled to length one, so that they suit a cosine index too.
            With `"auto"`, the held-out scores decide.
        max_iterations: The most steps of the solver in `fit`. With 0, the map is the closed-form start.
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
        held_out_: `"samples"`, `"classes"` or `"queries"`, or None if there was too little data for that.
        scores_: The scores of the held-out data, under `"before"` and `"after"`: `recall_at_1` and
            `map_at_r` or, from pairs, `ndcg`, `mrr` and `recall` at 10. Before is the better of the features'
            Euclidean and cosine distances. None if nothing was held out.
        gain_: The 95 % interval of the gain in MAP@R or in nDCG, as (low, high), or None.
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

    def fit(self, X: Any, y: Any, *, groups: Any = None) -> "MetricLearner":
        """Learn the map from classes.

        Holding out takes two classes of four samples, or four classes of two. If most classes have fewer than
        four, whole classes are held out. With less data the map is the closed form, and there is no verdict.
        A row's near copies are its nearest classmates, where the next is at least twice as far. Up to 2,000
        rows are searched again as a whole after the verdict, so `random_state` doesn't change their map.
        A column that is constant but for rounding is ignored. Features wider than 1,024 are first reduced to
        that many principal directions, or to twice `n_components` if that is more.

        Args:
            X: The features, a row a sample, as a NumPy array, a torch tensor or a data frame.
            y: The class of each row, as integers or strings.
            groups: What each row came from, such as its speaker or its patient, if new data will come from
                others. A group is held out as a whole, and a query never finds its own. Near copies of a row
                are found without this.

        Returns:
            The learner itself.
        """
        with self._fitting() as device:
            search = self._search(X, y, groups, device)
            rows = torch.arange(len(search.codes))
            judged = search.split(rows, _JUDGED_SHARE)
            if self.unseen_classes and judged is not None and not judged.by_classes:
                message = "holding out whole classes takes four classes, so samples are held out instead"
                warnings.warn(message, stacklevel=2)
            recipe, trials = search.choose(rows if judged is None else judged.fitted)
            self._judge(search, judged, recipe)
            projection, recipe, trials = search.fit_all(recipe, trials)
            self._keep(projection, recipe, [trial.as_dict() for trial in trials], search.x)
        return self

    def fit_pairs(self, queries: Any, documents: Any, pairs: Any = None) -> "MetricLearner":
        """Learn the map from queries and the documents that match them. `transform` then embeds both.

        If no map beats the features, and `n_components` asks for no smaller width, they stay as they are,
        or are scaled to length one if that searches better. Equal rows count as one query or document. A
        verdict takes ten sets of pairs that share no query or document, or else ten distinct queries.

        Args:
            queries: The queries' features, in any form that `fit` takes.
            documents: Those of the whole corpus, with the documents that match no query.
            pairs: The row of a query and the row of a matching document for each pair, of shape (m, 2). A row
                may be in many pairs. By default, row i matches row i.

        Returns:
            The learner itself.
        """
        with self._fitting() as device, Bar(desc="choosing", unit="trial", disable=not self.progress) as bar:
            known = finite_tensor(validate_data(self, as_array(documents), **FEATURE_CHECKS), "documents")
            asked = finite_tensor(check_array(as_array(queries), **FEATURE_CHECKS), "queries")
            rows = checked_pairs(pairs, asked.shape, known.shape)
            validate_data(self, as_array(queries), reset=False, skip_check_array=True)  # the columns' names
            for x in (known, asked):
                self._check_magnitudes(x, None)
            matches = Pairs(asked.to(device, known.dtype), known.to(device), rows, self._seed())
            search = PairSearch(matches, self._given_width(), self._given_normalize(), bar)
            recipe, verdict = search.run()
            self._set_verdict(None)
            if verdict is not None:
                before, after = (
                    dict(zip(("ndcg", "mrr", "recall"), one.mean(0).tolist(), strict=True))
                    for one in (verdict.before, verdict.after)
                )
                gain = gain_interval(
                    (verdict.after - verdict.before)[:, 0], verdict.groups, fixed_gallery=True
                )
                self._set_verdict("queries", {"before": before, "after": after}, gain)
            self._keep(matches.fit(recipe), recipe, search.trials(), known, asked)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Embed samples. The Euclidean distance between two embeddings is the learned metric.

        Args:
            X: Features with the columns that `fit` had.

        Returns:
            An (n, n_components) array, in float32 for float32 or narrower features, and else in float64.
        """
        check_is_fitted(self, "components_")
        x = finite_tensor(validate_data(self, as_array(X), reset=False, **FEATURE_CHECKS))
        with no_autocast(x.device), cpu_by_default():
            self._check_magnitudes(x, self._feature_range)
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
                so what it saves loads without quotorch. If the features had length one, it scales its own so.

        Returns:
            The same model. Its `encode` now gives what `transform` made of its embeddings, and its
                `similarity` follows the learned metric.
        """
        check_is_fitted(self, "components_")
        projection = self._projection()
        append_projection(
            model,
            projection.matrix,
            projection.mean,
            normalize=projection.normalize,
            unit_inputs=self._unit_inputs,
        )
        return model

    def report(self) -> str:
        """Say what was chosen, and whether it helped.

        Returns:
            A few lines of text.
        """
        check_is_fitted(self, "components_")
        narrowed = len(self.components_) < len(self.mean_)
        narrowed &= (
            self.n_components is not None or "n_components" not in self.settings_
        )  # or it was searched
        return report_of(self.settings_, self.held_out_, self.scores_, self.gain_, narrowed=narrowed)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @contextlib.contextmanager
    def _fitting(self) -> Iterator[torch.device]:
        """Check the options, and give the device to compute on. Row numbers and classes stay on the CPU."""
        check_count("max_iterations", self.max_iterations, least=0)
        if self.normalize not in (True, False, "auto"):
            raise ValueError(f"normalize is {self.normalize!r}: give True, False or 'auto'")
        if self.unseen_classes not in (True, False):
            raise ValueError(f"unseen_classes is {self.unseen_classes!r}: give True or False")
        try:
            device = torch.zeros(1, device=self.device).device
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"the device {self.device} is not available here: try device='cpu'") from error
        device = torch.device("cpu") if device.type == "mps" else device  # Apple's GPUs lack float64
        with torch.inference_mode(False), no_autocast(device), cpu_by_default():
            yield device

    def _search(self, X: Any, y: Any, groups: Any, device: torch.device) -> Search:
        X, y = validate_data(self, as_array(X), as_array(y), **FEATURE_CHECKS)
        x = finite_tensor(X)
        self._check_magnitudes(x, None)
        check_classification_targets(y := np.array(y.tolist()) if y.dtype == object else y)
        classes, places = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(
                f"y has only one class, {classes.tolist()[0]!r}: a metric is learned from two or more"
            )
        if len(classes) == len(y):
            raise ValueError(
                "every class in y has one sample: a metric is learned from samples that share a class"
            )
        codes = in_numeric_order(classes.tolist(), torch.from_numpy(places).long())
        return Search(
            x.to(device),
            codes,
            groups_of(x, codes, None if groups is None else group_numbers(groups, len(x))),
            width=self._given_width() or min(_USUAL_WIDTH, x.shape[1]),
            unseen_classes=bool(self.unseen_classes),
            normalize=self._given_normalize(),
            iterations=int(self.max_iterations),
            seed=self._seed(),
            progress=bool(self.progress),
        )

    def _given_width(self) -> int | None:
        if self.n_components is None:
            return None
        check_count("n_components", self.n_components)
        if self.n_components > self.n_features_in_:
            raise ValueError(
                f"n_components is {self.n_components}, but X has only {self.n_features_in_} feature(s): "
                "lower it"
            )
        return int(self.n_components)

    def _given_normalize(self) -> bool | None:
        return None if self.normalize == "auto" else bool(self.normalize)

    def _seed(self) -> int:
        seed = self.random_state
        return int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31 - 1))

    def _check_magnitudes(self, x: Tensor, trained_on: Range | None) -> None:
        if not self.keep_extremes:
            check_magnitudes(x, trained_on=trained_on, names=list(getattr(self, "feature_names_in_", ())))

    def _judge(self, search: Search, judged: Split | None, recipe: Recipe) -> None:
        if judged is None:
            self._set_verdict(None)
            return
        x, rows = search.x[judged.scored], judged.scored
        before = baseline(lambda scale: search.score(scale(x), rows))[1]
        after = search.score(search.fit(judged.fitted, recipe, "fitting")(x), rows)
        scores = {
            name: {"recall_at_1": scores.recall[1], "map_at_r": scores.map_at_r}
            for name, scores in (("before", before.averaged([1])), ("after", after.averaged([1])))
        }
        gains = after.average_precision - before.average_precision
        gain = gain_interval(gains, search.units(judged, after), new_classes=judged.by_classes)
        self._set_verdict("classes" if judged.by_classes else "samples", scores, gain)

    def _set_verdict(
        self,
        held_out: str | None,
        scores: dict[str, dict[str, float]] | None = None,
        gain: tuple[float, float] | None = None,
    ) -> None:
        self.held_out_, self.scores_, self.gain_ = held_out, scores, gain
        self.helped_ = gain is not None and gain[0] > 0

    def _keep(self, projection: Projection, recipe: Any, trials: list[dict[str, Any]], *data: Tensor) -> None:
        self.settings_, self.trials_ = dataclasses.asdict(recipe), trials
        self.mean_, self.components_ = projection.mean.cpu().numpy(), projection.matrix.cpu().numpy()
        self._feature_range = range_of(torch.stack([end for x in data for end in (x.amin(0), x.amax(0))]))
        self._unit_inputs = all(bool(((x.norm(dim=1) - 1).abs() < 0.01).all()) for x in data)
        self._n_features_out = len(self.components_)  # from which scikit-learn names the columns

    def _projection(self) -> Projection:
        return Projection(
            torch.tensor(self.mean_), torch.tensor(self.components_), self.settings_["normalize"]
        )


publish("quotorch", MetricLearner)
