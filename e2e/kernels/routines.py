"""The kernels that a library launches for a routine, in the kinds that the predictor knows.

No measurement of a whole routine stands behind these series. They follow the usual GPU algorithms.
"""

from collections.abc import Callable
from math import ceil, log, log2, prod

from cdmpp.e2e.ir.graph import FLOAT_DTYPES, Node, Tensor
from cdmpp.e2e.ir.task import Task
from cdmpp.predictor.workload import MatMul, Pointwise, Rows, Shape, Workload, ceil_div
from cdmpp.zoo.dtypes import DTYPES, width_of

Launches = tuple[tuple[Workload, int], ...]  # each kernel, and how often it runs; the main one first
_Series = list[tuple[Shape, int, int]]  # a shape, its launches, and the vector operations for each of its elements

_BLOCK = 4096  # the longest row that one thread block sorts or scans in shared memory
_RADIX_PASSES = 4
_OVERLAP_OPS = 16  # for the intersection over union of two boxes
_ROTATED_OVERLAP_OPS = 400  # for that of two rotated boxes, whose edges are clipped against each other
_BUTTERFLY_OPS = 2  # for one real number in each halving of a Fourier transform
_LARGEST_RADIX = 127  # cuFFT has kernels for lengths with prime factors up to this
_GATE_OPS = 8
_MASK_BITS = 32


def launches(task: Task, dtype: str) -> Launches:
    """`dtype` is that of matrix products."""
    (node,) = task.nodes
    vector = FLOAT_DTYPES.get(DTYPES[dtype].storage, dtype)

    def elements(tensor: Tensor) -> int:
        return max(1, ceil_div(tensor.bytes, width_of(dtype)))

    series = _SERIES[node.op](node, [task.tensors[name] for name in node.inputs], task.tensors[node.output], elements)
    return tuple((Workload(shape, dtype if shape.on_matrix_units else vector, ops), n) for shape, n, ops in series)


Elements = Callable[[Tensor], int]  # a tensor's bytes, in elements of the kernel's dtype


