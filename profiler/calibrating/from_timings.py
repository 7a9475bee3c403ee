"""Calibrate a device that cdmpp cannot run on, from a few whole-model times."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cdmpp.e2e.correction import CALL, COPY, GAP
from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.formats.sources import open_model
from cdmpp.e2e.load import load
from cdmpp.e2e.precision import precision_for
from cdmpp.e2e.sizes import Sizes
from cdmpp.errors import DataError, Error
from cdmpp.predictor.metrics import error_summary
from cdmpp.profiler.calibrating.timings import Timing
from cdmpp.profiler.calibrating.whole_models import Fit, Prior, Timed, fit_constants, interval_of, timed, total_us
from cdmpp.zoo.calibrated import Calibration
from cdmpp.zoo.catalogue import Device

# `benchmarks/from_timings.py --validate` compares other widths on devices that are no Jetsons.
PRIOR = Prior(noise=0.15, spreads={"all": 0.5, GAP: 2.0, CALL: 2.5, COPY: 3.0}, others=0.12)
_START_US = {CALL: 20.0, COPY: 0.3}
_LEAST_INTERVAL = (0.87, 1.15)  # A few times cannot show that the error is any smaller.
_FEWEST_FOR_INTERVAL = 3


class Row(NamedTuple):
    timing: Timing
    before_us: float  # the base device's estimate
    left_out_us: float


def timed_model(timing: Timing, base: Device, estimator: Estimator) -> Timed:
    _, network = open_model(timing.model)
    graph = load(network.model, replace(timing.sizes, defaults=network.default_dims)).graph
    precision = precision_for(network, timing.dtype, base, estimator.runtime)
    return timed(graph, precision, estimator, timing.latency_us)


def fit_to_times(models: Sequence[Timed], base: Device, estimator: Estimator, prior: Prior = PRIOR) -> Fit:
    return fit_constants(models, {GAP: base.launch_gap_us, **_START_US, **estimator.correction}, prior)


def calibrate_from(
    path: Path, timings: Sequence[Timing], base: Device, estimator: Estimator
) -> tuple[Calibration, list[Row]]:
    models = []
    for timing in timings:
        try:
            models.append(timed_model(timing, base, estimator))
        except Error as error:
            raise DataError(f"{path}, line {timing.line}: {error}") from None
    before = [total_us(model.loads, {GAP: base.launch_gap_us, **estimator.correction}) for model in models]
    fit, measured = fit_to_times(models, base, estimator), np.array([model.measured_us for model in models])
    least = _LEAST_INTERVAL if len(models) >= _FEWEST_FOR_INTERVAL else estimator.interval(base).usual
    rows = [
        {"model": x.written, "batch": x.sizes.batch, "dims": x.sizes.dims, "shapes": x.sizes.shapes, "dtype": x.dtype}
        | {"latency_ms": round(x.latency_us / 1e3, 6)}
        for x in timings
    ]
    calibration = Calibration(
        predictor=None,
        block=estimator.block(base),
        correction=fit.constants,
        interval=interval_of(fit.left_out_us, measured, least) if len(models) > 1 else least,
        error=error_summary(fit.left_out_us, measured),
        setup=None,
        host=None,
        about={"base": base.name, "basis": estimator.basis, "timings": rows}
        | {"calibrated_at": datetime.now(UTC).isoformat(timespec="seconds")},
    )
    return calibration, list(map(Row, timings, before, fit.left_out_us.tolist()))


def refitted(estimator: Estimator, device: Device) -> Estimator:
    """The stored times, fitted to today's estimates. An old correction would undo errors that are no longer there.

    Only the zoo's networks serve, since a file may have changed since it was timed. With none, the old one stays.
    """
    assert estimator.calibration
    stored, plain, models = estimator.calibration, estimator.uncorrected(), []
    for row in stored.about.get("timings", ()):
        with contextlib.suppress(Error, LookupError, TypeError):  # `about` is not checked when the device is read.
            if (model := str(row["model"]).lower()).startswith("zoo:"):
                sizes = Sizes(row["batch"], row["dims"], row["shapes"])
                timing = Timing(0, model, model, sizes, row["dtype"], row["latency_ms"] * 1e3)
                models.append(timed_model(timing, device, plain))
    if not models:
        return estimator
    about = {**stored.about, "basis": estimator.basis, "refitted_on": len(models)}
    correction = fit_to_times(models, device, plain).constants
    return replace(estimator, calibration=replace(stored, correction=correction, about=about))
