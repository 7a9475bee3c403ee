"""A branch is replaced by the one that runs, and a loop is unrolled."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import onnx

from cdmpp.e2e.ir import limits
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.operators import loop_bounds
from cdmpp.e2e.operators.data_dependent import Guess
from cdmpp.e2e.operators.onnx_inference import read_type
from cdmpp.e2e.operators.site import Rule, Site
from cdmpp.e2e.operators.structure import sequence, stack, take
from cdmpp.errors import ModelError

# Exporters write a `while` loop with the largest integer as its trip count.
_NO_TRIP_COUNT = 2**31 - 1
_ASSUMED_TRIPS, _ASSUMED_INNER_TRIPS = 100, 10  # of an unbounded loop, and of one inside another
_MACS_PER_BYTE = 32  # about what a GPU does in the time that it moves a byte


class _Branch(NamedTuple):
    cost: int
    name: str
    outputs: list[str]
    outside: list[str]
    read_by_host: list[str]
    guesses: dict[str, Guess]
    branches: dict[str, str]


def _run(s: Site, body: onnx.GraphProto, inputs: Sequence[str] = ()) -> list[str]:
    if s.frame is None or len(inputs) != len(body.input):
        raise s.mismatch(f"its body takes {len(body.input)} inputs")
    return s.tracer.run(body, s.frame, {info.name: x for info, x in zip(body.input, inputs, strict=True)})


def _if(s: Site) -> list[str]:
    guesses = s.tracer.guesses
    if guesses.given(s, s.inputs[0]):
        return _run(s, s.attr("then_branch" if guesses.value(s, s.inputs[0]).item() else "else_branch"))
    tried, errors = [], []
    for name in ("then_branch", "else_branch"):
        try:
            tried.append(_try_branch(s, name))
        except limits.LimitError:
            raise
        except ModelError as error:  # Such a branch cannot run at these sizes.
            errors.append(error)
    if not tried:
        raise errors[0]
    taken = max(tried, key=lambda branch: branch.cost)
    # What either branch reads from outside has run before the choice is made.
    outside = (name for branch in tried for name in branch.outside)
    s.draft.read_by_host += [s.inputs[0], *taken.read_by_host, *outside]
    guesses.made, guesses.branches = taken.guesses, taken.branches | {s.origin.name: taken.name}
    return taken.outputs


def _try_branch(s: Site, name: str) -> _Branch:
    """Trace a branch and cost it. Its nodes stay in the draft, where they are dead unless it is taken."""
    draft, guesses = s.draft, s.tracer.guesses
    first, before = len(draft.nodes), (draft.read_by_host, guesses.made, guesses.branches)
    draft.read_by_host, guesses.made, guesses.branches = [], dict(guesses.made), dict(guesses.branches)
    try:
        outputs = _run(s, s.attr(name))
        results = [x for output in outputs for x in draft.tensors_of(output)]
        needed = dict.fromkeys([*results, *draft.read_by_host])
        cost = _MACS_PER_BYTE * sum(draft.tensors[x].bytes for x in results)
        for node in reversed(draft.nodes[first:]):
            if not needed.keys().isdisjoint(node.outputs) and not draft.tensors[node.output].constant:
                needed |= dict.fromkeys(node.inputs)
                moved = () if node.op == "Reshape" else (*node.inputs, node.output)
                traffic = sum(draft.tensors[x].bytes for x in moved)
                cost += describe.node_macs(draft.tensors, node) + _MACS_PER_BYTE * traffic
        inside = {x for node in draft.nodes[first:] for x in node.outputs}
        outside = [x for x in needed if x in draft.producer and x not in inside and not draft.tensors[x].constant]
        return _Branch(cost, name, outputs, outside, draft.read_by_host, guesses.made, guesses.branches)
    finally:
        draft.read_by_host, guesses.made, guesses.branches = before


def _check_trips(s: Site, trips: int) -> None:
    if trips > limits.MAX_TRIPS:
        raise limits.LimitError(f"The loop '{s.origin.name}' runs over {limits.MAX_TRIPS:,} times, which is the limit.")


@contextlib.contextmanager
def _trip(s: Site, index: int, trips: int | None) -> Iterator[None]:
    """`trips` is given where the loop is sure to run that often. One trip then shows what the rest would take."""
    tracer = s.tracer
    _check_trips(s, trips or index + 1)
    tracer.guesses.loops.append(trips or 1)
    try:
        with tracer.visits.first_of(trips - index if trips else 1):
            yield
    finally:
        tracer.guesses.loops.pop()


def _first_state(s: Site, names: Sequence[str]) -> list[str]:
    """An engine runs the first trip like any other, even from a state of zeros. Counters and sizes stay known."""

    def carried(x: str) -> str:
        tensor = s.draft.tensors.get(x)
        if tensor and tensor.constant and "float" in tensor.dtype and tensor.size > 1:
            return s.primitive("Reshape", [x], tensor.shape, tensor.dtype, varies=True)
        return x

    return [carried(x) for x in names]


def _loop(s: Site) -> list[str]:
    try:
        return _unrolled(s)
    except limits.LimitError as error:
        guess = s.tracer.guesses.made.get(s.origin.name)
        if guess is None or not guess.bounded:
            raise
        raise limits.LimitError(f"{error} {s.tracer.guesses.advice(s.origin.name)}") from None


def _unrolled(s: Site) -> list[str]:
    """A loop that the data can end runs to its bound, which is its trip count or a counter in its condition."""
    body, guesses = s.attr("body"), s.tracer.guesses
    assumed = _ASSUMED_INNER_TRIPS if guesses.loops else _ASSUMED_TRIPS
    go, state = s.input(1) or s.const(True, "bool"), _first_state(s, s.inputs[2:])
    stated = int(guesses.value(s, s.inputs[0], assumed).item()) if s.input(0) else _NO_TRIP_COUNT
    trips = bound = None if stated >= _NO_TRIP_COUNT else max(stated, 0)
    has_condition, runs_all_trips = bool(s.input(1)), not s.input(1) or loop_bounds.keeps_going(body)
    scanned: list[list[str]] = [[] for _ in body.output[1 + len(state) :]]
    margins: list[int] = []
    for index in count():
        if has_condition and (flag := s.value(go)) is None:
            s.draft.read_by_host.append(go)
            before, margins = margins if index > 1 else [], loop_bounds.margins(s.draft, go)
            left = loop_bounds.trips_left(before, margins)
            if left is not None and index + left < (bound or _NO_TRIP_COUNT):
                bound, runs_all_trips = index + left, False
            if not runs_all_trips or trips is None:
                trips = guesses.size(s.origin.name, assumed if bound is None else bound, bounded=bound is not None)
                # A counter shows its pace only after two trips, and may yet end the loop sooner.
                runs_all_trips = index > 1 or not margins
        elif has_condition and flag is not None and not flag.item():
            break
        if trips is not None and index >= trips:
            break
        with _trip(s, index, (limits.MAX_TRIPS + 1 if trips is None else trips) if runs_all_trips else None):
            go, *results = _run(s, body, [s.const(index), s.const(True, "bool"), *state])
        state = results[: len(state)]
        for parts, part in zip(scanned, results[len(state) :], strict=True):
            parts.append(part)
    infos = body.output[1 + len(state) :]
    return [*state, *(_stacked(s, parts, info, 0) for parts, info in zip(scanned, infos, strict=True))]


def _stacked(s: Site, parts: Sequence[str], info: onnx.ValueInfoProto, axis: int) -> str:
    if parts:
        return stack(s, parts, axis)
    stated = read_type(info.type)
    return s.draft.add(info.name, (0, *(stated.static or ())), stated.dtype or "float32")


def _scan(s: Site) -> list[str]:
    if s.opset >= 9:
        return _scan_steps(s, s.inputs)
    # Opset 8 has a batch axis ahead of everything, and sequence lengths as its first input.
    _check_trips(s, s.shape(1)[0])
    items = [_scan_steps(s, [take(s, x, 0, i) for x in s.inputs[1:]]) for i in range(s.shape(1)[0])]
    return [stack(s, parts, 0) for parts in zip(*items, strict=True)]


def _scan_steps(s: Site, inputs: list[str]) -> list[str]:
    body, sources = s.attr("body"), s.attr("num_scan_inputs")
    state, sequences = _first_state(s, inputs[:-sources]), inputs[-sources:]
    axes = s.attr("scan_input_axes", [0] * len(sequences))
    backwards = s.attr("scan_input_directions", s.attr("directions", [0] * len(sequences)))
    trips, infos = s.shape(sequences[0])[axes[0]], body.output[len(state) :]
    steps = []
    for index in range(trips):
        with _trip(s, index, trips):
            at = (trips - 1 - index if back else index for back in backwards)
            items = [take(s, x, axis, i) for x, axis, i in zip(sequences, axes, at, strict=True)]
            results = _run(s, body, [*state, *items])
        state = results[: len(state)]
        steps.append(results[len(state) :])
    out_axes, out_backwards = (s.attr(f"scan_output_{what}", [0] * len(infos)) for what in ("axes", "directions"))
    scanned = ([step[i] for step in steps][:: -1 if back else 1] for i, back in enumerate(out_backwards))
    return [*state, *(_stacked(s, *each) for each in zip(scanned, infos, out_axes, strict=True))]


def _sequence_map(s: Site) -> list[str]:
    body, sequences = s.attr("body"), s.draft.sequences
    trips, steps = sequences[s.inputs[0]].length, []
    for index in range(trips):
        with _trip(s, index, trips):
            steps.append(_run(s, body, [sequences[x].shared[index] if x in sequences else x for x in s.inputs]))
    return [sequence(s, [step[i] for step in steps]) for i in range(len(body.output))]


RULES: dict[str, Rule] = {"If": _if, "Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}
