"""Translations of the operators that make, view, copy and index tensors."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import torch

from cdmpp.e2e.formats.pytorch.writer import Arguments, Translation, UntranslatedError, Writer, type_code
from cdmpp.e2e.ir.ops import names
from cdmpp.e2e.operators.pytorch import DOMAIN

_RESHAPES = names("view _unsafe_view _reshape_alias squeeze unsqueeze alias detach lift_fresh lift_fresh_copy clone")
_TRANSPOSES = names("permute t transpose")
_SPLITS = names("split split_with_sizes unsafe_split unsafe_split_with_sizes unbind")
_ZEROS = names("empty empty_like empty_strided new_empty new_empty_strided new_zeros zero zeros zeros_like")
RANDOM = names("bernoulli normal rand rand_like randint randint_like randn randn_like uniform")


def _reshape(w: Writer, a: Arguments) -> str:
    if a.result.dtype != a.self.dtype:  # a view of the same bytes
        raise UntranslatedError
    return w.reshape(a.self, a.result.shape)


def _convert(w: Writer, a: Arguments) -> str:
    return _reshape(w, a) if a.result.dtype == a.self.dtype else w.cast(a.self, a.result.dtype)


def _restride(w: Writer, a: Arguments) -> str:
    if a.result.numel() != a.self.numel():
        raise UntranslatedError
    return w.reshape(a.self, a.result.shape)


def _permutation(a: Arguments) -> list[int]:
    axes = list(range(a.self.dim()))
    if a.aten == "permute":
        return [axes[dim] for dim in a.dims]
    if a.aten == "t" or not axes:
        return axes[::-1]
    axes[a.dim0], axes[a.dim1] = axes[a.dim1], axes[a.dim0]
    return axes


def _slice(w: Writer, a: Arguments) -> str:
    return w.slice(a.self, a.dim, *slice(a.start, a.end, a.step).indices(a.self.shape[a.dim]))


def _select(w: Writer, a: Arguments) -> str:
    index = a.index % a.self.shape[a.dim]
    return w.reshape(w.slice(a.self, a.dim, index, index + 1), a.result.shape)


def _split(w: Writer, a: Arguments) -> list[str]:
    if a.aten == "unbind":
        return [w.reshape(w.slice(a.self, a.dim, i, i + 1), part.shape) for i, part in enumerate(a.result)]
    ends = list(accumulate(part.shape[a.dim] for part in a.result))
    return [w.slice(a.self, a.dim, start, end) for start, end in zip([0, *ends], ends, strict=False)]


def written_back(w: Writer, a: Arguments, view: torch.Tensor, new: str) -> str:
    """The tensor that `view` was taken from, once `new` is written into that view. `a` is the call that took it."""
    whole = a.self
    if a.aten in _TRANSPOSES and whole.dim():
        order = _permutation(a)
        return w.op("Transpose", new, perm=[order.index(axis) for axis in range(whole.dim())])
    if view.numel() == whole.numel() and view.dtype == whole.dtype:
        return w.reshape(new, whole.shape)
    if a.aten not in _SPLITS | {"slice", "select"}:
        return w.opaque(f"{a.aten}_scatter", [whole, new], [whole])[0]
    axis, shape, step = a.dim % whole.dim(), list(whole.shape), getattr(a, "step", 1)
    start = int(view.storage_offset() - whole.storage_offset()) // max(whole.stride(axis), 1)
    shape[axis] = count = view.shape[axis] if view.dim() == whole.dim() else 1
    new = w.reshape(new, shape)
    if step == 1:
        before, after = w.slice(whole, axis, 0, start), w.slice(whole, axis, start + count, whole.shape[axis])
        return w.op("Concat", before, new, after, axis=axis)
    places = _along(w, _range(w, start, count, step), count, axis, whole.dim())
    return w.op("ScatterElements", whole, w.op("Expand", places, shape), new, axis=axis)


def _range(w: Writer, start: int, count: int, step: int = 1) -> str:
    return w.op("Range", *(w.literal(x, torch.int64) for x in (start, start + count * step, step)))


def _along(w: Writer, vector: torch.Tensor | str, count: int, axis: int, rank: int) -> str:
    return w.reshape(vector, [count, *[1] * (rank - 1 - axis % rank)])


def _arange(w: Writer, a: Arguments) -> str:
    start, step = getattr(a, "start", 0), getattr(a, "step", 1)
    whole = isinstance(start, int) and isinstance(step, int)
    steps = _range(w, start, a.result.numel(), step) if whole else _range(w, 0, a.result.numel())
    steps = w.op("Cast", steps, to=type_code(a.result.dtype))
    if whole:
        return steps
    return w.op("Add", w.op("Mul", steps, w.cast(step, a.result.dtype)), w.cast(start, a.result.dtype))


def _linspace(w: Writer, a: Arguments) -> str:
    return _arange(w, Arguments(start=a.start, step=(a.end - a.start) / max(a.steps - 1, 1), result=a.result))


def _eye(w: Writer, a: Arguments) -> str:
    rows, columns = a.result.shape
    diagonal = w.op("Equal", _along(w, _range(w, 0, rows), rows, 0, 2), _range(w, 0, columns))
    return w.op("Cast", diagonal, to=type_code(a.result.dtype))


def _fill(w: Writer, a: Arguments, value: torch.Tensor | float) -> str:
    return w.filled(a.result.shape, value, a.result.dtype)


def _random(w: Writer, a: Arguments) -> str:
    return w.op("Random", w.literal(1, a.result.dtype), a.result.shape, domain=DOMAIN)


def _concatenate(w: Writer, a: Arguments) -> str:
    parts = [w.cast(x, a.result.dtype) for x in a.tensors if x.numel()]
    if a.aten == "stack":
        parts = [w.op("Unsqueeze", part, [a.dim]) for part in parts]
    return w.op("Concat", *parts, axis=a.dim)


def _repeat(w: Writer, a: Arguments) -> str:
    shape = [*[1] * (len(a.repeats) - a.self.dim()), *a.self.shape]
    return w.op("Tile", w.reshape(a.self, shape), a.repeats)


def _roll(w: Writer, a: Arguments) -> str:
    x, shape = (w.name(a.self), a.self.shape) if a.dims else (w.reshape(a.self, [a.self.numel()]), [a.self.numel()])
    for shift, axis in zip(a.shifts, a.dims or [0], strict=True):
        cut = -shift % shape[axis]
        x = w.op("Concat", w.slice(x, axis, cut, shape[axis]), w.slice(x, axis, 0, cut), axis=axis)
    return x if a.dims else w.reshape(x, a.result.shape)


def _flip(w: Writer, a: Arguments) -> str:
    backwards = [-1] * len(a.dims)
    return w.op("Slice", a.self, backwards, [-a.self.shape[axis] - 1 for axis in a.dims], a.dims, backwards)


def _pad(w: Writer, a: Arguments) -> str:
    """PyTorch lists the two sides of the last axis first."""
    sides = a.pad if a.aten == "constant_pad_nd" else a.padding
    pads, axes = [*sides[::2], *sides[1::2]], [a.self.dim() - 1 - i for i in range(len(sides) // 2)]
    if a.aten == "constant_pad_nd":
        return w.op("Pad", a.self, pads, w.literal(a.value, a.result.dtype), axes)
    return w.op("Pad", a.self, pads, None, axes, mode="reflect" if a.aten.startswith("reflection") else "edge")


def _windows(w: Writer, count: int, stride: int, size: int, dilation: int = 1) -> str:
    """The positions that sliding windows read, as [count, size]."""
    return w.op("Add", _along(w, _range(w, 0, count, stride), count, 0, 2), _range(w, 0, size, dilation))


def _unfold(w: Writer, a: Arguments) -> str:
    axis = a.dimension % a.self.dim()
    taken = w.op("Gather", a.self, _windows(w, a.result.shape[axis], a.step, a.size), axis=axis)
    return w.op("Transpose", taken, perm=[*(i for i in range(a.result.dim()) if i != axis + 1), axis + 1])


def _image_to_columns(w: Writer, a: Arguments) -> str:
    if a.self.dim() != 4:
        raise UntranslatedError
    x = w.op("Pad", a.self, [*a.padding, *a.padding], None, [2, 3])
    for i in (1, 0):
        reach = a.dilation[i] * (a.kernel_size[i] - 1) + 1
        count = (a.self.shape[2 + i] + 2 * a.padding[i] - reach) // a.stride[i] + 1
        x = w.op("Gather", x, _windows(w, count, a.stride[i], a.kernel_size[i], a.dilation[i]), axis=2 + i)
    return w.reshape(w.op("Transpose", x, perm=[0, 1, 3, 5, 2, 4]), a.result.shape)


def _shuffle_pixels(w: Writer, a: Arguments) -> str:
    x = w.reshape(a.self, [prod(a.self.shape[:-3]), *a.self.shape[-3:]])
    if a.aten == "pixel_shuffle":
        return w.reshape(w.op("DepthToSpace", x, blocksize=a.upscale_factor, mode="CRD"), a.result.shape)
    return w.reshape(w.op("SpaceToDepth", x, blocksize=a.downscale_factor), a.result.shape)


def _non_zero(w: Writer, x: torch.Tensor | str, count: int) -> str:
    return w.op("NonZero", x, count=count, domain=DOMAIN)


def _flat_index(w: Writer, x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> tuple[str, list[int]]:
    """Integer indices along several axes as one index along all of them together, and those axes."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    flat = ""
    for axis, index in given.items():
        if index.dtype in (torch.bool, torch.uint8):
            raise UntranslatedError
        own = w.cast(index, torch.int64)
        flat = w.op("Add", w.op("Mul", flat, w.literal(x.shape[axis], torch.int64)), own) if flat else own
    return flat, list(given)


