"""The sentences under a ranking, on how to read it and on what was assumed."""

from collections.abc import Iterator, Sequence

from cdmpp.errors import some_of
from cdmpp.output.quantities import format_number
from cdmpp.output.repeats import grouped
from cdmpp.ranking.batches import BOUND_BY_MEMORY
from cdmpp.result import Ranking, Row, transfer_matters

_EVIDENCE = {
    "calibrated": "it was timed and adapted to",
    "whole-model": "whole models were timed on it",
    "kernels": "some were measured on the part",
    "spec-sheet": "nothing was measured",
}
_MOST_ASSUMPTIONS = 6


def has_token_target(ranking: Ranking) -> bool:
    return bool(ranking.max_ttft_ms or ranking.max_tpot_ms)


def in_tokens(rows: Sequence[Row]) -> bool:
    """Whether every row that has figures is a language model's."""
    return {row.ttft_ms is not None for row in rows if row.latency_ms} == {True}


def notes_on(ranking: Ranking) -> Iterator[str]:
    timed = [row for row in ranking if row.latency_ms]
    if any(row.too_close_to_call for row in timed):
        yield (
            f"A range of places means too close to call: within about {ranking.too_close_margin:.0%} of each other,"
            " which is our error on the ratio of two such estimates."
        )
    if kinds := list(_evidence(timed, with_devices=names_evidence_in_a_note(ranking))):
        yield f"Evidence: {'; '.join(kinds)}."
    yield from _fleet_notes(ranking, timed) if ranking.requests_per_s else _busy_notes(ranking, timed)
    if full := [row.device for row in timed if BOUND_BY_MEMORY in row.assumptions]:
        yield f"Memory, not the latency target, bounds the batch on {some_of(list(dict.fromkeys(full)), 4)}."
    if guessed := [row for row in timed if row.fallback_share and row.rank]:
        worst = max(guessed, key=lambda row: row.fallback_share or 0)
        yield (
            f"Places rest in part on fallback prices, which may be far too low: up to {worst.fallback_share:.1%} of the"
            f" latency, for {worst.model} on {worst.device}."
        )
    cases = grouped(timed, lambda row: (row.model, row.case))
    exceptions = (note for rows in cases for field in ("dtype", "runtime") for note in _exceptions(rows, field))
    for notes in (list(dict.fromkeys(exceptions)), _assumptions(timed)):
        yield from notes[:_MOST_ASSUMPTIONS]
        if len(notes) > _MOST_ASSUMPTIONS:
            yield f"{len(notes) - _MOST_ASSUMPTIONS:,} more such notes follow from the rows of --format json."


def _fleet_notes(ranking: Ranking, timed: Sequence[Row]) -> Iterator[str]:
    if not any(row.replicas for row in timed):
        return
    if ranking.hold_at == "middle":
        yield "Brackets hold the replicas that are needed if the device is as slow as the top of its 80% range."
    yield "p95 counts the wait for a batch to fill, the queue and the copies, for requests that arrive at random."
    if in_tokens(timed):
        yield "First is the first token's p95. A batch runs to its end, so an engine that adds to one can do better."
    else:
        yield "Fill is how long a batch stays open, and Used the share of the fleet's capacity that the load takes."


def _busy_notes(ranking: Ranking, timed: Sequence[Row]) -> Iterator[str]:
    """On figures for a device that is always busy."""
    if in_tokens(timed):
        yield "Brackets hold the 80% range. Tok/s is the output tokens of the whole batch, over the whole request."
    if has_token_target(ranking):
        unbounded = "" if ranking.max_ttft_ms or ranking.max_batch_under_ms else " --max-ttft-ms bounds that wait."
        yield f"A batch's prompts are read together, before any first token.{unbounded}"
    if ranking.hold_at == "middle" and (has_token_target(ranking) or ranking.max_batch_under_ms):
        yield "Targets apply to the estimates. --hold-at top applies them to the top of each range."
    if any(map(transfer_matters, timed)):
        copies = [row.transfer_ms or 0 for row in timed]
        span = " to ".join(dict.fromkeys(map(format_number, (min(copies), max(copies)))))
        yield f"Copying inputs and outputs takes {span} ms more, which times, rates, costs and places leave out."
    priced = [row for row in timed if row.cost_per_million is not None]
    if any(row.cost_per_million_tokens is None for row in priced):
        yield "Cost is for a million inferences, with the device always busy."
    if any(row.cost_per_million_tokens is not None for row in priced):
        yield "A language model's cost is for a million output tokens, with all its GPUs always busy."


def names_evidence_in_a_note(ranking: Ranking) -> bool:
    """A terminal then has no room for the column."""
    return in_tokens(ranking.rows) or bool(ranking.requests_per_s)


def _evidence(timed: Sequence[Row], *, with_devices: bool) -> Iterator[str]:
    for name, text in _EVIDENCE.items():
        if devices := list(dict.fromkeys(row.device for row in timed if row.evidence == name)):
            which = f" ({', '.join(devices)})" if with_devices else ""
            yield f"{name}{which} means that {text}"


def _assumptions(timed: Sequence[Row]) -> list[str]:
    """Those that hold on every device for a model and case. Each names its models, unless it holds for all."""
    models: dict[str, dict[str, None]] = {}
    for rows in grouped(timed, lambda row: (row.model, row.case)):
        for note in rows[0].assumptions:
            about_one_part = "this part" in note and len(timed) > 1
            if note != BOUND_BY_MEMORY and not about_one_part and all(note in row.assumptions for row in rows):
                models.setdefault(note, {})[rows[0].model] = None
    count = len({row.model for row in timed})
    return [note if len(own) == count else f"{some_of(list(own), 2)}: {note}" for note, own in models.items()]


def _exceptions(rows: Sequence[Row], field: str) -> Iterator[str]:
    usual, *others = sorted(grouped(rows, lambda row: getattr(row, field)), key=len, reverse=True)
    for odd in others:
        devices = some_of(sorted(row.device for row in odd), 4)
        yield f"The {field} is {getattr(usual[0], field)}, but {getattr(odd[0], field)} on {devices}."
