"""Write a graph as a standard ONNX model, so that ONNX Runtime can run a task, or a model from any of the formats."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node, Tensor
from cdmpp.e2e.operators.resize import COORDINATES, line

_OPSET, _IR_VERSION = 20, 10  # Providers other than the CPU's lag behind the newest opset.


class UnwritableError(Exception):
    """An operator of the graph has no standard form."""


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.proto, self.tensors = onnx.GraphProto(name="graph"), graph.tensors
        self._fresh = (name for number in count() if (name := f"t{number}") not in graph.tensors)

    def op(self, op_type: str, *inputs: str, outputs: Sequence[str] = (), **attrs: Any) -> str:
        outputs = outputs or [next(self._fresh)]
        self.proto.node.append(helper.make_node(op_type, inputs, outputs, **attrs))
        return outputs[0]

    def constant(self, value: Any, dtype: str = "int64") -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.array(value).astype(dtype)))

    def cast(self, name: str, dtype: str) -> str:
        return self.op("Cast", name, to=elem_type(dtype))

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", name, self.constant(shape), allowzero=int(0 in shape))

    def write(self, node: Node) -> None:
        if node.op not in _RULES:
            raise UnwritableError(f"{node.source_op or node.op} cannot be written as a standard ONNX operator")
        result = _RULES[node.op](self, node, [self.tensors[name] for name in node.inputs], self.tensors[node.output])
        last = self.proto.node[-1]
        assert last.output[0] == result
        last.name, last.output[0] = node.output, node.output


_Rule = Callable[[_Writer, Node, list[Tensor], Tensor], str]  # It returns the output of the last node that it wrote.


def to_onnx(graph: Graph) -> onnx.ModelProto:
    """The model's inputs are those of the graph, and then any other tensor that no node writes: the weights."""
    writer = _Writer(graph)
    for node in graph.nodes:
        writer.write(node)
    for infos, names in ((writer.proto.input, graph.leaves), (writer.proto.output, graph.outputs)):
        for name in names:
            tensor = graph.tensors[name]
            infos.append(helper.make_tensor_value_info(name, elem_type(tensor.dtype), tensor.shape))
    return helper.make_model(writer.proto, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)


