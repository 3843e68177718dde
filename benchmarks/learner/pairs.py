"""`python -m benchmarks.learner.pairs DATA`: `fit_pairs` against its peers, on one thread."""

import csv
import itertools
import time
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import threadpoolctl
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import ndcg_score
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import normalize as unit_length
from torch.nn.functional import cross_entropy, normalize

import quotorch as qt

SETS, SEEDS = ("amazon-google", "covid-qa"), range(3)
_RATES, _TEMPERATURES, _STEPS, _STEPS_BETWEEN_SCORES = (3e-4, 1e-3, 3e-3), (0.02, 0.05), 40, 4


@dataclass(frozen=True)
class Problem:
    queries: np.ndarray
    documents: np.ndarray
    pairs: np.ndarray
    query_texts: list[str]
    document_texts: list[str]

    @classmethod
    def read(cls, folder):
        def texts(name):
            with (folder / name).open(encoding="utf-8", newline="") as file:
                return [row["text"] for row in csv.DictReader(file)]

        with np.load(folder / "features.npz") as arrays:
            features = (arrays[name].astype(np.float32) for name in ("queries", "documents"))
            return cls(*features, arrays["pairs"].astype(int), texts("queries.csv"), texts("corpus.csv"))

    def ndcg(self, queries, documents, pairs):
        """In %, at 10, by scikit-learn."""
        asked, places = np.unique(pairs[:, 0], return_inverse=True)
        relevant = np.zeros((len(asked), len(self.documents)))
        relevant[places, pairs[:, 1]] = 1
        return 100 * ndcg_score(relevant, -euclidean_distances(queries[asked], documents), k=10)


def divided(pairs, share, seed, column=0):
    """The pairs of this share of the queries, or of the documents for column 1, and the other pairs."""
    rows = np.random.default_rng(seed).permutation(np.unique(pairs[:, column]))
    first = np.isin(pairs[:, column], rows[: round(share * len(rows))])
    return pairs[first], pairs[~first]


def raw(problem, _):
    return problem.queries, problem.documents


def tf_idf(problem, _):
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
    documents = vectorizer.fit_transform(problem.document_texts)
    return vectorizer.transform(problem.query_texts), documents


def closed_form(problem, pairs):
    """Centre, whiten by the differences with a shrinkage of 0.3, and scale to length one."""
    differences = problem.queries[pairs[:, 0]].astype(float) - problem.documents[pairs[:, 1]]
    variances, axes = np.linalg.eigh(differences.T @ differences)
    whitening, mean = axes / np.sqrt(0.7 * variances + 0.3 * variances.mean()), problem.documents.mean(0)
    return tuple(unit_length((one - mean) @ whitening) for one in (problem.queries, problem.documents))


def _adapter_training(problem, pairs, rate, temperature):
    """A square layer from the identity, under a softmax over the corpus. It yields embeddings often."""
    queries, documents = map(torch.from_numpy, (problem.queries, problem.documents))
    weight, rows = torch.nn.Parameter(torch.eye(queries.shape[1])), torch.from_numpy(pairs)
    optimizer = torch.optim.Adam([weight], rate)
    for step in range(1, _STEPS + 1):
        optimizer.zero_grad()
        logits = normalize(queries[rows[:, 0]] @ weight) @ normalize(documents @ weight).T
        cross_entropy(logits / temperature, rows[:, 1]).backward()
        optimizer.step()
        if step % _STEPS_BETWEEN_SCORES == 0:
            yield tuple(normalize(one @ weight.detach()).numpy() for one in (queries, documents))


def adapter(problem, pairs):
    """The rate, the temperature and the number of steps are chosen on a fifth of the training queries."""
    (fitted, scored), scores = divided(pairs, 0.8, 0), {}
    for settings in itertools.product(_RATES, _TEMPERATURES):
        for count, embeddings in enumerate(_adapter_training(problem, fitted, *settings)):
            scores[(*settings, count)] = qt.evaluation.ranking(*embeddings, scored).ndcg
    *settings, count = max(scores, key=scores.get)
    return next(itertools.islice(_adapter_training(problem, pairs, *settings), count, None))


def learner(problem, pairs, width=None):
    fitted = qt.MetricLearner(width).fit_pairs(problem.queries, problem.documents, pairs)
    click.echo(fitted.report(), err=True)
    return fitted.transform(problem.queries), fitted.transform(problem.documents)


CONTENDERS = {
    "raw embeddings": raw,
    "character TF-IDF": tf_idf,
    "tuned linear adapter": adapter,
    "closed form": closed_form,
    "fit_pairs": learner,
    "fit_pairs at width 64": lambda problem, pairs: learner(problem, pairs, 64),
}


@click.command()
@click.argument("folder", metavar="DATA", type=click.Path(exists=True, path_type=Path))
@click.option("--only", type=click.Choice(list(CONTENDERS)), multiple=True, help="One contender, or more.")
@click.option(
    "--new-documents", is_flag=True, help="No test query shares its document with a training query."
)
@click.option("--share", default=0.6, show_default=True, help="Of the queries, to train on.")
def main(folder, only, new_documents, share):
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    print("| data | by | nDCG@10 | in each split | seconds |\n|---|---|--:|--:|--:|")
    for name in SETS:
        problem = Problem.read(folder / "pairs" / name)
        for contender in only or CONTENDERS:
            scores, seconds = [], []
            for seed in SEEDS:
                (train, test), started = (
                    divided(problem.pairs, share, seed, int(new_documents)),
                    time.process_time(),
                )
                embeddings = CONTENDERS[contender](problem, train)
                seconds.append(time.process_time() - started)
                scores.append(problem.ndcg(*embeddings, test))
            each = ", ".join(f"{score:.1f}" for score in scores)
            print(
                f"| {name} | {contender} | {np.mean(scores):.2f} | {each} | {np.mean(seconds):.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
