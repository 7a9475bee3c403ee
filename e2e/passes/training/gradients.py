"""For each forward call, the kernels that PyTorch launches for its gradients. Only their sizes matter here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import ceil, prod
from typing import Any

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node, Operator, Tensor
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.passes.pytorch.calls import ATTENTION, COPY, VIEW, Call, Writer
from cdmpp.predictor.workload import Attention, Conv, ConvGradient, MatMul, Pointwise

FORWARD, BACKWARD = "forward", "backward"
Gradients = Iterator[tuple[str, str]]  # each input of a call, with its gradient

# The others save their input.
_SAVE_OUTPUT = ops.names("Exp LogSoftmax Reciprocal Relu Sigmoid Softmax Sqrt Tanh")
_SAVE_OUTPUT_IN_PLACE = ops.names("celu_ elu_ leaky_relu_")
# The calls of a gradient that autograd composes of plain operators. The last one reads the incoming gradient.
_COMPOSED = {"pow": 3, "sqrt": 2, "rsqrt": 3, "reciprocal": 3, "erf": 5, "abs": 2, "sin": 2, "cos": 3}
_ATTENTION_WORK = 2.5  # A fused backward kernel has five products, one of them for the scores anew, against two.


class Tape(Writer):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.wanted: set[str] = set()  # the tensors that need a gradient
        self.kept: list[str] = []  # further outputs of the step
        self.originals: dict[str, str] = {}  # of the copies that autograd makes to save a tensor

    def kernel(self, layer: str, name: str, inputs: Sequence[str], like: Tensor, op: str = "Mul", **attrs: Any) -> str:
        return self.node(layer, Operator(name, BACKWARD), op, inputs, like, **attrs)

    def view(self, layer: str, op: str, source: str, shape: Sequence[int], **attrs: Any) -> str:
        tensor = self.tensors[source]
        if op != "Transpose" and tensor.shape == tuple(shape):
            return source
        if tensor.constant:
            return self.tensor(source, shape, tensor.dtype, constant=True, storage=tensor.storage or source)
        return self.kernel(layer, VIEW, [source], Tensor(tuple(shape), tensor.dtype), op, **attrs)

    def permuted(self, layer: str, source: str, perm: Sequence[int]) -> str:
        shape = self.tensors[source].shape
        return self.view(layer, "Transpose", source, [shape[axis] for axis in perm], perm=tuple(perm))

    def transposed(self, layer: str, source: str) -> str:
        rank = len(self.tensors[source].shape)
        return self.permuted(layer, source, [*range(rank - 2), rank - 1, rank - 2])

    def summed_to(self, layer: str, gradient: str, name: str, operator: Operator | None = None) -> str:
        """The gradient of an operand that was broadcast."""
        own, wanted = self.tensors[gradient], self.tensors[name]
        if own.size != wanted.size:
            sizes = (*[1] * (len(own.shape) - len(wanted.shape)), *wanted.shape)[-len(own.shape) :]
            axes = tuple(axis for axis, size in enumerate(sizes) if size != own.shape[axis])
            like = replace(wanted, dtype=own.dtype)
            gradient = self.node(layer, operator or Operator("sum", BACKWARD), "ReduceSum", [gradient], like, axes=axes)
        gradient = self.view(layer, "Reshape", gradient, wanted.shape)
        return gradient if own.dtype == wanted.dtype else self.kernel(layer, "_to_copy", [gradient], wanted, "Cast")

    def needing(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self.wanted]


def gradients_of(tape: Tape, call: Call, dy: str) -> Gradients:
    main = call.main
    if call.operator.name in ("layer_norm", "group_norm") or main.op in ops.NORMALISATIONS:
        rule: Rule = _normalisation
    elif call.kind in _BY_KIND:
        rule = _BY_KIND[call.kind]
    else:
        rule = _BY_OP.get(main.op, _elementwise) if len(call.nodes) == 1 else _elementwise
    return rule(tape, call, dy)


def _backward_of(call: Call) -> Operator:
    return Operator(f"{call.operator.name}_backward", BACKWARD)


def _further(operator: Operator) -> Operator:
    return Operator(operator.name, BACKWARD, operator)


def _task_of(tape: Tape, call: Call) -> Task:
    return Task(call.kind, call.nodes, call.inputs, (call.output,), tape.tensors)


def _view(tape: Tape, call: Call, dy: str) -> Gradients:
    node, x = call.main, call.main.inputs[0]
    if node.op == "Transpose":
        yield (
            x,
            tape.permuted(node.name, dy, sorted(range(len(node.attrs["perm"])), key=node.attrs["perm"].__getitem__)),
        )
    elif node.op == "Concat":
        yield from _concatenation(tape, call, dy)
    elif node.op == "Slice":
        yield x, _scattered(tape, node, Operator("slice_backward", BACKWARD), x, [dy])
    elif node.op == "Expand" and node.attrs.get("called_as") == ATTENTION:  # It sums over shared heads itself.
        attention = next((x.operator for x in reversed(tape.nodes) if x.attrs.get("kind") == "attention"), None)
        yield x, tape.summed_to(node.name, dy, x, attention and _further(attention))
    else:
        yield x, tape.summed_to(node.name, dy, x)


def _concatenation(tape: Tape, call: Call, dy: str) -> Gradients:
    for name in tape.needing(call.main.inputs):
        part = tape.view(call.main.name, "Slice", dy, tape.tensors[name].shape)
        yield name, tape.summed_to(call.main.name, part, name)


def _scattered(tape: Tape, node: Node, operator: Operator, x: str, read: Sequence[str], *saved: str) -> str:
    """One pass that reads these tensors, and writes all of the gradient of `x`."""
    own = tape.tensors[x]
    reads = ceil(own.size * sum(tape.tensors[name].bytes for name in read) / max(own.bytes, 1))
    shape = Pointwise(max(own.size, 1), reads)
    return tape.node(node.name, operator, ops.STATED, [*read, *saved], own, kind="pointwise", shape=shape)


def _moves(tape: Tape, call: Call, dy: str) -> Gradients:
    """Pools, lookups, resizing and the like. A pool saves its input, and the others their indices."""
    main = call.main
    indices = [name for name in (*call.inputs, *main.outputs[1:]) if "int" in tape.tensors[name].dtype]
    for name in tape.needing(call.inputs):
        saved = [name] if call.kind == "pool" else []
        yield name, _scattered(tape, main, _backward_of(call), name, [dy, *indices], *saved)


def _sum(tape: Tape, call: Call, dy: str) -> Gradients:
    node = call.main
    for place, name in enumerate(node.inputs):
        if name in tape.wanted:
            own = tape.kernel(node.name, "neg", [dy], tape.tensors[dy], "Neg") if node.op == "Sub" and place else dy
            yield name, tape.summed_to(node.name, own, name)


def _product_of_elements(tape: Tape, call: Call, dy: str) -> Gradients:
    node, like = call.main, tape.tensors[dy]
    if len(node.outputs) > 1:  # a dropout, with its mask
        yield node.inputs[0], tape.kernel(node.name, "dropout_backward", [dy, node.outputs[1]], like)
        return
    for place, name in enumerate(node.inputs):
        if name not in tape.wanted:
            continue
        others = node.inputs[:1] if node.op == "Where" else (*node.inputs[:place], *node.inputs[place + 1 :])
        if node.op == "Div" and place:  # -dy * (a / b) / b
            quotient = tape.kernel(node.name, "div", [tape.kernel(node.name, "div", node.inputs, like), name], like)
            own = tape.kernel(node.name, "mul", [tape.kernel(node.name, "neg", [dy], like, "Neg"), quotient], like)
        else:
            own = tape.kernel(node.name, node.op.lower(), [dy, *others], like)
        yield name, tape.summed_to(node.name, own, name)


def _cast(tape: Tape, call: Call, dy: str) -> Gradients:
    x = call.main.inputs[0]
    if call.operator.name == COPY or tape.tensors[x].size == tape.tensors[dy].size:
        yield x, tape.summed_to(call.main.name, dy, x)


def _elementwise(tape: Tape, call: Call, dy: str) -> Gradients:
    main, like = call.main, tape.tensors[dy]
    if any(node.op not in ops.POINTWISE | {"Reshape"} for node in call.nodes):
        yield from _moves(tape, call, dy)
        return
    saves_output = main.op in _SAVE_OUTPUT and len(call.nodes) == 1
    saves_output |= main.attrs.get("called_as") in _SAVE_OUTPUT_IN_PLACE
    saved = [call.output] if saves_output else [name for name in call.inputs if tape.tensors[name].size > 1]
    for name in tape.needing(call.inputs):
        factors = saved
        for _ in range(_COMPOSED.get(call.operator.name, 1) - 1):
            factors = [tape.kernel(main.name, "mul", factors or [dy], like)]
        own = tape.node(main.name, _backward_of(call), "Mul", [dy, *factors], like)
        yield name, tape.summed_to(main.name, own, name)


def _reduction(tape: Tape, call: Call, dy: str) -> Gradients:
    node = call.main
    for name in tape.needing(call.inputs):
        own = tape.tensors[name]
        if len(call.nodes) > 1 or node.op not in ("ReduceSum", "ReduceMean"):
            yield name, tape.node(node.name, _backward_of(call), "Mul", [dy, name, call.output], own)
        elif node.op == "ReduceMean":
            yield name, tape.kernel(node.name, "div", [dy], own)
        else:
            kept = [1 if axis in node.attrs["axes"] else size for axis, size in enumerate(own.shape)]
            yield name, tape.view(node.name, "Expand", tape.view(node.name, "Reshape", dy, kept), own.shape)


def _weight_sums(tape: Tape, call: Call, operator: Operator, operands: Sequence[str], axes: Sequence[int]) -> Gradients:
    """One kernel for the gradients of a normalisation's scale and shift."""
    layer, weights = call.main.name, tape.needing(call.inputs[1:])
    product = tape.node(layer, operator, "Mul", operands, tape.tensors[operands[0]])
    like = tape.tensors[(weights or call.inputs[1:])[0]]
    sums = tape.node(layer, operator, "ReduceSum", [product], like, axes=tuple(axes))
    yield "", sums
    for name in weights:
        yield name, tape.kernel(layer, VIEW, [sums], tape.tensors[name], "Reshape")


