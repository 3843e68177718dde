"""A t-SNE panel for each embedding of a demo."""

from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.manifold import TSNE
from torch import Tensor

from quotorch._util.files import save_figure

_MOST_POINTS = 2000


def save_tsne(
    panels: dict[str, Tensor], labels: Tensor, classes: Sequence[str], path: Path, *, title: str
) -> None:
    figure = Figure(figsize=(10, 9.6), layout="constrained")
    # In random order, or the last class of a sorted test set would cover the others.
    shown = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:_MOST_POINTS]
    palette = colormaps["tab10" if len(classes) <= 10 else "tab20"]
    tsne = TSNE(perplexity=min(30, (len(shown) - 1) / 3), random_state=0, max_iter=500)
    for axes, (name, embeddings) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        points = embeddings[shown]
        places = (
            tsne.fit_transform(points.numpy()) if len(points.unique(dim=0)) > 2 else points[:, :2].numpy()
        )
        axes.scatter(*places.T, c=palette(labels[shown].numpy()), s=9, linewidths=0)
        axes.set(title=name, xticks=[], yticks=[])
    legend = figure.legend(
        [Line2D([], [], marker="o", linestyle="", color=palette(code)) for code in range(len(classes))],
        [name if len(name) <= 20 else f"{name[:19]}…" for name in classes],
        loc="outside lower center",
        ncols=10 if max(map(len, classes)) < 3 else 5,
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.suptitle(f"{title}: t-SNE of {len(shown):,} test images")
    save_figure(figure, path, dpi=110)
