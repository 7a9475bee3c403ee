"""Write a graph as a PyTorch module, which issues one of PyTorch's operators for each `Operator` of the graph.

The graph has been through `FindOperators`. An operator in a form that no single call has runs node by node.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx
from torch.nn import functional

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node
from cdmpp.e2e.lowering.torch_rules import RULES, Operands, Proxy, band_mask
from cdmpp.e2e.passes.pytorch.calls import ATTENTION, COPY, Call, calls_of

Shape = tuple[int, ...]

_DROPOUT = 0.1  # The graph does not keep the rate, on which the time hardly depends.
_MASKED_BELOW = -1e3  # A score that is filled with less has no weight after the softmax.
_ATTENTION_RANK = 4  # that the fused kernels need: batch, heads, tokens and width


def to_torch(graph: Graph, constants: Mapping[str, NDArray[Any]], trained: Collection[str] = ()) -> fx.GraphModule:
    """The module takes the graph's leaves that are not among `constants`, and returns a tuple of its outputs.

    If any constants are `trained`, they are its parameters, and its batch norms use each batch's statistics.
    """
    writer = _Writer(graph, constants, trained)
    for call in calls_of(graph):
        writer.write(call)
    writer.code.output(tuple(writer.proxy(name).node for name in graph.outputs))
    return fx.GraphModule(writer.weights, writer.code)


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    """A copy. NumPy's bfloat16 is an extension, which PyTorch does not read."""
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32), dtype=torch.bfloat16)
    return torch.from_numpy(np.array(array, order="C"))


class _Writer:
    def __init__(self, graph: Graph, constants: Mapping[str, NDArray[Any]], trained: Collection[str]) -> None:
        self.graph, self.tensors, self.constants, self._trained = graph, graph.tensors, constants, trained
        self.code, self.weights = fx.Graph(), torch.nn.Module()
        self._tracer = fx.proxy.GraphAppendingTracer(self.code)
        self._stored: dict[str, list[tuple[NDArray[Any], Proxy]]] = {}  # the forms of each weight
        inputs = [name for name in graph.leaves if name not in constants]
        self._proxies: dict[str, Proxy] = {
            name: fx.Proxy(self.code.placeholder(f"x{i}"), self._tracer) for i, name in enumerate(inputs)
        }

    def write(self, call: Call) -> None:
        inner = {name for node in call.nodes[:-1] for name in node.outputs}
        is_read_outside = not inner.isdisjoint(self.graph.outputs) or any(
            reader not in call.nodes for name in inner for reader in self.graph.consumers[name]
        )
        whole = _PRODUCTS.get(call.nodes[0].op) if call.kind == "matmul" else _OPERATORS.get(call.operator.name)
        if whole and not is_read_outside and (result := whole(self, call)) is not None:
            self._proxies[call.output] = result
            return
        for node in call.nodes:
            self.write_node(node)

    def write_node(self, node: Node) -> None:
        operands = Operands(node, self.tensors, self.proxy, self.number, self.constant, bool(self._trained))
        if node.op == "Mul" and len(node.inputs) == 1:  # `FindOperators` writes a dropout so.
            self._proxies[node.output] = functional.dropout(operands.x, _DROPOUT)
        elif node.op not in RULES:
            raise operands.refusal(node.source_op)
        elif node.op == "TopK":
            found = RULES[node.op](operands)
            self._proxies |= {name: found[i] for i, name in enumerate(node.outputs)}
        else:
            self._proxies[node.output] = RULES[node.op](operands)

    def proxy(self, name: str) -> Proxy:
        return self._proxies[name] if name in self._proxies else self.weight(name, self.constants[name])

    def number(self, name: str) -> Any:
        """None unless it is a constant of one element."""
        if name not in self.constants or self.tensors[name].size != 1 or name in self._trained:
            return None
        value = self.constants[name]
        return float(value.item()) if "float" in value.dtype.name else value.item()

    def weight(self, name: str, value: NDArray[Any]) -> Proxy:
        """`value` is the constant as the call wants it. Tied weights that are wanted alike share one tensor."""
        forms = self._stored.setdefault(self.tensors[name].storage or name, [])
        for earlier, proxy in forms:
            if earlier is value or np.array_equal(earlier, value):
                return proxy
        tensor = from_numpy(value)
        forms.append((value, self.constant(torch.nn.Parameter(tensor) if name in self._trained else tensor)))
        return forms[-1][1]

    def constant(self, tensor: torch.Tensor) -> Proxy:
        name = f"weight{len(self.code.nodes)}"
        if isinstance(tensor, torch.nn.Parameter):
            self.weights.register_parameter(name, tensor)
        else:
            self.weights.register_buffer(name, tensor)
        return fx.Proxy(self.code.get_attr(name), self._tracer)

    def affine(self, nodes: Collection[Node], size: int) -> list[Proxy] | None:
        """The scale and the shift that these nodes apply after a normalisation: each a vector, or None."""
        names = [name for node in nodes for name in node.inputs if name in self.constants]
        if [node.op for node in nodes] != ["Mul", "Add"][: len(nodes)] or len(names) != len(nodes):
            return None
        if any(self.tensors[name].size != size for name in names):
            return None
        return [*(self.weight(name, self.constants[name].reshape(-1)) for name in names), None, None][:2]


