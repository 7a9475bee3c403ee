"""What is known about the public sources of kernel timings: whom to credit, and which rows to trust."""

from dataclasses import dataclass

from cdmpp.predictor.workload import MATRIX_KINDS, Attention, Conv, MatMul, Pool, Rows
from cdmpp.profiler.store import PROFILED, Measurement
from cdmpp.zoo.dtypes import width_of


@dataclass(frozen=True)
class Source:
    project: str
    version: str
    licence: str
    includes_launch: bool  # its times include the host's cost of launching


SOURCES = {
    "aichipbenchmark": Source("DeepLink-org/AIChipBenchmark", "c4bf9e6e", "BSD-3-Clause", True),
    "aiconfigurator": Source("ai-dynamo/aiconfigurator", "0.12.0", "Apache-2.0", False),
    "amos": Source("pku-liang/AMOS", "0f397424", "Apache-2.0", True),
    "bennu": Source("lac-dcc/bennu", "ad717997", "MIT", False),
    "cdmpp": Source("this project, zoo/measurements", "1", "Apache-2.0", False),
    "deepbench": Source("baidu-research/DeepBench", "da81ba78", "Apache-2.0", True),
    "dlperf": Source("rai-project/dlperf", "88ce3475", "NCSA", True),
    "miopen": Source("ROCm/MIOpen", "2d1fd997", "MIT", False),
    "neusight": Source("sitar-lab/NeuSight", "6945927d", "MIT", True),
    PROFILED: Source("cdmpp's profiler", "not stated", "the measurer's own", False),
    "roller": Source("microsoft/nnfusion", "a87b05c8", "MIT", False),
    "tinynas": Source("alibaba/lightweight-neural-architecture-search", "8ccaf889", "Apache-2.0", True),
    "triosim": Source("sarchlab/triosim", "3fb3c060", "MIT", False),
    "vidur": Source("microsoft/vidur", "7d475133", "MIT", False),
}
_UNKNOWN = Source("not stated", "not stated", "not stated", False)
_ROTATING_SETS = 6  # of operands, in the harnesses that take turns with several
_TENSOR_CORE_SPEEDUP = 4  # A matrix peak of over this many times the fp32 peak means tensor cores.
_ROW_ALIGNMENT = 16  # bytes, that tensor cores need
_LONG_SEQUENCE = 512
_FULL_BLOCK_COLUMNS = 1024


def source_named(name: str) -> Source:
    """Users' own tables are taken at face value, as device time."""
    return SOURCES.get(name, _UNKNOWN)


def has_overhead(row: Measurement) -> bool:
    """Whether the time holds more than the kernel: the launch, or vLLM's write to its KV cache."""
    writes_cache = row.source == "aiconfigurator" and isinstance(row.shape, Attention) and row.shape.causal
    # MIOpen's times on these chips start at 12 us, and on the others at 2 to 4.
    high_floor = row.source == "miopen" and row.device.target in ("gfx942", "gfx1030")
    return writes_cache or high_floor or source_named(row.source).includes_launch


def operand_sets(row: Measurement) -> int:
    """How many sets of operands the harness takes turns with. All of them compete for L2."""
    return (
        _ROTATING_SETS if row.source == "cdmpp" or (row.source, row.shape.kind) == ("aiconfigurator", "matmul") else 1
    )


def unfit(row: Measurement) -> str | None:
    """Why a row does not show what a compiled engine would do, if it does not."""
    shape, device, half = row.shape, row.device, width_of(row.dtype) == 2
    if row.dtype not in device.dtypes:
        return "the device emulates the dtype"
    if row.source == "cdmpp" and (reason := _slow_in_pytorch(row)):
        return reason
    if row.source == "dlperf" and half and shape.kind not in MATRIX_KINDS:
        return "cuDNN's unvectorised fp16 pointwise and pooling kernels"
    if not isinstance(shape, Conv):
        return None
    if row.source == "miopen" and device.target == "gfx942" and shape.groups > 1:
        return "grouped or depthwise convolution on an MI300X, at 4 to 25 times the roofline, as on a naive kernel"
    tensor_cores = (
        device.vendor == "nvidia"
        and device.matrix_tflops(row.dtype) > _TENSOR_CORE_SPEEDUP * device.peak_tflops["fp32"]
    )
    if half and tensor_cores and row.layout == "NCHW":
        return "tensor-core convolution in NCHW, timed with its transposes"
    if row.source == "tinynas" and shape.batch == 1 and (shape.residuals or (half and shape.groups > 1)):
        return "batch-1 residual or fp16 depthwise convolution, erratically slower than its plain or fp32 twin"
    return None


def _slow_in_pytorch(row: Measurement) -> str | None:
    """The project's own rows time whatever PyTorch calls. zoo/measurements/README.md gives each rule's figures."""
    shape, width = row.shape, width_of(row.dtype)
    match shape:
        case Conv() if row.dtype == "fp32" and shape.kind != "depthwise-conv":
            return "fp32 convolution held to NHWC, a layout that suits only tensor cores"
        case Conv(kind="grouped-conv") if (
            shape.filters != shape.channels or (shape.channels // shape.groups).bit_count() > 1
        ):
            return "grouped convolution of a width that cuDNN has no fast kernel for"
        case MatMul() if row.dtype == "int8" and 5 * shape.batch * shape.m * shape.n > shape.traffic:
            return "int8 product slowed by its int32 output, which an engine would requantise"
        case MatMul() if row.dtype != "fp32" and (shape.n * width % _ROW_ALIGNMENT or shape.k * width % _ROW_ALIGNMENT):
            return "tensor-core product with unaligned rows, which an engine would pad"
        case Attention() if row.library == "flash-graph" and shape.kv_len >= _LONG_SEQUENCE:
            return "FlashAttention-2 on long sequences, where Hopper has faster kernels"
        case Pool() if shape.out != (1, 1):
            return "PyTorch's unvectorised pooling windows"
        case Rows() if row.operation == "layernorm" and shape.cols < _FULL_BLOCK_COLUMNS:
            return "PyTorch's layernorm on short rows, which leave most of a thread block idle"
    if row.operation in ("transpose", "gather", "sum"):
        return "PyTorch's general strided and indexed kernels"
    return None
