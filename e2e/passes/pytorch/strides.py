"""Follow each tensor's strides. A transpose is free in PyTorch, and whoever cannot read its result copies it.

Kernels are marked with `channels_last` if they run in that format, and with `access` if an operand is "broadcast" or
"transposed" against the output, which rules out vector loads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node, Operator
from cdmpp.e2e.passes.pytorch.calls import ATTENTION, COPY, Call, Writer, calls_of, is_float

Sizes = tuple[int, ...]
_CHANNELS_LAST = (0, 2, 3, 1)  # an order of axes, the outermost first
_HEADS_INSIDE = (0, 2, 1, 3)  # as fused attention writes its output
_TIME_MAJOR = (2, 0, 1, 3)  # as it does for the operands of nn.MultiheadAttention
_KEEP_FORMAT = ops.POOLS | ops.names("BatchNormalization Concat Pad Resize")


@dataclass(frozen=True)
class PlaceCopies:
    channels_last: bool  # of the images that come in, and of the convolutions' weights
    converts_convolutions: bool = False  # to channels last, as a compiler does

    def __call__(self, graph: Graph) -> Graph:
        follower = _Follower(graph, self)
        for call in calls_of(graph):
            follower.run(call)
        return follower.graph()


class _Follower(Writer):
    def __init__(self, graph: Graph, choices: PlaceCopies) -> None:
        super().__init__(graph)
        self._channels_last, self._converts = choices.channels_last, choices.converts_convolutions
        self._strides: dict[str, Sizes] = {}
        for name in graph.inputs:
            if choices.channels_last and len(self._shape(name)) == len(_CHANNELS_LAST) and is_float(self.tensors[name]):
                self._strides[name] = _dense(self._shape(name), _CHANNELS_LAST)

    def run(self, call: Call) -> None:
        kind, main, order = call.kind, call.main, None
        if kind == "view":
            self._view(call)
            return
        is_image = len(self._shape(call.output)) == len(_CHANNELS_LAST)
        if kind == "conv":
            call, order = self._convolution(call)
        elif kind == "matmul" and main.op in ops.PRODUCTS:
            call = self._product(call)
        elif kind == "attention" and main.op == ops.STATED:  # Each gradient is laid out as its operand, batch first.
            for name, operand in zip(main.outputs, main.attrs["operands"], strict=True):
                own = self._whole_order(source := main.inputs[operand])
                own = (0, *(axis for axis in own if axis)) if self._is_time_major(source) else own
                self._strides[name] = _dense(self._shape(name), own)
        elif kind == "attention":
            order = _TIME_MAJOR if any(map(self._is_time_major, call.inputs)) else _HEADS_INSIDE
        elif main.op in ops.NORMALISATIONS or call.operator.name == "layer_norm":
            for name in self._large_inputs(call):
                call = self._dense_input(call, name, None, hidden=True)
        elif main.op in _KEEP_FORMAT or main.op == ops.STATED:
            data = main.inputs if main.op == "Concat" else main.inputs[:1]
            if is_image and all(map(self._is_channels_last, data)):
                call, order = call.marked(channels_last=True), _CHANNELS_LAST
        elif kind == "pointwise" and all(node.op in ops.POINTWISE for node in call.nodes):
            call, order = self._pointwise(call)
        if order and len(order) == len(self._shape(call.output)):
            self._strides[call.output] = _dense(self._shape(call.output), order)
        self.keep(call)

    def _shape(self, name: str) -> Sizes:
        return self.tensors[name].shape

    def _strides_of(self, name: str) -> Sizes:
        return self._strides.get(name) or _dense(self._shape(name))

    def _order(self, name: str) -> Sizes:
        """Its axes that are longer than 1, the outermost first."""
        shape, strides = self._shape(name), self._strides_of(name)
        return tuple(sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -strides[axis]))

    def _whole_order(self, name: str) -> Sizes:
        order = self._order(name)
        return *(axis for axis in range(len(self._shape(name))) if axis not in order), *order

    def _is_channels_last(self, name: str) -> bool:
        if len(shape := self._shape(name)) != len(_CHANNELS_LAST) or 0 in self._strides_of(name):
            return False
        wanted = tuple(axis for axis in _CHANNELS_LAST if shape[axis] > 1)
        return self._order(name) == wanted and (self._channels_last or wanted != tuple(sorted(wanted)))

    def _is_time_major(self, name: str) -> bool:
        """Whether an operand of attention has its tokens outside its batch."""
        shape, strides = self._shape(name), self._strides_of(name)
        return len(shape) == len(_TIME_MAJOR) and shape[0] > 1 and strides[0] > 0 and self._order(name)[0] > 1

    def _large_inputs(self, call: Call) -> list[str]:
        size = self.tensors[call.output].size
        return [name for name in call.inputs if self.tensors[name].size == size and not self.tensors[name].constant]

    def _copied(self, call: Call, name: str, order: Sizes | None = None, *, hidden: bool = False) -> Call:
        """A hidden copy is made inside the operator, and no call of its own."""
        operator = call.operator
        copying = Operator(COPY, operator.phase, (operator.within or operator) if hidden else None)
        moved = self._order(name)[-1:] != _innermost(self._shape(name), order)
        attrs = {"access": "transposed" if moved else "broadcast", "order": order}
        copy = self.node(call.main.name, copying, "Cast", [name], self.tensors[name], **attrs)
        self._strides[copy] = _dense(self._shape(copy), order)
        return call.reading(name, copy)

    def _dense_input(self, call: Call, name: str, order: Sizes | None, *, hidden: bool) -> Call:
        is_dense = _same(self._shape(name), self._strides_of(name), _dense(self._shape(name), order))
        return call if is_dense else self._copied(call, name, order, hidden=hidden)

    def _view(self, call: Call) -> None:
        (node,) = call.nodes
        shape, strides, out = self._shape(node.inputs[0]), self._strides_of(node.inputs[0]), self._shape(node.output)
        if node.op == "Transpose":
            self._strides[node.output] = tuple(strides[axis] for axis in node.attrs["perm"])
        elif node.op == "Slice":
            steps = node.attrs.get("steps", [1] * len(strides))
            self._strides[node.output] = tuple(stride * abs(x) for stride, x in zip(strides, steps, strict=True))
        elif node.op == "Expand":
            kept = (stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
            self._strides[node.output] = (*[0] * (len(out) - len(shape)), *kept)
        elif node.op == "Reshape" and node.inputs[0] in self._strides:
            if viewed := _viewed(shape, strides, out):
                self._strides[node.output] = viewed
            elif out and node.attrs.get("called_as") != ATTENTION:  # Its kernel reads shared heads where they are.
                call = self._copied(call, node.inputs[0])
        self.keep(call)

    def _convolution(self, call: Call) -> tuple[Call, Sizes | None]:
        main = call.main
        source = main.inputs[0]
        last = main.attrs.get("channels_last", self._channels_last or self._converts or self._is_channels_last(source))
        order = _CHANNELS_LAST if last and len(self._shape(source)) == len(_CHANNELS_LAST) else None
        return self._dense_input(call, source, order, hidden=True).marked(
            channels_last=bool(order), compiled=self._converts
        ), order

    def _product(self, call: Call) -> Call:
        """A matrix library takes one stride for the rows, and one for the batch."""
        main = call.main
        folds = len(self._shape(main.inputs[1])) <= 2  # The left operand's leading axes are all rows.
        for name in dict.fromkeys(main.inputs[:2]):
            shape, strides = self._shape(name), self._strides_of(name)
            if len(shape) < 2 or name not in self._strides or name not in call.inputs:
                continue
            merged = (prod(shape[:-1]), shape[-1]) if folds else (prod(shape[:-2]), *shape[-2:])
            viewed = _viewed(shape, strides, merged)
            if not viewed or not (1 in viewed[-2:] or 1 in merged[-2:]):
                call = self._copied(call, name, hidden=len(shape) == 2)
                if len(shape) > 2 and call.nodes[-1].op == "Add":  # `linear` then adds the bias in a second call.
                    add = replace(call.nodes[-1], operator=Operator("add", call.operator.phase))
                    self.nodes += call.nodes[:-1]
                    return Call((add,)).marked(access="broadcast")
        return call

    def _pointwise(self, call: Call) -> tuple[Call, Sizes | None]:
        """The output is laid out as the first operand of its size."""
        main, shape = call.main, self._shape(call.output)
        if call.operator.name == COPY:
            return call if "access" in main.attrs else self._marked_copy(call, main), main.attrs.get("order")
        full = [x for x in call.inputs if self._shape(x) == shape and 0 not in self._strides_of(x)]
        leading, order = (self._order(full[0]), self._whole_order(full[0])) if full else ((), None)
        operands = [name for name in call.inputs if self.tensors[name].size > 1]
        if any(self._order(name)[-1:] != leading[-1:] for name in full):
            return call.marked(access="transposed"), order
        if any(x not in full or not _same(shape, self._strides_of(x), _dense(shape, order)) for x in operands):
            return call.marked(access="broadcast"), order
        return call, order

    def _marked_copy(self, call: Call, main: Node) -> Call:
        source = main.inputs[0]
        moved = self._order(source)[-1:] != _innermost(self._shape(source), None)
        return call.marked(access="transposed" if moved else "broadcast")


def _innermost(shape: Sizes, order: Sizes | None) -> Sizes:
    return tuple(axis for axis in order or range(len(shape)) if shape[axis] > 1)[-1:]


def _dense(shape: Sizes, order: Sequence[int] | None = None) -> Sizes:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def _same(shape: Sizes, first: Sizes, second: Sizes) -> bool:
    return all(a == b or size == 1 for size, a, b in zip(shape, first, second, strict=True))


def _viewed(shape: Sizes, strides: Sizes, new: Sizes) -> Sizes | None:
    """The strides under a new shape, or None if that takes a copy: each new axis must lie in one evenly spaced run."""
    runs: list[list[int]] = []  # each a length and a stride, the innermost first
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and stride == prod(runs[-1]):
            runs[-1][0] *= size
        elif size > 1:
            runs.append([size, stride])
    found = []
    for size in reversed(new):
        if size <= 1 or not runs:
            found.append(runs[0][1] if runs else 1)
            continue
        if runs[0][0] % size:
            return None
        found.append(runs[0][1])
        runs[0] = [runs[0][0] // size, runs[0][1] * size]
        if runs[0][0] == 1:
            runs.pop(0)
    return tuple(reversed(found))
