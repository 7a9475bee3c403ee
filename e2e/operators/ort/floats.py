"""ONNX Runtime's own float operators, apart from attention. Most are standard ones that its optimisers have fused."""

from collections.abc import Sequence
from math import prod

from cdmpp.e2e.operators.composite import group_norm, positions
from cdmpp.e2e.operators.site import Rule, Site, UnsupportedError
from cdmpp.predictor.workload import ceil_div

# The attributes of each, in the order in which a fused convolution lists their values.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ParametricSoftplus", "ScaledTanh"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Softmax": ("axis",),
}
_NORM_EPSILON = 1e-12


def channels_first(s: Site, x: str) -> str:
    return x and s.move_axis(x, -1, 1)


def channels_last(s: Site, x: str) -> str:
    return s.move_axis(x, 1, -1)


def _activate(s: Site, x: str) -> str:
    name, listed = s.attr("activation"), s.attr("activation_params", [])
    if not name:
        return x
    if name == "Clip":
        return s.op("Clip", x, *listed)
    if name not in _ACTIVATIONS:
        raise UnsupportedError
    named = {key: s.attr(f"activation_{key}") for key in _ACTIVATIONS[name]}
    return s.op(name, x, **named | dict(zip(named, listed, strict=False)))


def fused_conv(s: Site, x: str, weight: str, residual: str = "") -> str:
    """With the node's bias, window and activation. Channels come first."""
    return _activate(s, s.add(s.forward("Conv", x, weight, s.input(2)), residual))


def _nhwc_conv(s: Site) -> str:
    weight = channels_first(s, s.inputs[1]) if s.op_type == "NhwcConv" else s.inputs[1]
    return channels_last(s, fused_conv(s, channels_first(s, s.inputs[0]), weight, channels_first(s, s.input(3))))


def _fused_matmul(s: Site) -> str:
    def operand(x: str, side: str) -> str:
        axes = list(range(s.rank(x)))
        if s.attr(f"transBatch{side}"):
            axes.insert(-1, axes.pop(0))
        if s.attr(f"trans{side}"):
            axes[-2:] = reversed(axes[-2:])
        return s.transpose(x, *axes)

    y, alpha = s.op("MatMul", operand(s.inputs[0], "A"), operand(s.inputs[1], "B")), s.attr("alpha", 1.0)
    return _activate(s, y if alpha == 1 else s.op("Mul", y, alpha))


def _fast_gelu(s: Site, x: str, bias: str = "") -> str:
    return s.op("Gelu", s.add(x, bias), approximate="tanh")


def _swish(s: Site, x: str, alpha: float = 1.0) -> str:
    return s.op("Mul", x, s.op("Sigmoid", x if alpha == 1 else s.op("Mul", x, alpha)))


