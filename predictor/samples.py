"""Labelled inputs: what training and evaluation work on."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cdmpp.predictor.inputs import Inputs


@dataclass(frozen=True)
class Samples:
    inputs: Inputs
    latency_us: NDArray[np.float64]
    weight: NDArray[np.float64]  # how often a row is drawn
    # Rows timed by one harness on one device share a launch overhead, which is learned between 0 and this limit.
    harness: NDArray[np.int64]
    overhead_limit_us: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.latency_us)

    def take(self, rows: NDArray[np.intp] | NDArray[np.bool]) -> "Samples":
        inputs, *arrays = vars(self).values()
        return Samples(inputs.take(rows), *(array[rows] for array in arrays))
