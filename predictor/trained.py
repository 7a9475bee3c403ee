"""A trained predictor: a folder with the network as ONNX and a card. ONNX Runtime runs it."""

import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from cdmpp import zoo
from cdmpp.errors import DataError
from cdmpp.predictor.ast.compact import PROGRAM_VERSION, to_width
from cdmpp.predictor.gradients import FEATURES
from cdmpp.predictor.heads import GPU_LIBRARY
from cdmpp.predictor.inputs import INPUT_NAMES, FeatureNames, Inputs, Prediction
from cdmpp.predictor.llm_kernels.formulas import FormulaWeights
from cdmpp.predictor.workload import ConvGradient
from cdmpp.zoo.catalogue import Device, shipped_device
from cdmpp.zoo.device import OTHER_VENDOR

FORMAT_VERSION = 2
NETWORK_FILE = "network.onnx"
CARD_FILE = "card.json"
SHIPPED = Path(zoo.__file__).parent / "predictor"
SHIPPED_FOR_CPUS = SHIPPED.with_name("cpu_predictor")


class Predictor:
    def __init__(self, folder: Path, files: Mapping[str, bytes] | None = None) -> None:
        """`files` stand in for the folder's, if it is yet to be written."""
        try:
            card, self.network = (files[x] if files else (folder / x).read_bytes() for x in (CARD_FILE, NETWORK_FILE))
            self.card: dict[str, Any] = json.loads(card)
            versions = self.card["format_version"], self.card["program_version"]
        except OSError as error:
            raise DataError(f"{folder} is not a predictor: {error.filename}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError):
            raise DataError(f"{folder / CARD_FILE} is not a predictor's card.") from None
        if versions not in ((1, PROGRAM_VERSION), (FORMAT_VERSION, PROGRAM_VERSION)):
            raise DataError(f"The predictor in {folder} is from another version of cdmpp. Train it again.")
        self.fingerprint = hashlib.sha256(self.network).hexdigest()
        if self.fingerprint != self.card.get("network_sha256"):
            raise DataError(f"{folder / NETWORK_FILE} is damaged, or is not the network that its card describes.")
        try:
            named = format_1_features() if versions[0] == 1 else self.card["features"]
            self.features = {
                head: FeatureNames(*(tuple(named[head][x]) for x in FeatureNames._fields)) for head in self.runtimes
            }
        except (KeyError, TypeError):
            raise DataError(f"{folder / CARD_FILE} does not name the features of each head.") from None
        if "gradients" in self.card and not _has_gradient_weights(self.card["gradients"]):
            raise DataError(
                f"The gradients' weights in {folder / CARD_FILE} are damaged, or from a later version of cdmpp."
            )

    @property
    def runtimes(self) -> tuple[str, ...]:
        """Its heads."""
        return tuple(self.card["runtimes"])

    @property
    def reads_reference_programs(self) -> bool:
        """For libraries' kernels, as those of version 0.1.0 do."""
        return GPU_LIBRARY in self.runtimes and bool(self.features[GPU_LIBRARY].leaves)

    def predict(self, inputs: Inputs) -> Prediction:
        session = self._library_session if inputs.head == GPU_LIBRARY else self._session
        return inputs.prediction(run_network(session, inputs.select(self.features[inputs.head])))

    @property
    def gradient_entry(self) -> Mapping[str, Any]:
        """What its card says of convolutions' gradients. The shipped card serves a predictor that learned none."""
        if not (entry := self.card.get("gradients") or shipped_predictor().card.get("gradients")):
            raise DataError("The shipped predictor has learned no gradients. Run: cdmpp train --gradients")
        return dict(entry)

    @property
    def gradient_fingerprint(self) -> str:
        """A digest of the weights that price gradients. `fingerprint` covers only the network."""
        return hashlib.sha256(json.dumps(self.gradient_entry["weights"], sort_keys=True).encode()).hexdigest()[:12]

    @property
    def llm_kernels_entry(self) -> Mapping[str, Any]:
        """What its card says of language models' kernels. The shipped card serves a predictor that has none."""
        entry = self.card.get("llm_kernels") or shipped_predictor().card.get("llm_kernels")
        if not entry:
            raise DataError("The shipped predictor lacks language models' kernels. Run benchmarks/fit_llm_kernels.py.")
        return dict(entry)

    @property
    def llm_kernels_weights(self) -> FormulaWeights:
        return dict(self.llm_kernels_entry["weights"])

    @functools.cached_property
    def llm_kernels_fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.llm_kernels_weights, sort_keys=True).encode()).hexdigest()[:12]

    def measured(self, device: Device, runtime: str) -> dict[str, dict[str, int]]:
        """Training rows on the device, by kind of kernel and dtype. Other figures under a known name have none."""
        entry = self.card["runtimes"][runtime]["devices"].get(device.name.lower())
        return dict(entry["rows"]) if entry and is_part(device, entry["spec"]) else {}

    def interval(self, device: Device, runtime: str) -> tuple[float, float]:
        """The factors that span 80% of the error. A vendor with no measurements gets the widest on record."""
        ranges = self.card["runtimes"][runtime]["interval"]
        lows, highs = zip(*([ranges[device.vendor]] if device.vendor in ranges else ranges.values()), strict=True)
        return min(lows), max(highs)

    @functools.cached_property
    def _session(self) -> Any:
        return self._open(onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL)

    @functools.cached_property
    def _library_session(self) -> Any:
        """This head is asked about few kernels, so optimising the network would take longer than it saves."""
        return self._open(onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL)

    def _open(self, level: Any) -> Any:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = level
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        return onnxruntime.InferenceSession(self.network, options, providers=["CPUExecutionProvider"])


def _has_gradient_weights(entry: Any) -> bool:
    try:
        weights = entry["weights"]
        fits = [weights[vendor][of] for vendor in (*weights, OTHER_VENDOR) for of in ConvGradient.directions]
        return all(name in FEATURES and 0 <= weight < np.inf for fit in fits for name, weight in fit.items())
    except (KeyError, TypeError, AttributeError):
        return False


def format_1_features() -> Any:
    """Cards of format 1 name no features. Their networks read these, so the file must never change."""
    return json.loads((SHIPPED / "format_1_features.json").read_bytes())


def run_network(session: Any, inputs: Inputs) -> NDArray[np.float64]:
    """The heads share the network's inputs, so one with fewer columns than the widest is padded."""
    columns = {node.name: node.shape[-1] for node in session.get_inputs()}
    parts = []
    for chunk in inputs.chunks():
        arrays = {name: getattr(chunk, name) for name in INPUT_NAMES if name in columns}
        for name in arrays.keys() & FeatureNames._fields:
            arrays[name] = to_width(arrays[name], columns[name])
        parts += session.run([inputs.head], arrays)
    return np.concatenate(parts, dtype=np.float64)


@functools.cache
def shipped_predictor(folder: Path = SHIPPED) -> Predictor:
    return Predictor(folder)


def shipped_for(device: Device) -> Predictor:
    return shipped_predictor(SHIPPED_FOR_CPUS if device.is_cpu else SHIPPED)


@functools.lru_cache(256)
def is_part(device: Device, digest: str | None) -> bool:
    """Whether the device is the one that a card lists under its name. The digest lacks the compiler target."""
    return digest == spec_digest(device) and (shipped_device(device.name.lower()) or device).target == device.target


@functools.lru_cache(256)
def spec_digest(device: Device) -> str:
    return hashlib.sha256(json.dumps(device.figures(), sort_keys=True).encode()).hexdigest()[:12]
