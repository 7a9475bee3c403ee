"""Calibrate a device that cdmpp cannot run on, from a few whole-model times."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.formats.sources import open_model
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.loading.load import load
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.e2e.pricing.in_model import CALL, COPY, GAP, HOST
from cdmpp.e2e.request import Request
from cdmpp.errors import Error
from cdmpp.predictor.metrics import error_summary
from cdmpp.profiler.calibrating.correction import Fit, Prior, fit_constants, interval_of, priced
from cdmpp.profiler.calibrating.reach import (
    DOUBTFUL,
    WRONG,
    Bounded,
    is_far_ahead,
    is_no_quicker,
    is_unreachable,
    log_odds,
)
from cdmpp.profiler.calibrating.timings import Entry, Timing, naming_line
from cdmpp.profiler.calibrating.trtexec import Types
from cdmpp.profiler.whole_models.problem import PricedModel
from cdmpp.zoo.calibrated import Calibration
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.networks.network import Network
from cdmpp.zoo.networks.repeats import unrolled

# `benchmarks/from_timings.py --validate` compares other widths on devices that are no Jetsons.
_KIND_SPREADS = {"light": 0.5, "depthwise-conv": 0.5, "short": 0.4}  # Engines differ most in these kernels.
PRIOR = Prior(0.15, {"all": 0.5, HOST: 0.7, GAP: 2.0, CALL: 2.5, COPY: 3.0, **_KIND_SPREADS}, others=0.12)
# Where `fp32` times may be of tf32 or of a quicker device, they move fp32 and leave the other dtypes to other times.
_FP32_SPREAD_IN_DOUBT, _SPREAD_WITHOUT_TIMES = 2.0, 0.05
_START_US = {CALL: 20.0, COPY: 0.3}
_LEAST_INTERVAL = (0.87, 1.15)  # A few times cannot show that the error is any smaller.
_FEWEST_FOR_INTERVAL = 3


class Row(NamedTuple):
    entry: Entry
    before_us: float  # the base device's estimate
    left_out_us: float


class _Priced(NamedTuple):
    entry: Entry
    model: PricedModel
    case: Bounded


def priced_timing(timing: Timing, base: Device, estimator: Estimator) -> tuple[PricedModel, float]:
    _, network = open_model(timing.model)
    request = Request(network, timing.case, base, estimator)
    return priced(request.run().timeline, request.estimator, timing.latency_us)


def _graph(network: Network, timing: Timing) -> Graph:
    return load(unrolled(network).model, replace(timing.sizes, defaults=network.default_dims)).graph


def fit_to_times(models: Sequence[PricedModel], base: Device, estimator: Estimator, prior: Prior = PRIOR) -> Fit:
    return fit_constants(models, {GAP: base.launch_gap_us, **_START_US, **estimator.correction}, prior)


def calibrate_from(
    entries: Sequence[Entry], base: Device, estimator: Estimator, warn: Callable[[str], None]
) -> tuple[Calibration, list[Row]]:
    kept, in_doubt = _within_reach([_priced(entry, base, estimator) for entry in entries], base, estimator, warn)
    entries, models = [row.entry for row in kept], [row.model for row in kept]
    before, timings = [row.case.estimated_us for row in kept], [entry.timing for entry in entries]
    fit = fit_to_times(models, base, estimator, _prior(timings, fp32_in_doubt=in_doubt))
    measured = np.array([model.measured_us for model in models])
    least = _LEAST_INTERVAL if len(models) >= _FEWEST_FOR_INTERVAL else estimator.interval(base).usual
    rows = [
        {"model": x.written, "batch": x.sizes.batch, "dims": x.sizes.dims, "shapes": x.sizes.shapes, "dtype": x.dtype}
        | {"latency_ms": round(x.latency_us / 1e3, 6), "settings": dict(x.settings)}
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
        about={"base": base.name, "basis": estimator.basis, "timings": rows, "fp32_in_doubt": in_doubt}
        | {"calibrated_at": datetime.now(UTC).isoformat(timespec="seconds")},
    )
    return calibration, list(map(Row, entries, before, fit.left_out_us.tolist()))


def _prior(timings: Sequence[Timing], *, fp32_in_doubt: bool) -> Prior:
    if not fp32_in_doubt:
        return PRIOR
    if any(timing.dtype != "fp32" for timing in timings):
        return PRIOR._replace(spreads={**PRIOR.spreads, "fp32": _FP32_SPREAD_IN_DOUBT})
    return PRIOR._replace(spreads={"fp32": _FP32_SPREAD_IN_DOUBT}, others=_SPREAD_WITHOUT_TIMES)


def _priced(entry: Entry, base: Device, estimator: Estimator) -> _Priced:
    with naming_line(entry.path, entry.timing.line):
        if entry.types:
            graph = _graph(open_model(entry.timing.model)[1], entry.timing)
            entry = _in_dtype(entry, _dtype_run(entry.types, graph, base))
        model, arithmetic_us = priced_timing(entry.timing, base, estimator)
    estimated = model.total_us({GAP: base.launch_gap_us, **estimator.correction})
    share = arithmetic_us / model.total_us({GAP: base.launch_gap_us})  # The base may be calibrated.
    return _Priced(entry, model, Bounded(model.measured_us, estimated, share * estimated))


def _in_dtype(entry: Entry, dtype: str | None) -> Entry:
    return entry._replace(timing=entry.timing._replace(dtype=dtype))


def _dtype_run(types: Types, graph: Graph, base: Device) -> str | None:
    """TensorRT takes the quickest type that it may and the GPU has, but fp8 only where the model is quantised to it."""
    own = {tensor.dtype for tensor in graph.tensors.values()}
    if types.strong and own & {"float16", "bfloat16"}:
        return None
    has_fp8 = any(dtype.startswith("float8") for dtype in own)
    return next(dtype for dtype in types.allowed if dtype in base.dtypes and (dtype != "fp8" or has_fp8))


def _within_reach(
    rows: list[_Priced], base: Device, estimator: Estimator, warn: Callable[[str], None]
) -> tuple[list[_Priced], bool]:
    """The rows to fit, and whether their fp32 is in doubt. A wrong label would speed up every dtype's estimates."""
    has_tf32 = "tf32" in base.dtypes and estimator.runtime.uses_tf32
    if has_tf32 and estimator.runtime.is_pytorch:  # What follows guesses at trtexec's default, which is not PyTorch's.
        has_tf32 = False
        if said := next((row.entry for row in rows if _is_said_to_be_fp32(row.entry)), None):
            warn(
                f"{said.place} is taken as fp32 throughout. By default PyTorch runs convolutions as tf32: for that,"
                " leave the dtype out, or write tf32-conv in a column named precision."
            )
    as_tf32 = [
        _priced(_in_dtype(row.entry, "tf32"), base, estimator) if has_tf32 and _is_said_to_be_fp32(row.entry) else row
        for row in rows
    ]
    odds = log_odds([row.case for row in as_tf32], [row.case for row in rows])
    all_are_tf32 = odds > WRONG and is_no_quicker([row.case for row in as_tf32])
    cases, kept = [row.case for row in (as_tf32 if all_are_tf32 else rows)], []
    for i, (row, relabelled) in enumerate(zip(rows, as_tf32, strict=True)):
        others = cases[:i] + cases[i + 1 :]
        if is_unreachable(relabelled.case, others):
            warn(
                f"{row.entry.place} is left out: {_dtype_text(row)} cannot reach its time on a device as quick as the"
                " other times show. Check its dtype, its unit and its batch."
            )
        elif relabelled is not row and (all_are_tf32 or is_unreachable(row.case, others)):
            warn(
                f"{row.entry.place} is too quick for fp32 on {base.name}, and is taken as tf32, which trtexec runs"
                " unless it has --noTF32. If it was fp32, give trtexec's log, or a --base that is nearer the device."
            )
            kept.append(relabelled)
        else:
            kept.append(row)
    suspects = [row.case for row in kept if has_tf32 and _is_said_to_be_fp32(row.entry)]
    in_doubt = any(odds > DOUBTFUL or is_far_ahead(case, cases) for case in suspects)
    if in_doubt:
        warn(
            "The fp32 times may be of tf32, which trtexec runs unless it has --noTF32, or of a quicker device than"
            f" {base.name}. So they correct only fp32. Label them tf32 if they are, or give trtexec's logs."
        )
    elif row_beyond := next((row for row in kept if row.case.is_beyond_peak() and not row.entry.types), None):
        warn(
            f"{row_beyond.entry.place} is beyond the peak of {base.name} in {_dtype_text(row_beyond)}, so the device is"
            " taken to be quicker. If it is not, the time is of a narrower dtype."
        )
    return kept, in_doubt


