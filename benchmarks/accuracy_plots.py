"""The plots of docs/accuracy.md. Each row is estimated with its source left out of the fit."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from cdmpp.profiler.whole_models.fit import RuntimeFit


def draw(fit: RuntimeFit, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, figure in (("estimates", _against_measured(fit)), ("errors", _by_device(fit))):
        figure.savefig(folder / f"{name}.png", dpi=100, metadata={"Software": None})


def _against_measured(fit: RuntimeFit) -> Figure:
    figure = Figure((6.4, 5.6), layout="constrained")
    axes, measured, ours = figure.subplots(), fit.measured / 1e3, fit.left_out_us("source") / 1e3
    ends = np.array([measured.min() / 1.5, measured.max() * 1.5])
    low, high = fit.intervals()["whole-model"]
    axes.fill_between(ends, ends * low, ends * high, color="0.88", label="80% interval")
    for source, marker in zip(sorted(set(fit.groups["source"]), key=str.lower), "osD^v<>PX*ph" * 9, strict=False):
        rows = fit.groups["source"] == source
        axes.scatter(ours[rows], measured[rows], 10, marker=marker, linewidths=0, label=source)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel="Estimated (ms)", ylabel="Measured (ms)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.legend(markerscale=2, frameon=False)
    return figure


def _by_device(fit: RuntimeFit) -> Figure:
    figure = Figure((6.4, 4.2), layout="constrained")
    axes, devices = figure.subplots(), np.array([x.time.device.name for x in fit.samples])
    ratios, names = fit.left_out_us("source") / fit.measured, sorted(set(devices), reverse=True)
    labels = [f"{name} ({(devices == name).sum()})" for name in names]
    parts = [ratios[devices == name] for name in names]
    axes.boxplot(parts, orientation="horizontal", whis=(10, 90), tick_labels=labels, flierprops={"markersize": 2})
    axes.axvline(1, color="0.5", linewidth=0.8)
    axes.set(xscale="log", xlabel="Estimated over measured. Whiskers hold 80% of the rows.")
    axes.set_xticks([0.5, 0.75, 1, 1.5, 2], ["0.5", "0.75", "1", "1.5", "2"])
    axes.xaxis.set_minor_locator(NullLocator())
    return figure
