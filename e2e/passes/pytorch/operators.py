"""Find PyTorch's operators in a graph, however an exporter spelt them. Where the graph names them, that holds."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.dag import Dag
from cdmpp.e2e.ir.graph import Graph, Node, Operator, Tensor
from cdmpp.e2e.kernels.attention_scores import attention_operands
from cdmpp.e2e.passes.pytorch.calls import ATTENTION, COPY, VIEW, Call

_VIEWS = ops.names("Expand Reshape Slice Transpose")
_LIBRARY = ops.CONTRACTIONS | ops.POOLS | ops.ROUTINES | ops.COLLECTIVES | {ops.OPAQUE}  # Each is a kernel of its own.
_ON_SCORES = ops.POINTWISE | ops.ROWWISE | {"Reshape", "Transpose"}
_MOST_ON_SCORES = 32
_MOST_IN_ACTIVATION = 8
_NAMES = {
    **dict.fromkeys(ops.CONVOLUTIONS, "convolution"),
    **{"BatchNormalization": "batch_norm", "LayerNormalization": "layer_norm", "RMSNormalization": "rms_norm"},
    **{"InstanceNormalization": "instance_norm", "AveragePool": "avg_pool", "Concat": "cat", "Cast": "_to_copy"},
    **{"Clip": "clamp", "Gather": "index", "Resize": "upsample", "Tile": "repeat", "Recurrence": "rnn"},
    **{"ReduceL1": "norm", "ReduceL2": "norm"},
    **{"HardSwish": "hardswish", "HardSigmoid": "hardsigmoid", "Gemm": "addmm", "MatMul": "matmul"},
}
_GATES = {"Sigmoid": "silu", "HardSigmoid": "hardswish"}

Found = tuple[str, list[Node]] | None  # an operator's name, and its nodes


@dataclass(frozen=True)
class FindOperators:
    fused_attention: bool  # where the graph does not say

    def __call__(self, graph: Graph) -> Graph:
        finder = _Finder(graph)
        for node in graph.nodes:
            if node.op in ops.PRODUCTS and (core := finder.attention(node)):
                stated = core[0].operator is core[-1].operator or core[0].operator.name == ATTENTION
                if stated or (self.fused_attention and not core[0].operator.name and finder.fits_the_kernel(core)):
                    finder.claim(ATTENTION, core)
        for node in graph.nodes:
            if (pattern := _PATTERNS.get(node.op)) and finder.is_unnamed(node) and (found := pattern(finder, node)):
                finder.claim(*found)
        for nodes in finder.calls.values():
            for part in _dispatched_apart([node for node in nodes if node not in finder.owner]):
                finder.claim_kernels(part)
        return finder.graph_in_calls()


def _dispatched_apart(nodes: list[Node]) -> list[list[Node]]:
    """An export's cross-entropy is two calls, and the gradient of both reads what the first one wrote."""
    for place, node in enumerate(nodes, 1):
        if (node.op, node.source_op) == ("LogSoftmax", "SoftmaxCrossEntropyLoss"):
            return [nodes[:place], nodes[place:]]
    return [nodes]


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.tensors, self._outputs = graph, graph.tensors, set(graph.outputs)
        self.owner: dict[Node, Operator] = {}
        self.calls: dict[Operator, list[Node]] = {}  # as the model has them
        self._place = {node: place for place, node in enumerate(graph.nodes)}
        for node in graph.nodes:
            self.calls.setdefault(node.operator, []).append(node)

    def is_unnamed(self, node: Node) -> bool:
        return node not in self.owner and not node.operator.name

    def is_scalar(self, name: str) -> bool:
        return self.tensors[name].constant and self.tensors[name].size == 1

    def scales(self, node: Node) -> bool:
        return node.op in ("Mul", "Div") and any(map(self.is_scalar, node.inputs))

    def takes_weight(self, node: Node) -> bool:
        return any(self.tensors[name].constant for name in node.inputs)

    def only_reader(self, node: Node, *operators: str) -> Node | None:
        readers = self.graph.consumers[node.output]
        if len(readers) != 1 or node.output in self._outputs or readers[0] in self.owner:
            return None
        return readers[0] if not operators or readers[0].op in operators else None

    def chain(self, start: Node, operators: str) -> list[Node]:
        """The nodes after `start`, if they are exactly these, and each the only reader of the one before."""
        nodes = [start]
        for op in operators.split():
            if not (reader := self.only_reader(nodes[-1], op)):
                return []
            nodes.append(reader)
        return nodes[1:]

    def with_scale_and_shift(self, nodes: list[Node]) -> list[Node]:
        for op in ("Mul", "Add"):
            if (reader := self.only_reader(nodes[-1], op)) and self.takes_weight(reader):
                nodes = [*nodes, reader]
        return nodes

    def attention(self, first: Node) -> list[Node]:
        """The nodes from the scaling of this product's operands to the second product, if it starts an attention."""
        if first in self.owner or any(self.tensors[name].constant for name in first.inputs[:2]):
            return []
        nodes, waiting = [first], {*self.graph.consumers[first.output]}
        while waiting and len(nodes) < _MOST_ON_SCORES and nodes[-1].output not in self._outputs:
            waiting.remove(node := min(waiting, key=self._place.__getitem__))
            nodes.append(node)
            if node.op not in _ON_SCORES:
                found = node.op in ops.PRODUCTS and not waiting and attention_operands(self.tensors, nodes)
                return [*self._scaling(first), *nodes] if found else []
            waiting.update(self.graph.consumers[node.output])
        return []

    def fits_the_kernel(self, core: Sequence[Node]) -> bool:
        """PyTorch's fused attention takes one scale and one mask, and does nothing else to the scores."""
        return all(self.scales(node) for node in core if node.op in ("Mul", "Div", "Tanh"))

    def _scaling(self, first: Node) -> Iterator[Node]:
        for name in dict.fromkeys(first.inputs[:2]):
            views: list[Node] = []
            while (node := self.graph.producer.get(name)) and self.only_reader(node) and node not in self.owner:
                if self.scales(node) and (node.operator is first.operator or not node.operator.name):
                    yield from (node, *reversed(views))
                if node.op not in ("Reshape", "Transpose"):
                    break
                views.append(node)
                name = node.inputs[0]

    def claim(self, name: str, nodes: Sequence[Node], within: Operator | None = None) -> Operator:
        operator = Operator(name, within=within)
        self.owner |= dict.fromkeys(nodes, operator)
        return operator

    def claim_kernels(self, nodes: list[Node]) -> None:
        """Cut what is left of one of the model's nodes into kernels. The views at their ends stand alone."""
        runs: list[list[Node]] = [[]]
        for node in nodes:
            if len(runs[-1]) == 0 and len(runs) > 1 and self._is_bias_of(runs[-2], node):
                runs[-2].append(node)
            elif node.op in _LIBRARY:
                runs += [[node], []]
            elif runs[-1] and not self._continues(runs[-1], node):
                runs.append([node])
            else:
                runs[-1].append(node)
        kernels = []
        for run in runs:
            for end in (0, -1):
                while run and _is_view(run[end]):
                    self.claim(VIEW, [run.pop(end)])
            if run:
                kernels.append(run)
        # The library's kernel is the operator, and the others run within it.
        main = None
        if nodes:
            main = next((self.owner[x] for x in self.calls[nodes[0].operator] if self._is_attention(x)), None)
        for run in sorted(kernels, key=lambda run: run[0].op not in _LIBRARY):
            operator = self.claim(_name_of(Call(tuple(run))), run, main)
            main = main or operator

    def _is_attention(self, node: Node) -> bool:
        return node in self.owner and self.owner[node].name == ATTENTION

    def _continues(self, run: list[Node], node: Node) -> bool:
        """No node of another kernel lies between the run and this one."""
        sources = (self.graph.producer.get(name) for name in node.inputs)
        return not any(x and self._is_attention(x) and self._place[x] > self._place[run[0]] for x in sources)

    def _is_bias_of(self, run: list[Node], node: Node) -> bool:
        is_product = len(run) == 1 and run[0].op in ops.CONTRACTIONS
        return is_product and node.op == "Add" and self.only_reader(run[0]) is node and self.takes_weight(node)

    def graph_in_calls(self) -> Graph:
        members: dict[Operator, list[Node]] = {}
        order: Dag[Operator] = Dag()
        for node in self.graph.nodes:
            members.setdefault(operator := self.owner[node], []).append(node)
            sources = (self.owner[self.graph.producer[x]] for x in node.inputs if x in self.graph.producer)
            order.add(operator, [source for source in sources if source is not operator])
        tensors = dict(self.tensors)
        operators = order.sorted(key=lambda x: self._place[members[x][-1]])
        layers = {operator: Call(tuple(own)).main.name for operator, own in members.items()}
        nodes = tuple(_as_run(node, layers[x], x, tensors) for x in operators for node in members[x])
        return Graph(nodes, tensors, self.graph.inputs, self.graph.outputs)


