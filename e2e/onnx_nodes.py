"""Rewrite an ONNX node in the graph's operators, with one spelling for each whatever the opset."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import onnx
from onnx import helper

from cdmpp.e2e import ops
from cdmpp.e2e.graph import Node
from cdmpp.e2e.onnx_shapes import Scope, node_name

_RESHAPES = frozenset({"Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# Operators that only move data, and so do nothing where the shape stays.
_IDLE_IF_SAME_SHAPE = frozenset({"Expand", "Tile"})
_DEFAULTS: dict[str, dict[str, Any]] = {
    "BatchNormalization": {"epsilon": 1e-5},
    "DepthToSpace": {"blocksize": 1, "mode": "DCR"},
    "Elu": {"alpha": 1.0},
    "Gelu": {"approximate": "none"},
    "Gemm": {"transA": 0, "transB": 0, "alpha": 1.0, "beta": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Mod": {"fmod": 0},
    "Selu": {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805},
    "SpaceToDepth": {"blocksize": 1},
}
_RESIZE_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn")


class _OpaqueError(Exception):
    """This form of the operator cannot be lowered."""


class _Reader:
    """One ONNX node, with its shapes and its constant operands at hand."""

    def __init__(self, proto: onnx.NodeProto, scope: Scope) -> None:
        self.proto, self.scope, self.op = proto, scope, proto.op_type
        self.inputs = tuple(name for name in proto.input if name)
        self.attrs = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
        self.opset = scope.opsets.get("", 1)
        self.shape = self.shape_of(0) if self.inputs else ()
        self.rank = len(self.shape)

    @property
    def out(self) -> tuple[int, ...]:
        return self.scope.tensors[self.proto.output[0]].shape

    def shape_of(self, index: int) -> tuple[int, ...]:
        return self.scope.tensors[self.inputs[index]].shape

    def attr(self, name: str, default: Any = None) -> Any:
        value = self.attrs.get(name, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def with_defaults(self) -> dict[str, Any]:
        return {name: self.attr(name, default) for name, default in _DEFAULTS.get(self.op, {}).items()}

    def axis(self, default: int) -> int:
        return int(self.attr("axis", default)) % max(self.rank, 1)

    def operand(self, index: int, name: str, default: Any = None) -> Any:
        """A constant that older opsets give as an attribute, and newer ones as an input."""
        if index >= len(self.proto.input) or not self.proto.input[index]:
            return self.attr(name, default)
        if self.proto.input[index] not in self.scope.values:
            raise _OpaqueError
        return self.scope.values[self.proto.input[index]].reshape(-1).tolist()

    def node(self, op: str = "", inputs: tuple[str, ...] = (), output: str = "", /, **attrs: Any) -> list[Node]:
        outputs = (output or self.proto.output[0],)
        return [Node(node_name(self.proto), op or self.op, inputs or self.inputs, outputs, attrs, self.op)]

    def view(self) -> list[Node]:
        return self.node("Reshape", self.inputs[:1])


def to_nodes(proto: onnx.NodeProto, scope: Scope, needed: set[str]) -> list[Node]:
    """`needed` holds the tensors that something reads: an operator's optional outputs matter only then."""
    reader = _Reader(proto, scope)
    try:
        if proto.domain not in ("", "ai.onnx") or (proto.op_type != "Split" and needed.intersection(proto.output[1:])):
            raise _OpaqueError
        return _READERS.get(proto.op_type, _plain)(reader)
    except _OpaqueError:
        outputs = tuple(name for name in proto.output if name in scope.tensors)
        return [Node(node_name(proto), ops.OPAQUE, reader.inputs, outputs, {"op": proto.op_type}, proto.op_type)]


def _plain(r: _Reader) -> list[Node]:
    if r.op not in ops.LOWERED or "broadcast" in r.attrs:
        raise _OpaqueError
    if r.op in _IDLE_IF_SAME_SHAPE:
        return r.view() if r.out == r.shape else r.node(r.op, r.inputs[:1])
    return r.node(**r.with_defaults())


def _reshape(r: _Reader) -> list[Node]:
    if r.scope.tensors[r.inputs[0]].size != r.scope.tensors[r.proto.output[0]].size:
        raise r.scope.mismatch(r.proto, f"it reshapes to {list(r.out)}, a size that was fixed at export")
    return r.view()


