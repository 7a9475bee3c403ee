"""ONNX Runtime's fusions. Each matches one fixed pattern, and every other operator is a kernel of its own.

`benchmarks/onnxruntime_graphs.py` holds them against the graph that ONNX Runtime writes out.
"""

from collections.abc import Callable, Collection

from cdmpp.e2e.fusion.partition import Partition, pads_with_zeros
from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Node
from cdmpp.e2e.ir.task import Kind

CONV_ACTIVATIONS = ops.names("Clip HardSigmoid HardSwish LeakyRelu Relu Sigmoid Tanh")
_GEMM_ACTIVATIONS = ops.names("Elu HardSigmoid LeakyRelu Relu Selu Sigmoid Softplus Softsign Tanh")


def _variables(part: Partition, node: Node) -> list[str]:
    return [name for name in node.inputs if not part.graph.tensors[name].constant]


def _scales(part: Partition, node: Node, operators: Collection[str] = ("Mul", "Div")) -> bool:
    """Whether the node is one of these operators, with one constant number as an operand."""
    tensors = [part.graph.tensors[name] for name in node.inputs]
    return node.op in operators and any(tensor.constant and tensor.size == 1 for tensor in tensors)


def _take(part: Partition, nodes: list[Node], accept: Callable[[Node], bool]) -> bool:
    """Add the only reader of the last node, if it is accepted."""
    reader = part.only_reader(nodes[-1])
    if reader is None or not accept(reader):
        return False
    nodes.append(reader)
    return True


def _source(part: Partition, name: str, *operators: str) -> Node | None:
    node = part.graph.producer.get(name)
    return node if node and node.op in operators and node not in part.owner else None


def _with_operands(part: Partition, nodes: list[Node], accept: Callable[[Node], bool]) -> list[Node]:
    """A quantised operator also takes in the conversions on either side."""
    before = part.absorb(nodes[:1], lambda node: accept(node) or (node.op == "Dequantize" and part.is_view(node)))
    _take(part, nodes, lambda node: node.op == "Quantize")
    return list({*nodes, *before})


def _convolutions(part: Partition) -> None:
    def folds(node: Node) -> bool:
        """Whether the node can be folded into the convolution's weights."""
        tensors = [part.graph.tensors[name] for name in node.inputs]
        by_channel = all(x.size == 1 or x.shape[-1] == 1 for x in tensors if x.constant)
        foldable = node.op == "BatchNormalization" or (node.op in ("Add", "Mul") and by_channel)
        return foldable and len(_variables(part, node)) == 1

    for anchor in part.free(ops.CONVOLUTIONS):
        nodes = [anchor]
        if anchor.op == "Conv":
            while _take(part, nodes, folds):
                pass
            _take(part, nodes, lambda node: node.op in CONV_ACTIVATIONS)
        part.claim("conv", _with_operands(part, nodes, pads_with_zeros))


def _products(part: Partition) -> None:
    def swaps_last_axes(node: Node) -> bool:
        rank = len(perm := node.attrs.get("perm", ()))
        return node.op == "Transpose" and perm == (*range(rank - 2), rank - 1, rank - 2)

    for anchor in part.free(ops.PRODUCTS):
        nodes, flat = [anchor], all(len(part.graph.tensors[name].shape) == 2 for name in anchor.inputs[:2])
        biased = flat and len(anchor.inputs) == 2 and _take(part, nodes, lambda node: node.op == "Add")
        if biased or anchor.op == "Gemm":
            _take(part, nodes, lambda node: node.op in _GEMM_ACTIVATIONS)
        else:
            _take(part, nodes, lambda node: _scales(part, node))
        part.claim("matmul", _with_operands(part, nodes, lambda node: swaps_last_axes(node) or _scales(part, node)))


def _gates(part: Partition) -> None:
    """x times a function of x, however it is spelt: GELU, with the bias before it, and SiLU."""
    for anchor in part.free(["Erf", "Gelu", "Sigmoid", "Tanh"]):
        nodes = [anchor] if anchor.op == "Gelu" else _spelt_gate(part, anchor)
        if nodes and anchor.op != "Sigmoid":
            written = {node.output for node in nodes}
            root = next(name for node in nodes for name in _variables(part, node) if name not in written)
            bias = _source(part, root, "Add")
            if bias and len(_variables(part, bias)) == 1 and part.graph.tensors[bias.output].size > 1:
                nodes = part.absorb(nodes, lambda node, bias=bias: node is bias)  # type: ignore[misc]
        if nodes:
            part.claim("pointwise", nodes)


def _spelt_gate(part: Partition, anchor: Node) -> list[Node]:
    before = part.absorb([anchor], lambda node: node.op in ("Add", "Div", "Mul", "Pow"))
    written = {node.output for node in before}
    roots = {name for node in before for name in _variables(part, node)} - written
    after, halves, gated = [anchor], list[Node](), False
    while len(roots) == 1 and (node := part.only_reader(after[-1])) and node.op in ("Add", "Mul"):
        if others := [name for name in _variables(part, node) if name != after[-1].output]:
            half = _source(part, others[0], "Mul")
            halved = half and _scales(part, half) and {*_variables(part, half)} == roots and part.only_reader(half)
            if gated or node.op != "Mul" or not (halved or {*others} == roots):
                break
            gated, halves = True, [half] if half and halved else []
        elif not _scales(part, node, ("Mul",) if gated else ("Add", "Mul")) or anchor.op == "Sigmoid":
            break
        after.append(node)
    return list({*before, *after, *halves}) if gated else []


def _spelt_norms(part: Partition) -> None:
    """x / sqrt(mean(x ** 2) + epsilon), with its weights, and with the centring before it if there is one."""
    for root in part.free(["Sqrt"]):
        nodes = [root]
        for operator in ("Add", "ReduceMean", "Pow"):
            sources = (_source(part, name, operator) for name in nodes[0].inputs)
            nodes[:0] = [source for source in sources if source and part.only_reader(source)][:1]
        if len(nodes) < 4 or not _take(part, nodes, lambda x, of=nodes[0]: x.op == "Div" and x.inputs[0] in of.inputs):  # type: ignore[misc]
            continue
        centred = part.absorb(nodes, lambda node: node.op in ("Sub", "ReduceMean"))
        for operator in ("Mul", "Add") if len(centred) > len(nodes) else ("Mul",):  # Only a layer norm has a shift.
            _take(part, nodes, lambda node, op=operator: node.op == op and len(_variables(part, node)) == 1)  # type: ignore[misc]
        part.claim("rows", list({*nodes, *centred}))


def _each_alone(part: Partition) -> None:
    for node in part.free(ops.POOLS):
        part.claim("pool", part.absorb([node], pads_with_zeros))
    for node in part.free(ops.ROWWISE | ops.POINTWISE | ops.MOVES):
        free = node.op == "Reshape" or node.attrs.get("in_place") or (node.op == "Dequantize" and part.is_view(node))
        kind: Kind = "view" if free else "rows" if node.op in ops.ROWWISE else "pointwise"
        part.claim(kind, [node])


RULES = (_convolutions, _products, _gates, _spelt_norms, _each_alone)
