"""Routines as TIR. A selection fills its output from the start, and the rest of it means nothing."""

from collections.abc import Callable, Iterator
from math import prod, tau
from typing import Any

from tvm import te, tirx, topi

from cdmpp.e2e.ir.graph import Node, Tensor
from cdmpp.e2e.lowering.pointwise import SCALAR

Expr = Any
Activation = Callable[[Expr], Expr]

# The parameters of a recurrent layer's activations, with their defaults.
_PARAMETERS: dict[str, dict[str, float]] = {
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "ThresholdedRelu": {"alpha": 1.0},
}
_ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    **SCALAR,
    "Affine": lambda x, alpha, beta: x * alpha + beta,
    "ScaledTanh": lambda x, alpha, beta: te.tanh(x * beta) * alpha,
    "ThresholdedRelu": lambda x, alpha: x * (x > alpha).astype(x.ty.dtype),
}


def _activations(node: Node) -> Iterator[Activation]:
    given = {"alpha": iter(node.attrs["alphas"]), "beta": iter(node.attrs["betas"])}
    for name in node.attrs["activations"]:
        known = next(op for op in _ACTIVATIONS if op.lower() == name.lower())
        parameters = {key: next(given[key], default) for key, default in _PARAMETERS.get(known, {}).items()}
        yield lambda x, op=known, parameters=parameters: _ACTIVATIONS[op](x, **parameters)  # type: ignore[misc]


def _recurrence(node: Node, inputs: list[te.Tensor], out: Tensor) -> list[te.Tensor]:
    steps, _, directions, _ = out.shape
    functions = list(_activations(node))
    each = len(functions) // directions
    histories, hiddens, cells = [], [], []
    for direction in range(directions):
        hidden, cell = (topi.take(state, tirx.const(direction), 0, mode="clip") for state in inputs[1:3])
        history = {}
        for step in reversed(range(steps)) if direction or node.attrs["backwards"] else range(steps):
            own = functions[direction * each :][:each]
            hidden, cell = _step(node, inputs, (step, direction), hidden, cell, own)
            history[step] = hidden
        histories.append(topi.stack([history[step] for step in range(steps)], 0))
        hiddens.append(hidden)
        cells.append(cell)
    return [topi.stack(histories, 2), topi.stack(hiddens, 0), topi.stack(cells, 0)]


def _step(
    node: Node,
    inputs: list[te.Tensor],
    place: tuple[int, int],
    hidden: te.Tensor,
    cell: te.Tensor,
    functions: list[Activation],
) -> tuple[te.Tensor, te.Tensor]:
    (gates, _, _, weights, bias, *peepholes), (step, direction) = inputs, place
    size, clip = int(hidden.shape[1]), node.attrs["clip"]

    def each(point: Callable[[Expr, Expr], Expr]) -> te.Tensor:
        return te.compute(hidden.shape, point, "step")

    def product(x: te.Tensor, gate: int) -> te.Tensor:
        k = te.reduce_axis((0, size))
        total = each(lambda b, j: te.sum(x[b, k] * weights[direction, gate * size + j, k], k))
        return each(lambda b, j: total[b, j] + bias[direction, gate * size + j])

    def activated(gate: int, function: Activation, recurrent: te.Tensor, seen: te.Tensor | None = None) -> te.Tensor:
        def point(b: Expr, j: Expr) -> Expr:
            x = gates[step, b, direction, gate * size + j] + recurrent[b, j]
            x = x + peepholes[0][direction, gate * size + j] * seen[b, j] if peepholes and seen is not None else x
            return function(x if clip is None else SCALAR["Clip"](x, min=-clip, max=clip))

        return each(point)

    def mixed(share: te.Tensor, a: te.Tensor, b: te.Tensor) -> te.Tensor:
        return share * a + b - share * b

    if node.attrs["cell"] == "RNN":
        return activated(0, functions[0], product(hidden, 0)), cell
    if node.attrs["cell"] == "GRU":
        keep, reset = (activated(gate, functions[0], product(hidden, gate)) for gate in (0, 1))
        recurrent = reset * product(hidden, 2) if node.attrs["reset_last"] else product(reset * hidden, 2)
        return mixed(keep, hidden, activated(2, functions[1], recurrent)), cell
    take, keep = (activated(gate, functions[0], product(hidden, gate), cell) for gate in (0, 2))
    news = activated(3, functions[1], product(hidden, 3))
    updated = mixed(take, news, cell) if node.attrs["coupled"] else keep * cell + take * news
    show = activated(1, functions[0], product(hidden, 1), updated)
    return each(lambda b, j: show[b, j] * functions[2](updated[b, j])), updated


