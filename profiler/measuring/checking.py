"""Tell whether a program's outputs are right, without sending the right ones to the device."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cdmpp.e2e.ir.graph import is_narrow
from cdmpp.profiler.measuring.operands import Array, Operand

_BUCKETS = 251  # a prime, so that no row length sends a whole column to one bucket
_BLOCK = 512 * _BUCKETS
_SEED = 2**40  # not that of any operand, whose values the signs would follow
# A schedule changes the order of a sum, and TVM accumulates in the narrow types themselves. The least allows for tf32.
_TOLERANCES = {"float16": 0.05, "bfloat16": 0.3}
_NARROW_TOLERANCE, _LEAST_TOLERANCE = 0.05, 0.003


class Check(NamedTuple):
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]  # only their shapes and dtypes count
    sketches: tuple[tuple[float, ...], ...]
    tolerance: float

    def fault(self, outputs: Sequence[Array]) -> str | None:
        for number, (output, expected) in enumerate(zip(outputs, self.sketches, strict=True)):
            if (distance := _distance(output, expected)) <= self.tolerance:
                continue
            if distance == np.inf:
                return f"output {number} has elements that are not numbers, or were never written"
            return f"output {number} is {distance:.1%} off the reference"
        return None

    def allowing(self, outputs: Sequence[Array]) -> "Check":
        """A check that also passes these outputs, and any that are about as far off."""
        distance = max(map(_distance, outputs, self.sketches))
        return self._replace(tolerance=self.tolerance + 2 * distance)


def tolerance(dtypes: Iterable[str]) -> float:
    return max(_NARROW_TOLERANCE if is_narrow(dtype) else _TOLERANCES.get(dtype, _LEAST_TOLERANCE) for dtype in dtypes)


def _distance(output: Array, expected: Sequence[float]) -> float:
    """As a share of the expected output's norm."""
    defined = np.isfinite(wanted := np.array(expected))
    distance = float(np.linalg.norm(np.array(sketch(output))[defined] - wanted[defined]))
    return distance / max(float(np.linalg.norm(wanted[defined])), 1e-6) if np.isfinite(distance) else np.inf


def sketch(array: Array) -> tuple[float, ...]:
    """A count sketch: sums under random signs. Every element counts, and distances between arrays are about kept."""
    flat, sums = np.ravel(array), np.zeros(_BUCKETS)
    with np.errstate(all="ignore"):
        for number, start in enumerate(range(0, flat.size, _BLOCK)):
            block = np.zeros(_BLOCK)
            block[: flat.size - start] = flat[start : start + _BLOCK]
            sums += np.roll((block * _signs()).reshape(-1, _BUCKETS).sum(0), number)
    return tuple(sums.tolist())


@functools.cache
def _signs() -> Array:
    return np.random.default_rng(_SEED).integers(0, 2, _BLOCK) * 2.0 - 1
