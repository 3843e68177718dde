"""`MetricLearner` as users meet it."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import quotorch as qt
from quotorch.metric import selection
from tests.helpers import close


def quiet_signal(classes=12, count=20, seed=0, noise_columns=16):
    """Classes differ in 4 quiet directions, among loud ones that say nothing. All are mixed by a rotation."""
    random, y = np.random.default_rng(seed), np.arange(classes).repeat(count)
    centers = np.random.default_rng(99).normal(size=(classes, 4))
    X = np.hstack(
        [centers[y] + 0.2 * random.normal(size=(len(y), 4)), 2 * random.normal(size=(len(y), noise_columns))]
    )
    return X @ np.linalg.qr(np.random.default_rng(98).normal(size=(X.shape[1],) * 2))[0], y


def quick(n_components=4, **options):
    return qt.MetricLearner(n_components, **{"max_iterations": 2} | options)


def map_at_r(X, y):
    return qt.evaluation.retrieval(X, y).map_at_r


@pytest.fixture(scope="module")
def fitted():
    return qt.MetricLearner(4).fit(*quiet_signal())


@pytest.mark.slow
def test_it_is_a_scikit_learn_estimator():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = check_estimator(qt.MetricLearner(max_iterations=0))
    assert sum(result["status"] == "passed" for result in results) > 40


def test_its_held_out_scores_foretell_those_of_new_samples(fitted):
    X, y = quiet_signal(seed=1)
    before, after = map_at_r(X, y), map_at_r(fitted.transform(X), y)
    assert after > 0.8 > 0.2 > before
    assert fitted.scores_["after"]["map_at_r"] == pytest.approx(after, abs=0.1)
    assert fitted.gain_[0] < after - before < fitted.gain_[1]
    assert (fitted.helped_, fitted.held_out_) == (True, "samples")
    assert fitted.report().startswith("It helped. On held-out samples")
    assert any(trial.items() >= fitted.settings_.items() for trial in fitted.trials_)


@pytest.mark.parametrize("normalize", [True, False])
def test_the_matrix_the_layer_and_a_pickle_all_give_the_transform(normalize):
    X, y = quiet_signal()
    learner = quick(normalize=normalize, max_iterations=0).fit(X, y)
    expected = (X - learner.mean_) @ learner.components_.T
    expected /= np.linalg.norm(expected, axis=1, keepdims=True) if normalize else 1
    close(learner.transform(X), expected)
    close(learner.to_torch()(torch.tensor(X).float()), expected)
    close(pickle.loads(pickle.dumps(learner)).transform(X), expected)


def test_tensors_and_data_frames_give_what_arrays_do_and_no_global_state_moves(device):
    X, y = quiet_signal()
    X, state = X.astype(np.float32), (torch.get_rng_state(), np.random.get_state()[1].copy())
    expected = quick(device=device).fit_transform(X, y)
    with torch.inference_mode(), torch.autocast(device.type):
        from_tensors = quick(device=device).fit_transform(torch.tensor(X, device=device), torch.tensor(y))
    close(from_tensors, expected, 1e-3)
    frame = pd.DataFrame(X, index=np.arange(len(X))[::-1]).add_prefix("f")
    learner = quick(device=device).set_output(transform="pandas")
    result = learner.fit_transform(frame, pd.Series([f"{label:02}" for label in y], dtype="category"))
    assert (list(result.columns[:1]), list(result.index)) == (["metriclearner0"], list(frame.index))
    close(result.to_numpy(copy=True), expected, 1e-3)
    assert torch.equal(torch.get_rng_state(), state[0])
    assert (np.random.get_state()[1] == state[1]).all()


def test_it_works_in_a_grid_search_on_columns_of_unlike_units():
    pipeline = make_pipeline(quick(max_iterations=0), KNeighborsClassifier(1))
    search = GridSearchCV(pipeline, {"metriclearner__n_components": [1, 3]}, cv=2).fit(
        *load_wine(return_X_y=True)
    )
    assert search.best_params_ == {"metriclearner__n_components": 3}
    assert search.best_score_ > 0.9  # the raw columns give about 0.7


def test_whole_classes_are_held_out_on_request():
    X, y = quiet_signal(classes=60, count=6)
    learner = quick(unseen_classes=True).fit(X[y < 40], y[y < 40])
    assert (learner.held_out_, learner.helped_) == ("classes", True)
    assert map_at_r(learner.transform(X[y >= 40]), y[y >= 40]) > 0.7
    with pytest.warns(UserWarning, match="takes four classes"):
        assert quick(unseen_classes=True, max_iterations=0).fit(X[y < 3], y[y < 3]).held_out_ == "samples"


def test_classes_along_a_line_are_not_scaled_to_length_one():
    y = np.arange(5).repeat(20)
    X = np.random.default_rng(0).normal(size=(100, 3)) * [0.1, 3, 3] + y[:, None] * [1, 0, 0]
    assert map_at_r(quick(1).fit_transform(X, y), y) > 0.95


AWKWARD = {
    "constant and repeated columns": lambda X, y: (np.hstack([X, X, np.full((len(X), 3), 0.1)]), y, 4),
    "a class of one": lambda X, y: (X, np.where(np.arange(len(y)) == 0, 77, y), 4),
    "two classes": lambda X, y: (X[y < 2], y[y < 2], 4),
    "wider than the classes are many": lambda X, y: (X[y < 3], y[y < 3], 12),
    "more columns than rows": lambda X, y: (np.tile(X[y < 4], 60), y[y < 4], 4),
    "wider than the rows are many": lambda X, y: (np.tile(X[y < 3], 5), y[y < 3], 70),
    "far from the origin": lambda X, y: (X + 1e9, y, 4),
    "large integers": lambda X, y: ((100 * X).astype(np.int64) + 10**12, y.astype(object), 4),
    "tiny": lambda X, y: ((X * 1e-25).astype(np.float32), y, 4),
    "huge": lambda X, y: ((X * 1e25).astype(np.float32), y, 4),
    "each row twice": lambda X, y: (X.repeat(2, 0), y.repeat(2), 4),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_data_is_learned(case):
    X, y, width = AWKWARD[case](*quiet_signal())
    embeddings = quick(width).fit_transform(X, y)
    assert embeddings.shape == (len(X), width)
    assert map_at_r(embeddings, y) > 0.8


@pytest.mark.slow
def test_ten_thousand_classes_of_two():
    X, y = quiet_signal(classes=10_000, count=2, noise_columns=4)
    learner = quick(max_iterations=0).fit(X, y)
    assert (learner.held_out_, learner.helped_) == ("classes", True)


def test_too_little_data_to_judge_or_none_to_learn_from_gives_a_finite_map():
    for X in (np.eye(4), np.ones((4, 4))):
        learner = quick(2).fit(X, [0, 0, 1, 1])
        assert np.isfinite(learner.transform(X)).all()
        assert (learner.scores_, learner.helped_) == (None, False)
        assert "too little data" in learner.report()
    assert not quick(2).fit(np.ones((40, 4)), np.arange(40) % 2).helped_


@pytest.mark.slow
@pytest.mark.parametrize("unseen", [False, True])
def test_noise_does_not_help(unseen):
    helped = 0
    for random in map(np.random.default_rng, range(12)):
        learner = quick(unseen_classes=unseen, max_iterations=0)
        helped += learner.fit(random.normal(size=(300, 16)), random.integers(30, size=300)).helped_
    assert helped <= 1
    assert "Try a larger n_components" in learner.report()


@pytest.mark.parametrize("noise", [0, 0.1])
def test_copies_of_noise_do_not_help(noise):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(100, 60)).repeat(6, 0), (np.arange(100) % 4).repeat(6)
    learner = quick(max_iterations=0).fit(X + noise * random.normal(size=X.shape), y)
    assert (learner.helped_, learner.scores_["after"]["recall_at_1"] < 0.7) == (False, True)


def spoken(seed):
    """Each of 30 speakers says each of 5 words in a way of their own, 10 times."""
    random, rows = np.random.default_rng(seed), np.arange(1500)
    words, speakers = rows // 10 % 5, rows // 50
    meanings, ways = 0.6 * np.random.default_rng(99).normal(size=(5, 12)), random.normal(size=(150, 12))
    return meanings[words] + ways[rows // 10] + 0.6 * random.normal(size=(1500, 12)), words, speakers


def test_with_groups_the_scores_foretell_those_of_new_speakers():
    (X, y, speakers), (new, _, _) = spoken(0), spoken(1)
    without, learner = (
        quick(12, max_iterations=0).fit(X, y, groups=one) for one in (None, speakers.astype(str))
    )
    distances = cdist(*[learner.transform(new)] * 2) + 1e9 * (speakers[:, None] == speakers)
    expected = np.mean(y[distances.argmin(1)] == y)
    assert learner.scores_["after"]["recall_at_1"] == pytest.approx(expected, abs=0.15)
    assert without.scores_["after"]["recall_at_1"] > expected + 0.2
    assert quick(max_iterations=0).fit(X, y, groups=speakers % 2).scores_ is None
    for groups, message in [
        (speakers[1:], "groups has shape"),
        ([None, *speakers[1:]], "row 0 has no group"),
    ]:
        with pytest.raises(ValueError, match=message):
            quick().fit(X, y, groups=groups)


def test_the_map_of_small_data_does_not_depend_on_what_was_held_out():
    first, second = (quick(random_state=seed).fit(*quiet_signal(count=5)) for seed in (1, 2))
    assert first.scores_ != second.scores_
    close(first.components_, second.components_, 1e-6)


def test_large_data_tries_the_solver_again_on_more_rows(monkeypatch):
    monkeypatch.setattr(selection, "_FIRST_ROWS", 500)
    monkeypatch.setattr(selection, "_ROWS_OF_ALL_FOLDS", 1)
    random, y = np.random.default_rng(0), np.arange(3200) % 2
    X = random.normal(size=(3200, 4))
    X[:, 0] = 0.2 * X[:, 0] + 2 * y * random.choice([-1, 1], 3200)  # the classes share their mean
    learner = quick(3, normalize=False, max_iterations=8).fit(X, y)
    first = learner.trials_[0]["rows"]
    again = [trial for trial in learner.trials_ if trial["rows"] > first]
    assert again[0]["rows"] == pytest.approx(2560, abs=5)
    assert {trial["pull"] for trial in again} == {0.03, 0.1, 1}
    assert any(trial.items() >= learner.settings_.items() for trial in again)
    assert learner.scores_["after"]["map_at_r"] > learner.scores_["before"]["map_at_r"] + 0.05


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("total", [1, 100, 0])
def test_a_column_that_is_constant_but_for_rounding_is_ignored(dtype, total):
    X, y = load_wine(return_X_y=True)
    sums = (X.astype(dtype) / X.astype(dtype).sum(1, keepdims=True)).sum(1)
    column = total * sums if total else sums - 1
    assert column.std() > 0
    learner = quick(max_iterations=0).fit(np.column_stack([X, column, 1e-9 * y + 1e-10 * X[:, 0]]), y)
    assert not learner.components_[:, -2].any()
    assert learner.components_[:, -1].any()  # small units are no rounding


@pytest.mark.slow
@pytest.mark.parametrize("truncated", [None, 5])
def test_a_model_scales_its_features_to_length_one_if_the_learners_were(truncated):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import BoW, Dense

    texts = [f"{topic} {word} {word}" for topic in "ab" for word in "cdefgh"]
    model = SentenceTransformer(
        modules=[BoW(list("abcdefgh")), Dense(8, 8)], device="cpu", truncate_dim=truncated
    )
    X = model.encode(texts, normalize_embeddings=True)
    learner = quick(2, max_iterations=0).fit(X, [text[0] for text in texts])
    close(learner.append_to(model).encode(texts), learner.transform(X), 1e-4)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({}, lambda X, y: (X, 0 * y), "only one class, 0"),
        ({}, lambda X, y: (X[::20], y[::20]), "every class in y has one sample"),
        ({}, lambda X, y: (np.where(X[7, 3] == X, np.inf, X), y), "first in row 7, column 3"),
        ({}, lambda X, y: (X, y + 0.5), "continuous"),
        ({"n_components": 21}, None, "only 20 feature"),
        ({"n_components": 0}, None, "n_components is 0"),
        ({"normalize": "yes"}, None, "normalize is 'yes'"),
        ({"device": "cuda:99"}, None, "not available"),
    ],
)
def test_a_mistake_is_named(options, change, message):
    data = quiet_signal()
    with pytest.raises(ValueError, match=message):
        qt.MetricLearner(**options).fit(*(change(*data) if change else data))


def test_progress_is_shown_only_on_request(capsys):
    for progress in (False, True):
        quick(max_iterations=0, progress=progress).fit(*quiet_signal())
        assert ("choosing" in capsys.readouterr().err) == progress
