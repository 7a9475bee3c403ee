"""Labelled inputs: what training and evaluation work on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cdmpp.predictor.inputs import Inputs, Query, to_inputs

Rows = NDArray[np.intp] | NDArray[np.bool]


@dataclass(frozen=True)
class Samples:
    inputs: Inputs
    latency_us: NDArray[np.float64]
    weight: NDArray[np.float64]  # how often a row is drawn
    # Rows timed by one harness on one device share a launch overhead, which is learned between 0 and this limit.
    harness: NDArray[np.int64]
    overhead_limit_us: NDArray[np.float64]
    # Each row again, with no label, on a device whose bandwidth or arithmetic is `speedup` times the real one's.
    twins: Inputs
    speedup: NDArray[np.float64]
    harnesses: int

    def __len__(self) -> int:
        return len(self.latency_us)

    def take(self, rows: Rows) -> "Samples":
        arrays: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, inputs=self.inputs.take(rows), twins=self.twins.take(rows), **arrays)


def make_twins(queries: Sequence[Query]) -> tuple[Inputs, NDArray[np.float64]]:
    random = np.random.default_rng(0)
    speedup = 2 ** random.uniform(-1.5, 1.5, len(queries))
    twins = []
    for query, factor, arithmetic in zip(queries, speedup.tolist(), random.random(len(queries)) < 0.5, strict=True):
        device = query.device
        if arithmetic:
            device = replace(device, peak_tflops={dtype: peak * factor for dtype, peak in device.peak_tflops.items()})
        else:
            device = replace(device, bandwidth_gbs=device.bandwidth_gbs * factor)
        twins.append(query._replace(device=device))
    inputs = to_inputs(twins)
    return replace(inputs, leaves=inputs.leaves[:, :0].copy()), speedup  # the programs are the originals'
