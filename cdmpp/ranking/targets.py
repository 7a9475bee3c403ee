"""The latency targets of a ranking, and which end of an estimate's range is held to them."""

import math
from dataclasses import dataclass, fields, replace
from numbers import Real

from cdmpp.errors import Error
from cdmpp.result import Estimate

HOLD_AT = ("middle", "top")
_MOST_REQUESTS_PER_S, _LEAST_REQUESTS_PER_S = 1e9, 1e-6


@dataclass(frozen=True)
class Targets:
    """Each field is a flag of `rank`."""

    max_batch_under_ms: float | None = None
    max_ttft_ms: float | None = None
    max_tpot_ms: float | None = None
    requests_per_s: float | None = None
    largest_batch: bool = False
    hold_at: str = "middle"

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.default is None):
            value = getattr(self, name)
            if value is not None and (
                isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf
            ):
                raise Error(f"--{name.replace('_', '-')} must be a number above zero, not {value!r}.")
        if self.requests_per_s and not _LEAST_REQUESTS_PER_S <= self.requests_per_s <= _MOST_REQUESTS_PER_S:
            raise Error(f"--requests-per-s must be from {_LEAST_REQUESTS_PER_S:f} to {_MOST_REQUESTS_PER_S:,.0f}.")
        if self.hold_at not in HOLD_AT:
            raise Error(f"Unknown --hold-at '{self.hold_at}'. Choose from {', '.join(HOLD_AT)}.")
        if self.hold_at == "top" and not self.limits_ms and not self.requests_per_s:
            raise Error("--hold-at needs a target, such as --max-batch-under-ms or --requests-per-s.")
        if self.largest_batch and (self.requests_per_s or self.for_tokens):
            raise Error("--largest-batch cannot apply with a load or a target for tokens, which choose the batch.")

    @property
    def limits_ms(self) -> dict[str, float]:
        """By the field of an estimate that each bounds."""
        limits = {"ttft_ms": self.max_ttft_ms, "tpot_ms": self.max_tpot_ms, "latency_ms": self.max_batch_under_ms}
        return {name: ms for name, ms in limits.items() if ms}

    @property
    def for_tokens(self) -> bool:
        return bool(self.max_ttft_ms or self.max_tpot_ms)

    @property
    def choose_batch(self) -> bool:
        return bool(self.limits_ms or self.requests_per_s or self.largest_batch)

    def held(self, estimate: Estimate) -> Estimate:
        """With the times that must meet the targets."""
        return at_top(estimate) if self.hold_at == "top" else estimate

    def missed(self, estimate: Estimate) -> dict[str, float]:
        held = self.held(estimate)
        return {name: ms for name, ms in self.limits_ms.items() if getattr(held, name) > ms}


def at_top(estimate: Estimate) -> Estimate:
    ttft, tpot = (ends and ends[1] for ends in (estimate.ttft_interval_ms, estimate.tpot_interval_ms))
    return replace(estimate, latency_ms=estimate.interval_ms[1], ttft_ms=ttft, tpot_ms=tpot)
