"""Each peer's time as a multiple of quotorch's."""

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

_PEERS = {
    "geoopt `Stiefel(canonical=False)`": "geoopt",
    "pogo-torch": "pogo-torch",
    "pytorch-metric": "pytorch-metric-learning",
}


def save_chart(measured, path):
    bars = [
        (work.replace("`", ""), peer, seconds / next(iter(times.values())))
        for work, times in measured
        for name, seconds in times.items()
        for start, peer in _PEERS.items()
        if name.startswith(start)
    ]
    figure = Figure(figsize=(8.5, 1.4 + 0.33 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for peer in _PEERS.values():
        rows = {row: ratio for row, (_, name, ratio) in enumerate(bars) if name == peer}
        drawn = axes.barh(list(rows), [ratio - 1 for ratio in rows.values()], left=1, label=peer)
        axes.bar_label(drawn, [f"{ratio:.1f}×" for ratio in rows.values()], padding=3)
    axes.set_yticks(range(len(bars)), [work for work, _, _ in bars])
    axes.set(xscale="log", xlabel="the peer's time, as a multiple of quotorch's")
    axes.set_xticks([1, 2, 5, 10, 20, 50])
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