def _index(w: Writer, a: Arguments) -> str:
    x, indices = a.self, [a.mask] if a.aten == "masked_select" else a.indices
    *skipped, last = indices
    if last is not None and last.dtype == torch.bool and all(index is None for index in skipped):
        axes = list(range(len(skipped), len(skipped) + last.dim()))
        if last.shape != x.shape[axes[0] : axes[-1] + 1]:
            raise UntranslatedError
        flat = _non_zero(w, w.reshape(last, [last.numel()]), a.result.shape[axes[0]])
    else:
        flat, axes = _flat_index(w, x, indices)
    # The indexed axes stay in their place if they are adjacent, and otherwise come first.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    others = [axis for axis in range(x.dim()) if axis not in axes]
    order = [*others[:first], *axes, *others[first:]]
    source = w.name(x) if order == sorted(order) else w.op("Transpose", x, perm=order)
    shape = [x.shape[axis] for axis in others]
    shape.insert(first, prod(x.shape[axis] for axis in axes))
    return w.reshape(w.op("Gather", w.reshape(source, shape), flat, axis=first), a.result.shape)


def _index_put(w: Writer, a: Arguments) -> str:
    x, values, (*skipped, last) = a.self, w.cast(a.values, a.self.dtype), a.indices
    if last is not None and last.dtype == torch.bool and all(index is None for index in skipped):
        if a.values.numel() != 1 or a.accumulate:
            raise UntranslatedError
        mask = w.reshape(last, [*last.shape, *[1] * (x.dim() - len(skipped) - last.dim())])
        return w.op("Where", mask, w.reshape(values, []), x)
    flat, axes = _flat_index(w, x, a.indices)
    if axes[-1] - axes[0] >= len(axes):
        raise UntranslatedError
    before, after = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
    picked = torch.broadcast_shapes(*(a.indices[axis].shape for axis in axes))
    shape = [prod(before), prod(picked), prod(after)]
    updates = w.reshape(w.op("Expand", values, [*before, *picked, *after]), shape)
    places = w.op("Expand", w.reshape(flat, [prod(picked), 1]), shape)
    rows = w.reshape(x, [shape[0], prod(x.shape[axis] for axis in axes), shape[2]])
    reduction = "add" if a.accumulate else "none"
    return w.reshape(w.op("ScatterElements", rows, places, updates, axis=1, reduction=reduction), x.shape)


