"""ONNX operators that are one of the graph's own, with one spelling for each whatever the opset."""

from itertools import accumulate, combinations
from math import prod
from typing import Any

from cdmpp.e2e.ir import ops
from cdmpp.e2e.operators.site import ReshapeError, Rule, Site, UnsupportedError

_DEFAULTS: dict[str, dict[str, Any]] = {
    "BitShift": {"direction": "LEFT"},
    "DepthToSpace": {"blocksize": 1, "mode": "DCR"},
    "Elu": {"alpha": 1.0},
    "Gelu": {"approximate": "none"},
    "Gemm": {"transA": 0, "transB": 0, "alpha": 1.0, "beta": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "IsInf": {"detect_negative": 1, "detect_positive": 1},
    "LeakyRelu": {"alpha": 0.01},
    "Mod": {"fmod": 0},
    "Selu": {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805},
    "SpaceToDepth": {"blocksize": 1},
}
_MOST_SEARCHED_RANK = 8


def _with_defaults(s: Site) -> dict[str, Any]:
    return {name: s.attr(name, default) for name, default in _DEFAULTS.get(s.op_type, {}).items()}


def _plain(s: Site) -> str:
    if s.attr("broadcast") and "axis" in s.attributes:  # before opset 7, the second operand lines up from an axis
        trailing = s.rank() - s.axis(0) - s.rank(1)
        return s.op(s.op_type, s.inputs[0], s.reshape(s.inputs[1], *s.shape(1), *[1] * trailing))
    if s.op_type == "PRelu" and s.opset < 7 and s.rank(1) == 1 and s.rank() > 1:
        return s.op("PRelu", s.inputs[0], s.along(s.inputs[1], 1, s.rank()))
    return s.node(**_with_defaults(s))


def _repeat(s: Site) -> str:
    return s.view() if s.out == s.shape() else s.node(s.op_type, s.inputs[:1])


def _reshape(s: Site) -> str:
    if s.size() != prod(s.out):
        error = s.mismatch(f"it reshapes to {list(s.out)}, a size that was fixed at export")
        raise ReshapeError(error, s.out, s.size())
    return s.view()


def _dropout(s: Site) -> list[str]:
    return [s.view(), s.filled(s.shape(), 1, s.types[1].dtype or "bool") if s.wants(1) else ""]


def _cast(s: Site) -> str:
    return s.view() if s.dtype() == s.types[0].dtype else s.node("Cast", s.inputs[:1])


def _clip(s: Site) -> str:
    """The bounds stay operands, as they may be among the external weights."""
    bounds = [name for name, given in zip(("min", "max"), s.inputs[1:], strict=False) if given]
    return s.node(operands=tuple(bounds), min=s.attr("min"), max=s.attr("max"))


def _batch_norm(s: Site) -> str:
    if s.attr("training_mode") or any(map(s.wants, range(1, 5))) or s.rank(1) != 1 or s.rank() < 2:
        raise UnsupportedError
    return s.node(epsilon=s.attr("epsilon", 1e-5))


def _transpose(s: Site) -> str:
    perm = tuple(s.attr("perm", reversed(range(s.rank()))))
    if len(perm) != s.rank():
        raise s.mismatch(f"it permutes {len(perm)} axes")
    source = s.draft.producer.get(s.inputs[0])
    if source and source.op == "Transpose" and all(source.attrs["perm"][axis] == i for i, axis in enumerate(perm)):
        return s.node("Reshape", source.inputs)
    return s.node(perm=perm)


def _concat(s: Site) -> str:
    parts = [name for name in s.inputs if s.size(name)]
    return s.node("Concat", parts, axis=s.axis(1)) if len(parts) > 1 else s.node("Reshape", parts)


def _slice(s: Site) -> str:
    out = s.out
    starts = s.tracer.guesses.value(s, s.inputs[1], 0).tolist() if s.input(1) else s.attr("starts")
    axes, steps = s.operand(3, "axes", range(len(starts))), s.operand(4, "steps", [1] * len(starts))
    first, step = [0] * s.rank(), [1] * s.rank()
    for axis, start, stride in zip(axes, starts, steps, strict=True):
        first[axis], _, step[axis] = slice(start, None, stride).indices(s.shape()[axis])
    if out == s.shape() and min(step, default=1) > 0:
        return s.view()
    return s.node("Slice", s.inputs[:1], starts=tuple(max(0, start) for start in first), steps=tuple(step))


def _part(s: Site, name: str, shape: tuple[int, ...], axis: int, start: int) -> str:
    attrs = {"starts": tuple(start if i == axis else 0 for i in range(s.rank())), "steps": (1,) * s.rank()}
    return s.write("Slice", s.inputs[:1], [(name, shape, s.dtype())], attrs)[0]


def _split(s: Site) -> list[str]:
    axis, shapes = s.axis(0), [s.out_shape(i) for i in range(len(s.outputs))]
    starts = accumulate((shape[axis] for shape in shapes), initial=0)
    return [_part(s, name, shape, axis, start) for name, shape, start in zip(s.outputs, shapes, starts, strict=False)]


def _gather(s: Site) -> str:
    """Picking one known index is a slice, and so needs no kernel."""
    axis, index = s.axis(0), s.value(1)
    if index is None or index.size != 1 or not s.size():
        return s.node(axis=axis)
    shape = tuple(1 if i == axis else size for i, size in enumerate(s.shape()))
    kept = _part(s, f"{s.outputs[0]} (Slice)", shape, axis, int(index.item()) % s.shape()[axis])
    return s.node("Reshape", [kept])


def _pad(s: Site) -> str:
    pads, axes = s.operand(1, "pads", s.attr("paddings")), s.operand(3, "axes", range(s.rank()))
    if not any(pads):
        return s.view()
    before = [0] * s.rank()
    for axis, pad in zip(axes, pads, strict=False):
        before[axis] = pad
    attrs = {"before": tuple(before), "mode": s.attr("mode", "constant")}
    if s.input(2) and s.value(2) is None:
        return s.node("Pad", [s.inputs[0], s.reshape(s.inputs[2])], value=None, **attrs)
    value = s.operand(2, "value", 0.0) or 0.0
    return s.node("Pad", s.inputs[:1], value=value[0] if isinstance(value, list) else value, **attrs)


def _reduce(s: Site) -> str:
    op, rank = s.op_type, s.rank()
    if op.startswith("Global"):
        return s.node("ReduceMax" if "Max" in op else "ReduceMean", axes=tuple(range(2, rank)))
    if op.startswith("Arg"):
        return s.node(axes=(s.axis(0),), last=s.attr("select_last_index", 0))
    axes = _axes_from_output(s) if s.input(1) and s.value(1) is None else s.operand(1, "axes")
    if not rank or (not axes and s.attr("noop_with_empty_axes")):
        return s.op(op, s.reshape(s.inputs[0], *s.shape(), 1), [-1], keepdims=0)
    return s.node(op, s.inputs[:1], axes=tuple(sorted({axis % rank for axis in axes or range(rank)})))


def _axes_from_output(s: Site) -> list[int]:
    """Work out a reduction's axes from the output shape that the file states, where they are no constant."""
    if not s.size(1) <= s.rank() <= _MOST_SEARCHED_RANK:
        raise UnsupportedError
    for axes in combinations(range(s.rank())[::-1], s.size(1)):
        kept = [1 if i in axes else n for i, n in enumerate(s.shape()) if i not in axes or s.attr("keepdims", 1)]
        if tuple(kept) == s.out:
            return list(axes)
    raise UnsupportedError


def _softmax(s: Site) -> str:
    return s.node(axes=(s.axis(-1),) if s.opset >= 13 else tuple(range(s.axis(1), s.rank())))


def _normalise(s: Site) -> str:
    if s.wants(1) or s.wants(2):
        raise UnsupportedError
    first = 2 if s.op_type == "InstanceNormalization" else s.axis(-1)
    return s.node(axes=tuple(range(first, s.rank())), epsilon=s.attr("epsilon", 1e-5))


def _window(s: Site, kernel: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Automatic padding becomes explicit."""
    count, shape, out = len(kernel), s.shape(), s.out
    if s.size() and min(out) <= 0:
        raise s.mismatch("the input is smaller than the window")
    if not 1 <= count <= 3 or len(shape) != count + 2:
        raise UnsupportedError
    strides, dilations = tuple(s.attr("strides", [1] * count)), tuple(s.attr("dilations", [1] * count))
    pads, auto = list(s.attr("pads", [0] * 2 * count)), s.attr("auto_pad", "NOTSET")
    if min(*kernel, *strides, *dilations) < 1:
        raise s.mismatch("its window, strides and dilations must be positive")
    if auto.startswith("SAME") or "output_shape" in s.attributes:
        small, large = (shape, out) if s.op_type == "ConvTranspose" else (out, shape)
        for i, extra in enumerate(s.attr("output_padding", [0] * count)):
            total = max(0, (small[2 + i] - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1 + extra - large[2 + i])
            pads[i] = total // 2 if auto == "SAME_UPPER" else total - total // 2
            pads[count + i] = total - pads[i]
    return {"kernel": kernel, "strides": strides, "dilations": dilations, "pads": tuple(pads)}


def _conv(s: Site) -> str:
    weight, groups = s.shape(1), s.attr("group", 1)
    if len(weight) != s.rank() or s.rank() < 3 or groups < 1 or weight[0] % groups:
        raise s.mismatch("the weight does not suit the input or the groups")
    expected = weight[0] if s.op_type == "ConvTranspose" else weight[1] * groups
    if s.shape()[1] != expected:
        raise s.mismatch(f"it takes {expected} channels")
    return s.node(groups=groups, **_window(s, weight[2:]))


def _pool(s: Site) -> str | list[str]:
    window = _window(s, tuple(s.attr("kernel_shape")))
    if s.op_type == "AveragePool" and window["kernel"] == s.shape()[2:] and not any(window["pads"]):
        return s.node("ReduceMean", axes=tuple(range(2, s.rank())))
    y = s.node(ceil_mode=s.attr("ceil_mode", 0), count_include_pad=s.attr("count_include_pad", 0), **window)
    if not s.wants(1):
        return y
    order = s.attr("storage_order", 0)
    return [y, s.primitive("MaxPoolIndices", [s.inputs[0], y], s.out, "int64", column_major=order, **window)]


def _gemm(s: Site) -> str:
    attrs = _with_defaults(s)
    if (s.rank(), s.rank(1)) != (2, 2):
        raise UnsupportedError
    if s.shape()[0 if attrs["transA"] else 1] != s.shape(1)[1 if attrs["transB"] else 0]:
        raise s.mismatch("the inner dimensions differ")
    return s.node(**attrs)


RULES: dict[str, Rule] = {
    **dict.fromkeys([*ops.POINTWISE - ops.OWN, "DepthToSpace", "SpaceToDepth", "MatMul"], _plain),
    **dict.fromkeys(["Flatten", "Reshape", "Squeeze", "Unsqueeze"], _reshape),
    **dict.fromkeys(["Expand", "Tile"], _repeat),
    **dict.fromkeys([*ops.REDUCTIONS - ops.OWN, "GlobalAveragePool", "GlobalMaxPool"], _reduce),
    **dict.fromkeys(ops.NORMALISATIONS, _normalise),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    **dict.fromkeys(ops.CONVOLUTIONS, _conv),
    **dict.fromkeys(ops.POOLS - ops.OWN, _pool),
    **dict.fromkeys(["Cast", "CastLike"], _cast),
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Concat": _concat,
    "Dropout": _dropout,
    "Gather": _gather,
    "GatherElements": lambda s: s.node(axis=s.axis(0)),
    "Gemm": _gemm,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
