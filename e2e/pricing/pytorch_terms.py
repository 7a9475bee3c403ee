"""The terms of `in_model.py`'s formula under PyTorch. Eager and compiled runs share them, as they share libraries.

Each constant starts where its cause puts it, and stays there unless two sources bear on it.
"""

import math
from collections.abc import Callable

from cdmpp.e2e.fusion.pytorch import GENERATED
from cdmpp.e2e.ir import ops
from cdmpp.e2e.pricing.in_model import Kernel, Term
from cdmpp.predictor.workload import Conv
from cdmpp.zoo.dtypes import width_of

# How many times slower than a server's the cores of a Jetson run one thread, as recalled from CPU benchmarks.
_SLOW_HOSTS = {"sm_53": 4.5, "sm_62": 3.5, "sm_72": 2.2, "sm_87": 1.5}
_ANY = (-0.7, math.inf)  # A term that scales a kernel's own time may shorten it too.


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


def _has_eager_bias(kernel: Kernel) -> bool:
    convolutions = kernel.task.having(ops.CONVOLUTIONS)
    is_own = kernel.kind == "depthwise-conv" and not _mark(kernel, "channels_last")  # PyTorch's own kernel adds it.
    return bool(convolutions) and len(convolutions[0].inputs) > 2 and not is_own and not _mark(kernel, "compiled")


def _transposes_us(kernel: Kernel) -> float:
    task = kernel.task
    return sum(_pass_us(kernel, task.tensors[name].size) for name in (*task.inputs[:2], task.outputs[0]))


def _elements_us(kernel: Kernel) -> float:
    """One instruction for each element of the largest operand."""
    elements = max(kernel.task.tensors[name].size for name in (*kernel.task.inputs, *kernel.task.outputs))
    return 2 * elements / (kernel.device.peak_tflops["fp32"] * 1e6)


def _depthwise_us(kernel: Kernel) -> float:
    """Its multiply-adds on the fp32 units."""
    return kernel.price.flops / (kernel.device.peak_tflops["fp32"] * 1e6)


def _is_depthwise(*, channels_last: bool) -> Callable[[Kernel], bool]:
    return lambda kernel: kernel.kind == "depthwise-conv" and bool(_mark(kernel, "channels_last")) == channels_last


def _rows_us(kernel: Kernel) -> float:
    """A thread block for each row, at a microsecond each, with every SM holding one."""
    return kernel.price.workload.shape.nest.m / kernel.device.sm_count / 1e2


def _by_group_us(kernel: Kernel) -> float:
    shape = kernel.price.workload.shape
    assert isinstance(shape, Conv)
    return kernel.alone_us * min(1, shape.groups / 32)


def _host(count: Callable[[Kernel], float]) -> Callable[[Kernel], float]:
    """Where a spec states the host's time for an operator, that stands for all of the host's terms."""

    def time_us(kernel: Kernel) -> float:
        if kernel.device.host_us_per_operator is not None or kernel.operator.within:
            return 0
        return count(kernel) * _SLOW_HOSTS.get(kernel.device.target, 1)

    return time_us


