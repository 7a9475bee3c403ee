"""Translations of the layers of networks: products, convolutions, normalisations, attention and recurrences."""

from collections.abc import Callable, Sequence
from math import ceil, prod
from typing import Any

import torch

from cdmpp.e2e.formats.pytorch.writer import Arguments, Translation, UntranslatedError, Writer

_CELLS = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN", "rnn_relu": "RNN"}
_RESIZE_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "trilinear": "linear"}
_RESIZE_MODES |= {"bicubic": "cubic", "nearest_exact": "nearest"}
_RANKS = (1, 2, 3)


def _each_axis(values: Sequence[int], count: int) -> list[int]:
    return list(values) if len(values) == count else [values[0]] * count


def _convolution(w: Writer, a: Arguments) -> str:
    count = a.weight.dim() - 2
    return w.op(
        "ConvTranspose" if a.transposed else "Conv",
        *(a.input, a.weight, a.bias),
        strides=_each_axis(a.stride, count),
        pads=_each_axis(a.padding, count) * 2,
        dilations=_each_axis(a.dilation, count),
        output_padding=_each_axis(a.output_padding, count) if a.transposed else None,
        group=a.groups,
    )


def _batched_product_and_sum(w: Writer, a: Arguments) -> str:
    product = w.op("MatMul", a.batch1, a.batch2)
    if a.alpha != 1:
        product = w.op("Mul", product, w.literal(a.alpha, a.result.dtype))
    return w.op("Add", product, a.self) if a.beta else product


def _grouped_product(w: Writer, a: Arguments) -> str:
    """The experts of a mixture. Routing is data, so the rows are taken to be spread evenly among them."""
    if (a.self.dim(), a.mat2.dim()) != (2, 3) or a.bias is not None:
        raise UntranslatedError
    rows, width = a.self.shape
    groups = min(rows, a.mat2.shape[0])
    each = ceil(rows / groups)
    spread = w.reshape(w.op("Pad", a.self, [0, 0, groups * each - rows, 0]), [groups, each, width])
    product = w.op("MatMul", spread, w.slice(a.mat2, 0, 0, groups))
    return w.slice(w.reshape(product, [groups * each, a.result.shape[1]]), 0, 0, rows)


def _affine(w: Writer, a: Arguments, shape: Sequence[int]) -> list[str]:
    """A normalisation's scale and shift, which ONNX requires."""
    pairs = (a.weight, 1), (getattr(a, "bias", None), 0)
    return [w.filled(shape, absent, a.input.dtype) if x is None else w.cast(x, a.input.dtype) for x, absent in pairs]


def _batch_norm(w: Writer, a: Arguments) -> str:
    x, channels = a.input, a.input.shape[1:2]
    if a.training and not w.train:  # It keeps no statistics, so even inference takes them from the batch.
        axes = [0, *range(2, x.dim())]
        statistics = [w.op(op, x, axes, keepdims=0) for op in ("ReduceMean", "ReduceSumSquare")]
    elif a.running_mean is None:
        statistics = [w.filled(channels, value, x.dtype) for value in (0, 1)]
    else:
        statistics = [w.cast(stored, x.dtype) for stored in (a.running_mean, a.running_var)]
    return w.op("BatchNormalization", x, *_affine(w, a, channels), *statistics, epsilon=float(a.eps))


def _instance_norm(w: Writer, a: Arguments) -> str:
    if not a.use_input_stats:
        return _batch_norm(w, Arguments(**vars(a), training=False))
    return w.op("InstanceNormalization", a.input, *_affine(w, a, a.input.shape[1:2]), epsilon=float(a.eps))


def _layer_norm(w: Writer, a: Arguments) -> str:
    scale, shift = _affine(w, a, a.normalized_shape)
    options = {"axis": -len(a.normalized_shape), "epsilon": a.eps and float(a.eps)}
    if a.aten == "rms_norm":
        return w.op("RMSNormalization", a.input, scale, **options)
    return w.op("LayerNormalization", a.input, scale, None if a.bias is None else shift, **options)


def _group_norm(w: Writer, a: Arguments) -> str:
    operands = _affine(w, a, a.input.shape[1:2])
    return w.op("GroupNormalization", a.input, *operands, num_groups=a.num_groups, epsilon=float(a.eps))


def _softmax(w: Writer, a: Arguments) -> str:
    return w.op("LogSoftmax" if "log" in a.aten else "Softmax", w.cast(a.self, a.result.dtype), axis=a.dim)


