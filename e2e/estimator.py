"""What an estimate rests on: a runtime, a predictor, and any tuning database or calibration."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cdmpp.e2e.pricing.in_model import GAP
from cdmpp.e2e.pricing.interval import TIME_CLASSES, Interval, widest
from cdmpp.e2e.pricing.pricer import Pricer
from cdmpp.e2e.runtimes import DEFAULT_RUNTIME, find_runtime, runtime_names
from cdmpp.e2e.runtimes.runtime import Runtime
from cdmpp.e2e.schedules.metaschedule.database import Database
from cdmpp.errors import DeviceError, Error
from cdmpp.predictor.trained import Predictor, is_part, shipped_for, shipped_predictor, spec_digest
from cdmpp.zoo.calibrated import Calibration, read_calibrated
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.device import FP16_FP32ACC, OTHER_VENDOR

# Raise this with any change to fusion, pricing or replay that moves an estimate. It is part of `estimator_id`.
RULES_VERSION = 7
# The shipped predictor knows one CPU, so no measurement says how far off another is. This range is assumed.
UNCALIBRATED_CPU = (0.5, 2.0)


@dataclass(frozen=True)
class Estimator:
    runtime: Runtime
    predictor: Predictor
    database: Database | None = None
    calibration: Calibration | None = None

    @property
    def correction(self) -> Mapping[str, float]:
        return self.calibration.correction if self.calibration else {}

    @property
    def has_stale_correction(self) -> bool:
        """Whether it was fitted, on whole-model times alone, to the estimates of another version."""
        return bool((made := self.calibration) and not made.setup and made.about.get("basis") != self._calibrated_basis)

    def for_decoding(self) -> "Estimator":
        return replace(self, runtime=self.runtime.for_decoding())

    def block(self, device: Device) -> int:
        """How many channels the runtime keeps together, or 0."""
        if self.calibration:
            return self.calibration.block
        return self.runtime.channel_block(device)

    @property
    def fit_name(self) -> str:
        return self.runtime.fit_name or self.runtime.name

    @property
    def fitted(self) -> Mapping[str, Any]:
        """What the predictor's card says of a fit on whole models under this runtime, if anything."""
        return whole_model_fits(self.predictor).get(self.fit_name, {})

    @property
    def constants_fit(self) -> Mapping[str, Any]:
        """Constants describe the runtime, so the shipped ones serve a predictor whose card has none, or other ones."""
        if self.fitted.get("constants", {}).keys() == self.runtime.terms.keys():
            return self.fitted
        return whole_model_fits(shipped_predictor()).get(self.fit_name, {})

    @property
    def term_constants(self) -> Mapping[str, float]:
        starts = {name: term.start for name, term in self.runtime.terms.items()}
        fitted = self.constants_fit.get("constants", {})
        return starts | fitted if fitted.keys() == starts.keys() else starts

    def constants(self, device: Device) -> dict[str, float]:
        """All those of `pricing/in_model.py`'s formula."""
        return {GAP: device.launch_gap_us, **self.term_constants, **self.correction}

    def pricer(self, device: Device) -> Pricer:
        return self.runtime.pricer(device)(self.predictor, self.database)

    def evidence(self, device: Device) -> str:
        if self.calibration:
            return "calibrated"
        if self.fitted and is_part(device, self.fitted["devices"].get(device.name.lower())):
            return "whole-model"
        return "kernels" if self.measured(device) else "spec-sheet"

    def measured(self, device: Device) -> dict[str, dict[str, int]]:
        return self.predictor.measured(device, self.runtime.pricer(device).head)

    def trained_on(self, device: Device) -> Mapping[str, Any]:
        """For each kind of library kernel, the dtypes and the largest sizes. Nothing is known of the other heads'."""
        return self.predictor.card["runtimes"][self.runtime.pricer(device).head].get("reach", {})  # type: ignore[no-any-return]

    def interval(self, device: Device) -> Interval:
        evidence, fitted = self.evidence(device), {} if device.is_cpu else self.fitted
        if device.is_cpu and not self.calibration and not self.measured(device):
            return Interval(UNCALIBRATED_CPU, UNCALIBRATED_CPU)
        kernels = self.predictor.interval(device, self.runtime.pricer(device).head)
        if self.calibration:
            return Interval(self.calibration.interval, kernels if fitted else self.calibration.interval)
        if not fitted:
            return Interval(kernels, kernels)
        if evidence != "whole-model" and device.vendor not in fitted["vendors"]:
            return Interval(widest(kernels, fitted["interval"][evidence]), kernels, evidence)
        (low, high), (best_low, best_high) = fitted["interval"][evidence], fitted["interval"]["whole-model"]
        classes = fitted.get("interval_by_class", {}) if self.runtime.has_timed_kernels else {}
        by_class = [(classes[x][0] * low / best_low, classes[x][1] * high / best_high) for x in TIME_CLASSES if classes]
        return Interval((low, high), kernels, None if evidence == "whole-model" else evidence, 0, tuple(by_class))

    @property
    def _calibrated_basis(self) -> str:
        """A calibration is of the runtime by its name, whatever the model."""
        return replace(self, runtime=find_runtime(self.runtime.name)).basis

    @property
    def basis(self) -> str:
        """What gives the times that a calibration corrects."""
        constants = json.dumps(self.term_constants or None, sort_keys=True)
        return _digest([self.predictor.fingerprint, self.runtime.name, RULES_VERSION, constants])

    def fingerprint(self, device: Device) -> str:
        """It is the same for every model, so that a check can compare any two."""
        decoding = self.for_decoding()
        parts: list[object] = [self._calibrated_basis, decoding.basis, spec_digest(device), device.target]
        if device.fp16_fp32acc_tflops != device.peak_tflops.get("fp16"):
            parts.append(device.fp16_fp32acc_tflops)
        if further := device.peak_tflops.keys() - device.figures()["peak_tflops"].keys() - {FP16_FP32ACC}:
            parts.append([(name, device.peak_tflops[name]) for name in sorted(further)])
        if self.runtime.is_pytorch:
            parts += [device.host_us_per_operator, self.predictor.gradient_fingerprint]
        if decoding.runtime.prompt_piece:
            parts += [
                self.predictor.llm_kernels_fingerprint,
                device.link_gbs,
                device.peer_link_gbs,
                device.host_link_gbs,
            ]
        if self.database:
            parts.append(self.database.fingerprint)
        if self.calibration:
            parts += [self.block(device), json.dumps(self.correction, sort_keys=True)]
        return _digest(parts)


