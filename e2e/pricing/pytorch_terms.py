"""The terms of `in_model.py`'s formula under PyTorch. Eager and compiled runs share them, as they share libraries.

Each constant starts where its cause puts it, and stays there unless two sources bear on it.
"""

import math
from collections.abc import Callable

from cdmpp.e2e.fusion.pytorch import GENERATED
from cdmpp.e2e.ir import ops
from cdmpp.e2e.pricing.in_model import Kernel, Term
from cdmpp.predictor.workload import MATRIX_KINDS, Conv
from cdmpp.zoo.dtypes import width_of

# How many times slower than a server's the cores of a Jetson run one thread, as recalled from CPU benchmarks.
_SLOW_HOSTS = {"sm_53": 4.5, "sm_62": 3.5, "sm_72": 2.2, "sm_87": 1.5}
_MANY_GROUPS = 32
_ROW_CYCLES = 10  # the unit of a row's fixed cost
_ANY = (-0.3, math.inf)  # A term that scales a kernel's own time may shorten it too.


def _mark(kernel: Kernel, name: str) -> object:
    return next((node.attrs[name] for node in kernel.task.nodes if name in node.attrs), None)


def _is(*names: str) -> Callable[[Kernel], bool]:
    """Whether the kernel belongs to an eager operator whose name starts with one of these."""
    return lambda kernel: kernel.operator.name.startswith(names)


def _is_conv(kernel: Kernel) -> bool:
    return kernel.task.kind == "conv"


def _is_dense_conv(kernel: Kernel) -> bool:
    return _is_conv(kernel) and kernel.kind in ("conv", "matmul")


def _is_backward(kernel: Kernel) -> bool:
    return kernel.operator.phase == "backward"


def _is_generated(kernel: Kernel) -> bool:
    return kernel.operator.name == GENERATED


def _is_light(kernel: Kernel) -> bool:
    return kernel.task.kind in ("pointwise", "rows", "pool")


def _alone(kernel: Kernel) -> float:
    return kernel.alone_us


def _pass_us(kernel: Kernel, elements: float) -> float:
    """A further kernel that reads and writes this many elements."""
    moved = 2 * elements * width_of(kernel.price.workload.dtype)
    return moved / (kernel.device.bandwidth_gbs * 1e3) + kernel.price.roof.launch + kernel.device.launch_gap_us


def _bias_pass_us(kernel: Kernel) -> float:
    return _pass_us(kernel, kernel.task.tensors[kernel.task.outputs[0]].size)


def _transposes_us(kernel: Kernel) -> float:
    task = kernel.task
    return sum(_pass_us(kernel, task.tensors[name].size) for name in (*task.inputs[:2], task.outputs[0]))


def _elements_us(kernel: Kernel) -> float:
    """One instruction for each element of the largest operand."""
    elements = max(kernel.task.tensors[name].size for name in (*kernel.task.inputs, *kernel.task.outputs))
    return 2 * elements / (kernel.device.peak_tflops["fp32"] * 1e6)


def _by_group_us(kernel: Kernel) -> float:
    shape = kernel.price.workload.shape
    assert isinstance(shape, Conv)
    return kernel.alone_us * min(1, shape.groups / _MANY_GROUPS)


def _has_eager_bias(kernel: Kernel) -> bool:
    convolutions = kernel.task.having(ops.CONVOLUTIONS)
    return bool(convolutions) and len(convolutions[0].inputs) > 2 and not _mark(kernel, "compiled")


def _adds_bias_apart(kernel: Kernel) -> bool:
    """PyTorch's own depthwise kernel, which serves NCHW, adds it itself."""
    return _has_eager_bias(kernel) and (kernel.kind != "depthwise-conv" or bool(_mark(kernel, "channels_last")))


def _is_half(kernel: Kernel) -> bool:
    return kernel.kind in MATRIX_KINDS and width_of(kernel.price.workload.dtype) == 2


def _rows_us(kernel: Kernel) -> float:
    return kernel.price.workload.shape.nest.m / kernel.device.sm_count * _ROW_CYCLES / kernel.device.boost_mhz


def _host_us(kernel: Kernel) -> float:
    """Where a spec states the host's time for an operator, that stands for all the host's terms."""
    if kernel.device.host_us_per_operator is not None or kernel.operator.within:
        return 0
    return _SLOW_HOSTS.get(kernel.device.target, 1)