def _is_view(node: Node) -> bool:
    if node.attrs.get("varies") and node.op == "Expand":  # random numbers
        return False
    in_place = node.op == "Concat" and node.attrs.get("in_place")
    return bool(in_place) or (node.op in _VIEWS and node.operator.name not in (COPY, "contiguous", "dropout"))


def _as_run(node: Node, layer: str, operator: Operator, tensors: dict[str, Tensor]) -> Node:
    """To an engine a copy and a dropout are nothing, so the graph has them as reshapes."""
    attrs = {**node.attrs, "called_as": node.operator.name} if node.operator.name else node.attrs
    node = replace(node, name=layer, source_name=layer, attrs=attrs, source_op=operator.name, operator=operator)
    if node.op == "Reshape" and operator.name == "dropout":
        tensors[mask := f"{node.output} (mask)"] = Tensor(tensors[node.output].shape, "bool")
        return replace(node, op="Mul", outputs=(node.output, mask))
    return replace(node, op="Cast") if node.op == "Reshape" and operator.name == COPY else node


def _name_of(call: Call) -> str:
    main = call.main
    if main.op == ops.OPAQUE:
        return main.operator.name or main.source_op
    if main.op == "InstanceNormalization" and len(call.nodes) > 1:
        return "group_norm"
    if main.operator.name and main.op not in (*ops.CONVOLUTIONS, "BatchNormalization"):
        return {"contiguous": COPY, "linear": "addmm"}.get(main.operator.name, main.operator.name.removesuffix("_"))
    op = main.op if len(call.nodes) == 1 or call.kind != "pointwise" else main.source_op
    return _NAMES.get(op) or re.sub("(?<=[a-z])(?=[A-Z])", "_", op.removeprefix("Reduce")).lower()


