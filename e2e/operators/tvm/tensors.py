"""TVM's operators that make, reshape, cut, join and index tensors."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

from cdmpp.e2e.operators.composite import band, positions
from cdmpp.e2e.operators.site import Rule, Site, UnsupportedError
from cdmpp.e2e.operators.structure import stack
from cdmpp.e2e.operators.tvm.elementwise import alike
from cdmpp.e2e.operators.tvm.layouts import first_axis, is_put_back, move_axis, permute, relayout
from cdmpp.predictor.workload import ceil_div

_PAD_MODES = {"replicate": "edge", "circular": "wrap", "symmetric": "reflect"}
_SCATTER_MODES = {"update": "none", "mean": "add"}
_END = 2**62


def given(s: Site, index: int, name: str, default: Any = None) -> Any:
    """A list that is an attribute of an operator, an operand of its `dyn.` form, or in TVM 0.7 both."""
    if s.input(index) and (s.value(index) is not None or not s.attr(name)):
        return s.operand(index)
    value = s.attr(name, default)
    return [value] if isinstance(value, int) else value


def _shape(s: Site, index: int, name: str) -> Sequence[int]:
    """The shape that an operator is told to give. The type in the file stands in for an operand without values."""
    try:
        return list(given(s, index, name, []))
    except UnsupportedError:
        return s.out


def _decoded(shape: Sequence[int], codes: Sequence[int], *, zero_copies: bool) -> list[int]:
    """0 copies a size, -1 is inferred, -2 copies the rest, -3 merges two, and -4 splits one into the next two."""
    sizes: list[int] = []
    at, pending = 0, iter(codes)
    for code in pending:
        if code == -2:
            sizes += shape[at:]
            at = len(shape) - 1
        elif code == -3:
            sizes.append(shape[at] * shape[at + 1])
            at += 1
        elif code == -4:
            a, b = next(pending), next(pending)
            sizes += [shape[at] // b if a == -1 else a, shape[at] // a if b == -1 else b]
        else:
            sizes.append(shape[at] if code == 0 and zero_copies else code)
        at += 1
    return sizes


def _reshape(s: Site) -> str:
    step = -1 if s.attr("reverse") or "reverse" in s.op_type else 1
    sizes = _decoded(s.shape()[::step], _shape(s, 1, "newshape")[::step], zero_copies=not s.attr("allowzero"))
    return s.reshape(s.inputs[0], *sizes[::step])


def _reshape_like(s: Site) -> str:
    own, middle = s.shape(), s.shape(1)[s.attr("rhs_begin") : s.attr("rhs_end")]
    return s.reshape(s.inputs[0], *own[: s.attr("lhs_begin", 0)], *middle, *own[s.attr("lhs_end", len(own)) :])


def _expand_dims(s: Site) -> str:
    axis = range(s.rank() + 1)[given(s, 1, "axis", 0)[0]]
    return s.op("Unsqueeze", s.inputs[0], range(axis, axis + min(s.attr("num_newaxis", 1), 64)))


def _squeeze(s: Site) -> str:
    axes = [range(s.rank())[axis] for axis in given(s, 1, "axis", range(s.rank()))]
    return s.reshape(s.inputs[0], *(size for i, size in enumerate(s.shape()) if size != 1 or i not in axes))


def _transpose(s: Site) -> str:
    every = range(s.rank())
    return permute(s, s.inputs[0], [every[axis] for axis in s.attr("axes") or reversed(every)])


def concatenate(s: Site, parts: Sequence[str]) -> str:
    axis = s.axis(0)
    if not all(is_put_back(s, x) for x in parts):
        return s.op("Concat", *alike(s, *parts), axis=axis)
    moved = alike(s, *(move_axis(s, x, -1, 1) for x in parts))
    return move_axis(s, s.op("Concat", *moved, axis=first_axis(axis, s.rank())), 1, -1)


def _split(s: Site) -> list[str]:
    axis, cuts = s.axis(0), s.attr("indices_or_sections")
    length = s.shape()[axis]
    if isinstance(cuts, int):
        cuts = [ceil_div(length, cuts) * i for i in range(1, len(s.outputs))]
    elif cuts is None:  # They were in metadata that is left out.
        cuts = list(accumulate(s.out_shape(i)[axis] for i in range(len(s.outputs) - 1)))
    sizes = [max(min(stop, length) - start, 0) for start, stop in pairwise([0, *cuts, length])]
    return s.ops(len(sizes), "Split", s.inputs[0], sizes, axis=axis)


def _strided_slice(s: Site) -> str:
    starts, stops, steps = given(s, 1, "begin"), given(s, 2, "end"), given(s, 3, "strides", [])
    count = max(len(starts), len(stops))
    axes = s.attr("axes") or range(count)
    if s.attr("slice_mode") == "size":
        stops, steps = [_END if size < 0 else start + size for start, size in zip(starts, stops, strict=False)], []
    steps = [*steps, *[1] * count][:count]
    starts = [*starts, *(0 if step > 0 else -1 for step in steps[len(starts) :])]
    stops = [*stops, *(_END if step > 0 else -_END for step in steps[len(stops) :])]
    return s.op("Slice", s.inputs[0], starts, stops, axes, steps)


def _slice_like(s: Site) -> str:
    axes = [range(s.rank())[axis] for axis in s.attr("axes") or range(min(s.rank(), s.rank(1)))]
    return s.op("Slice", s.inputs[0], [0] * len(axes), [s.shape(1)[axis] for axis in axes], axes)


def _reverse(s: Site) -> str:
    axes = given(s, 1, "axis", range(s.rank()))
    return s.op("Slice", s.inputs[0], [-1] * len(axes), [-_END] * len(axes), axes, [-1] * len(axes))


def _index(s: Site, x: str) -> str:
    return x if s.dtype(x) in ("int32", "int64") else s.cast(x, "int64")


def _take(s: Site) -> str:
    if s.attr("batch_dims"):
        raise UnsupportedError
    x, axis = (s.inputs[0], s.axis(0)) if "axis" in s.attributes else (s.reshape(s.inputs[0], -1), 0)
    return s.op("Gather", x, _index(s, s.inputs[1]), axis=axis)


def gather_nd(s: Site, index: str) -> str:
    """The coordinates are along the last axis of `index`."""
    return s.op("GatherND", s.inputs[0], s.cast(index, "int64"), batch_dims=s.attr("batch_dims", 0))


def stacked_indices(s: Site, indices: Sequence[str]) -> str:
    shape = s.shape(s.op("Max", *(s.cast(x, "int64") for x in indices)))
    columns = (s.reshape(s.op("Expand", s.cast(x, "int64"), shape), *shape, 1) for x in indices)
    return s.op("Concat", *columns, axis=-1)


def _advanced_index(s: Site) -> str:
    x, *indices = s.inputs
    return s.op("Gather", x, _index(s, *indices)) if len(indices) == 1 else gather_nd(s, stacked_indices(s, indices))


def _scatter_mode(s: Site) -> str:
    mode = str(s.attr("reduction", s.attr("mode", "add" if s.op_type == "scatter_add" else "update")))
    return _SCATTER_MODES.get(mode, mode)


def _scatter(s: Site) -> str:
    x, index, updates = s.inputs
    return s.op("ScatterElements", x, _index(s, index), updates, axis=s.axis(0), reduction=_scatter_mode(s))


def scatter_nd(s: Site, index: str, updates: str) -> str:
    return s.op("ScatterND", s.inputs[0], s.cast(index, "int64"), updates, reduction=_scatter_mode(s))


def _pad(s: Site) -> str:
    """The widths come in pairs. The value became an operand in TVM 0.8."""
    x, dynamic = s.inputs[0], s.op_type.startswith("dyn.")
    widths = s.operand(1) if dynamic else s.attr("pad_width")
    value = s.reshape(s.cast(s.input(2 if dynamic else 1) or s.const(s.attr("pad_value", 0), "float32"), s.dtype()))
    mode = s.attr("pad_mode", s.attr("mode", "constant")).lower()
    if put_back := is_put_back(s, x):
        x, widths = move_axis(s, x, -1, 1), [*widths[:2], *widths[-2:], *widths[2:-2]]
    padded = s.op("Pad", x, [*widths[::2], *widths[1::2]], value, mode=_PAD_MODES.get(mode, mode))
    return move_axis(s, padded, 1, -1) if put_back else padded


def _tile(s: Site) -> str:
    counts = given(s, 1, "reps" if "reps" in s.attributes else "repeats")
    x = s.reshape(s.inputs[0], *[1] * (len(counts) - s.rank()), *s.shape())
    return s.op("Tile", x, [*[1] * (s.rank() - len(counts)), *counts])


def _repeat(s: Site) -> str:
    shape, axis = (s.shape(), s.axis(0)) if "axis" in s.attributes else ((s.size(),), 0)
    ahead, behind, count = shape[: axis + 1], shape[axis + 1 :], s.attr("repeats")
    copies = s.op("Expand", s.reshape(s.inputs[0], *ahead, 1, *behind), [*ahead, count, *behind])
    return s.reshape(copies, *ahead[:-1], ahead[-1] * count, *behind)


def _meshgrid(s: Site) -> list[str]:
    axes = list(range(len(s.inputs)))
    if s.attr("indexing") == "xy":
        axes[:2] = axes[1::-1]
    shape = [s.size(axis) for axis in axes]
    return [s.op("Expand", s.along(x, axis, len(axes)), shape) for x, axis in zip(s.inputs, axes, strict=True)]


def dtype_or(s: Site, default: str) -> str:
    return str(s.attr("dtype", "void")).replace("void", default)


def full(s: Site, value: str, shape: Sequence[int], dtype: str) -> str:
    return s.op("Expand", s.cast(value, dtype_or(s, dtype)), shape)


def _constant_fill(s: Site) -> str:
    value = s.const("ones" in s.op_type)
    if s.op_type.endswith("like"):
        return full(s, value, s.shape(), s.dtype())
    return full(s, value, _shape(s, 0, "shape"), "float32")


def _arange(s: Site) -> str:
    dtype = dtype_or(s, s.dtype())
    bounds = (s.reshape(s.cast(x, "float32" if "float" in dtype else "int64")) for x in s.inputs)
    return s.cast(s.op("Range", *bounds), dtype)


def _one_hot(s: Site) -> str:
    index, on, off = s.inputs[:3]
    rank = s.rank() + 1
    axis, (depth,) = range(rank)[s.attr("axis", -1)], given(s, 3, "depth")
    hit = s.op("Equal", s.op("Unsqueeze", s.cast(index, "int64"), [axis]), positions(s, depth, axis, rank))
    return s.op("Where", hit, *(s.cast(x, dtype_or(s, s.dtype(on))) for x in (on, off)))


def triangle(s: Site, *, upper: bool) -> str:
    (k,) = given(s, 1, "k", 0)
    return band(s, s.inputs[0], k if upper else None, None if upper else k, 0)


def _sort(s: Site) -> list[str]:
    """Any of sort, argsort and topk."""
    axis, top = s.axis(-1), s.op_type.endswith("topk")
    (count,) = given(s, 1, "k", int(top))
    largest = s.attr("largest", s.attr("descending", not s.attr("is_ascend", not top)))
    k = [count if count > 0 else s.shape()[axis]]
    values, indices = s.ops(2, "TopK", s.inputs[0], k, axis=axis, largest=int(largest))
    indices = s.cast(indices, dtype_or(s, "int32"))
    wanted = s.attr("ret_type", {"sort": "values", "argsort": "indices"}.get(s.op_type, "both"))
    return {"values": [values], "indices": [indices], "both": [values, indices]}[wanted]


def _reverse_sequence(s: Site) -> str:
    axes = {"time_axis": s.attr("seq_axis", 1), "batch_axis": s.attr("batch_axis", 0)}
    return s.op("ReverseSequence", s.inputs[0], s.cast(s.inputs[1], "int64"), **axes)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["reshape", "contrib_reverse_reshape", "_contrib_reverse_reshape"], _reshape),
    **dict.fromkeys(["ones", "ones_like", "zeros", "zeros_like"], _constant_fill),
    **dict.fromkeys(["scatter", "scatter_add", "scatter_elements"], _scatter),
    **dict.fromkeys(["argsort", "sort", "topk"], _sort),
    **dict.fromkeys(["nn.mirror_pad", "nn.pad"], _pad),
    "adv_index": _advanced_index,
    "arange": _arange,
    "argwhere": lambda s: s.transpose(s.op("NonZero", s.inputs[0]), 1, 0),
    "broadcast_to": lambda s: s.op("Expand", s.inputs[0], _shape(s, 1, "shape")),
    "broadcast_to_like": lambda s: s.op("Expand", s.inputs[0], s.shape(1)),
    "concatenate": lambda s: concatenate(s, s.inputs),
    "expand_dims": _expand_dims,
    "full": lambda s: full(s, s.inputs[0], _shape(s, 1, "shape"), s.dtype()),
    "full_like": lambda s: full(s, s.inputs[1], s.shape(), s.dtype()),
    "gather": lambda s: s.op("GatherElements", s.inputs[0], _index(s, s.inputs[1]), axis=s.axis(0)),
    "gather_nd": lambda s: gather_nd(s, move_axis(s, s.inputs[1], 0, -1)),
    "layout_transform": lambda s: relayout(s, s.inputs[0], s.attr("src_layout"), s.attr("dst_layout")),
    "meshgrid": _meshgrid,
    "ndarray_size": lambda s: s.const(s.size(), dtype_or(s, "int32")),
    "nn.batch_flatten": lambda s: s.reshape(s.inputs[0], s.shape()[0], prod(s.shape()[1:])),
    "one_hot": _one_hot,
    "repeat": _repeat,
    "reshape_like": _reshape_like,
    "reverse": _reverse,
    "reverse_sequence": _reverse_sequence,
    "scatter_nd": lambda s: scatter_nd(s, move_axis(s, s.inputs[1], 0, -1), s.inputs[2]),
    "shape_of": lambda s: s.const(s.shape(), dtype_or(s, "int32")),
    "slice_like": _slice_like,
    "split": _split,
    "squeeze": _squeeze,
    "stack": lambda s: stack(s, alike(s, *s.inputs), s.attr("axis", 0)),
    "strided_slice": _strided_slice,
    "take": _take,
    "tile": _tile,
    "transpose": _transpose,
    "trilu": lambda s: triangle(s, upper=s.attr("upper", 1)),
}
