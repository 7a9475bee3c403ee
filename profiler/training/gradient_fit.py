"""Fit the weights of predictor/gradients.py. This needs no torch.

The label is a gradient's time over the same source's time for the forward convolution, so the source's habits cancel.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from cdmpp.errors import DataError
from cdmpp.predictor.gradients import FEATURES, GradientWeights, gradient_features, weighted_factors
from cdmpp.predictor.inputs import Selection, taken
from cdmpp.predictor.metrics import error_summary
from cdmpp.predictor.roofline import Column
from cdmpp.predictor.settings import Settings
from cdmpp.predictor.workload import Conv, ConvGradient, Shape, Workload
from cdmpp.profiler.sources import source_named
from cdmpp.profiler.store import Measurement, open_store
from cdmpp.profiler.training.dataset import NOT_CHOSEN
from cdmpp.profiler.training.identity import kernel_identity
from cdmpp.profiler.training.selection import grouped, select_gradients, usable
from cdmpp.profiler.training.splits import TRAINED_BELOW, VALIDATED_BELOW
from cdmpp.zoo.device import OTHER_VENDOR

_LEAST_PAIRS = 20  # of each direction
_OTHER_VENDORS_WEIGHT = 0.25  # of all their rows together, where those of the vendor itself have 1
_QUADRATIC_BELOW = 0.1  # the error of the logarithm. Beyond it the loss is linear, so outliers pull little.
_DECAY = 1e-4  # It keeps the weight of a feature that no row has at zero.
_FIRST_WEIGHT = 0.3
_SMALLEST_SUM = 1e-6  # It keeps the logarithm finite.


@dataclass(frozen=True)
class GradientPairs:
    """Gradients whose forward convolution was timed too."""

    rows: NDArray[np.object_]  # the gradient's Measurement
    features: Column
    factor: Column  # the measured one
    direction: NDArray[np.str_]
    vendor: NDArray[np.str_]
    chip: NDArray[np.str_]
    workload_draw: Column  # that of the forward convolution, so both fall on one side of a split
    weight: Column

    def take(self, rows: Selection) -> "GradientPairs":
        return replace(self, **taken(self, rows))

    def predicted(self, weights: GradientWeights) -> Column:
        factors = np.empty(len(self.rows))
        for vendor in np.unique(self.vendor):
            own = self.vendor == vendor
            factors[own] = weighted_factors(weights, vendor, self.direction[own].tolist(), self.features[own])
        return factors


def stored_convolutions(store: Path) -> list[Measurement]:
    """Forward and backward."""
    with open_store(store) as opened:
        return [row for row in opened.measurements("vendor") if isinstance(row.shape, Conv)]


def gradient_pairs(convolutions: Sequence[Measurement], settings: Settings, dropped: Counter[str]) -> GradientPairs:
    def setup(row: Measurement, shape: Shape) -> Hashable:
        return row.source, row.device.name, row.library, row.dtype, row.layout, row.operation, shape

    forward = grouped((x for x in convolutions if not isinstance(x.shape, ConvGradient)), lambda x: setup(x, x.shape))
    gradients = [row for row in convolutions if isinstance(row.shape, ConvGradient)]
    chosen = select_gradients(gradients, settings.rows, settings.seed)
    fit_rows, unfit = usable(chosen)
    twins = {row.id: forward.get(setup(row, _shape(row).forward), []) for row in fit_rows}
    fit_twins = {row.id for row in usable({x.id: x for own in twins.values() for x in own}.values())[0]}
    times = {key: [x.latency_us for x in own if x.id in fit_twins] for key, own in twins.items()}
    by_device = grouped((row for row in fit_rows if times[row.id]), lambda row: row.device)
    rows = [row for own in by_device.values() for row in own]
    unpaired = "its source has no usable time for the forward convolution"
    dropped += unfit + Counter({NOT_CHOSEN: len(gradients) - len(chosen), unpaired: len(fit_rows) - len(rows)})

    features = [gradient_features([Workload(x.shape, x.dtype) for x in own], d) for d, own in by_device.items()]
    groups = [(row.device.name, row.dtype, row.shape.kind) for row in rows]
    sizes = Counter(groups)
    return GradientPairs(
        rows=np.fromiter(rows, object),
        features=np.concatenate([np.empty((0, len(FEATURES))), *features]),
        factor=np.array([row.latency_us / median(times[row.id]) for row in rows]),
        direction=np.array([_shape(row).of for row in rows], str),
        vendor=np.array([row.device.vendor for row in rows], str),
        chip=np.array([row.device.target or row.device.name for row in rows], str),
        workload_draw=np.array([kernel_identity(row.shape, row.dtype).draw for row in rows]),
        weight=np.array([sizes[group] ** -0.5 for group in groups]),
    )


def _shape(row: Measurement) -> ConvGradient:
    return cast(ConvGradient, row.shape)


def fit_weights(pairs: GradientPairs, features: Sequence[str] = tuple(FEATURES)) -> GradientWeights:
    """Each vendor's libraries get their own. OTHER_VENDOR's serve every vendor that has no rows."""
    counts = Counter(pairs.direction.tolist())
    if min(counts[direction] for direction in ConvGradient.directions) < _LEAST_PAIRS:
        raise DataError(
            f"{counts['input']} input gradients and {counts['weight']} weight gradients are too few to train on:"
            f" it takes {_LEAST_PAIRS} of each, with the time of their forward convolution"
        )
    sides = {direction: pairs.take(pairs.direction == direction) for direction in ConvGradient.directions}
    return {
        vendor: {direction: _fit(own, vendor, features) for direction, own in sides.items()}
        for vendor in sorted({*pairs.vendor.tolist(), OTHER_VENDOR})
    }


def _fit(pairs: GradientPairs, vendor: str, names: Sequence[str]) -> dict[str, float]:
    shares = pairs.weight.copy()
    for name in np.unique(pairs.vendor):
        own = pairs.vendor == name
        shares[own] *= (1 if name == vendor else _OTHER_VENDORS_WEIGHT) / shares[own].sum()
    shares /= shares.sum()
    table, labels = pairs.features[:, [list(FEATURES).index(name) for name in names]], np.log(pairs.factor)

    def loss_and_slope(weights: Column) -> tuple[float, Column]:
        factors = table @ weights + _SMALLEST_SUM
        error = np.log(factors) - labels
        loss = np.hypot(error, _QUADRATIC_BELOW)
        slope = table.T @ (shares * error / loss / factors) + 2 * _DECAY * weights
        return float(shares @ loss + _DECAY * weights @ weights), slope

    start = np.where(table.any(axis=0), _FIRST_WEIGHT, 0)
    best = minimize(loss_and_slope, start, jac=True, method="L-BFGS-B", bounds=[(0, None)] * len(names))
    return dict(zip(names, best.x.round(3).tolist(), strict=True))


def gradient_entry(pairs: GradientPairs, dropped: Counter[str]) -> dict[str, Any]:
    """What a card says of the gradients, but for the command."""
    train = pairs.take(pairs.workload_draw < TRAINED_BELOW)
    weights = fit_weights(train)
    sources = Counter(row.source for row in train.rows)
    return {
        "weights": weights,
        "sources": {name: asdict(source_named(name)) | {"rows": count} for name, count in sorted(sources.items())},
        "devices": sorted({row.device.name for row in train.rows}),
        "dropped": dict(dropped.most_common()),
        "errors": _errors(train, pairs.take(pairs.workload_draw >= TRAINED_BELOW)),
    }


def _errors(train: GradientPairs, held_out: GradientPairs) -> dict[str, dict[str, float]]:
    """Of the factor, for each vendor, beside two baselines: a factor of 1, and a constant for each direction."""

    def predictions(known: GradientPairs, asked: GradientPairs) -> Column:
        return np.column_stack([asked.predicted(fit_weights(known, names)) for names in (tuple(FEATURES), ["forward"])])

    known_chips = predictions(train, held_out)
    new_chips = np.full_like(known_chips, np.nan)
    for chip in np.unique(held_out.chip):
        others, own = train.take(train.chip != chip), held_out.chip == chip
        if all((others.direction == direction).sum() >= _LEAST_PAIRS for direction in ConvGradient.directions):
            new_chips[own] = predictions(others, held_out.take(own))
    is_test = held_out.workload_draw >= VALIDATED_BELOW
    splits = {
        "validation": (known_chips, ~is_test),
        "test": (known_chips, is_test),
        "validation and test, chip left out": (new_chips, ~np.isnan(new_chips[:, 0])),
    }
    errors = {}
    for vendor in np.unique(held_out.vendor):
        for split, (table, rows) in splits.items():
            if (scored := rows & (held_out.vendor == vendor)).any():
                measured, (fitted, constant) = held_out.factor[scored], table[scored].T
                as_forward = error_summary(np.ones(len(measured)), measured)
                errors[f"{vendor}, {split}"] = error_summary(fitted, measured) | {
                    "mape_as_forward": as_forward["mape"],
                    "bias_as_forward": as_forward["bias"],
                    "mape_of_constant": error_summary(constant, measured)["mape"],
                }
    return errors
