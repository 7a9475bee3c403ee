"""The physical base: what a spec sheet alone says about a kernel. Times are in microseconds."""

from dataclasses import dataclass
from math import hypot, prod

from cdmpp.predictor.workload import MATRIX_KINDS, Attention, Conv, Workload
from cdmpp.zoo.catalogue import Device

# The shortest measured kernels take about 2 us at 1.5 GHz, however little they do.
LAUNCH_CYCLES = 3000
# Scale, maximum, exponential and sum.
SOFTMAX_OPS = 4
# How far measured kernels beat the roofline: Winograd and FFT convolutions multiply less than the nominal count,
# and L2 is faster than DRAM.
WINOGRAD_GAIN = 3.0
L2_GAIN = 4.0


@dataclass(frozen=True)
class Roofline:
    launch: float
    compute: float
    memory: float
    floor: float  # the hard floor: no prediction goes under it

    @property
    def base(self) -> float:
        """The time that the network scales. Compute and memory overlap, but least well where they are equal."""
        return self.launch + hypot(self.compute, self.memory)

    @property
    def bound(self) -> str:
        return max((self.compute, "compute"), (self.memory, "memory"), (self.launch, "launch"))[1]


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
    return Roofline(launch, main_loop + vector_ops / (device.peak_tflops["fp32"] * 1e6), memory, floor)