def _normalisation(tape: Tape, call: Call, dy: str) -> Gradients:
    main, x, operator = call.main, call.inputs[0], _backward_of(call)
    own, axes = tape.tensors[x], main.attrs["axes"]
    operands = [dy, call.output if main.op in _SAVE_OUTPUT else x]
    # It always runs, since the weights' kernel is part of it.
    product = tape.node(main.name, operator, "Mul", operands, tape.tensors[main.inputs[0]])
    dx = tape.node(main.name, operator, "LayerNormalization", [product], own, axes=axes)
    if x in tape.wanted:
        yield x, dx
    else:
        tape.kept.append(tape.held(main.name, dx, BACKWARD))
    if tape.needing(call.inputs[1:]):
        rank = len(tape.tensors[dy].shape)
        is_image = main.op == "InstanceNormalization"
        across = [axis for axis in range(rank) if (axis != 1 if is_image else axis not in axes)]
        _, *gradients = _weight_sums(tape, call, _further(operator), operands, across)
        yield from gradients


def _batch_norm(tape: Tape, call: Call, dy: str) -> Gradients:
    x, operator = call.inputs[0], _backward_of(call)
    axes = [axis for axis in range(len(tape.tensors[x].shape)) if axis != 1]
    (_, sums), *gradients = _weight_sums(tape, call, _further(operator), [dy, x], axes)
    weights = set(call.main.inputs[1:3])
    yield from (pair for pair in gradients if pair[0] in weights)
    dx = tape.node(call.main.name, operator, "BatchNormalization", [x, dy, sums], tape.tensors[x])
    if x in tape.wanted:
        yield x, dx
    else:
        tape.kept.append(tape.held(call.main.name, dx, BACKWARD))


