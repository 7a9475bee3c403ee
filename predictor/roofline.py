"""The physical base: what a spec sheet alone says about a kernel. Times are in microseconds."""

from dataclasses import dataclass
from math import hypot, prod

from cdmpp.predictor.workload import MATRIX_KINDS, WIDTH, Attention, Conv, Tiling, Workload, ceil_div
from cdmpp.zoo.catalogue import Device

# The shortest measured kernels take about 2 us at 1.5 GHz, however little they do.
LAUNCH_CYCLES = 3000
# Scale, maximum, exponential and sum.
SOFTMAX_OPS = 4
# How far measured kernels beat the roofline: Winograd and FFT convolutions multiply less than the nominal count,
# and L2 is faster than DRAM.
WINOGRAD_GAIN = 3.0
L2_GAIN = 4.0
STEP_BYTES = 64  # of one operand's row, for each turn of a product's main loop

_LAUNCH_BOUND = 4  # a launch-bound kernel takes less than this many launches
_L2_BYTES_PER_CYCLE = 48  # into one SM
_SIDES = (16, 32, 64, 128, 256)
_LIBRARY_TILES = [Tiling(m, n) for m in _SIDES for n in _SIDES if 2**10 <= m * n <= 2**15]


@dataclass(frozen=True)
class Roofline:
    launch: float
    compute: float  # at the peak rate
    tiled: float  # the same in whole tiles on whole SMs
    memory: float
    floor: float  # the hard floor: no prediction goes under it

    @property
    def base(self) -> float:
        """The time that the network scales. Compute and memory overlap, but least well where they are equal."""
        return self.launch + hypot(self.tiled, self.memory)

    def bound(self, latency: float) -> str:
        """A kernel that is too small to fill the device, and still slow, is bound by the SMs that it does use."""
        if latency < _LAUNCH_BOUND * self.launch and max(self.tiled, self.memory) < self.launch:
            return "launch"
        return "compute" if self.tiled > self.memory else "memory"


def peak_per_us(workload: Workload, device: Device) -> float:
    """Operations per microsecond of the units that run the kernel's main loop."""
    if workload.shape.kind in MATRIX_KINDS:
        return device.matrix_tflops(workload.dtype) * 1e6
    # Vector units take two 16-bit or four 8-bit values to an instruction at best, and never outrun the dtype's peak.
    packed = 1 if workload.dtype in ("fp32", "tf32") else 2
    return min(device.peak_tflops["fp32"] * packed, device.matrix_tflops(workload.dtype)) * 1e6


def roofline(workload: Workload, device: Device) -> Roofline:
    shape, nest = workload.shape, workload.shape.nest
    main_loop = shape.flops / peak_per_us(workload, device)
    vector_ops = workload.epilogue_ops * nest.batch * nest.m * nest.n
    if isinstance(shape, Attention):
        vector_ops += SOFTMAX_OPS * shape.scores
    bytes_per_us = device.bandwidth_gbs * 1e3
    launch, memory = LAUNCH_CYCLES / device.boost_mhz, workload.bytes / bytes_per_us
    transformable = isinstance(shape, Conv) and prod(shape.kernel) > 1
    floor = max(
        launch / 2,
        main_loop / (WINOGRAD_GAIN if transformable else 1),
        memory / L2_GAIN,
        memory - device.l2_mb * 2**20 / bytes_per_us,
    )
    vector = vector_ops / (device.peak_tflops["fp32"] * 1e6)
    tiled = _best_tiled_time(workload, device) if shape.kind in MATRIX_KINDS else main_loop
    return Roofline(launch, main_loop + vector, tiled + vector, memory, floor)


def _best_tiled_time(workload: Workload, device: Device) -> float:
    """The main loop under the best of a library's tile sizes, with padding, idle SMs and the feed from L2."""
    shape, nest, width = workload.shape, workload.shape.nest, WIDTH[workload.dtype]
    sm_ops, sm_bytes = peak_per_us(workload, device) / device.sm_count, _L2_BYTES_PER_CYCLE * device.boost_mhz
    depth = ceil_div(nest.k * width, STEP_BYTES) * STEP_BYTES / width
    tiles = _LIBRARY_TILES
    if isinstance(shape, Attention):
        depth *= shape.flops / (2 * prod(nest))
        tiles = [Tiling(m, nest.n) for m in (16, 64, 128)]
    return min(
        ceil_div(tile.blocks(nest), device.sm_count)
        * depth
        * max(2 * tile.m * tile.n / sm_ops, (tile.m + tile.n * workload.packing) * width / sm_bytes)
        for tile in tiles
    )