def _pool(w: Writer, a: Arguments) -> list[str]:
    count = 3 if "3d" in a.aten else 2
    results = a.result if isinstance(a.result, tuple) else (a.result,)
    shape, out = a.self.shape[-count:], results[0].shape[-count:]
    window: dict[str, Any]
    if "adaptive" not in a.aten:
        window = {"kernel_shape": a.kernel_size, "strides": a.stride or a.kernel_size, "pads": a.padding}
        window = {key: _each_axis(values, count) for key, values in window.items()}
        window |= {"pads": window["pads"] * 2, "ceil_mode": int(a.ceil_mode)}
        if "max" in a.aten:
            window["dilations"] = _each_axis(a.dilation, count)
        else:
            window["count_include_pad"] = int(a.count_include_pad)
    elif all(old >= new for old, new in zip(shape, out, strict=True)):
        strides = [old // new for old, new in zip(shape, out, strict=True)]
        kernel = [old - (new - 1) * stride for old, new, stride in zip(shape, out, strides, strict=True)]
        window = {"kernel_shape": kernel, "strides": strides}
    elif "avg" in a.aten:  # It enlarges the image.
        return [w.op("Resize", a.self, None, None, a.result.shape, mode="nearest")]
    else:
        raise UntranslatedError
    op = "MaxPool" if "max" in a.aten else "AveragePool"
    if a.self.dim() == count + 2:
        return w.ops(len(results), op, a.self, **window)
    return [w.reshape(x, results[0].shape) for x in w.ops(len(results), op, w.op("Unsqueeze", a.self, [0]), **window)]


def _resize(w: Writer, a: Arguments) -> str:
    mode = _RESIZE_MODES[a.aten.strip("_").removeprefix("upsample_")[: -len("2d")]]
    if mode == "nearest":
        options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    else:
        options = {"coordinate_transformation_mode": "align_corners" if a.align_corners else "half_pixel"}
    return w.op("Resize", a.self, None, None, a.result.shape, mode=mode, **options)


def _grid_sample(w: Writer, a: Arguments) -> str:
    mode = ("linear", "nearest", "cubic")[a.interpolation_mode]
    padding = ("zeros", "border", "reflection")[a.padding_mode]
    return w.op("GridSample", a.input, a.grid, mode=mode, padding_mode=padding, align_corners=int(a.align_corners))


def _embedding_bag(w: Writer, a: Arguments) -> str:
    """The offsets are data, so the bags are taken to be of one size."""
    bags, count = a.result[0].shape[0], a.indices.numel()
    size = ceil(count / bags)

    def in_bags(x: torch.Tensor, *more: int) -> str:
        return w.reshape(w.op("Pad", w.reshape(x, [count]), [0, bags * size - count]), [bags, size, *more])

    rows = w.op("Gather", a.weight, in_bags(a.indices))
    if a.per_sample_weights is not None:
        rows = w.op("Mul", rows, in_bags(a.per_sample_weights, 1))
    return w.op(("ReduceSum", "ReduceMean", "ReduceMax")[a.mode], rows, [1], keepdims=0)


def _attention(w: Writer, a: Arguments) -> str:
    """ONNX takes [batch, heads, tokens, width]."""
    *lead, _, _ = a.result.shape

    def with_heads(x: torch.Tensor, *, shares_heads: bool = False) -> str:
        if x.dim() == 4 and a.result.dim() == 4 and x.shape[0] == lead[0]:
            return w.name(x)
        heads = x.shape[-3] if shares_heads and x.dim() > 2 else prod(lead[-1:])
        whole = w.op("Expand", x, [*lead[:-1], heads, *x.shape[-2:]])
        return w.reshape(whole, [prod(lead[:-1]), heads, *x.shape[-2:]])

    mask = a.attn_mask
    if mask is not None and mask.dim() > 2 and a.result.dim() > 4:
        mask = with_heads(mask)
    operands = with_heads(a.query), *(with_heads(x, shares_heads=True) for x in (a.key, a.value)), mask
    output = w.op("Attention", *operands, is_causal=int(a.is_causal), scale=a.scale and float(a.scale))
    return output if a.result.dim() == 4 else w.reshape(output, a.result.shape)


def _attention_result(a: Arguments) -> torch.Tensor:
    """CUDA's kernels keep the heads of a token together, so that merging them afterwards copies nothing."""
    query, key, value = a.query, a.key, a.value
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(f"attention cannot take {list(query.shape)}, {list(key.shape)} and {list(value.shape)}")
    lead = query.shape[:-2] if a.enable_gqa else torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    tokens, width = query.shape[-2], value.shape[-1]
    if a.attn_mask is not None:
        a.attn_mask.expand(*lead, tokens, key.shape[-2])  # It raises if the mask is for other sizes.
    if len(lead) != 2 or query.is_contiguous():
        return torch.empty(*lead, tokens, width, dtype=query.dtype, device="meta")
    if query.dim() == 4 and query.stride(2) > query.stride(0) > 0:  # The tokens are outermost, and stay so.
        return torch.empty(tokens, *lead, width, dtype=query.dtype, device="meta").permute(1, 2, 0, 3)
    return torch.empty(lead[0], tokens, lead[1], width, dtype=query.dtype, device="meta").transpose(1, 2)


def _states(a: Arguments) -> list[torch.Tensor]:
    return list(a.hx) if a.aten == "lstm" else [a.hx]


def _recurrent(w: Writer, a: Arguments) -> list[str]:
    """ONNX orders the gates differently, which changes no time."""
    states, directions = _states(a), 2 if a.bidirectional else 1
    each = len(a.params) // (a.num_layers * directions)  # weights of one layer in one direction
    options: dict[str, Any] = {"hidden_size": states[0].shape[2]}
    options["direction"] = "bidirectional" if a.bidirectional else "forward"
    options["linear_before_reset"] = 1 if a.aten == "gru" else None
    options["activations"] = ["Relu"] * directions if a.aten == "rnn_relu" else None
    x = w.op("Transpose", a.input, perm=[1, 0, 2]) if a.batch_first else w.name(a.input)
    lasts = []
    for first in range(0, a.num_layers * directions, directions):
        own = a.params[first * each : (first + directions) * each]
        parts = [w.op("Concat", *(w.op("Unsqueeze", p, [0]) for p in own[i::each]), axis=0) for i in range(each)]
        bias = w.op("Concat", *parts[2:], axis=1) if a.has_biases else None
        initial = [w.slice(state, 0, first, first + directions) for state in states]
        every, *last = w.ops(1 + len(states), _CELLS[a.aten], x, *parts[:2], bias, None, *initial, **options)
        x = w.op("Reshape", w.op("Transpose", every, perm=[0, 2, 1, 3]), [0, 0, -1])
        lasts.append(last)
    x = w.op("Transpose", x, perm=[1, 0, 2]) if a.batch_first else x
    return [x, *(w.op("Concat", *layers, axis=0) for layers in zip(*lasts, strict=True))]


def _recurrent_result(a: Arguments) -> tuple[torch.Tensor, ...]:
    states = _states(a)
    if not hasattr(a, "input") or states[0].shape != states[-1].shape:  # packed sequences, or projections
        raise UntranslatedError
    steps, batch = (a.input.shape[1], a.input.shape[0]) if a.batch_first else a.input.shape[:2]
    output = a.input.new_empty(steps, batch, states[0].shape[2] * (2 if a.bidirectional else 1))
    return output.transpose(0, 1) if a.batch_first else output, *(state.new_empty(state.shape) for state in states)


DROPOUTS = frozenset({"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"})
# The meta device would split these into many small operators, so their results are worked out here.
RESULTS: dict[str, Callable[[Arguments], Any]] = {
    **dict.fromkeys(_CELLS, _recurrent_result),
    **dict.fromkeys(DROPOUTS, lambda a: torch.empty_like(a.input)),
    "scaled_dot_product_attention": _attention_result,
}
TRANSLATIONS: dict[str, Translation] = {
    **dict.fromkeys(_CELLS, _recurrent),
    **dict.fromkeys(DROPOUTS, lambda w, a: w.reshape(a.input, a.result.shape)),
    **dict.fromkeys(["convolution", "_convolution"], _convolution),
    **dict.fromkeys(["mm", "bmm"], lambda w, a: w.op("MatMul", a.self, a.mat2)),
    **dict.fromkeys(["layer_norm", "rms_norm"], _layer_norm),
    **dict.fromkeys(["softmax", "_softmax", "_safe_softmax", "log_softmax", "_log_softmax"], _softmax),
    **dict.fromkeys(["avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices"], _pool),
    **dict.fromkeys(["_adaptive_avg_pool2d", "_adaptive_avg_pool3d"], _pool),
    **dict.fromkeys(["adaptive_max_pool2d", "adaptive_max_pool3d"], _pool),
    **dict.fromkeys([f"upsample_{mode}{rank}d" for mode in _RESIZE_MODES for rank in _RANKS], _resize),
    **dict.fromkeys([f"_upsample_nearest_exact{rank}d" for rank in _RANKS], _resize),
    **dict.fromkeys(["grid_sampler_2d", "grid_sampler_3d"], _grid_sample),
    "_grouped_mm": _grouped_product,
    "addmm": lambda w, a: w.op("Gemm", a.mat1, a.mat2, a.self, alpha=float(a.alpha), beta=float(a.beta)),
    "addmv": lambda w, a: w.op("Add", w.op("MatMul", a.mat, a.vec), a.self),
    "baddbmm": _batched_product_and_sum,
    "batch_norm": _batch_norm,
    "dot": lambda w, a: w.op("MatMul", a.self, a.tensor),
    "embedding": lambda w, a: w.op("Gather", a.weight, a.indices),
    "embedding_bag": _embedding_bag,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "mv": lambda w, a: w.op("MatMul", a.self, a.vec),
    "scaled_dot_product_attention": _attention,
}