TERMS = {
    "convolution": Term(
        "A dense convolution's time: cuDNN's choice against the measured kernels", _is_dense_conv, _alone, _ANY, 0.2
    ),
    "conv-gradient": Term(
        "The same for its gradients", lambda x: _is_dense_conv(x) and _is_backward(x), _alone, _ANY, 0.3
    ),
    "product": Term("A matrix product's time", lambda x: x.task.kind == "matmul", _alone, _ANY, 0.2),
    "attention": Term("Fused attention's time", lambda x: x.task.kind == "attention", _alone, _ANY, 0.3),
    "transposes": Term(
        "Passes over a convolution's operands in NCHW, which cuDNN transposes for tensor cores",
        lambda x: _is_conv(x) and x.on_tensor_cores and not _mark(x, "channels_last"),
        _transposes_us,
        (0, 1.5),
        0.3,
        start=0.5,
    ),
    "bias": Term(
        "A pass over a convolution's output, since cuDNN leaves the bias to another kernel",
        _has_eager_bias,
        _bias_pass_us,
        (0, 2),
        0.3,
        start=1,
    ),
    "depthwise": Term(
        "A depthwise convolution's multiply-adds in NCHW, where PyTorch's own kernel reuses no load",
        _is_depthwise(channels_last=False),
        _depthwise_us,
        size=5,
    ),
    "depthwise-nhwc": Term(
        "A depthwise convolution's time in NHWC, under cuDNN", _is_depthwise(channels_last=True), _alone, _ANY
    ),
    "depthwise-gradient": Term(
        "The time of a depthwise convolution's gradients",
        lambda x: x.kind == "depthwise-conv" and _is_backward(x),
        _alone,
        _ANY,
    ),
    "grouped": Term(
        "A grouped convolution's time, less with under 32 groups",
        lambda x: x.kind == "grouped-conv",
        _by_group_us,
        _ANY,
    ),
    "old-tensor": Term(
        "The time at the peak rate, on Volta's and Turing's tensor cores, which no asynchronous copy feeds",
        lambda x: x.before_ampere and x.on_tensor_cores,
        lambda x: x.price.roof.compute,
    ),
    "light": Term(
        "The time of an eager kernel that is bound by memory",
        lambda x: _is_light(x) and not _is_generated(x),
        _alone,
        _ANY,
        0.2,
    ),
    "generated": Term("The time of a kernel that Inductor writes", _is_generated, _alone, _ANY, 0.2),
    "unvectorised": Term(
        "An instruction for each element that is indexed on its own, as under a broadcast",
        lambda x: bool(_mark(x, "access")) and not _is_generated(x),
        _elements_us,
        size=50,
    ),
    "transposed": Term(
        "The time of a kernel whose operands lie in different orders",
        lambda x: _mark(x, "access") == "transposed" and not _is_generated(x),
        _alone,
        size=0.5,
    ),
    "batch-norm": Term("An instruction for each element of a batch norm", _is("batch_norm"), _elements_us, size=50),
    "batch-norm-training": Term(
        "The time of a batch norm's kernels in training",
        lambda x: bool(x.operator.phase) and _is("batch_norm")(x),
        _alone,
        _ANY,
        0.5,
    ),
    "rows": Term(
        "A hundredth of a microsecond for each row of a softmax or norm on an SM",
        _is("layer_norm", "softmax", "group_norm"),
        _rows_us,
        size=10,
    ),
    "norm": Term(
        "The time of a softmax, layer norm or group norm", _is("layer_norm", "softmax", "group_norm"), _alone, _ANY, 0.5
    ),
    "indexing": Term(
        "An instruction for each element of a pool, a concatenation, a pad or a resize",
        _is("max_pool", "avg_pool", "cat", "pad", "upsample"),
        _elements_us,
        size=50,
    ),
    "host": Term(
        "A microsecond of the host for each operator",
        lambda x: True,
        _host(lambda x: 1),
        size=10,
        start=15,
        on_host=True,
    ),
    "host-library": Term(
        "One more for a call of cuDNN or cuBLAS",
        lambda x: x.task.kind in ("conv", "matmul") or _is("batch_norm")(x),
        _host(lambda x: 1),
        size=15,
        start=15,
        on_host=True,
    ),
    "host-autograd": Term(
        "One more in training, for autograd's records",
        lambda x: bool(x.operator.phase),
        _host(lambda x: 1),
        (-10, math.inf),
        10,
        on_host=True,
    ),
    "host-optimizer": Term(
        "One more for each weight in an optimiser's call",
        lambda x: x.operator.phase == "optimizer",
        _host(lambda x: x.task.nodes[0].attrs["tensors"]),
        size=2,
        start=2,
        on_host=True,
    ),
}
