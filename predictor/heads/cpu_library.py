"""The physical base and the features of a library's kernel on a CPU. No loop nest is known, so none is read."""

from math import gcd, log, prod
from typing import NamedTuple

from cdmpp.predictor.workload import Conv, MatMul, Window, Workload, ceil_div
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
_FLAGS = {function: f"is_{function}" for function in FUNCTIONS}
CALL_CYCLES = 6000  # of running a session, whatever it computes
_RUN_CYCLES = 15  # of starting the innermost loop
_CACHE_GAIN = 2  # of the last level over memory
_CACHE_KB = (256, 512, 1024, 2048, 8192, 16384, 32768)  # usual sizes of a level
_ROW_PIXELS = 6  # of the output, that a convolution's kernel takes at once


class LibraryCall(NamedTuple):
    function: str
    blocked: bool
    work: Workload
    read: int  # bytes, like the next two
    weights: int
    written: int
    run: int  # elements that the innermost loop takes in one stretch
    variant: bool = False  # the kernel takes the second of its two code paths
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


def call_costs(call: LibraryCall, device: Device) -> CallCosts:
    shape, cycle = call.work.shape, 1 / device.boost_mhz
    flops = shape.flops * _padding(call, device) * (1 if shape.on_matrix_units else 2)
    runs = call.written / call.width / max(call.run, 1) if shape.kind == "pointwise" else 0
    return CallCosts(
        launch=CALL_CYCLES * cycle,
        compute=flops / (device.peak_tflops["fp32"] * 1e6),
        memory=(call.read + call.weights + call.written) / (device.bandwidth_gbs * 1e3 * _CACHE_GAIN),
        looping=runs * min(_RUN_CYCLES, 2 * call.run) * cycle,
    )


def call_features(call: LibraryCall, costs: CallCosts, device: Device) -> dict[str, float]:
    shape, nest, base = call.work.shape, call.work.shape.nest, costs.base
    window, product = shape if isinstance(shape, Window) else None, shape if isinstance(shape, Conv | MatMul) else None
    total, vectors = call.read + call.weights + call.written, ceil_div(nest.n, lanes_of(device))
    sizes = {"read": call.read, "weights": call.weights, "written": call.written, "total": total}
    return {
        **{name: float(call.function == function) for function, name in _FLAGS.items()},
        "blocked": float(call.blocked),
        "variant": float(call.variant),
        "broadcast": float(call.broadcast),
        "narrow": float(width_of(call.work.dtype) < 4),
        **{f"share.{name}": cost / base for name, cost in costs._asdict().items()},
        **{f"log_share.{name}": log(0.01 + cost / base) for name, cost in costs._asdict().items()},
        "log_launches": log(base / costs.launch),
        **{f"log_bytes.{name}": log(1024 + size) for name, size in sizes.items()},
        **{f"beyond_{kb}_kb": min(max(total / (1024 * kb) - 1, 0), 1) for kb in _CACHE_KB},
        "log_run": log(min(max(call.run, 1), 2**14)),
        "log_width": log(call.width),
        **{f"log_{name}": 0.0 if shape.kind == "pointwise" else log(size) for name, size in nest._asdict().items()},
        **{f"inverse_{name}": 1 / size for name, size in nest._asdict().items()},
        "log_padding": log(_padding(call, device)),
        # Kernels take a few vectors of columns at once, and threads take whole groups of those.
        **{f"padding_to_{n}_vectors": ceil_div(vectors, n) * n / vectors if product else 1.0 for n in (2, 4, 8)},
        "log_n_alignment": log(gcd(nest.n, 1024)) if product else 0.0,
        "log_k_alignment": log(gcd(nest.k, 1024)) if product else 0.0,
        "log_window": log(shape.window_area),
        "log_stride": log(prod(window.stride)) if window else 0.0,
        "log_images": log(window.batch) if window else 0.0,
        "log_out_width": log(window.out[1]) if window else 0.0,
        "inverse_out_width": 1 / window.out[1] if window else 0.0,
        "log_channels": log(window.channels) if window else 0.0,
        "log_window_width": log(window.kernel[1]) if window else 0.0,
        "row_padding": ceil_div(window.out[1], _ROW_PIXELS) * _ROW_PIXELS / window.out[1] if window else 1.0,
        "log_dilation": log(prod(shape.dilation)) if isinstance(shape, Conv) else 0.0,
        "residuals": float(product.residuals) if product else 0.0,
        "log_epilogue_ops": log(1 + call.work.epilogue_ops),
    }


def _padding(call: LibraryCall, device: Device) -> float:
    """The arithmetic in whole vectors, over what is needed."""
    shape, lanes = call.work.shape, lanes_of(device)

    def padded(size: int) -> float:
        return ceil_div(size, lanes) * lanes / size

    if isinstance(shape, Conv) and call.blocked:
        return padded(shape.filters) * (padded(shape.channels) if shape.groups == 1 and shape.channels > lanes else 1)
    return padded(shape.nest.n) if isinstance(shape, MatMul) else 1.0
