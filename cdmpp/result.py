"""The answers to an estimate and to a ranking. Their fields are those of the JSON."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any

FORMAT_VERSION = 1
_TRANSFER_WORTH_SHOWING = 0.1  # of the latency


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
    shape: str
    flops: int
    bytes: int
    unit: str
    critical: bool

    @property
    def total_us(self) -> float:
        return self.latency_us * self.runs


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
    streams: int
    inputs: Mapping[str, tuple[int, ...]] = field(hash=False)
    latency_ms: float
    interval_ms: tuple[float, float]
    interval_widened_by: tuple[str, ...]
    critical_path_ms: float
    transfer_ms: float
    throughput_per_s: float
    prompt_tokens: int | None
    output_tokens: int | None
    ttft_ms: float | None
    tpot_ms: float | None
    kv_cache_bytes: int | None
    macs: int
    peak_memory_bytes: int
    device_memory_bytes: int
    usable_memory_bytes: int
    fits: bool
    evidence: str
    estimator_id: str
    fallback_share: float
    assumptions: tuple[str, ...]
    warnings: tuple[Notice, ...]
    kernels: tuple[Kernel, ...] = field(repr=False)
    explanation: tuple[ExplainedProgram, ...] = field(repr=False)
    gpus: int = 1
    kv_dtype: str | None = None
    tokens_per_s: float | None = None
    ttft_interval_ms: tuple[float, float] | None = None
    tpot_interval_ms: tuple[float, float] | None = None

    def to_dict(self) -> dict[str, Any]:
        """What `--format json` prints."""
        return json_of(self)

    def _repr_html_(self) -> str:
        from cdmpp.reports.notebook import estimate_html

        return estimate_html(self)


@dataclass(frozen=True)
class Row:
    """One model on one device. The figures are None where `reason` says why there are none."""

    model: str
    device: str
    device_title: str
    runtime: str | None
    dtype: str | None
    batch: int | None
    dims: Mapping[str, int | str] = field(hash=False)
    case: str
    evidence: str | None = None
    rank: int | None = None
    too_close_to_call: tuple[str, ...] = ()
    latency_ms: float | None = None
    interval_ms: tuple[float, float] | None = None
    interval_widened_by: tuple[str, ...] = ()
    throughput_per_s: float | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    peak_memory_bytes: int | None = None
    device_memory_bytes: int | None = None
    fits: bool | None = None
    price_per_hour: float | None = None
    cost_per_million: float | None = None
    estimator_id: str | None = None
    fallback_share: float | None = None
    reason: str | None = None
    assumptions: tuple[str, ...] = field(default=(), repr=False)
    warnings: tuple[Notice, ...] = ()
    usable_memory_bytes: int | None = None
    transfer_ms: float | None = None
    gpus: int | None = None
    kv_dtype: str | None = None
    tokens_per_s: float | None = None
    ttft_interval_ms: tuple[float, float] | None = None
    tpot_interval_ms: tuple[float, float] | None = None
    cost_per_hour: float | None = None  # of all its GPUs, while `price_per_hour` is that of one
    cost_per_million_tokens: float | None = None  # of output
    # The rest are of the fleet that carries `requests_per_s`.
    replicas: int | None = None
    replicas_at_top: int | None = None  # if the device is as slow as the top of the range
    p95_ms: float | None = None  # of a request, with its waits and copies
    ttft_p95_ms: float | None = None
    fill_ms: float | None = None  # for which a batch stays open
    utilisation: float | None = None


@dataclass(frozen=True)
class Ranking:
    format_version: int
    sort: str
    max_batch_under_ms: float | None
    too_close_margin: float
    currency: str | None
    warnings: tuple[Notice, ...]
    rows: tuple[Row, ...]
    max_ttft_ms: float | None = None
    max_tpot_ms: float | None = None
    requests_per_s: float | None = None
    largest_batch: bool = False
    hold_at: str = "middle"

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.rows[index]

    def to_dict(self) -> dict[str, Any]:
        """What `--format json` prints."""
        return json_of(self)

    def _repr_html_(self) -> str:
        from cdmpp.reports.notebook import ranking_html

        return ranking_html(self)


def transfer_matters(result: Estimate | Row) -> bool:
    """Whether the copies between host and device are long enough to show to people."""
    return bool(result.latency_ms and (result.transfer_ms or 0) >= _TRANSFER_WORTH_SHOWING * result.latency_ms)


def first_of_each_code(notices: Iterable[tuple[str, Notice]]) -> list[tuple[str, str]]:
    """Pairs of a model and a message. A model's first notice of a code stands for those on other devices."""
    firsts: dict[tuple[str, str], tuple[str, str]] = {}
    for model, notice in notices:
        firsts.setdefault((model, notice.code), (model, notice.message))
    return list(firsts.values())


def json_of(answer: Any) -> dict[str, Any]:
    return dict(json.loads(json.dumps(answer, default=lambda x: vars(x) if is_dataclass(x) else x.item())))
