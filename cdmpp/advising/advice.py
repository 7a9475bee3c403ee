"""The answer of `cdmpp advise`. Its fields are those of the JSON."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from cdmpp.errors import some_of
from cdmpp.output.html import html
from cdmpp.output.quantities import format_time, time_unit
from cdmpp.output.render import Column, Report, Section
from cdmpp.result import Notice, json_of

LEAST_GAIN = 0.02
QUALITY = "The model's quality is not checked. A narrower dtype can change its results, and so can a new width."
_LAYERS_SHOWN = 3
_CSV_FIELDS = ("kind", "change", "gain", "latency_ms", "batch", "transfer_ms", "peak_memory_bytes")


@dataclass(frozen=True)
class WiderLayers:
    layers: tuple[str, ...]
    old: int
    new: int


@dataclass(frozen=True)
class Suggestion:
    kind: str  # dtype, runtime, batch, layout, width, attention or copies
    change: str  # what to do, for people
    settings: Mapping[str, Any] = field(hash=False)  # the keywords of `cdmpp.estimate` that make the change, if any do
    widths: tuple[WiderLayers, ...]
    layers: tuple[str, ...]  # that gain most
    gain: float  # the share of an item's time that is saved
    gain_interval: tuple[float, float]
    latency_ms: float  # This and the rest are of the changed model.
    batch: int
    transfer_ms: float
    peak_memory_bytes: int


@dataclass(frozen=True)
class Advice:
    format_version: int
    model: str
    device: str
    device_title: str
    runtime: str
    dtype: str
    batch: int
    latency_ms: float
    interval_ms: tuple[float, float]
    transfer_ms: float
    suggestions: tuple[Suggestion, ...]  # the largest gain first
    assumptions: tuple[str, ...]
    warnings: tuple[Notice, ...]

    def __iter__(self) -> Iterator[Suggestion]:
        return iter(self.suggestions)

    def __len__(self) -> int:
        return len(self.suggestions)

    def __getitem__(self, index: int) -> Suggestion:
        return self.suggestions[index]

    def to_dict(self) -> dict[str, Any]:
        """What `--format json` prints."""
        return json_of(self)

    def _repr_html_(self) -> str:
        return html(advice_report(self), self.warnings)


def advice_report(advice: Advice) -> Report:
    now = f"{format_time(advice.latency_ms)} at batch {advice.batch}, in {advice.dtype} under {advice.runtime}"
    unit = time_unit(*(x.latency_ms for x in advice))
    columns = [Column(title, numeric=True) for title in ("Saves", "Range", unit.name)]
    rows = [[f"{x.gain:.0%}", _span(x), unit.number(x.latency_ms), x.change, _layers(x)] for x in advice]
    entries = []
    for x in advice:
        lines = [x.change, f"Saves {_span(x)}. It then takes {format_time(x.latency_ms)}."]
        entries.append((f"{x.gain:4.0%}  ", [*lines, f"Layers: {_layers(x)}"] if x.layers else lines))
    caption = "The time that each change saves by itself, for an item of the batch"
    columns += [Column("Change", wraps=True), Column("Layers", wraps=True)]
    whole = {name: getattr(advice, name) for name in ("model", "device", "runtime", "dtype")}
    whole |= {"old_latency_ms": advice.latency_ms, "old_batch": advice.batch}
    return Report(
        data=advice.to_dict(),
        records=[whole | _record(x) for x in advice.suggestions or [None]],
        title=f"{advice.model} on {advice.device_title} ({advice.device})",
        facts=[("Now", now)],
        sections=[Section(caption, columns, rows, in_terminal=Section(caption, entries=entries))],
        notes=[QUALITY if rows else f"No change that was tried saves {LEAST_GAIN:.0%}.", *advice.assumptions],
    )


def _span(suggestion: Suggestion) -> str:
    return " to ".join(f"{round(100 * end)}%" for end in suggestion.gain_interval)


def _layers(suggestion: Suggestion) -> str:
    return some_of(suggestion.layers, _LAYERS_SHOWN) if suggestion.layers else ""


def _record(suggestion: Suggestion | None) -> dict[str, object]:
    """With no suggestion there is still one row, for the model's own figures."""
    low, high = suggestion.gain_interval if suggestion else (None, None)
    return {name: suggestion and getattr(suggestion, name) for name in _CSV_FIELDS} | {
        "gain_low": low,
        "gain_high": high,
        "settings": suggestion and json.dumps(suggestion.settings),
        "layers": suggestion and " ".join(suggestion.layers),
    }
