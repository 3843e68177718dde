"""`MetricLearner.fit_pairs`."""

import pickle

import numpy as np
import pytest
import scipy.linalg
import torch

import quotorch as qt
from quotorch.metric import pairs as pairs_module
from quotorch.metric.pairs import PairRecipe, Pairs
from tests.helpers import close


def matches(seed, count=300, quiet=0.25, loud=2.0):
    """Two queries for each of the first documents. They agree with it in 6 columns of 16."""
    random, found = np.random.default_rng(seed), np.arange(count) // 2
    documents = random.normal(size=(400, 16))
    queries = documents[found] + random.normal(size=(count, 16)) * np.repeat([quiet, loud], [6, 10])
    return queries, documents, np.column_stack([np.arange(count), found])


@pytest.fixture(scope="module")
def fitted():
    return qt.MetricLearner().fit_pairs(*matches(0))


def test_the_verdict_foretells_the_gain_of_new_queries(fitted):
    queries, documents, pairs = matches(1, 800)
    before = qt.evaluation.ranking(queries, documents, pairs).ndcg
    after = qt.evaluation.ranking(fitted.transform(queries), fitted.transform(documents), pairs).ndcg
    assert after > 0.9 > 0.5 > before
    assert fitted.gain_[0] - 0.03 < after - before < fitted.gain_[1] + 0.03
    assert fitted.scores_["after"]["ndcg"] == pytest.approx(after, abs=0.04)
    assert fitted.report().startswith("It helped. On held-out queries, nDCG@10 went")
    close(fitted.to_torch()(torch.tensor(queries).float()), fitted.transform(queries), 1e-4)
    close(pickle.loads(pickle.dumps(fitted)).transform(queries), fitted.transform(queries))


def test_where_nothing_gains_the_features_stay_unless_a_smaller_width_is_given(device):
    queries, documents, pairs = matches(0, quiet=0.8, loud=0.8)
    learner = qt.MetricLearner(device=device).fit_pairs(queries, documents, pairs)
    unchanged = queries / (
        np.linalg.norm(queries, axis=1, keepdims=True) if learner.settings_["normalize"] else 1
    )
    close(learner.transform(queries), unchanged, 1e-12)
    assert (learner.helped_, learner.gain_) == (False, (0, 0))
    assert "returned as they are" in learner.report()
    narrow = qt.MetricLearner(4, device=device).fit_pairs(queries, documents, pairs)
    assert (narrow.transform(queries).shape[1], narrow.gain_[1] < 0) == (4, True)
    assert "Try a larger n_components" in narrow.report()


def test_the_verdict_searches_the_whole_corpus(fitted, monkeypatch):
    monkeypatch.setattr(pairs_module, "_MOST_DOCUMENTS", 60)
    learner = qt.MetricLearner().fit_pairs(*matches(0))
    assert learner.scores_["before"] == pytest.approx(fitted.scores_["before"], abs=0.02)
    assert learner.trials_[0]["ndcg"] > fitted.trials_[0]["ndcg"] + 0.1


def test_a_passage_that_is_listed_with_each_question_is_one_document(fitted):
    queries, documents, pairs = matches(0)
    listed = np.vstack([documents[pairs[:, 1]], documents[150:]])
    for rounding in (0, 1e-6):
        learner = qt.MetricLearner().fit_pairs(queries, listed + rounding * np.random.randn(*listed.shape))
        assert learner.scores_ == fitted.scores_


def test_an_faq_is_judged_on_new_questions_about_its_answers():
    queries, documents, pairs = map(torch.tensor, matches(0))
    folds = Pairs(queries, documents, pairs // torch.tensor([1, 10]), 0).folds
    assert all(len(one.unique()) > 2 for one in folds.view(15, 20))


def test_a_record_does_not_find_itself_in_its_own_table():
    records = np.random.default_rng(0).normal(size=(100, 16))
    table, pairs = np.vstack([records, records + 0.01]), np.arange(200).reshape(2, 100).T
    assert qt.evaluation.ranking(table, table, pairs.astype(object), k=1).ndcg == 1
    assert qt.MetricLearner().fit_pairs(table, table, pairs).scores_["before"]["ndcg"] == 1


def test_queries_that_share_a_document_are_held_out_together_unless_that_joins_most():
    queries, documents, pairs = map(torch.tensor, matches(0))
    folds = Pairs(queries, documents, pairs, 0).folds
    assert (torch.equal(folds[::2], folds[1::2]), folds.bincount().tolist()) == (True, [60] * 5)
    joined = Pairs(
        queries, documents, torch.cat([pairs, pairs * torch.tensor([1, 0]) + torch.tensor([0, 399])]), 0
    )
    assert torch.equal(joined.folds[::2], joined.folds[1::2])  # each query's two pairs
    assert joined.folds.bincount().min() > 100


def test_the_map_solves_the_generalized_eigenproblem():
    queries, documents, pairs = matches(0)
    differences = queries - documents[pairs[:, 1]]
    moment = differences.T @ differences / 300
    shrunk = 0.7 * moment + 0.3 * np.trace(moment) / 16 * np.eye(16)
    spreads, directions = scipy.linalg.eigh(np.cov(documents.T, bias=True), shrunk, subset_by_index=[12, 15])
    fit = Pairs(*map(torch.tensor, (queries, documents, pairs)), 0).fit(PairRecipe(4, True, 0.3, center=True))
    close(fit.matrix.T @ fit.matrix, directions @ directions.T / spreads.sum(), 1e-5)


def test_too_few_pairs_or_equal_ones_leave_the_features():
    queries, documents, _ = matches(0)
    for asked, known in [(queries[:4], documents), (documents[:50], documents), (np.ones((30, 3)),) * 2]:
        learner = qt.MetricLearner().fit_pairs(asked, known)
        close(learner.transform(asked), asked, 1e-12)
        assert "as they are" in learner.report()
    with pytest.raises(ValueError, match="queries are 5 wide"):
        qt.MetricLearner().fit_pairs(queries[:, :5], documents)