def _of_activation(function: Callable[[Proxy], Proxy]) -> Callable[[_Writer, Call], Proxy]:
    def whole(w: _Writer, call: Call) -> Proxy:
        data = [name for name in call.inputs if w.number(name) is None]
        return function(w.proxy(data[0])) if len(data) == 1 else None

    return whole


def _gelu(w: _Writer, call: Call) -> Proxy:
    by_tanh = any(node.op == "Tanh" or node.attrs.get("approximate") == "tanh" for node in call.nodes)
    return _of_activation(lambda x: functional.gelu(x, approximate="tanh" if by_tanh else "none"))(w, call)


def _hard_swish(w: _Writer, call: Call) -> Proxy:
    has_pytorchs_slope = math.isclose(6 * call.nodes[0].attrs.get("alpha", 1 / 6), 1, rel_tol=1e-3)
    return _of_activation(functional.hardswish)(w, call) if has_pytorchs_slope else None


def _copy(w: _Writer, call: Call) -> Proxy:
    if len(call.nodes) > 1:
        return None
    layout = torch.channels_last if call.main.attrs.get("order") else torch.contiguous_format
    copy, shape = w.proxy(call.inputs[0]).clone(memory_format=layout), w.tensors[call.output].shape
    return copy if shape == w.tensors[call.inputs[0]].shape else copy.reshape(shape)


def _linear(w: _Writer, call: Call) -> Proxy:
    """As `nn.Linear` has it, with a row of the weight for each output."""
    product, *rest = call.nodes
    (x, weight, *biases), a = product.inputs, product.attrs
    biases += [name for node in rest for name in node.inputs if name != product.output]
    if (
        weight not in w.constants
        or len(w.tensors[weight].shape) != 2
        or [node.op for node in rest] not in ([], ["Add"])
    ):
        return None
    if a.get("transA") or (a.get("alpha", 1), a.get("beta", 1)) != (1, 1):
        return None
    if [w.tensors[name].shape for name in biases] not in ([], [w.tensors[call.output].shape[-1:]]):
        return None
    rows = w.constants[weight] if a.get("transB") else w.constants[weight].T
    return functional.linear(w.proxy(x), w.weight(weight, rows), *map(w.proxy, biases))


def _layer_norm(w: _Writer, call: Call) -> Proxy:
    """One that an exporter has spelt out."""
    spelt = ["ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div"]
    if [node.op for node in call.nodes[: len(spelt)]] != spelt:
        return None
    mean, shape = call.nodes[0], w.tensors[call.output].shape
    epsilon = w.number(call.nodes[spelt.index("Add")].inputs[1])
    affine = w.affine(call.nodes[len(spelt) :], shape[-1])
    if mean.attrs["axes"] != (len(shape) - 1,) or epsilon is None or affine is None:
        return None
    return functional.layer_norm(w.proxy(mean.inputs[0]), shape[-1:], affine[0], affine[1], epsilon)


def _group_norm(w: _Writer, call: Call) -> Proxy:
    """ONNX has it as an instance norm of the groups, between two reshapes."""
    nodes = call.nodes[1:] if call.nodes[0].op == "Reshape" else call.nodes
    if [node.op for node in nodes[:2]] != ["InstanceNormalization", "Reshape"]:
        return None
    (grouped, scale, shift), shape = nodes[0].inputs, w.tensors[call.output].shape
    is_bare = np.all(w.constants.get(scale, 0) == 1) and np.all(w.constants.get(shift, 1) == 0)
    if not is_bare or (affine := w.affine(nodes[2:], shape[1])) is None:
        return None
    x = w.proxy(call.nodes[0].inputs[0]).reshape(shape)
    return functional.group_norm(x, w.tensors[grouped].shape[1], affine[0], affine[1], nodes[0].attrs["epsilon"])


