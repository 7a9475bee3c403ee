"""The network's inputs beside the compact AST: the task against the device, and the device alone.

Task features are ratios, and none names a dtype. So a case with no measurements lands among cases that have some:
int8 on an A100 looks like fp16 on a part with twice the arithmetic for each byte, which is what it is.
"""

from math import gcd, log, prod

from cdmpp.predictor.roofline import STEP_BYTES, Roofline, peak_per_us
from cdmpp.predictor.workload import (
    KINDS,
    MATRIX_KINDS,
    WIDTH,
    Attention,
    Conv,
    Rows,
    Tiling,
    Window,
    Workload,
)
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.cpus import lanes_of

# For each SM and GHz: the power of a V100, which holds its boost clock, and the most that vector units reach in fp16.
_AMPLE_WATTS = 2.5
_VECTOR_TFLOPS = 0.6
_AMPLE_BASE_CLOCK = 0.85  # of the boost clock


def task_features(workload: Workload, tiling: Tiling, device: Device, roof: Roofline) -> list[float]:
    shape, nest, width = workload.shape, workload.shape.nest, WIDTH[workload.dtype]
    base, matrix = roof.base, shape.kind in MATRIX_KINDS
    blocks = tiling.blocks(nest)
    waves = blocks / device.sm_count
    steps = nest.k * width / STEP_BYTES if matrix else nest.k
    window = shape if isinstance(shape, Window) else None
    return [
        *(float(shape.kind == kind) for kind in KINDS),
        roof.launch / base,
        roof.compute / base,
        roof.memory / base,
        log(base / roof.launch),
        log(0.02 + roof.compute / base),
        log(0.02 + roof.memory / base),
        log(0.02 + roof.tiled / base),
        log(1 + steps),
        log(0.1 + steps * 100 / device.boost_mhz / base),  # the main loop run end to end by one block
        _bounded_log(waves, 1 / 64, 32),
        log(blocks * tiling.m * tiling.n / (nest.batch * nest.m * nest.n)),
        _bounded_log(nest.n, 1, 512) if matrix else 0.0,
        _bounded_log(workload.bytes / (device.l2_mb * 2**20), 1 / 8, 8),
        # Operand bytes that an SM multiplies each cycle: the same for a tensor core in int8, fp16 and tf32.
        log(peak_per_us(workload, device) * width / (device.sm_count * device.boost_mhz)),
        *(log(gcd(length * width, 32)) for length in _contiguous(workload)),
        log(prod(window.kernel)) if window else 0.0,
        log(prod(window.stride)) if window else 0.0,
        _bounded_log(shape.cols * width, 64, 2**16) if isinstance(shape, Rows) else 0.0,
        float(isinstance(shape, Attention) and shape.causal and shape.q_len > 1),
    ]


def device_features(device: Device) -> list[float]:
    """What the roofline does not say: whose libraries run, whether power limits the clock, and the matrix units' age.

    Each figure stops where it stops meaning that. Beyond, it would only fingerprint a training device, and a Jetson
    would inherit the slow libraries of a Kepler card. Further figures did not help on chips left out of training.
    """
    if device.is_cpu:
        return [log(device.sm_count), log(lanes_of(device)), 0.0, 0.0]
    sm_ghz = device.sm_count * device.boost_mhz / 1e3
    half_tflops = device.peak_tflops.get("fp16", device.peak_tflops["fp32"])
    return [
        float(device.vendor == "amd"),
        log(min(device.tdp_w / sm_ghz, _AMPLE_WATTS)),
        log(min(device.base_mhz / device.boost_mhz, _AMPLE_BASE_CLOCK)),
        log(max(half_tflops / sm_ghz, _VECTOR_TFLOPS)),
    ]


def _contiguous(workload: Workload) -> tuple[int, int]:
    """The lengths of the runs that are read and written. Their alignment sets the width of a load."""
    shape, nest = workload.shape, workload.shape.nest
    if isinstance(shape, Conv) and shape.kind in MATRIX_KINDS:
        return shape.channels // shape.groups, nest.n
    if shape.kind == "pointwise":
        return 32, 32
    return (nest.k if shape.kind == "matmul" else nest.n), nest.n


def _bounded_log(value: float, low: float, high: float) -> float:
    return log(min(max(value, low), high))