TERMS = {
    "convolution": Term(
        "A dense convolution's time, under cuDNN's choice of kernel", _is_dense_conv, _alone, _ANY, size=0.2
    ),
    "transposes": Term(
        "Passes over a convolution's operands in NCHW, which cuDNN transposes for the tensor cores",
        lambda kernel: _is_conv(kernel) and kernel.on_tensor_cores and not _mark(kernel, "channels_last"),
        _transposes_us,
        (0, 1.5),
        size=0.3,
        start=0.5,
    ),
    "bias": Term(
        "A pass over a convolution's output, since cuDNN leaves the bias to another kernel",
        _adds_bias_apart,
        _bias_pass_us,
        (0, 2),
        size=0.3,
        start=1,
    ),
    "grouped": Term(
        "A grouped convolution's time, less with under 32 groups: libraries have few kernels for those",
        lambda kernel: kernel.kind == "grouped-conv",
        _by_group_us,
        _ANY,
    ),
    "depthwise-gradient": Term(
        "The time of a depthwise convolution's gradients, which were not measured on an NVIDIA GPU",
        lambda kernel: kernel.kind == "depthwise-conv" and _is_backward(kernel),
        _alone,
        _ANY,
    ),
    "batched-product": Term(
        "The time of a batch of products, whose operands are strided and small",
        lambda kernel: kernel.task.kind == "matmul" and kernel.price.workload.shape.nest.batch > 1,
        _alone,
        _ANY,
        size=0.5,
    ),
    "product-gradient": Term(
        "The time of a product's gradients, which read an operand transposed",
        lambda kernel: kernel.task.kind == "matmul" and _is_backward(kernel),
        _alone,
        _ANY,
        size=0.3,
    ),
    "geforce": Term(
        "The time at a GeForce's halved 16-bit peak, which a kernel comes far closer to than to a full one",
        lambda kernel: kernel.halved_peak and _is_half(kernel) and kernel.on_tensor_cores,
        lambda kernel: kernel.price.roof.compute,
        (-0.5, 0),
        size=0.3,
    ),
    "old-tensor": Term(
        "The time at the peak rate, on Volta's and Turing's tensor cores, which no asynchronous copy feeds",
        lambda kernel: kernel.before_ampere and kernel.on_tensor_cores,
        lambda kernel: kernel.price.roof.compute,
    ),
    "converted-half": Term(
        "A 16-bit kernel's time without tensor cores, where it converts each operand to sum in fp32",
        lambda kernel: _is_half(kernel) and not kernel.on_tensor_cores,
        _alone,
        _ANY,
        size=0.5,
    ),
    "amd": Term(
        "The time of a convolution or product on an AMD GPU, where PyTorch takes the library's untuned choice",
        lambda kernel: kernel.device.vendor == "amd" and kernel.task.kind in ("conv", "matmul"),
        _alone,
        _ANY,
        size=0.3,
    ),
    "light-operator": Term(
        "The time of an eager kernel that is bound by memory: it finds part of its input in L2, or works in place",
        lambda kernel: _is_light(kernel) and not _is_generated(kernel),
        _alone,
        _ANY,
        size=0.2,
    ),
    "generated": Term("The same for a kernel that Inductor writes", _is_generated, _alone, _ANY, size=0.2),
    "unvectorised": Term(
        "An instruction for each element of an eager kernel that cannot load vectors, as under a broadcast",
        lambda kernel: bool(_mark(kernel, "access")) and not _is_generated(kernel),
        _elements_us,
        size=50,
    ),
    "batch-norm": Term("An instruction for each element of a batch norm", _is("batch_norm"), _elements_us, size=50),
    "indexing": Term(
        "An instruction for each element of a pool, a concatenation, a pad or a resize, which divide their indices",
        _is("max_pool", "avg_pool", "adaptive_", "cat", "pad", "constant_pad", "upsample"),
        _elements_us,
        size=50,
    ),
    "rows": Term(
        "Ten cycles of an SM for each row of a softmax or a norm, which gets a thread block of its own",
        _is("layer_norm", "softmax", "group_norm"),
        _rows_us,
        size=15,
    ),
    "launch": Term(
        "A microsecond for each kernel, since each is launched singly and starts cold",
        lambda kernel: True,
        lambda kernel: kernel.launches,
        size=2,
    ),
    "host": Term(
        "A microsecond of the host for each operator, and more on a Jetson's slow cores",
        lambda kernel: True,
        _host_us,
        size=10,
        start=15,
        on_host=True,
    ),
    "host-library": Term(
        "One more for a call of cuDNN or cuBLAS",
        lambda kernel: kernel.task.kind in ("conv", "matmul") or _is("batch_norm")(kernel),
        _host_us,
        size=15,
        start=15,
        on_host=True,
    ),
    "host-bias": Term("One more to add a convolution's bias", _has_eager_bias, _host_us, size=15, on_host=True),
    "host-autograd": Term(
        "One more in training, for autograd's records",
        lambda kernel: bool(kernel.operator.phase),
        _host_us,
        size=10,
        on_host=True,
    ),
    "host-optimizer": Term(
        "One more for each weight in an optimiser's call",
        lambda kernel: kernel.operator.phase == "optimizer",
        lambda kernel: _host_us(kernel) * kernel.task.nodes[0].attrs["tensors"],
        size=2,
        start=2,
        on_host=True,
    ),
}