def _convolution(tape: Tape, call: Call, dy: str) -> Gradients:
    main, task, first = call.main, _task_of(tape, call), _backward_of(call)
    x, weight = main.inputs[:2]
    forward = describe.shape_of(task)
    assert isinstance(forward, Conv)
    attrs = {"kind": "conv", "macs": describe.macs(task), "channels_last": main.attrs.get("channels_last", False)}
    if forward.window_area > 1 and not attrs["channels_last"]:  # The library works on copies in a layout of its own.
        attrs["workspace"] = tape.tensors[dy].bytes + tape.tensors[x].bytes
    operator, found = first, []
    for name, of, other in ((x, "input", weight), (weight, "weight", x)):
        if name in tape.wanted:
            shape = ConvGradient(**vars(forward), of=of)
            found.append(
                (
                    name,
                    tape.node(main.name, operator, ops.STATED, [dy, other], tape.tensors[name], shape=shape, **attrs),
                )
            )
            operator = _further(first)
    for bias in tape.needing([name for name in call.inputs if name not in (x, weight)]):
        axes = tuple(axis for axis in range(len(tape.tensors[dy].shape)) if axis != 1)
        found.append((bias, tape.node(main.name, operator, "ReduceSum", [dy], tape.tensors[bias], axes=axes)))
    yield from found


