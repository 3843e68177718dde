"""How well k-means on the embeddings recovers the classes."""

from dataclasses import dataclass

from quotorch._torch.default_device import cpu_by_default
from quotorch._util.labels import Labels, encode_labels
from quotorch.evaluation._inputs import Embeddings, checked_embeddings, warn_of_one_class


@dataclass(frozen=True)
class ClusteringScores:
    """What `clustering` returns.

    Attributes:
        nmi: The mutual information of clusters and classes, divided by the mean of their entropies.
        f1: The F1 score of "same cluster" as a prediction of "same class", over all pairs.
    """

    nmi: float
    f1: float


def clustering(embeddings: Embeddings, labels: Labels, *, seed: int = 0) -> ClusteringScores:
    """Run k-means with as many clusters as there are classes, and score how well they match the classes.

    Args:
        embeddings: A tensor or array of shape (n, width).
        labels: An integer or a string for each embedding.
        seed: The seed of k-means.

    Returns:
        The normalized mutual information and the pairwise F1 score.
    """
    from sklearn.cluster import KMeans
    from sklearn.metrics import normalized_mutual_info_score, pair_confusion_matrix

    with cpu_by_default():
        warn_of_one_class(labels)
        classes, (codes,) = encode_labels(labels)
        x = checked_embeddings(embeddings, codes, "embeddings").cpu()
    # k-means picks its seeds by row number: sort the rows, so that their order doesn't matter.
    order = x.unique(dim=0, return_inverse=True)[1].argsort()
    restarts = 10 if len(x) * len(classes) <= 10**6 else 1
    clusters = KMeans(len(classes), n_init=restarts, random_state=seed).fit_predict(x[order].numpy())
    truth = codes[order].numpy()
    (_, joined), (split, kept) = pair_confusion_matrix(truth, clusters)
    return ClusteringScores(
        nmi=float(normalized_mutual_info_score(truth, clusters)),
        f1=float(2 * kept / (2 * kept + joined + split)) if joined + split else 1.0,
    )
