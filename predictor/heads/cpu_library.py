"""The physical base and the features of a library's kernel on a CPU. No loop nest is known, so none is read."""

from math import gcd, log, prod
from typing import NamedTuple

from cdmpp.predictor.workload import MATRIX_KINDS, Conv, MatMul, Window, Workload, ceil_div
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.cpus import lanes_of
from cdmpp.zoo.dtypes import width_of

# Each has a kernel of its own, or shares one with operators that cost about the same.
FUNCTIONS = (
    *("conv", "1x1-conv", "first-conv", "grouped-conv", "depthwise-conv", "transposed-conv", "matmul", "packed-matmul"),
    *("max-pool", "average-pool", "global-pool", "reduce", "softmax", "layer-norm", "instance-norm", "batch-norm"),
    *("arithmetic", "division", "logic", "where", "cast", "simple", "clip", "hard-swish", "logistic", "erf", "power"),
    *("exponential", "transcendental", "gelu", "tanh-gelu", "silu", "transpose", "slice", "concat", "gather", "pad"),
    *("expand", "nearest", "interpolate", "to-blocks", "from-blocks"),
)
CALL_CYCLES = 6000  # of running a session, whatever it computes
_RUN_CYCLES = 15  # of starting the innermost loop
_CACHE_GAIN = 2  # of the last level over memory


class Call(NamedTuple):
    function: str
    blocked: bool
    work: Workload
    read: int  # bytes, like the next two
    weights: int
    written: int
    run: int  # elements that the innermost loop takes in one stretch
    variant: bool = False
    broadcast: bool = False
    width: float = 4  # of an element of the output


class CallCosts(NamedTuple):
    launch: float
    compute: float
    memory: float
    looping: float

    @property
    def base(self) -> float:
        return sum(self)


def call_costs(call: Call, device: Device) -> CallCosts:
    shape, cycle = call.work.shape, 1 / device.boost_mhz
    flops = shape.flops * _padding(call, device) * (1 if shape.kind in MATRIX_KINDS else 2)
    runs = call.written / call.width / max(call.run, 1) if shape.kind == "pointwise" else 0
    return CallCosts(
        launch=CALL_CYCLES * cycle,
        compute=flops / (device.peak_tflops["fp32"] * 1e6),
        memory=(call.read + call.weights + call.written) / (device.bandwidth_gbs * 1e3 * _CACHE_GAIN),
        looping=runs * min(_RUN_CYCLES, 2 * call.run) * cycle,
    )


def call_features(call: Call, costs: CallCosts, device: Device) -> list[float]:
    shape, nest, base = call.work.shape, call.work.shape.nest, costs.base
    window, matrix = shape if isinstance(shape, Window) else None, isinstance(shape, Conv | MatMul)
    lanes, total = lanes_of(device), call.read + call.weights + call.written
    columns = ceil_div(nest.n, lanes)
    return [
        *(float(call.function == function) for function in FUNCTIONS),
        *map(float, (call.blocked, call.variant, call.broadcast, width_of(call.work.dtype) < 4)),
        *(cost / base for cost in costs),
        *(log(0.01 + cost / base) for cost in costs),
        log(base / costs.launch),
        *(log(1024 + size) for size in (call.read, call.weights, call.written, total)),
        *(min(max(total / limit - 1, 0), 1) for limit in (2**18, 2**19, 2**20, 2**21, 2**23, 2**24, 2**25)),
        log(min(max(call.run, 1), 2**14)),
        log(call.width),
        *(log(size) if shape.kind != "pointwise" else 0.0 for size in nest),
        *(1 / size for size in nest),
        log(_padding(call, device)),
        # Kernels take a few vectors of columns at once, and threads take whole groups of those.
        *(ceil_div(columns, step) * step / columns if matrix else 1.0 for step in (2, 4, 8)),
        *(log(gcd(size, 1024)) if matrix else 0.0 for size in (nest.n, nest.k)),
        *((log(prod(window.kernel)), log(prod(window.stride)), log(window.batch)) if window else (0.0, 0.0, 0.0)),
        *((log(window.out[1]), 1 / window.out[1], log(window.channels)) if window else (0.0, 0.0, 0.0)),
        *((log(window.kernel[1]), ceil_div(window.out[1], 6) * 6 / window.out[1]) if window else (0.0, 1.0)),
        log(prod(shape.dilation)) if isinstance(shape, Conv) else 0.0,
        float(shape.residuals) if isinstance(shape, Conv | MatMul) else 0.0,
        log(1 + call.work.epilogue_ops),
    ]


def _padding(call: Call, device: Device) -> float:
    """The arithmetic in whole vectors, over what is needed."""
    shape, lanes = call.work.shape, lanes_of(device)

    def padded(size: int) -> float:
        return ceil_div(size, lanes) * lanes / size

    if isinstance(shape, Conv) and call.blocked:
        return padded(shape.filters) * (padded(shape.channels) if shape.groups == 1 and shape.channels > lanes else 1)
    return padded(shape.nest.n) if isinstance(shape, MatMul) else 1.0