def _attention(w: _Writer, call: Call) -> Proxy:
    """Nodes ahead of the first product may scale the queries and the keys. Those after it act on the scores."""
    first, second = (node for node in call.nodes if node.op in ops.PRODUCTS)
    core, scores, shape = [first], {first.output}, w.tensors[first.output].shape
    for node in call.nodes[call.nodes.index(first) + 1 :]:
        if not scores.isdisjoint(node.inputs):
            core.append(node)
            scores.add(node.output)
    if second is not call.nodes[-1] or (first.op, second.op) != ("MatMul", "MatMul") or second.inputs[0] not in scores:
        return None
    if len(shape) > _ATTENTION_RANK or w.tensors[second.inputs[0]].shape != shape:
        return None
    if (steps := _on_scores(w, core[1:-1], scores, shape)) is None:
        return None

    scalings = [node for name in first.inputs for node in _scalings(w, call, name)]
    scale = steps.scale * math.prod(_factor(w, node) or 0 for node in scalings)
    for node in call.nodes:
        if node in scalings:
            w.write_node(replace(node, op="Reshape", inputs=tuple(x for x in node.inputs if w.number(x) is None)))
        elif node not in core:
            w.write_node(node)
    query, key, value = (_with_heads(w.proxy(x), w.tensors[x].shape) for x in (*first.inputs, second.inputs[1]))
    is_causal = [(x.op, x.attrs.get("low"), x.attrs.get("high")) for x in steps.masks] == [("Band", None, 0)]
    mask = None if is_causal else _joined_masks(w, steps.masks, scores, shape)
    out = functional.scaled_dot_product_attention(
        query, key.transpose(-1, -2), value, mask, steps.dropout, is_causal, scale=scale
    )
    return out if len(shape) == _ATTENTION_RANK else out.reshape(w.tensors[call.output].shape)


class _OnScores(NamedTuple):
    scale: float
    masks: list[Node]
    dropout: float


def _on_scores(w: _Writer, nodes: Sequence[Node], scores: Collection[str], shape: Shape) -> _OnScores | None:
    """What the nodes between the two products do. None if the fused kernel cannot."""
    scale, masks, dropout, is_normalised = 1.0, list[Node](), 0.0, False
    for node in nodes:
        own = w.tensors[node.output].shape
        if own[-2:] != shape[-2:] or math.prod(own) != math.prod(shape):
            return None
        if node.op == "Softmax" and node.attrs["axes"] == (len(own) - 1,) and not is_normalised:
            is_normalised = True
        elif node.op == "Mul" and len(node.inputs) == 1:
            dropout = _DROPOUT
        elif not masks and not is_normalised and (factor := _factor(w, node)) is not None:
            scale *= factor
        elif not is_normalised and _is_mask(w, node, scores):
            masks.append(node)
        elif node.op not in ("Cast", "Reshape"):
            return None
    return _OnScores(scale, masks, dropout) if is_normalised else None


def _scalings(w: _Writer, call: Call, name: str) -> Iterator[Node]:
    """The nodes of the call that multiply this operand by a number, on its way."""
    while (node := w.graph.producer.get(name)) and node in call.nodes:
        if _factor(w, node) is not None:
            yield node
        elif node.op not in ("Reshape", "Transpose"):
            return
        name = next((x for x in node.inputs if w.number(x) is None), "")


def _with_heads(proxy: Proxy, shape: Shape) -> Proxy:
    missing = _ATTENTION_RANK - len(shape)
    return proxy[(None,) * missing] if missing else proxy


def _factor(w: _Writer, node: Node) -> float | None:
    """What the node multiplies by, if that is one number."""
    if node.op not in ("Mul", "Div") or len(node.inputs) != 2:
        return None
    left, right = map(w.number, node.inputs)
    if node.op == "Div":
        return 1 / float(right) if right else None
    return next((float(number) for number in (right, left) if number is not None), None)


def _is_mask(w: _Writer, node: Node, scores: Collection[str]) -> bool:
    if node.op == "Where":
        fill = w.number(node.inputs[2 if node.inputs[1] in scores else 1])
        return fill is not None and fill < _MASKED_BELOW
    return node.op == "Add" or (node.op == "Band" and node.attrs["fill"] < _MASKED_BELOW)


def _joined_masks(w: _Writer, masks: Collection[Node], scores: Collection[str], shape: Shape) -> Proxy:
    """One mask for the kernel: what is added to the scores, or else which of them count. None if there is neither."""
    added = kept = None
    for node in masks:
        name = next((name for name in node.inputs if name not in scores), "")
        if node.op == "Band":
            mask = w.constant(band_mask(node, w.tensors[node.output]))
        elif (reshaped := w.tensors[node.output].shape) != shape:  # The mask is for the scores on other axes.
            mask = _with_heads(w.proxy(name).expand(reshaped).reshape(shape), shape)
        else:
            mask = _with_heads(w.proxy(name), w.tensors[name].shape)
        if node.op == "Add":
            added = mask if added is None else added + mask
        else:
            mask = ~mask if node.op == "Where" and node.inputs[1] not in scores else mask
            kept = mask if kept is None else kept & mask
    if added is None or kept is None:
        return kept if added is None else added
    return torch.where(kept, added, -math.inf)


# Each gives the operator's result from one call, or None if it is in a form that the call does not have.
_PRODUCTS = dict.fromkeys(ops.PRODUCTS, _linear)
_OPERATORS: dict[str, Callable[[_Writer, Call], Proxy]] = {
    ATTENTION: _attention,
    COPY: _copy,
    "gelu": _gelu,
    "group_norm": _group_norm,
    "hardswish": _hard_swish,
    "layer_norm": _layer_norm,
    "mish": _of_activation(functional.mish),
    "rsqrt": _of_activation(torch.rsqrt),
    "silu": _of_activation(functional.silu),
}
