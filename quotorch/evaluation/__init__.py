"""Exact scores of an embedding under the Euclidean distance. All are fractions."""

from quotorch._util.imports import publish
from quotorch.evaluation._clustering import ClusteringScores, clustering
from quotorch.evaluation._few_shot import FewShotScores, few_shot
from quotorch.evaluation._relevance import RankingScores, ranking
from quotorch.evaluation._retrieval import RetrievalScores, knn_error, retrieval

__all__ = [
    "ClusteringScores",
    "FewShotScores",
    "RankingScores",
    "RetrievalScores",
    "clustering",
    "few_shot",
    "knn_error",
    "ranking",
    "retrieval",
]
publish(__name__)