def _scatter(w: Writer, a: Arguments) -> str:
    reduction = "add" if a.aten.endswith("add") else getattr(a, "reduce", "none")
    reductions = {"sum": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}
    if a.aten.startswith("index"):
        places = w.op("Expand", _along(w, a.index, a.index.numel(), a.dim, a.self.dim()), a.source.shape)
        updates = w.name(a.source)
    elif hasattr(a, "src"):
        places, updates = a.index, w.op("Slice", a.src, [0] * a.index.dim(), a.index.shape)
    else:
        places, updates = a.index, w.filled(a.index.shape, a.value, a.self.dtype)
    return w.op("ScatterElements", a.self, places, updates, axis=a.dim, reduction=reductions.get(reduction, reduction))


def _top(w: Writer, a: Arguments) -> list[str]:
    largest = a.largest if a.aten == "topk" else a.descending
    return w.ops(2, "TopK", a.self, [a.result[0].shape[a.dim]], axis=a.dim, largest=int(largest))


TRANSLATIONS: dict[str, Translation] = {
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(_TRANSPOSES, lambda w, a: w.op("Transpose", a.self, perm=_permutation(a) or None)),
    **dict.fromkeys(_SPLITS, _split),
    **dict.fromkeys(_ZEROS, lambda w, a: _fill(w, a, 0)),
    **dict.fromkeys(RANDOM, _random),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda w, a: _fill(w, a, 1)),
    **dict.fromkeys(["full", "full_like", "new_full"], lambda w, a: _fill(w, a, a.fill_value)),
    **dict.fromkeys(["cat", "stack"], _concatenate),
    **dict.fromkeys([f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)], _pad),
    **dict.fromkeys(["index", "_unsafe_index", "masked_select"], _index),
    **dict.fromkeys(["index_put", "_index_put_impl"], _index_put),
    **dict.fromkeys(["index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce"], _scatter),
    **dict.fromkeys(["pixel_shuffle", "pixel_unshuffle"], _shuffle_pixels),
    **dict.fromkeys(["sort", "topk"], _top),
    "_to_copy": _convert,
    "arange": _arange,
    "as_strided": _restride,
    "constant_pad_nd": _pad,
    "copy": lambda w, a: _fill(w, a, a.src),
    "expand": lambda w, a: w.op("Expand", a.self, a.result.shape),
    "eye": _eye,
    "fill": lambda w, a: _fill(w, a, a.value),
    "flip": _flip,
    "gather": lambda w, a: w.op("GatherElements", a.self, a.index, axis=a.dim),
    "im2col": _image_to_columns,
    "index_select": lambda w, a: w.op("Gather", a.self, w.reshape(a.index, [a.index.numel()]), axis=a.dim),
    "linspace": _linspace,
    "nonzero": lambda w, a: w.op("Transpose", _non_zero(w, a.self, a.result.shape[0])),
    "repeat": _repeat,
    "roll": _roll,
    "scalar_tensor": lambda w, a: _fill(w, a, a.s),
    "select": _select,
    "slice": _slice,
    "unfold": _unfold,
}