def elem_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _same(*names: str, **renamed: str) -> _Rule:
    """The operator is ONNX's, with these of its attributes, or else all that it has."""

    def rule(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
        theirs = {name: name for name in names or (() if renamed else node.attrs)} | renamed
        return w.op(node.op, *node.inputs, **{new: node.attrs[old] for new, old in theirs.items() if old != "varies"})

    return rule


def _clip(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    stated = {name: node.attrs.get(name) for name in ("min", "max")}
    bounds = {name: w.constant(value, out.dtype) for name, value in stated.items() if value is not None}
    bounds |= dict(zip(node.attrs.get("operands", ()), node.inputs[1:], strict=True))
    return w.op("Clip", node.inputs[0], bounds.get("min", ""), bounds.get("max", ""))


def _band(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    inside = w.op("Expand", w.constant(True, "bool"), w.constant(out.shape[-2:]))
    for upper, bound in ((0, node.attrs["high"]), (1, node.attrs["low"])):
        inside = inside if bound is None else w.op("Trilu", inside, w.constant(bound), upper=upper)
    return w.op("Where", inside, node.inputs[0], w.constant(node.attrs["fill"], out.dtype))


def _quantize(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    x, scale, *zero = (w.cast(name, "float32") for name in node.inputs)
    y = w.op("Div", x, scale)
    if "float" not in out.dtype:
        y = w.op("Sum", w.op("Round", y), *zero)
        y = w.op("Clip", y, *(w.constant(end, "float32") for end in (np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)))
    return w.cast(y, out.dtype)


def _dequantize(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    x, scale, *zero = (w.cast(name, out.dtype) for name in node.inputs)
    return w.op("Mul", w.op("Sub", x, *zero) if zero else x, scale)


def _quantize_range(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    _, *found = outputs = [f"{node.output} ({part})" for part in ("values", "scale", "zero")]
    w.op("DynamicQuantizeLinear", w.cast(node.inputs[0], "float32"), outputs=outputs)
    return w.op("Concat", *(w.reshape(w.cast(name, out.dtype), [1]) for name in found), axis=0)


def _window(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    a = node.attrs
    attrs = {"kernel_shape": a["kernel"], "strides": a["strides"], "dilations": a["dilations"], "pads": a["pads"]}
    attrs |= {"group": a["groups"]} if node.op in ops.CONVOLUTIONS else {"ceil_mode": a["ceil_mode"]}
    if node.op == "AveragePool":
        attrs["count_include_pad"] = a["count_include_pad"]
    if node.op == "ConvTranspose":
        axes = range(len(a["kernel"]))
        spans = [
            (inputs[0].shape[2 + i] - 1) * a["strides"][i] + (a["kernel"][i] - 1) * a["dilations"][i] for i in axes
        ]
        attrs["output_padding"] = [out.shape[2 + i] - spans[i] - 1 + sum(a["pads"][i :: len(axes)]) for i in axes]
    return w.op(node.op, *node.inputs, **attrs)


def _reduce(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    axes, shape = node.attrs["axes"], inputs[0].shape
    kept = tuple(1 if i in axes else size for i, size in enumerate(shape))
    if node.op.startswith("Arg"):
        y = w.op(node.op, node.inputs[0], axis=axes[0], select_last_index=node.attrs["last"])
        y = y if out.dtype == "int64" else w.cast(y, out.dtype)
    elif node.op == "ReduceMean" and len(shape) == 4 and axes == (2, 3):
        y = w.op("GlobalAveragePool", node.inputs[0])
    else:
        y = w.op(node.op, node.inputs[0], w.constant(axes))
    return y if kept == out.shape else w.reshape(y, out.shape)


def _softmax(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    first, *more = axes = node.attrs["axes"]
    if not more:
        return w.op(node.op, node.inputs[0], axis=first)
    merged = w.reshape(node.inputs[0], [*out.shape[:first], out.extent(axes), *out.shape[axes[-1] + 1 :]])
    return w.reshape(w.op(node.op, merged, axis=first), out.shape)


def _normalise(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    (x, scale, *shift), axes, epsilon = node.inputs, node.attrs["axes"], node.attrs["epsilon"]
    if node.op == "InstanceNormalization":
        return w.op(node.op, *node.inputs, epsilon=epsilon)
    if node.op == "LayerNormalization" and axes == tuple(range(axes[0], len(out.shape))):
        return w.op(node.op, *node.inputs, axis=axes[0], epsilon=epsilon)
    dtype = inputs[0].dtype
    x = x if node.op == "RMSNormalization" else w.op("Sub", x, w.op("ReduceMean", x, w.constant(axes)))
    square = w.op("ReduceMean", w.op("Pow", x, w.constant(2, dtype)), w.constant(axes))
    y = w.op("Div", x, w.op("Sqrt", w.op("Add", square, w.constant(epsilon, dtype))))
    y = w.op("Mul", y if dtype == out.dtype else w.cast(y, out.dtype), scale)
    return w.op("Add", y, *shift) if shift else y


def _slice(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    starts, steps = node.attrs["starts"], node.attrs["steps"]
    ends = (start + size * step for start, size, step in zip(starts, out.shape, steps, strict=True))
    operands = starts, [end if end >= 0 else -(2**62) for end in ends], range(len(starts)), steps
    return w.op("Slice", node.inputs[0], *map(w.constant, operands))


def _pad(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    (x, *fill), before = node.inputs, node.attrs["before"]
    after = [new - old - start for new, old, start in zip(out.shape, inputs[0].shape, before, strict=True)]
    fill = fill or [w.constant(node.attrs["value"], out.dtype)]
    return w.op("Pad", x, w.constant([*before, *after]), *fill, mode=node.attrs["mode"])


def _resize(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    a, old = node.attrs, inputs[0].shape
    stated = {axis: tuple(rest) for axis, *rest in a["lines"]}
    attrs = {"mode": a["mode"], "nearest_mode": a["rounding"], "cubic_coeff_a": a["cubic"][0]}
    attrs["exclude_outside"] = a["cubic"][1]
    by_sizes = [new / size for new, size in zip(out.shape, old, strict=True)]
    by_lines = [stated[axis][1] if axis in stated else 1 for axis in range(len(old))]
    for scales in (by_sizes, by_lines):
        for name in COORDINATES:
            if all(np.allclose(line(name, old[i], out.shape[i], scales[i]), stated[i]) for i in stated):
                given = ["", w.constant(out.shape)] if scales is by_sizes else [w.constant(scales, "float32")]
                return w.op("Resize", node.inputs[0], "", *given, coordinate_transformation_mode=name, **attrs)
    raise UnwritableError("this Resize cannot be written as a standard ONNX operator")


def _tile(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    repeats = [new // max(old, 1) for new, old in zip(out.shape, inputs[0].shape, strict=True)]
    return w.op("Tile", node.inputs[0], w.constant(repeats))


def _cumulate(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    return w.op("CumSum", node.inputs[0], w.constant(node.attrs["axis"]), exclusive=int(node.attrs["exclusive"]))


def _top_k(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    axis, largest = node.attrs["axis"], int(node.attrs["largest"])
    return w.op("TopK", node.inputs[0], w.constant([out.shape[axis]]), outputs=node.outputs, axis=axis, largest=largest)


def _fourier(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    a = node.attrs
    operands = w.constant(a["length"]), w.constant(a["axis"])
    return w.op("DFT", node.inputs[0], *operands, inverse=a["inverse"], onesided=a["onesided"])


def _short_time_fourier(w: _Writer, node: Node, inputs: list[Tensor], out: Tensor) -> str:
    (signal, window), a = node.inputs, node.attrs
    return w.op("STFT", signal, w.constant(a["hop"]), window, w.constant(a["length"]), onesided=a["onesided"])


_RULES: dict[str, _Rule] = {
    **dict.fromkeys([*ops.POINTWISE, *ops.PRODUCTS, "DepthToSpace", "SpaceToDepth", "Transpose"], _same()),
    **dict.fromkeys(["Concat", "Gather", "GatherElements"], _same("axis")),
    **dict.fromkeys(ops.CONVOLUTIONS | ops.POOLS - ops.OWN, _window),
    **dict.fromkeys(ops.REDUCTIONS, _reduce),
    **dict.fromkeys(ops.NORMALISATIONS, _normalise),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    "Band": _band,
    "Cast": lambda w, node, inputs, out: w.cast(node.inputs[0], out.dtype),
    "Clip": _clip,
    "CumSum": _cumulate,
    "Dequantize": _dequantize,
    "DFT": _fourier,
    "Expand": lambda w, node, inputs, out: w.op("Expand", node.inputs[0], w.constant(out.shape)),
    "GridSample": _same("mode", padding_mode="padding", align_corners="corners"),
    "Pad": _pad,
    "Quantize": _quantize,
    "QuantizeRange": _quantize_range,
    "Reshape": lambda w, node, inputs, out: w.reshape(node.inputs[0], out.shape),
    "Resize": _resize,
    "ScatterElements": _same("axis", "reduction"),
    "ScatterND": _same("reduction"),
    "Slice": _slice,
    "STFT": _short_time_fourier,
    "Tile": _tile,
    "TopK": _top_k,
}
