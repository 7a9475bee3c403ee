"""Draw predicted against measured latency."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from cdmpp.errors import Error
from cdmpp.files.text import plain
from cdmpp.files.writing import replacing

_MOST_COLOURS = 10


def check_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise Error(f"--plot: cannot tell an image format from '{path.name}'. End the name in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise Error(f"--plot: there is no folder {path.parent}.")


def draw(measured_us: ArrayLike, predicted_us: ArrayLike, labels: Sequence[ArrayLike], title: str, path: Path) -> None:
    """A colour for each of the first labels, or of the second where the first are too many to tell apart."""
    # commands/kinds.py knows an earlier plot by its size.
    figure = Figure(figsize=(7, 7), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="Measured (µs)", ylabel="Predicted (µs)", aspect=1)
    measured, predicted, first, second = map(np.asarray, (measured_us, predicted_us, *labels))
    groups = first if len(set(first)) <= _MOST_COLOURS else second
    names, counts = np.unique(groups, return_counts=True)
    names, faint = names[np.argsort(-counts)], float(np.clip(2000 / len(groups), 0.15, 0.8))
    clouds = [
        axes.scatter(measured[rows], predicted[rows], 9, alpha=faint, linewidths=0, rasterized=True)
        for rows in (groups == name for name in names)
    ]
    times = np.concatenate([measured, predicted])
    ends = np.array([times.min() / 1.5, times.max() * 1.5])
    axes.plot(ends, ends, color="black", linewidth=0.6)
    band = axes.fill_between(ends, 0.8 * ends, 1.2 * ends, color="grey", alpha=0.25, linewidth=0)
    axes.set(xlim=ends, ylim=ends)
    legend = axes.legend([*clouds, band], [*map(_literal, names), "within 20%"], loc="upper left", markerscale=2)
    for handle in filter(None, legend.legend_handles[:-1]):
        handle.set_alpha(1)
    axes.set_title(_literal(title), wrap=True)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)


def _literal(text: str) -> str:
    """Matplotlib would typeset what stands between dollar signs."""
    return plain(text).replace("$", r"\$")
