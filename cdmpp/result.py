"""The answer to an estimate. Its fields are those of the JSON."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Notice:
    code: str
    message: str


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str
    dtype: str
    nodes: tuple[str, ...]
    ops: tuple[str, ...]
    start_us: float
    latency_us: float
    bound: str
    source: str
    phase: str | None
    runs: int
    schedule: str | None


@dataclass(frozen=True)
class AstLeaf:
    position: int
    features: Mapping[str, float] = field(hash=False)


@dataclass(frozen=True)
class ExplainedProgram:
    kernel: str
    schedule: str
    latency_us: float
    runs: int
    loop_nest: tuple[str, ...]
    compact_ast: tuple[AstLeaf, ...]


@dataclass(frozen=True)
class Estimate:
    format_version: int
    model: str
    device: str
    device_title: str
    runtime: str
    dtype: str
    weight_dtype: str | None
    batch: int
    inputs: Mapping[str, tuple[int, ...]] = field(hash=False)
    latency_ms: float
    interval_ms: tuple[float, float]
    throughput_per_s: float
    prompt_tokens: int | None
    output_tokens: int | None
    ttft_ms: float | None
    tpot_ms: float | None
    kv_cache_bytes: int | None
    macs: int
    peak_memory_bytes: int
    device_memory_bytes: int
    fits: bool
    evidence: str
    estimator_id: str
    fallback_share: float
    assumptions: tuple[str, ...]
    warnings: tuple[Notice, ...]
    kernels: tuple[Kernel, ...] = field(repr=False)
    explanation: tuple[ExplainedProgram, ...] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What `--format json` prints."""
        return dict(json.loads(json.dumps(asdict(self))))