def _cast(r: _Reader) -> list[Node]:
    same = r.scope.tensors[r.inputs[0]].dtype == r.scope.tensors[r.proto.output[0]].dtype
    return r.view() if same else r.node("Cast", r.inputs[:1])


def _clip(r: _Reader) -> list[Node]:
    """The bounds stay operands, as they may be among the external weights."""
    bounds = [name for name, given in zip(("min", "max"), r.proto.input[1:], strict=False) if given]
    return r.node(operands=tuple(bounds), min=r.attr("min"), max=r.attr("max"))


def _transpose(r: _Reader) -> list[Node]:
    return r.node(perm=tuple(r.attr("perm", reversed(range(r.rank)))))


def _concat(r: _Reader) -> list[Node]:
    parts = tuple(name for name in r.inputs if r.scope.tensors[name].size)
    return r.node("Concat", parts, axis=r.axis(1)) if len(parts) > 1 else r.node("Reshape", parts)


def _slice(r: _Reader) -> list[Node]:
    starts, ends = r.operand(1, "starts"), r.operand(2, "ends")
    axes, steps = r.operand(3, "axes", range(len(starts))), r.operand(4, "steps", [1] * len(starts))
    first, step = [0] * r.rank, [1] * r.rank
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        first[axis], _, step[axis] = slice(*bounds).indices(r.shape[axis])
    if r.out == r.shape and min(step) > 0:
        return r.view()
    return r.node("Slice", r.inputs[:1], starts=tuple(max(0, start) for start in first), steps=tuple(step))


def _split(r: _Reader) -> list[Node]:
    axis, nodes = r.axis(0), []
    offsets = accumulate((r.scope.tensors[name].shape[axis] for name in r.proto.output), initial=0)
    for name, offset in zip(r.proto.output, offsets, strict=False):
        starts = tuple(offset * (i == axis) for i in range(r.rank))
        nodes += r.node("Slice", r.inputs[:1], name, starts=starts, steps=(1,) * r.rank)
    return nodes


def _gather(r: _Reader) -> list[Node]:
    """Picking one known index is a slice, and so needs no kernel."""
    axis, index = r.axis(0), r.scope.values.get(r.inputs[1])
    if index is None or index.size != 1:
        return r.node(axis=axis)
    kept = f"{r.proto.output[0]} (sliced)"
    shape = tuple(1 if i == axis else size for i, size in enumerate(r.shape))
    r.scope.tensors[kept] = replace(r.scope.tensors[r.proto.output[0]], shape=shape)
    starts = tuple(int(index.item()) % r.shape[axis] * (i == axis) for i in range(r.rank))
    return r.node("Slice", r.inputs[:1], kept, starts=starts, steps=(1,) * r.rank) + r.node("Reshape", (kept,))


def _pad(r: _Reader) -> list[Node]:
    pads, axes = r.operand(1, "pads"), r.operand(3, "axes", range(r.rank))
    if pads is None:
        raise _OpaqueError
    if not any(pads):
        return r.view()
    before = [0] * r.rank
    for axis, pad in zip(axes, pads, strict=False):
        before[axis] = pad
    value = r.operand(2, "value", 0.0) or 0.0
    value = value[0] if isinstance(value, list) else value
    return r.node("Pad", r.inputs[:1], before=tuple(before), mode=r.attr("mode", "constant"), value=value)


def _resize(r: _Reader) -> list[Node]:
    legacy = r.opset < 11
    mode, coordinates = r.attr("mode", "nearest"), r.attr("coordinate_transformation_mode", "half_pixel")
    channels_last = r.rank > 2 and r.shape[1] != r.out[1]
    kept = (0, -1) if channels_last else (0, 1)
    if not 3 <= r.rank <= 5 or any(r.shape[i] != r.out[i] for i in kept) or r.attr("antialias"):
        raise _OpaqueError
    if coordinates not in _RESIZE_COORDINATES or mode not in ("nearest", "linear", "cubic"):
        raise _OpaqueError
    return r.node(
        "Resize",
        r.inputs[:1],
        mode=mode,
        channels_last=channels_last,
        coordinates="asymmetric" if legacy else coordinates,
        rounding="floor" if legacy else r.attr("nearest_mode", "round_prefer_floor"),
        cubic=(r.attr("cubic_coeff_a", -0.75), r.attr("exclude_outside", 0)),
    )


