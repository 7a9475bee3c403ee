"""ONNX Runtime, with its own kernels on a CPU and the vendor's libraries on a GPU."""

from cdmpp.e2e.fusion.channel_blocks import choose_layouts
from cdmpp.e2e.fusion.onnxruntime import RULES
from cdmpp.e2e.fusion.rules import leave_routines_alone
from cdmpp.e2e.pricing.cpu_library import CpuLibraryPricer
from cdmpp.e2e.pricing.gpu_library import GpuLibraryPricer
from cdmpp.e2e.runtimes.runtime import Estimated, Runtime
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.cpus import lanes_of
from cdmpp.zoo.dtypes import is_quantised

_AVX_LANES = 8  # It keeps channels in blocks only with vectors at least this wide.


class OnnxRuntime(Runtime):
    name = "onnxruntime"
    takes_gpus = False
    title = "ONNX Runtime's kernels"
    rules = (*RULES, leave_routines_alone, choose_layouts)
    gpu_pricer = GpuLibraryPricer
    cpu_pricer = CpuLibraryPricer
    can_be_measured = True

    def has_basis(self, device: Device) -> bool:
        return device.is_cpu

    def channel_block(self, device: Device) -> int:
        return lanes_of(device) if device.is_cpu and lanes_of(device) >= _AVX_LANES else 0

    def unvalidated(self, estimated: Estimated, general: list[str]) -> list[str]:
        if estimated.timeline.widened or is_quantised(estimated.timeline.dtype):
            return [*general, "quantised kernels"]
        return general


RUNTIME = OnnxRuntime()
