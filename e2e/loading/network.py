"""Load a network at the user's sizes. A module is traced again at those sizes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import onnx

from cdmpp.e2e.loading.constant_calls import folded_calls, work_on_trained_weights
from cdmpp.e2e.loading.fold_weights import fold_weights
from cdmpp.e2e.loading.load import Loaded, load, model_inputs, trace
from cdmpp.e2e.loading.module_sizes import batched_input, module_sizes
from cdmpp.e2e.loading.rebatch import is_time_major
from cdmpp.e2e.loading.shared_flags import Flag, refuse_strays, skipping_strays
from cdmpp.e2e.loading.sizes import Binding, Sizes
from cdmpp.e2e.loading.wiring import Wiring
from cdmpp.e2e.operators import pytorch as marks
from cdmpp.errors import ModelError
from cdmpp.zoo.networks.network import LiveModule, Network


def load_network(network: Network, sizes: Sizes, *, train: bool = False) -> Loaded:
    """With `train`, a module is traced in training mode. The graph is still its forward pass alone."""
    if network.module:
        loaded, model = _load_module(network, network.module, sizes, train)
    else:
        loaded, model = load(network.model, sizes), network.model
    return _as_pytorch_runs_it(model, loaded, train) if model.producer_name == marks.PRODUCER else loaded


def load_several(networks: Sequence[Network], sizes: Sizes) -> list[Loaded]:
    """Each network takes the sizes whose names it has. A name that none of them has is an error."""
    strays: list[dict[Flag, str]] = [{} for _ in networks]
    loaded = [
        skipping_strays(partial(load_network, network), replace(sizes, defaults=network.default_dims), own)
        for network, own in zip(networks, strays, strict=True)
    ]
    refuse_strays(strays)
    return loaded


def _load_module(network: Network, module: LiveModule, sizes: Sizes, train: bool) -> tuple[Loaded, onnx.ModelProto]:
    wanted = module_sizes(module, sizes, _batch_axis(network, module))
    errors = []
    for shapes in wanted.candidates:
        try:
            traced = network if shapes == module.shapes and not train else module.trace(shapes, train)
        except ModelError as error:
            errors.append(error)
            continue
        notes = [note for note in traced.assumptions if note not in network.assumptions]
        loaded = replace(_load_static(traced.model), module_shapes=shapes)
        return replace(loaded, batch=wanted.batch, assumptions=(*wanted.assumptions, *notes)), traced.model
    raise errors[0]


def _load_static(model: onnx.ModelProto) -> Loaded:
    """A traced model's inputs are all data, and have their final shapes. An export may have weights among them."""
    if model.producer_name != marks.PRODUCER:
        return load(model, Sizes())
    inputs = model_inputs(model)
    shapes = {name: typed.static or () for name, typed in inputs.items()}
    traced = trace(Wiring(model), inputs, Binding(shapes, {}, 1, None, False, []), Sizes())
    return Loaded(fold_weights(traced.graph), 1, (), tuple(traced.guesses.warnings()), traced)


def _batch_axis(network: Network, module: LiveModule) -> int:
    name = batched_input(module)
    if name is None or not module.may_be_time_major:
        return 0
    graph = _load_static(network.model).graph
    return 1 if is_time_major(graph, name if name in graph.inputs else graph.inputs[0]) else 0


def _as_pytorch_runs_it(model: onnx.ModelProto, loaded: Loaded, train: bool) -> Loaded:
    """Add what only a traced module says: which weights are trained, and which calls read no input."""
    graph, unfolded, trained = loaded.graph, loaded.traced.graph, _trained(model, loaded)
    is_as_traced = graph.inputs == unfolded.inputs and all(
        graph.tensors[x] == unfolded.tensors[x] for x in graph.inputs
    )
    if train and is_as_traced:  # A stored trace may have been re-batched.
        graph = fold_weights(unfolded, kept=work_on_trained_weights(unfolded, trained))
    frozen = frozenset(name for name, tensor in graph.tensors.items() if tensor.constant and name not in trained)
    return replace(loaded, graph=graph, frozen=frozen, folded_calls=folded_calls(graph, model))


def _trained(model: onnx.ModelProto, loaded: Loaded) -> set[str]:
    """The trained weights, and the tensors that they go into."""
    trained = {x.name for x in model.graph.initializer if any(entry.key == marks.TRAINED for entry in x.metadata_props)}
    for node in loaded.traced.graph.nodes:
        if node.operator.name != "detach" and not trained.isdisjoint(node.inputs):
            trained.update(node.outputs)
    return trained