def _is_said_to_be_fp32(entry: Entry) -> bool:
    return entry.timing.dtype == "fp32" and not entry.types


def _dtype_text(row: _Priced) -> str:
    return row.entry.timing.dtype or "the model's dtype"


def refitted(estimator: Estimator, device: Device) -> Estimator:
    """The stored times, fitted to today's estimates. An old correction would undo errors that are no longer there.

    Only the zoo's networks serve, since a file may have changed since it was timed. With none, the old one stays.
    """
    assert estimator.calibration
    stored, plain, models, timings = (
        estimator.calibration,
        replace(estimator, calibration=replace(estimator.calibration, correction={})),
        [],
        [],
    )
    for row in stored.about.get("timings", ()):
        with contextlib.suppress(Error, LookupError, TypeError):  # `about` is not checked when the device is read.
            if (model := str(row["model"]).lower()).startswith("zoo:"):
                sizes = Sizes(row["batch"], row["dims"], row["shapes"])
                timing = Timing(0, model, model, sizes, row["dtype"], row["latency_ms"] * 1e3, row.get("settings", {}))
                models.append(priced_timing(timing, device, plain)[0])
                timings.append(timing)
    if not models:
        return estimator
    about = {**stored.about, "basis": estimator.basis, "refitted_on": len(models)}
    prior = _prior(timings, fp32_in_doubt=bool(stored.about.get("fp32_in_doubt")))
    correction = fit_to_times(models, device, plain, prior).constants
    return replace(estimator, calibration=replace(stored, correction=correction, about=about))