def _non_zero(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    """The j-th hit lies after as many elements as have at most j hits up to themselves."""
    shape = [int(size) for size in inputs[0].shape]
    flat = topi.reshape(inputs[0], (prod(shape),))
    hits = topi.cumsum(te.compute(flat.shape, lambda i: flat[i].astype("bool").astype("int64"), "hit"), 0)
    k = te.reduce_axis((0, prod(shape)))
    place = te.compute(out.shape[1:], lambda j: te.sum((hits[k] <= j).astype("int64"), k), "place")
    return topi.cast(topi.unravel_index(place, topi.const_vector(shape)), out.dtype)


def _non_max_suppression(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    boxes, scores, overlap, least = inputs
    if node.attrs["centred"]:
        centred, signs = boxes, topi.cast(topi.const_vector([-0.5, -0.5, 0.5, 0.5]), boxes.dtype)
        boxes = te.compute(boxes.shape, lambda b, i, j: centred[b, i, j % 2] + signs[j] * centred[b, i, 2 + j % 2])
    most = node.attrs["most"]
    return topi.vision.all_class_non_max_suppression(boxes, scores, most, overlap, least, output_shape=out.shape)[0]


def _cumulate(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    scan = topi.cumsum if node.op == "CumSum" else topi.cumprod
    return scan(inputs[0], node.attrs["axis"], out.dtype, bool(node.attrs["exclusive"]))


def _scatter(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    (data, indices, updates), reduction = inputs, node.attrs["reduction"].replace("none", "update")
    if node.op == "ScatterElements":
        return topi.scatter_elements(data, indices, updates, node.attrs["axis"], reduction)
    sizes = topi.cast(topi.const_vector(out.shape), indices.dtype)
    shape = indices.shape[-1], *list(indices.shape)[:-1]
    first = te.compute(shape, lambda *i: te.floormod(indices(*i[1:], i[0]), sizes[i[0]]), "index")
    return topi.scatter_nd(data, first, updates, reduction)


def _grid_sample(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    (x, grid), a, rank = inputs, node.attrs, len(out.shape)
    method, layout = a["mode"] if a["mode"] == "nearest" else f"bi{a['mode']}", "NCHW" if rank == 4 else "NCDHW"
    grid = topi.transpose(grid, (0, rank - 1, *range(1, rank - 1)))
    return topi.image.grid_sample(x, grid, method, layout, a["padding"], bool(a["corners"]))


def _roi_align(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    """Of a feature pyramid, only the first level is sampled. Any other level is as much work."""
    (x, boxes, images), a = inputs[:3], node.attrs
    boxes = boxes - 0.5 / a["scale"] if a["aligned"] else boxes  # TOPI leaves that shift to its caller
    rois = topi.concatenate([topi.expand_dims(topi.cast(images, boxes.dtype), 1), boxes], 1)
    pooling = a.get("pooling", "avg")
    return topi.vision.roi_align(x, rois, out.shape[2:], a["scale"], pooling, a["samples"], a["aligned"])


def _deformable_attention(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    values, sizes, starts, places, weights = inputs
    level, point, corner = (te.reduce_axis((0, n)) for n in (*list(weights.shape)[-2:], 4))

    def total(b: Expr, query: Expr, head: Expr, channel: Expr) -> Expr:
        share, inside, pixel = weights[b, query, head, level, point], tirx.const(True), tirx.const(0, "int64")
        for axis, step in enumerate((corner // 2, corner % 2)):  # A place has its column first.
            size = sizes[level, axis].astype("int64")
            exact = places[b, query, head, level, point, 1 - axis] * size.astype(out.dtype) - 0.5
            whole = te.floor(exact).astype("int64") + step
            share *= 1 - te.abs(exact - whole.astype(out.dtype))
            inside, pixel = tirx.all(inside, whole >= 0, whole < size), pixel * size + whole
        row = starts[level].astype("int64") + pixel
        sample = tirx.if_then_else(inside, share * values[b, row % values.shape[1], head, channel], 0.0)
        return te.sum(sample.astype(out.dtype), [level, point, corner])

    return te.compute(out.shape, total, "attended")


def _wave(real: Expr, imaginary: Expr, turns: Expr, length: int, part: Expr) -> Expr:
    """One part of a complex number, once it is turned by `turns` / `length` of a circle."""
    angle = (turns % length).astype(real.ty.dtype) * (tau / length)
    cos, sin = te.cos(angle), te.sin(angle)
    return tirx.Select(part == 0, real * cos - imaginary * sin, real * sin + imaginary * cos)


def _fourier(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    """By the definition. The upper half of a real signal's spectrum mirrors the lower, which so counts twice."""
    (x,), axis, length, inverse = inputs, node.attrs["axis"], node.attrs["length"], node.attrs["inverse"]
    mirrored = inverse and node.attrs["onesided"]
    n = te.reduce_axis((0, min(int(x.shape[axis]), length // 2 + 1 if mirrored else length)))

    def total(*at: Expr) -> Expr:
        source = *at[:axis], n, *at[axis + 1 : -1]
        imaginary = x(*source, 1) if int(x.shape[-1]) == 2 else 0.0
        turns = n.var.astype("int64") * at[axis] * (1 if inverse else -1)
        term = _wave(x(*source, 0), imaginary, turns, length, at[-1])
        term = tirx.Select(2 * n % length == 0, term, term * 2) if mirrored else term
        return te.sum(term / length if inverse else term, n)

    return te.compute(out.shape, total, "spectrum")


def _short_time_fourier(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    (x, window), hop, length = inputs, node.attrs["hop"], node.attrs["length"]
    n = te.reduce_axis((0, length))

    def total(b: Expr, frame: Expr, k: Expr, part: Expr) -> Expr:
        imaginary = x(b, frame * hop + n, 1) if int(x.shape[-1]) == 2 else 0.0
        return te.sum(window[n] * _wave(x(b, frame * hop + n, 0), imaginary, -k * n, length, part), n)

    return te.compute(out.shape, total, "spectrum")


def _top_k(node: Node, inputs: list[te.Tensor], out: Tensor) -> list[te.Tensor]:
    axis = node.attrs["axis"]
    return list(topi.topk(inputs[0], out.shape[axis], axis, "both", not node.attrs["largest"], "int64"))


ROUTINE_LOWERINGS: dict[str, Callable[[Node, list[te.Tensor], Tensor], te.Tensor | list[te.Tensor]]] = {
    **dict.fromkeys(["CumProd", "CumSum"], _cumulate),
    **dict.fromkeys(["ScatterElements", "ScatterND"], _scatter),
    "DeformableAttention": _deformable_attention,
    "DFT": _fourier,
    "GridSample": _grid_sample,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": _non_zero,
    "Recurrence": _recurrence,
    "RoiAlign": _roi_align,
    "STFT": _short_time_fourier,
    "TopK": _top_k,
}
