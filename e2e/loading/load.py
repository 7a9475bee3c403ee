"""From an ONNX model and the user's sizes to a graph."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import onnx

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.ir.limits import LimitError
from cdmpp.e2e.loading.constant_calls import FoldedCall
from cdmpp.e2e.loading.fold_weights import fold_weights, shared_inputs, weight_inputs
from cdmpp.e2e.loading.packed_tensors import pack_activations
from cdmpp.e2e.loading.rebatch import RebatchError, is_time_major, rebatch
from cdmpp.e2e.loading.sizes import BatchHint, Binding, OpenSizeError, Sizes, batch_axes, bind, check_names, names_batch
from cdmpp.e2e.loading.tracer import Tracer, check_text, opsets_of
from cdmpp.e2e.loading.wiring import Wiring
from cdmpp.e2e.operators.data_dependent import Guesses
from cdmpp.e2e.operators.onnx_inference import Type, Value, read_type
from cdmpp.e2e.operators.site import Frame, MismatchError, ReshapeError
from cdmpp.errors import ModelError, some_of

_MOST_RETRIES = 6  # of guessed sizes
_BATCH_SECOND = BatchHint(axis=1)


@dataclass(frozen=True)
class Traced:
    graph: Graph  # with the nodes that work on weights alone
    values: Mapping[str, Value]
    guesses: Guesses
    results: tuple[str, ...]  # the graph's outputs, without those that only fix a size or a branch


@dataclass(frozen=True)
class Loaded:
    graph: Graph
    batch: int
    assumptions: tuple[str, ...]
    warnings: tuple[tuple[str, str], ...]  # each a code and a message
    traced: Traced
    module_shapes: dict[str, tuple[int, ...]] | None = None  # of a PyTorch module's inputs, as it was traced
    frozen: frozenset[str] | None = None  # the graph's constants that are not trained, if the model says so
    folded_calls: tuple[FoldedCall, ...] = ()  # of a traced module


def model_inputs(model: onnx.ModelProto) -> dict[str, Type]:
    """The graph's inputs, without those that have a stored value."""
    graph = model.graph
    if not graph.output or not model.opset_import:
        raise ModelError("The model has no outputs or names no opset, so it is empty or damaged.")
    check_text(graph.name, *(opset.domain for opset in model.opset_import))
    for info in (*graph.input, *graph.output, *graph.value_info):
        check_text(info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim))
    stored = {tensor.name for tensor in graph.initializer[:]} | {
        tensor.values.name for tensor in graph.sparse_initializer
    }
    inputs = {}
    for info in graph.input:
        if info.name not in stored:
            kind = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
            inputs[info.name] = read_type(kind)
            if not inputs[info.name].dtype:
                raise ModelError(f"The input '{info.name}' is not a plain tensor, but a sequence, a map or untyped.")
    return _zeros_opened(inputs)


def _zeros_opened(inputs: dict[str, Type]) -> dict[str, Type]:
    """Some converters write an open size as 0. They give themselves away by the batch, which cannot be empty."""
    shapes = [typed.shape for typed in inputs.values() if typed.shape and len(typed.shape) > 1]
    if not shapes or shapes[0][0] != 0:
        return inputs
    return {
        name: typed._replace(shape=typed.shape and tuple(size or "" for size in typed.shape))
        for name, typed in inputs.items()
    }


def load(model: onnx.ModelProto, sizes: Sizes) -> Loaded:
    reader = _Reader(model, sizes)
    try:
        reading = reader.read(BatchHint())
    except LimitError:
        raise
    except ModelError as error:
        if found := reader.with_batch_second() or reader.with_baked_batch(error):
            return found
        raise
    if _loses_its_batch(reading) and (found := reader.with_baked_batch()):
        return found
    if reader.is_time_major(reading):
        try:
            reading = reader.read(_BATCH_SECOND)
        except OpenSizeError:  # What was taken for an open batch is the number of steps.
            if _is_recurrent(reading):
                raise
    return _finished(reading)


