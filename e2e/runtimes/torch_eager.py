"""Eager PyTorch: a kernel for each operator, which the host issues while the GPU runs the earlier ones."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from cdmpp.e2e.case import Case
from cdmpp.e2e.fusion.pytorch import eager_tasks
from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.dag import Dag
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels.precision import Precision, choose_precision
from cdmpp.e2e.passes import Pass
from cdmpp.e2e.passes.pytorch.autocast import Autocast
from cdmpp.e2e.passes.pytorch.operators import FindOperators
from cdmpp.e2e.passes.pytorch.strides import PlaceCopies
from cdmpp.e2e.pricing.cpu_pytorch import PyTorchCpuPricer
from cdmpp.e2e.pricing.gpu_library import PaddingPricer
from cdmpp.e2e.pricing.pytorch_terms import TERMS
from cdmpp.e2e.runtimes.runtime import Estimated, Runtime
from cdmpp.errors import Error
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import DTYPES, is_quantised

_HOST_BOUND = 0.1  # the share of a step in which the GPU waits for the host, from which that is worth saying
_FEWEST_FOLDED = 3
# As PyTorch's two exporters name what they make of a batch norm.
_FOLDED_NAME = re.compile(r"^onnx::Conv_\d+|\.weight_bias")


class TorchEager(Runtime):
    name = "torch-eager"
    title = "eager PyTorch"
    timed_as = "wall time of a step"
    gpu_pricer = PaddingPricer
    cpu_pricer = PyTorchCpuPricer
    terms = TERMS
    constant_pull = 0.0001
    fit_name = name
    is_pytorch = True
    has_host = True
    can_be_measured = True

    def precision(self, case: Case, device: Device, preferred: str | None = None) -> Precision:
        dtype = case.dtype
        if dtype and is_quantised(dtype):
            raise Error(f"PyTorch's own operators have no {dtype}. Use a 16-bit --dtype, or --runtime vendor.")
        if case.autocast and (not dtype or DTYPES[dtype].bits != 16):
            raise Error("--autocast needs a 16-bit --dtype: fp16 or bf16.")
        # A GPU without fast fp16 still stores it, and computes in fp32.
        stores_fp16 = device if device.is_cpu else device.with_peak("fp16", device.peak_tflops["fp32"])
        precision = choose_precision(dtype, device if "fp16" in device.dtypes else stores_fp16, preferred, tf32=True)
        storage = "fp32" if case.autocast else precision.storage
        return replace(precision, device=device, storage=storage, tf32_kinds=("conv",), stores_fp16=not device.is_cpu)

    def sums_in_fp32(self, tasks: Iterable[Task], *, has_cache: bool) -> bool:
        return True

    def passes(self, case: Case, training: Pass | None = None) -> tuple[Pass, ...]:
        passes: list[Pass] = [FindOperators(fused_attention=case.attention != "plain")]
        if case.autocast and case.dtype:
            passes.append(Autocast(DTYPES[case.dtype].storage, keeps_weights=not training))
        passes.append(copies := self.copies(case))
        return (*passes, training, copies) if training else tuple(passes)

    def copies(self, case: Case) -> Pass:
        return PlaceCopies(channels_last=case.layout == "nhwc")

    def fuse(self, graph: Graph, block: int = 0) -> Dag[Task]:
        return eager_tasks(graph)

    def assumptions(self, estimated: Estimated) -> Iterator[str]:
        precision, timeline = estimated.precision, estimated.timeline
        dtypes = {kernel.price.workload.dtype for kernel in timeline.kernels}
        if precision.products is None and precision.tf32 and dtypes & {"fp32", "tf32"}:
            yield "As in PyTorch, fp32 convolutions run as tf32, and matrix products as fp32. --dtype sets both."
        if "fp16" in dtypes and "fp16" not in precision.device.dtypes:
            yield "This device has no fast fp16, so it stores fp16 and computes in fp32."
        elif "fp16" in dtypes and timeline.lower_fp16_peak:
            yield "PyTorch's fp16 products accumulate in fp32, which this device runs at a lower peak."
        if (share := timeline.host_wait_us / timeline.latency_us) >= _HOST_BOUND:
            stated = precision.device.host_us_per_operator is not None
            advice = "" if stated else " That depends on the CPU: a device spec can give its host_us_per_operator."
            yield f"It is host-bound: for {share:.0%} of the step, the GPU waits for the next operator.{advice}"
        if not _is_folded(estimated.graph) and _may_be_folded(estimated.graph):
            yield "The convolutions have biases and no batch norms. If an export folded those, PyTorch is slower."

    def warnings(self, estimated: Estimated) -> Iterator[tuple[str, str]]:
        if _is_folded(estimated.graph):
            yield (
                "folded-batch-norm",
                "The export has folded its batch norms into the convolutions, but PyTorch runs each as a kernel, so"
                " this estimate is too quick. Give the module, as FILE.py:NAME, or export without constant folding.",
            )

    def unvalidated(self, estimated: Estimated, general: list[str]) -> list[str]:
        gradients = {kernel.task.kind for kernel in estimated.timeline.kernels if kernel.phase == "backward"}
        return [*general, "training with fused attention"] if "attention" in gradients else general


def _is_folded(graph: Graph) -> bool:
    convolutions = [node for node in graph.nodes if node.op == "Conv"]
    return any("batch_norm" in x.operator.name or _FOLDED_NAME.search("".join(x.inputs[2:])) for x in convolutions)


def _may_be_folded(graph: Graph) -> bool:
    convolutions = [node for node in graph.nodes if node.op == "Conv" and not node.operator.name]
    if len(convolutions) < _FEWEST_FOLDED or any(len(node.inputs) < 3 for node in convolutions):
        return False
    return not any(node.op in (*ops.NORMALISATIONS - {"Softmax"}, "BatchNormalization") for node in graph.nodes)


RUNTIME = TorchEager()