def whole_model_fits(predictor: Predictor) -> dict[str, Mapping[str, Any]]:
    """By runtime. A card of format 1 may have that of compiled engines under a key of its own."""
    return {DEFAULT_RUNTIME: predictor.card.get("engine", {}), **predictor.card.get("whole_models", {})}


def _digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:16]


def choose_estimator(
    device: Device,
    runtime: str | None = None,
    predictor: str | os.PathLike[str] | None = None,
    database: str | os.PathLike[str] | None = None,
) -> Estimator:
    """With no runtime given, it is one that the device was calibrated under, or else the first with a basis."""
    calibrations = read_calibrated(device.folder).runtimes if device.folder else {}
    trained = shipped_for(device) if predictor is None else Predictor(Path(predictor))
    if runtime:
        chosen = find_runtime(runtime)
    elif database is not None:
        chosen = _database_runtime()
    else:
        usual = next(x for x in _all_runtimes() if x.has_basis(device))
        chosen = find_runtime(next(_usable(device, trained, calibrations), usual.name))
    if chosen.name not in _usable(device, trained, calibrations):
        raise DeviceError(_no_basis(device, chosen, list(_usable(device, trained, calibrations))))
    if database is not None and not chosen.takes_database:
        raise Error(
            f"--database holds TVM's schedules, which the {chosen.name} runtime does not run."
            f" Use --runtime {_database_runtime().name}."
        )
    if (calibration := calibrations.get(chosen.name)) and predictor is not None:
        raise Error(f"--predictor cannot apply: {device.name} is calibrated, which fixes its predictor.")
    if device.folder and calibration and calibration.predictor:
        trained = Predictor(device.folder / calibration.predictor)
    records = None if database is None else Database(Path(database), for_cpu=device.is_cpu)
    return Estimator(chosen, trained, records, calibration)


def _all_runtimes() -> Iterator[Runtime]:
    return map(find_runtime, runtime_names())


def _database_runtime() -> Runtime:
    return next(runtime for runtime in _all_runtimes() if runtime.takes_database)


def _usable(device: Device, predictor: Predictor, calibrated: Collection[str]) -> Iterator[str]:
    """The names of the runtimes that the device can be estimated under, the preferred first."""
    yield from calibrated
    for runtime in _all_runtimes():
        is_trained = runtime.pricer(device).head in predictor.runtimes
        if runtime.name not in calibrated and runtime.has_basis(device) and is_trained:
            yield runtime.name


def _no_basis(device: Device, runtime: Runtime, usable: Sequence[str]) -> str:
    message = f"The predictor has no basis for the {runtime.name} runtime on {device.name}."
    if usable:
        message += f" Use {' or '.join(f'--runtime {name}' for name in usable)}."
    if runtime.can_be_measured and device.vendor != OTHER_VENDOR:
        provider = "" if device.is_cpu else f" --provider {'cuda' if device.vendor == 'nvidia' else 'migraphx'}"
        message += f" To calibrate it, run on that device: cdmpp calibrate NAME --runtime {runtime.name}{provider}"
    return message