class _Reading(NamedTuple):
    """A model at the batch that it was exported for."""

    graph: Graph
    binding: Binding
    traced: Traced
    shared: set[str]  # the inputs that all items of a batch share


class _Reader:
    """One model at the user's sizes, under each guess at where its batch is."""

    def __init__(self, model: onnx.ModelProto, sizes: Sizes) -> None:
        self._inputs, self._wiring, self._sizes = model_inputs(model), Wiring(model), sizes
        self._declared = {name: typed.shape for name, typed in self._inputs.items()}
        self._unused = self._inputs.keys() - self._wiring.live(self._wiring.graph).needed
        self._traces: dict[str, Traced | ModelError] = {}

    def read(self, hint: BatchHint) -> _Reading:
        declared, sizes, unused = self._declared, self._sizes, self._unused
        binding = bind(declared, sizes, unused, hint)
        traced = self._trace(binding)
        check_names(declared, sizes, [*traced.guesses.used, *traced.guesses.made])

        static = [name for name, typed in self._inputs.items() if typed.static is not None and name not in sizes.shapes]
        weights, shared = weight_inputs(traced.graph, static), shared_inputs(traced.graph, static)
        if weights or shared:
            # Only now is it known which input is the first with a batch.
            in_order = sorted(declared, key=lambda name: name in shared)
            data = {name: declared[name] for name in in_order if name not in weights and name not in unused}
            shapes, binding = binding.shapes, bind(data, sizes, hint=hint)
            if shapes != shapes | binding.shapes:
                traced = self._trace(replace(binding, shapes=shapes | binding.shapes))
        if weights:
            listed = some_of([f"'{name}'" for name in weights], 3)
            binding.assumptions.append(
                f"Inputs that are used as weights count as weights: {listed}. --shape makes one data."
            )
        graph = pack_activations(fold_weights(replace(traced.graph, inputs=tuple(binding.shapes)), weights))
        return _Reading(graph, binding, traced, shared)

    def is_time_major(self, reading: _Reading) -> bool:
        """An axis that is called the batch is the batch, whatever the graph does with it."""
        name = next(iter(reading.binding.batch_axes), None)
        if name is None or names_batch(self._declared):
            return False
        declared = self._declared[name]
        opened_to_one = declared and isinstance(declared[0], str) and reading.graph.tensors[name].shape[0] == 1
        if opened_to_one and _is_recurrent(reading):
            # A size of 1 could pass for a batch, so the graph is read with more.
            with contextlib.suppress(ModelError):
                reading = _Reader(self._wiring.model, replace(self._sizes, batch=2)).read(BatchHint())
        return is_time_major(reading.graph, name)

    def with_batch_second(self) -> Loaded | None:
        """Flags that suit no batch on the first axis may be meant for one on the second."""
        if names_batch(self._declared):
            return None
        try:
            reading = self.read(_BATCH_SECOND)
        except ModelError:
            return None
        return _finished(reading) if self.is_time_major(reading) else None

    def with_baked_batch(self, error: ModelError | None = None) -> Loaded | None:
        """The batch of an input is often opened after the export, which leaves the old one written in the graph."""
        if error is not None and not isinstance(error, MismatchError):
            return None
        batch = bind(self._declared, self._sizes, self._unused).batch
        if not batch_axes({name: shape for name, shape in self._declared.items() if shape is not None}):
            return None
        baked = 1
        if isinstance(error, ReshapeError):  # One of its sizes may be the batch at which it has enough elements.
            baked = next((size for size in error.shape if size * error.given == batch * prod(error.shape)), 1)
        if baked in (0, batch):
            return None
        try:
            return _finished(self.read(BatchHint(baked=baked)))
        except RebatchError:
            if error is None or baked > 1:
                return None
            raise
        except ModelError:
            return None

    def _trace(self, binding: Binding) -> Traced:
        key = repr((binding.shapes, binding.dims, binding.resized))
        if key not in self._traces:
            try:
                self._traces[key] = trace(self._wiring, self._inputs, binding, self._sizes)
            except ModelError as error:
                self._traces[key] = error
        if isinstance(found := self._traces[key], ModelError):
            raise found
        return found