def _matrix_product(tape: Tape, call: Call, dy: str) -> Gradients:
    main, layer = call.main, call.main.name
    names = main.inputs[:2]
    flipped = bool(main.attrs.get("transA")), bool(main.attrs.get("transB"))
    left, right = (tape.transposed(layer, x) if flip else x for x, flip in zip(names, flipped, strict=True))
    a, b = tape.tensors[left].shape, tape.tensors[right].shape
    k, n = a[-1], b[-1] if len(b) > 1 else 1
    out: tuple[int, ...]
    if prod(b[:-2]) == 1:  # One right matrix serves all the left's rows.
        a, b, out = (prod(a[:-1]), k), (k, n), (prod(a[:-1]), n)
    else:
        a = a if len(a) > 1 else (1, k)
        whole = tape.tensors[dy].shape
        out = (*whole[: len(whole) - min(len(tape.tensors[left].shape), 2)], a[-2], n)
    matrix = tape.view(layer, "Reshape", dy, out)
    operator = "mm" if len(out) == 2 else "bmm"

    def gradient(place: int) -> str:
        other = tape.transposed(layer, tape.view(layer, "Reshape", *((left, a) if place else (right, b))))
        operands, own = ((other, matrix), b) if place else ((matrix, other), a)
        like = Tensor((*out[:-2], *own[-2:]), tape.tensors[dy].dtype)
        product = tape.kernel(layer, operator, operands, like, "MatMul")
        product = tape.summed_to(layer, product, tape.tensor(layer, own, like.dtype))
        # PyTorch computes that of a transposed weight transposed too, so no copy follows.
        return tape.view(layer, "Reshape", product, tape.tensors[names[place]].shape)

    yield from ((name, gradient(place)) for place, name in enumerate(names) if name in tape.wanted)
    for bias in tape.needing([name for name in call.inputs if name not in names]):
        yield bias, tape.summed_to(layer, dy, bias)


def _attention(tape: Tape, call: Call, dy: str) -> Gradients:
    task, names = _task_of(tape, call), tape.needing(call.inputs)
    forward = describe.shape_of(task)
    assert isinstance(forward, Attention)
    shape = replace(forward, batch=ceil(_ATTENTION_WORK * forward.batch))
    outputs = tuple(tape.tensor(call.main.name, tape.tensors[x].shape, tape.tensors[x].dtype) for x in names)
    operator, inputs = _backward_of(call), (dy, *call.inputs, call.output)
    attrs = {"kind": "attention", "shape": shape, "macs": 2 * describe.macs(task)}
    attrs["operands"] = tuple(map(inputs.index, names))
    tape.nodes.append(Node(call.main.name, ops.STATED, inputs, outputs, attrs, operator.name, operator))
    yield from zip(names, outputs, strict=True)


def _routine(tape: Tape, call: Call, dy: str) -> Gradients:
    main = call.main
    if main.op != "Recurrence":
        yield from _moves(tape, call, dy)
        return
    # The steps run again in reverse, and one product then gives the recurrent weights' gradient.
    operator, gates, weights = _backward_of(call), main.inputs[0], main.inputs[3]
    outputs = tuple(tape.tensor(main.name, tape.tensors[x].shape, tape.tensors[x].dtype) for x in main.outputs)
    tape.nodes.append(replace(main, inputs=(*main.inputs, dy), outputs=outputs, operator=operator))
    yield gates, (d_gates := _scattered(tape, main, _further(operator), gates, [outputs[0], gates]))
    if weights in tape.wanted:
        (steps, batch, directions, width), hidden = tape.tensors[gates].shape, tape.tensors[main.output].shape[-1]
        shape = MatMul(directions, width, hidden, steps * batch)
        attrs = {"kind": "matmul", "shape": shape, "macs": prod(shape.nest)}
        yield (
            weights,
            tape.node(
                main.name, _further(operator), ops.STATED, [d_gates, main.output], tape.tensors[weights], **attrs
            ),
        )


def _unknown(tape: Tape, call: Call, dy: str) -> Gradients:
    for name in tape.needing(call.inputs):
        yield name, tape.node(call.main.name, _backward_of(call), ops.OPAQUE, [dy, *call.inputs], tape.tensors[name])


Rule = Callable[[Tape, Call, str], Gradients]
_BY_KIND: dict[str, Rule] = {
    "attention": _attention,
    "conv": _convolution,
    "matmul": _matrix_product,
    "opaque": _unknown,
    "pool": _moves,
    "routine": _routine,
    "rows": _reduction,
    "view": _view,
}
_BY_OP: dict[str, Rule] = {
    **dict.fromkeys(["Add", "Sub", "Sum"], _sum),
    **dict.fromkeys(["Div", "Mul", "Where"], _product_of_elements),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Concat": _concatenation,
}