def _recurrence(node: Node, inputs: list[Tensor], out: Tensor, elements: Elements) -> _Series:
    """Both directions advance together. A GRU that resets first needs a second product in each step."""
    (steps, batch, directions, width), hidden = inputs[0].shape, out.shape[-1]
    state = directions * batch * hidden
    widths = [2 * hidden, hidden] if node.attrs["cell"] == "GRU" and not node.attrs["reset_last"] else [width]
    series: _Series = []
    for n in widths:
        gates = Pointwise(state, state * (2 * n // hidden + 1))
        series += [(MatMul(directions, batch, n, hidden), steps, 0), (gates, steps, _GATE_OPS * n // hidden)]
    return series


def _scan(rows: int, cols: int) -> _Series:
    """A long row is scanned in blocks, and a second kernel adds what came before each."""
    blocks = ceil_div(cols, _BLOCK)
    first: _Series = [(Rows(rows * blocks, ceil_div(cols, blocks), 1), 1, 0)]
    return first if blocks == 1 else [*first, (Pointwise(rows * cols, rows * cols), 1, 0)]


def _sort(rows: int, cols: int) -> _Series:
    """Of keys with their indices: a radix sort, or for short rows one kernel."""
    if cols <= _BLOCK:
        return [(Rows(rows, cols, 2, inputs=2), 1, 0)]
    return [(Pointwise(2 * rows * cols, 2 * rows * cols), _RADIX_PASSES, 0), *_scan(rows, cols)[:1]]


def _along(node: Node, tensor: Tensor) -> tuple[int, int]:
    cols = tensor.shape[node.attrs["axis"]]
    return tensor.size // cols, cols


def _non_max_suppression(node: Node, inputs: list[Tensor], out: Tensor, elements: Elements) -> _Series:
    """Sort the boxes, mark as bits which of them each kept one overlaps, and sweep the bits."""
    batch, classes, boxes = inputs[1].shape
    words = ceil_div(boxes * node.attrs["most"], _MASK_BITS) * batch * classes
    each = _ROTATED_OVERLAP_OPS if node.attrs.get("rotated") else _OVERLAP_OPS
    overlaps = Pointwise(words, elements(inputs[0])), 1, each * _MASK_BITS
    return [overlaps, *_sort(batch * classes, boxes), *_scan(batch * classes, boxes)]


def _non_zero(node: Node, inputs: list[Tensor], out: Tensor, elements: Elements) -> _Series:
    return [*_scan(1, inputs[0].size)[:1], (Pointwise(elements(out), elements(inputs[0])), 1, 0)]


def _scatter(node: Node, inputs: list[Tensor], out: Tensor, elements: Elements) -> _Series:
    data, indices, updates = inputs
    reads = elements(updates) + (0 if indices.constant else elements(indices))
    write: _Series = [(Pointwise(elements(updates), reads), 1, 0)]
    return write if node.attrs.get("in_place") else [(Pointwise(elements(out), elements(data)), 1, 0), *write]


def _sample(node: Node, inputs: list[Tensor], out: Tensor, elements: Elements) -> _Series:
    """Neighbouring samples share cache lines, so the image is read once at most."""
    axes, mode = len(out.shape) - 2, node.attrs.get("mode", "linear")
    samples = (node.attrs["samples"] or 2) ** axes if node.op == "RoiAlign" else 1
    taps = samples * prod([{"nearest": 1, "cubic": 4}.get(mode, 2)] * axes)
    images = sum(map(elements, [inputs[0], *inputs[3:]]))  # with the further levels of a pyramid
    reads = min(images, elements(out) * taps) + elements(inputs[1])
    return [(Pointwise(elements(out), reads), 1, 2 * taps)]


def _deformable_attention(node: Node, inputs: list[Tensor], out: Tensor, elements: Elements) -> _Series:
    """One kernel, in which each output sums four neighbours of every point on every level."""
    values, _, _, places, weights = inputs
    taps = 4 * prod(weights.shape[-2:])
    reads = min(elements(values), elements(out) * taps) + elements(places) + elements(weights)
    return [(Pointwise(elements(out), reads), 1, 2 * taps)]


def _transform(length: int, written: int, read: int) -> _Series:
    """A transform that fits in shared memory is one pass. One of an awkward length is three of twice that length."""
    rest = length
    for factor in range(2, _LARGEST_RADIX + 1):
        while rest % factor == 0:
            rest //= factor
    runs, growth = (1, 1) if rest == 1 else (3, 2)
    passes = max(1, ceil(log(growth * length, _BLOCK)))
    arithmetic = ceil(_BUTTERFLY_OPS * log2(growth * length) / passes)
    return [(Pointwise(growth * written, growth * read), runs * passes, arithmetic)]


def _fourier(node: Node, inputs: list[Tensor], out: Tensor, elements: Elements) -> _Series:
    return _transform(node.attrs["length"], elements(out), elements(inputs[0]))


def _short_time_fourier(node: Node, inputs: list[Tensor], out: Tensor, elements: Elements) -> _Series:
    """The frames are copied out under the window, and then transformed."""
    (batch, _, parts), length = inputs[0].shape, node.attrs["length"]
    frames = elements(Tensor((batch, out.shape[1], length, parts), out.dtype))
    return [*_transform(length, elements(out), frames), (Pointwise(frames, elements(inputs[0])), 1, 1)]


_SERIES: dict[str, Callable[[Node, list[Tensor], Tensor, Elements], _Series]] = {
    **dict.fromkeys(["CumProd", "CumSum"], lambda node, inputs, out, _: _scan(*_along(node, out))),
    **dict.fromkeys(["GridSample", "RoiAlign"], _sample),
    **dict.fromkeys(["ScatterElements", "ScatterND"], _scatter),
    "DeformableAttention": _deformable_attention,
    "DFT": _fourier,
    "STFT": _short_time_fourier,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": _non_zero,
    "Recurrence": _recurrence,
    "TopK": lambda node, inputs, out, _: _sort(*_along(node, inputs[0])),
}
