"""A t-SNE panel for each embedding of a demo."""

from pathlib import Path

from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor

_MOST_POINTS = 2000


def save_tsne(panels: dict[str, Tensor], labels: Tensor, path: Path, *, title: str) -> None:
    figure = Figure(figsize=(10, 9.6), layout="constrained")
    shown = slice(None, None, -(-len(labels) // _MOST_POINTS))
    for axes, (name, embeddings) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        points = TSNE(random_state=0, max_iter=500).fit_transform(embeddings[shown].numpy())
        dots = axes.scatter(*points.T, c=labels[shown], cmap="tab10", vmin=-0.5, vmax=9.5, s=9, linewidths=0)
        axes.set(title=name, xticks=[], yticks=[])
    figure.legend(*dots.legend_elements(num=None), loc="outside lower center", ncols=10, frameon=False)
    figure.suptitle(f"{title}: t-SNE of {len(points):,} test images")
    figure.savefig(path, dpi=110)