def _halves(s: Site, x: str, *, interleaved: bool = False) -> list[str]:
    *lead, width = s.shape(x)
    pairs = s.reshape(x, *lead, *((width // 2, 2) if interleaved else (2, width // 2)))
    return [s.reshape(s.slice(pairs, -1 if interleaved else -2, i, i + 1), *lead, width // 2) for i in (0, 1)]


def _bias_split_gelu(s: Site) -> str:
    linear, gate = _halves(s, s.add(*s.inputs))
    return s.op("Mul", linear, s.op("Gelu", gate))


def _swiglu(s: Site, gate: str, linear: str, limit: float | None) -> str:
    if limit is not None:
        gate, linear = s.op("Min", gate, limit), s.op("Clip", linear, -limit, limit)
    if beta := s.attr("activation_beta"):
        linear = s.op("Add", linear, beta)
    return s.op("Mul", _swish(s, gate, s.attr("activation_alpha", 1.0)), linear)


def _swiglu_node(s: Site) -> str:
    gate, linear = s.inputs if s.input(1) else _halves(s, s.inputs[0])
    return _swiglu(s, gate, linear, s.attr("limit") if s.attr("limit", 0.0) > 0 else None)


def _bias_softmax(s: Site) -> str:
    """Each row of the bias serves a run of rows, or else the bias repeats as a whole."""
    cols = prod(s.shape()[s.axis(1) :])
    rows = s.size(1) // cols
    inner = s.attr("is_inner_broadcast")
    x = s.reshape(s.inputs[0], *((rows, -1) if inner else (-1, rows)), cols)
    bias = s.reshape(s.inputs[1], *((rows, 1) if inner else (rows,)), cols)
    return s.reshape(s.op("Softmax", s.add(x, bias)), *s.shape())


def _bias_dropout(s: Site) -> list[str]:
    return [s.add(*s.inputs[:3]), s.filled(s.shape(), 1, "bool") if s.wants(1) else ""]


def _skip_layer_norm(s: Site) -> list[str]:
    if s.wants(1) or s.wants(2):
        raise UnsupportedError
    simplified = "Simplified" in s.op_type
    op, weights = ("RMSNormalization", s.inputs[2:3]) if simplified else ("LayerNormalization", s.inputs[2:4])
    total = s.add(s.inputs[0], s.input(3 if simplified else 4), s.inputs[1])
    return [s.op(op, total, *weights, epsilon=s.attr("epsilon", _NORM_EPSILON)), "", "", total]


def embed(s: Site, weights: Sequence[str], position_ids: str = "") -> list[str]:
    """The outputs of EmbedLayerNormalization, given its three tables and the two weights of its normalisation."""
    (words, places, segments, *affine), (batch, tokens) = weights, s.shape()
    if not position_ids and tokens > s.shape(places)[0]:
        raise s.mismatch(f"it has embeddings for {s.shape(places)[0]} positions")
    total = s.add(
        s.op("Gather", words, s.inputs[0]),
        s.op("Gather", places, position_ids) if position_ids else s.slice(places, 0, 0, tokens),
        segments and s.op("Gather", segments, s.inputs[1]),
    )
    lengths = s.op("ReduceSum", s.inputs[7], [1], keepdims=0) if s.input(7) else s.filled([batch], 0, "int32")
    return [s.op("LayerNormalization", total, *affine, epsilon=s.attr("epsilon", _NORM_EPSILON)), lengths, total]


def _group_norm(s: Site) -> list[str]:
    last, (x, scale, shift), skip, bias = s.attr("channels_last", 1), s.inputs[:3], s.input(3), s.input(4)
    axis = -1 if last else 1
    if s.size(scale) != s.shape()[axis] or s.size(scale) % s.attr("groups"):
        raise s.mismatch("the channels do not suit the weights or the groups")
    if skip and s.rank(skip) == 2:
        skip = s.op("Unsqueeze", skip, [1, 2] if last else [2, 3])
    total = s.add(x, bias and s.along(bias, axis, s.rank()), skip)
    x = channels_first(s, total) if last else total
    y = group_norm(s, x, scale, shift, s.attr("groups"), s.attr("epsilon", 1e-5))
    y = _swish(s, y) if s.attr("activation") else y
    return [channels_last(s, y) if last else y, total]


def _gated_rms_norm(s: Site) -> str:
    x, scale, gate = s.inputs
    y = s.op("RMSNormalization", s.reshape(x, *s.shape()[:-1], -1, s.size(scale)), scale, epsilon=s.attr("epsilon"))
    gate = s.op("Sigmoid", gate) if s.attr("activation") == "sigmoid" else _swish(s, gate)
    return s.op("Mul", s.reshape(y, *s.shape()), gate)


def _gated_add(s: Site) -> str:
    gate = s.op("Sigmoid", s.op("MatMul", *s.inputs[2:])) if s.input(3) else s.inputs[2]
    return s.add(s.inputs[0], s.op("Mul", s.inputs[1], gate))


def _grid_sample(s: Site) -> str:
    options = {name: s.attr(name) for name in ("align_corners", "padding_mode")}
    return s.op("GridSample", *s.inputs, mode=s.attr("mode", "linear").removeprefix("bi"), **options)


def _pairwise_distances(s: Site) -> str:
    left, right = s.inputs[0], s.transpose(s.inputs[1], 1, 0)
    norms = s.op("ReduceSumSquare", left, [1]), s.reshape(s.op("ReduceSumSquare", s.inputs[1], [1]), -1)
    squares = s.op("Relu", s.add(s.op("Mul", s.op("MatMul", left, right), -2), *norms))
    return s.op("Sqrt", squares) if s.attr("metric") == "euclidean" else squares


def expert_shapes(s: Site, sizes: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each layer's [experts, outputs, inputs], from its number of weights. Stored shapes differ between releases."""
    experts, hidden = s.shape(1)[-1], s.shape()[-1]
    first, second, third = (size // (experts * hidden) for size in sizes)
    return [(experts, first, hidden), (experts, hidden, second), (experts, third, hidden)]


def mixture_of_experts(s: Site, weights: Sequence[str], biases: Sequence[str]) -> str:
    """Routing is data, so the tokens are taken to spread evenly over as many experts as they can reach.

    Only those experts are read, each for the same whole number of tokens, but all of them take memory. The values
    are right only if all experts are alike.
    """
    k, experts, hidden = s.attr("k", 1), s.shape(1)[-1], s.shape()[-1]
    x = s.reshape(s.inputs[0], -1, hidden)
    tokens = s.shape(x)[0]
    if s.size(1) != tokens * experts or not 0 < k <= experts:
        raise s.mismatch(f"the router cannot choose {k} experts for each token")
    shares, chosen = s.ops(2, "TopK", s.op("Softmax", s.reshape(s.inputs[1], tokens, experts)), [k])
    reached = min(experts, tokens * k)
    rows = ceil_div(tokens * k, reached)

    def layer(x: str, i: int) -> str:
        weight = s.transpose(_routed(s, weights[i], chosen, reached), 0, 2, 1)
        bias = biases[i] and _routed(s, s.reshape(biases[i], experts, 1, -1), chosen, reached)
        return s.add(s.op("MatMul", x, weight), bias)

    order = s.op("Mod", s.op("Div", positions(s, reached * rows, 0, 1), k), tokens)
    x = s.op("Gather", x, s.reshape(order, reached, rows))
    y = layer(_expert_activation(s, layer(x, 0), weights[2] and layer(x, 2)), 1)
    y = s.reshape(s.slice(s.reshape(y, -1, hidden), 0, 0, tokens * k), tokens, k, hidden)
    if s.attr("normalize_routing_weights"):
        shares = s.op("Div", shares, s.op("ReduceSum", shares, [1]))
    return s.reshape(s.op("ReduceSum", s.op("Mul", y, s.reshape(shares, tokens, k, 1)), [1]), *s.shape())


def _routed(s: Site, weight: str, chosen: str, count: int) -> str:
    """A view of some of the experts. It depends on the routing, so the others are not folded away."""
    experts, *rest = s.shape(weight)
    if count == experts:
        return weight
    return s.primitive("Slice", [weight, chosen], (count, *rest), s.dtype(weight), starts=(0, 0, 0), steps=(1, 1, 1))


def _expert_activation(s: Site, x: str, linear: str) -> str:
    kind = s.attr("activation_type", "relu")
    if kind in ("swiglu", "geglu") and not linear:
        x, linear = _halves(s, x, interleaved=s.attr("swiglu_fusion") != 2)
    match kind:
        case "swiglu":
            return _swiglu(s, x, linear, s.attr("swiglu_limit"))
        case "gelu" | "geglu":
            x = _fast_gelu(s, x)
        case "silu":
            x = _swish(s, x)
        case "relu":
            x = s.op("Relu", x)
        case "relu2":
            x = s.op("Pow", s.op("Relu", x), 2)
        case _ if kind != "identity":
            raise UnsupportedError
    return s.op("Mul", x, linear) if linear else x


def _moe(s: Site) -> str:
    stored = [s.input(i) for i in (2, 4, 6)]
    shapes = expert_shapes(s, [s.size(x) if x else 0 for x in stored])
    weights = [x and s.reshape(x, *shape) for x, shape in zip(stored, shapes, strict=True)]
    return mixture_of_experts(s, weights, [s.input(i) for i in (3, 5, 7)])


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Gelu", "Trilu"], lambda s: s.forward(s.op_type, *s.inputs)),
    **dict.fromkeys(["FusedMatMul", "FusedMatMulActivation", "TransposeMatMul"], _fused_matmul),
    **dict.fromkeys(["GroupNorm", "SkipGroupNorm"], _group_norm),
    **dict.fromkeys(["NhwcConv", "NhwcFusedConv"], _nhwc_conv),
    **dict.fromkeys(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"], _skip_layer_norm),
    "BiasAdd": lambda s: s.add(*s.inputs),
    "BiasDropout": _bias_dropout,
    "BiasGelu": lambda s: s.op("Gelu", s.add(*s.inputs)),
    "BiasSoftmax": _bias_softmax,
    "BiasSplitGelu": _bias_split_gelu,
    "CDist": _pairwise_distances,
    "EmbedLayerNormalization": lambda s: embed(s, s.inputs[2:7], s.input(8)),
    "ExpandDims": lambda s: s.op("Unsqueeze", s.inputs[0], s.operand(1)),
    "FastGelu": lambda s: _fast_gelu(s, *s.inputs),
    "FusedConv": lambda s: fused_conv(s, s.inputs[0], s.inputs[1], s.input(3)),
    "FusedGemm": lambda s: _activate(s, s.forward("Gemm", *s.inputs)),
    "GatedAdd": _gated_add,
    "GatedRMSNorm": _gated_rms_norm,
    "GatherND": lambda s: s.op("GatherND", s.inputs[0], s.cast(s.inputs[1], "int64")),
    "GemmFastGelu": lambda s: _fast_gelu(s, s.op("MatMul", *s.inputs[:2]), s.input(2)),
    "GridSample": _grid_sample,
    # The mask marks padding, and every image is taken to have the full size.
    "MaxpoolWithMask": lambda s: s.forward("MaxPool", s.inputs[0]),
    "MoE": _moe,
    "NhwcMaxPool": lambda s: channels_last(s, s.forward("MaxPool", channels_first(s, s.inputs[0]))),
    "Pad": lambda s: s.forward("Pad", s.inputs[0], s.const(s.operand(1)), s.input(2) and s.reshape(s.inputs[2])),
    "QuickGelu": lambda s: _swish(s, s.inputs[0], s.attr("alpha", 1.702)),
    "Range": lambda s: s.op("Range", *map(s.reshape, s.inputs[:2]), s.reshape(s.inputs[2]) if s.input(2) else 1),
    "SwiGLU": _swiglu_node,
    "TorchEmbedding": lambda s: s.op("Gather", *s.inputs[:2]),
}
