"""From an ONNX model and the user's sizes to a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx

from cdmpp.e2e.graph import Graph
from cdmpp.e2e.guesses import Guesses
from cdmpp.e2e.inference import Type, Value, read_type
from cdmpp.e2e.limits import LimitError
from cdmpp.e2e.order import Wiring
from cdmpp.e2e.packing import pack_activations
from cdmpp.e2e.rebatch import rebatch
from cdmpp.e2e.site import MismatchError
from cdmpp.e2e.sizes import Binding, Sizes, bind, check_names
from cdmpp.e2e.strays import Flag, refuse_strays, skipping_strays
from cdmpp.e2e.trace import Frame, Tracer, check_text, opsets_of
from cdmpp.e2e.weights import fold_weights, weight_inputs
from cdmpp.errors import ModelError, some_of
from cdmpp.zoo.networks import Network

_MOST_RETRIES = 6


@dataclass(frozen=True)
class Traced:
    graph: Graph  # with the nodes that work on weights alone
    values: Mapping[str, Value]
    guesses: Guesses


@dataclass(frozen=True)
class Loaded:
    graph: Graph
    batch: int
    assumptions: tuple[str, ...]
    warnings: tuple[tuple[str, str], ...]  # each a code and a message
    traced: Traced


def model_inputs(model: onnx.ModelProto) -> dict[str, Type]:
    """The graph's inputs, without those that have a stored value."""
    graph = model.graph
    if not graph.output or not model.opset_import:
        raise ModelError("The model has no outputs or names no opset, so it is empty or damaged.")
    check_text(graph.name, *(opset.domain for opset in model.opset_import))
    for info in (*graph.input, *graph.output, *graph.value_info):
        check_text(info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim))
    stored = {tensor.name for tensor in graph.initializer} | {tensor.values.name for tensor in graph.sparse_initializer}
    inputs = {}
    for info in graph.input:
        if info.name not in stored:
            kind = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
            inputs[info.name] = read_type(kind)
            if not inputs[info.name].dtype:
                raise ModelError(f"The input '{info.name}' is not a plain tensor, but a sequence, a map or untyped.")
    return inputs


def load(model: onnx.ModelProto, sizes: Sizes) -> Loaded:
    inputs, wiring = model_inputs(model), Wiring(model)
    declared = {name: typed.shape for name, typed in inputs.items()}
    unused = inputs.keys() - wiring.plan(wiring.graph).needed
    binding = bind(declared, sizes, unused)
    traced = trace(wiring, inputs, binding, sizes)
    check_names(declared, sizes, [*traced.guesses.used, *traced.guesses.made])

    static = [name for name, typed in inputs.items() if typed.static is not None and name not in sizes.shapes]
    if weights := weight_inputs(traced.graph, static):
        # Only now is it known which input is the first with a batch.
        data = {name: shape for name, shape in declared.items() if name not in weights and name not in unused}
        shapes, binding = binding.shapes, bind(data, sizes)
        if shapes != shapes | binding.shapes:
            traced = trace(wiring, inputs, replace(binding, shapes=shapes | binding.shapes), sizes)
        listed = some_of([f"'{name}'" for name in weights], 3)
        binding.assumptions.append(
            f"Inputs that are used as weights count as weights: {listed}. --shape makes one data."
        )

    graph = pack_activations(fold_weights(replace(traced.graph, inputs=tuple(binding.shapes)), weights))
    if binding.exported_batch:
        graph = rebatch(graph, binding.exported_batch, binding.batch)
        binding.assumptions.append(
            f"The model was exported for a batch of {binding.exported_batch}, and was re-batched."
        )
    return Loaded(graph, binding.batch, tuple(binding.assumptions), tuple(traced.guesses.warnings()), traced)


def load_several(networks: Sequence[Network], sizes: Sizes) -> list[Loaded]:
    """Each takes the sizes whose names it has. One that none of them has is an error."""
    strays: list[dict[Flag, str]] = [{} for _ in networks]
    loaded = [
        skipping_strays(partial(load, network.model), replace(sizes, defaults=network.default_dims), own)
        for network, own in zip(networks, strays, strict=True)
    ]
    refuse_strays(strays)
    return loaded


def trace(wiring: Wiring, types: Mapping[str, Type], binding: Binding, sizes: Sizes) -> Traced:
    """A guessed size often has to equal another, as a mask's length does. The node that fails shows which."""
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
            errors.append(ModelError(f"{error} {guesses.advice(name)}"))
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
    scope = tracer.scope
    inputs = {name: scope.add(name, shape, types[name].dtype) for name, shape in binding.shapes.items()}
    results = tracer.run(wiring.graph, Frame(opsets_of(wiring.model)), inputs)
    outputs = [name for result in results for name in scope.tensors_of(result)] + scope.read_by_host
    graph = Graph(tuple(scope.nodes), scope.tensors, tuple(inputs), tuple(dict.fromkeys(filter(None, outputs))))
    return Traced(graph.pruned(), scope.values, guesses)