def _linear(finder: _Finder, product: Node) -> Found:
    weight, add = finder.tensors[product.inputs[1]], finder.only_reader(product, "Add")
    if not (add and weight.constant and len(weight.shape) == 2):
        return None
    has_bias = any(finder.tensors[x].constant and finder.tensors[x].shape == weight.shape[1:] for x in add.inputs)
    return ("addmm", [product, add]) if has_bias else None


def _gate(finder: _Finder, gate: Node) -> Found:
    product = finder.only_reader(gate, "Mul")
    return (_GATES[gate.op], [gate, product]) if product and gate.inputs[0] in product.inputs else None


def _mish(finder: _Finder, softplus: Node) -> Found:
    rest = finder.chain(softplus, "Tanh Mul")
    return ("mish", [softplus, *rest]) if rest and softplus.inputs[0] in rest[-1].inputs else None


def _gelu(finder: _Finder, curve: Node) -> Found:
    """x * (1 + curve(...)) / 2. With a Pow in it, it is the model's own formula: PyTorch's exports as products."""
    if not (nodes := finder.chain(curve, "Add Mul")) or not any(map(finder.is_scalar, nodes[0].inputs)):
        return None
    x = next((name for name in nodes[1].inputs if name != nodes[0].output), "")
    if (half := finder.graph.producer.get(x)) and finder.scales(half) and finder.only_reader(half):
        nodes.append(half)
        x = next(name for name in half.inputs if not finder.is_scalar(name))
    elif (half := finder.only_reader(nodes[1], "Mul")) and finder.scales(half):
        nodes.append(half)
    inner, waiting = list[Node](), [curve.inputs[0]]
    while waiting:
        if (name := waiting.pop()) == x or finder.is_scalar(name):
            continue
        node = finder.graph.producer.get(name)
        if not node or node.op not in ("Add", "Div", "Mul") or not finder.only_reader(node) or node in finder.owner:
            return None
        inner.append(node)
        waiting += node.inputs
        if len(inner) > _MOST_IN_ACTIVATION:
            return None
    return "gelu", [*inner, curve, *nodes]


def _layer_norm(finder: _Finder, mean: Node) -> Found:
    centred = finder.only_reader(mean, "Sub")
    readers = finder.graph.consumers[centred.output] if centred else []
    if not centred or centred.inputs[0] != mean.inputs[0] or [node.op for node in readers] != ["Pow", "Div"]:
        return None
    if len(finder.tensors[mean.inputs[0]].shape) - 1 not in mean.attrs["axes"]:  # PyTorch's takes the last axes.
        return None
    rest = finder.chain(readers[0], "ReduceMean Add Sqrt Div")
    return ("layer_norm", finder.with_scale_and_shift([mean, centred, readers[0], *rest])) if rest else None


def _group_norm(finder: _Finder, norm: Node) -> Found:
    source, rest = finder.graph.producer.get(norm.inputs[0]), finder.chain(norm, "Reshape")
    if not (source and source.op == "Reshape" and rest):
        return None
    nodes = finder.with_scale_and_shift([norm, *rest])
    return "group_norm", nodes if nodes[-1] is not rest[0] else [norm]


def _rsqrt(finder: _Finder, root: Node) -> Found:
    inverse = finder.only_reader(root, "Reciprocal", "Div")
    is_inverse = inverse and (inverse.op == "Reciprocal" or finder.is_scalar(inverse.inputs[0]))
    return ("rsqrt", [root, inverse]) if inverse and is_inverse else None


_PATTERNS: dict[str, Callable[[_Finder, Node], Found]] = {
    **dict.fromkeys(_GATES, _gate),
    **dict.fromkeys(["Erf", "Tanh"], _gelu),
    "InstanceNormalization": _group_norm,
    "MatMul": _linear,
    "ReduceMean": _layer_norm,
    "Softplus": _mish,
    "Sqrt": _rsqrt,
}


def fusable_attentions(graph: Graph) -> list[list[Node]]:
    """The nodes of each attention that PyTorch's fused kernel could run, whether or not the model calls it."""
    finder = _Finder(graph)
    cores = (finder.attention(node) for node in graph.nodes if node.op in ops.PRODUCTS)
    return [core for core in cores if core and finder.fits_the_kernel(core)]
