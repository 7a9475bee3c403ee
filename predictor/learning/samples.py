"""Labelled inputs: what training and evaluation work on."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cdmpp.predictor.inputs import Inputs, Selection, taken
from cdmpp.zoo.catalogue import Device

_SPEEDUPS = 2 ** np.linspace(-1.5, 1.5, 16)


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

    @classmethod
    def of(cls, inputs: Inputs, latency_us: NDArray[np.float64]) -> "Samples":
        """Times that hold no harness's overhead. Each is its own twin."""
        ones, zeros = np.ones(len(inputs)), np.zeros(len(inputs))
        return cls(inputs, latency_us, ones, zeros.astype(np.int64), zeros, inputs, ones, harnesses=1)

    def __len__(self) -> int:
        return len(self.latency_us)

    def take(self, rows: Selection) -> "Samples":
        return replace(self, inputs=self.inputs.take(rows), twins=self.twins.take(rows), **taken(self, rows))


def make_twins(
    devices: Sequence[Device], inputs_on: Callable[[list[Device]], Inputs]
) -> tuple[Inputs, NDArray[np.float64]]:
    random = np.random.default_rng(0)
    speedup, arithmetic = random.choice(_SPEEDUPS, len(devices)), random.random(len(devices)) < 0.5
    twins = inputs_on(list(map(functools.cache(_sped_up), devices, speedup.tolist(), arithmetic.tolist())))
    return replace(twins, leaves=twins.leaves[:, :0].copy()), speedup  # Training reads the originals' programs.


def _sped_up(device: Device, factor: float, arithmetic: bool) -> Device:
    if arithmetic:
        return replace(device, peak_tflops={dtype: peak * factor for dtype, peak in device.peak_tflops.items()})
    return replace(device, bandwidth_gbs=device.bandwidth_gbs * factor)