def _is_recurrent(reading: _Reading) -> bool:
    return any(node.op == "Recurrence" for node in reading.graph.nodes)


def _loses_its_batch(reading: _Reading) -> bool:
    """Whether a size of 1 that is written in the graph swallows an open batch, as a Reshape to [1, -1, 85] does."""
    graph, batch = reading.graph, reading.binding.batch
    if batch == 1 or reading.binding.exported_batch:
        return False

    def leading(name: str) -> int | None:
        return next(iter(graph.tensors[name].shape), None)

    swallowers = {
        node.op
        for node in graph.nodes
        if (node.source_op in ("Reshape", "Resize") or node.op == ops.OPAQUE)
        and leading(node.output) == 1
        and batch in map(leading, node.inputs[:1])
    }
    return "Resize" in swallowers or (bool(swallowers) and batch not in map(leading, graph.outputs))


def _finished(reading: _Reading) -> Loaded:
    graph, binding, traced, shared = reading
    assumptions = list(binding.assumptions)
    if old := binding.exported_batch:
        batched = replace(graph, inputs=tuple(name for name in graph.inputs if name not in shared))
        graph = replace(rebatch(batched, old, binding.batch, binding.batch_axes, traced.results), inputs=graph.inputs)
        assumptions.append(f"The model was exported for a batch of {old}, and was re-batched.")
        if traced.guesses.made or traced.guesses.used:
            assumptions.append(f"Sizes inside the model are given for a batch of {old}, and grow with the batch.")
        unruled = [node for node in graph.nodes if node.op == ops.OPAQUE and not node.attrs.get("varies")]
        if names := list(dict.fromkeys(node.source_op for node in unruled)):
            assumptions.append(f"Operators that fall back are taken to keep its items apart: {some_of(names, 3)}.")
    return Loaded(graph, binding.batch, tuple(assumptions), tuple(traced.guesses.warnings()), traced)


def trace(wiring: Wiring, types: Mapping[str, Type], binding: Binding, sizes: Sizes) -> Traced:
    """Trace the model. If a guessed size fails to match another at some node, try again with that other size."""
    retried: dict[str, int] = {}
    failed: set[tuple[str, int]] = set()
    errors: list[ModelError] = []
    while len(errors) <= _MOST_RETRIES:
        guesses = Guesses(binding.dims, retried, sizes.values)
        try:
            return _trace_once(wiring, types, binding, sizes, guesses)
        except MismatchError as error:
            if not guesses.made:
                raise
            suspects = [name for name, guess in guesses.made.items() if guess.size in error.sizes]
            name = (suspects or list(guesses.made))[-1]
            errors.append(MismatchError(f"{error} {guesses.advice(name)}"))
            failed.add((name, guesses.made[name].size))
            others = [size for size in reversed(error.sizes) if size > 1 and (name, size) not in failed]
            if not others:
                break
            retried[name] = others[0]
        except ModelError as error:
            if errors:
                break
            guessed = [name for name, guess in guesses.made.items() if not guess.bounded]
            if guessed and isinstance(error, LimitError):
                raise LimitError(f"{error} {guesses.advice(guessed[-1])}") from None
            raise
    raise errors[0]


def _trace_once(wiring: Wiring, types: Mapping[str, Type], binding: Binding, sizes: Sizes, guesses: Guesses) -> Traced:
    tracer = Tracer(wiring, sizes, binding, guesses)
    draft = tracer.draft
    inputs = {name: draft.add(name, shape, types[name].dtype) for name, shape in binding.shapes.items()}
    results = tracer.run(wiring.graph, Frame(opsets_of(wiring.model)), inputs)
    own = tuple(name for result in results for name in draft.tensors_of(result))
    outputs = [*own, *draft.read_by_host]
    graph = Graph(tuple(draft.nodes), draft.tensors, tuple(inputs), tuple(dict.fromkeys(filter(None, outputs))))
    return Traced(graph.pruned(), draft.values, guesses, own)
