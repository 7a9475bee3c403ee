"""A kernel as a diff or a baseline knows it: what it computes, and what it costs with the device to itself."""

from typing import Any, NamedTuple


class Cost(NamedTuple):
    layer: str  # the nodes that do its main work
    ops: str
    shape: str  # its first word is the kind of kernel
    dtype: str
    latency_us: float  # of one run
    runs: int = 1
    kernel: str | None = None  # this and the nodes are not kept in a baseline
    nodes: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return self.shape.partition(" ")[0].lower()

    @property
    def total_us(self) -> float:
        return self.latency_us * self.runs

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"nodes": list(self.nodes)}