def _reduce(r: _Reader) -> list[Node]:
    if r.op.startswith("Global"):
        return r.node("ReduceMax" if "Max" in r.op else "ReduceMean", axes=tuple(range(2, r.rank)))
    if r.op.startswith("Arg"):
        return r.node(axes=(r.axis(0),), last=r.attr("select_last_index", 0))
    axes = r.operand(1, "axes")
    if not r.rank or (not axes and r.attr("noop_with_empty_axes")):
        raise _OpaqueError
    return r.node(r.op, r.inputs[:1], axes=tuple(sorted({axis % r.rank for axis in axes or range(r.rank)})))


def _softmax(r: _Reader) -> list[Node]:
    return r.node(axes=(r.axis(-1),) if r.opset >= 13 else tuple(range(r.axis(1), r.rank)))


def _normalise(r: _Reader) -> list[Node]:
    first = 2 if r.op == "InstanceNormalization" else r.axis(-1)
    return r.node(axes=tuple(range(first, r.rank)), epsilon=r.attr("epsilon", 1e-5))


def _window(r: _Reader, kernel: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Automatic padding becomes explicit."""
    count = len(kernel)
    if not 1 <= count <= 3 or r.rank != count + 2:
        raise _OpaqueError
    strides, dilations = tuple(r.attr("strides", [1] * count)), tuple(r.attr("dilations", [1] * count))
    pads, auto = list(r.attr("pads", [0] * 2 * count)), r.attr("auto_pad", "NOTSET")
    if auto.startswith("SAME") or "output_shape" in r.attrs:
        small, large = (r.shape, r.out) if r.op == "ConvTranspose" else (r.out, r.shape)
        for i, extra in enumerate(r.attr("output_padding", [0] * count)):
            total = max(0, (small[2 + i] - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1 + extra - large[2 + i])
            pads[i] = total // 2 if auto == "SAME_UPPER" else total - total // 2
            pads[count + i] = total - pads[i]
    return {"kernel": kernel, "strides": strides, "dilations": dilations, "pads": tuple(pads)}


def _conv(r: _Reader) -> list[Node]:
    weight, groups = r.shape_of(1), r.attr("group", 1)
    if len(weight) != r.rank or r.rank < 3 or groups < 1 or weight[0] % groups:
        raise r.scope.mismatch(r.proto, "the weight does not suit the input or the groups")
    expected = weight[0] if r.op == "ConvTranspose" else weight[1] * groups
    if r.shape[1] != expected:
        raise r.scope.mismatch(r.proto, f"it takes {expected} channels")
    return r.node(groups=groups, **_window(r, weight[2:]))


def _pool(r: _Reader) -> list[Node]:
    window = _window(r, tuple(r.attr("kernel_shape")))
    if r.op == "AveragePool" and window["kernel"] == r.shape[2:] and not any(window["pads"]):
        return r.node("ReduceMean", axes=tuple(range(2, r.rank)))
    return r.node(ceil_mode=r.attr("ceil_mode", 0), count_include_pad=r.attr("count_include_pad", 0), **window)


def _gemm(r: _Reader) -> list[Node]:
    attrs = r.with_defaults()
    if (r.rank, len(r.shape_of(1))) != (2, 2):
        raise _OpaqueError
    if r.shape[0 if attrs["transA"] else 1] != r.shape_of(1)[1 if attrs["transB"] else 0]:
        raise r.scope.mismatch(r.proto, "the inner dimensions differ")
    return r.node(**attrs)


_READERS: dict[str, Callable[[_Reader], list[Node]]] = {
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys([*ops.REDUCTIONS, "GlobalAveragePool", "GlobalMaxPool"], _reduce),
    **dict.fromkeys(ops.NORMALISATIONS, _normalise),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    **dict.fromkeys(ops.CONVOLUTIONS, _conv),
    **dict.fromkeys(ops.POOLS, _pool),
    **dict.fromkeys(["Resize", "Upsample"], _resize),
    **dict.fromkeys(["Cast", "CastLike"], _cast),
    "Clip": _clip,
    "Concat": _concat,
    "Gather": _gather,
    "GatherElements": lambda r: r.node(axis=r.axis(0)),
    "Gemm": _gemm,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
