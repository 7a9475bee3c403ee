"""The terms of `in_model.py`'s formula for the engines that serve language models.

All engines share one fit. A term whose name starts with an engine's counts only under that one.
"""

import math
from collections.abc import Callable

from cdmpp.e2e.pricing.in_model import Kernel, Term
from cdmpp.predictor.workload import ceil_div

_ANY = (-0.3, math.inf)  # A term that scales a kernel's own time may shorten it too.
LLAMA_CPP_PIECE = 512  # the tokens of a prompt that llama.cpp reads at a time


def _alone(kernel: Kernel) -> float:
    return kernel.alone_us


def _decodes(kernel: Kernel) -> bool:
    return kernel.step.tokens == 1


def _is(kind: str, *, decoding: bool | None = None) -> Callable[[Kernel], bool]:
    return lambda kernel: kernel.task.kind == kind and decoding in (None, _decodes(kernel))


def _is_light_in_prompt(kernel: Kernel) -> bool:
    return kernel.task.kind in ("pointwise", "rows") and not _decodes(kernel)


def _is_weight_only(kernel: Kernel) -> bool:
    return kernel.task.kind == "matmul" and kernel.price.workload.packing < 1


def _compute_us(kernel: Kernel) -> float:
    return kernel.price.roof.compute


def _memory_us(kernel: Kernel) -> float:
    return kernel.price.roof.memory


def _unpacking_us(kernel: Kernel) -> float:
    """For each piece of the prompt, the weights are written out in 16 bits and read back."""
    nest = kernel.price.workload.shape.nest
    return ceil_div(nest.m, LLAMA_CPP_PIECE) * 4 * nest.n * nest.k / (kernel.device.bandwidth_gbs * 1e3)


def _first(kernel: Kernel) -> bool:
    return kernel.is_first


def _one(kernel: Kernel) -> float:
    return 1


def _requests(kernel: Kernel) -> float:
    return kernel.step.batch


def _conversions_us(kernel: Kernel) -> float:
    """A product's input is narrowed from fp32, and its output widened again."""
    nest = kernel.price.workload.shape.nest
    return 6 * nest.m * (nest.n + nest.k) / (kernel.device.bandwidth_gbs * 1e3)


def _per_weight_us(kernel: Kernel) -> float:
    """One vector instruction for each weight."""
    nest = kernel.price.workload.shape.nest
    return 2 * nest.n * nest.k / (kernel.device.peak_tflops["fp32"] * 1e6)


_TERMS = {
    "weights": Term("The time to read a product's operands", _is("matmul"), _memory_us, _ANY, size=0.2),
    "arithmetic": Term(
        "A product's time at the peak rate, which a long run's heat lowers", _is("matmul"), _compute_us, _ANY, size=0.2
    ),
    "weight-only": Term(
        "The time of a product with packed weights, which have scales by group", _is_weight_only, _alone, _ANY, size=0.3
    ),
    "collectives": Term(
        "A collective's time, which first waits for the slowest GPU", _is("collective"), _alone, size=0.5
    ),
    "prompt-activations": Term(
        "The time of a prompt's small kernels, of which an engine fuses fewer than the rules do",
        _is_light_in_prompt,
        _alone,
    ),
    "experts": Term("The time of a layer of experts", _is("experts"), _alone, _ANY, size=0.3),
    "vendor-request": Term(
        "A microsecond for each request in each step, to sample on the device", _first, _requests, size=5, start=3
    ),
    "vllm-step": Term(
        "A microsecond of the host for each step, to prepare its inputs",
        _first,
        _one,
        size=300,
        start=300,
        on_host=True,
    ),
    "vllm-request": Term(
        "One more for each request in it, to sample and to keep its books",
        _first,
        _requests,
        size=20,
        start=20,
        on_host=True,
    ),
    "vllm-prompt": Term(
        "One more for each kernel of a prompt, which no CUDA graph replays",
        lambda kernel: not _decodes(kernel),
        _one,
        size=20,
        start=15,
        on_host=True,
    ),
    "llama-cpp-step": Term(
        "A microsecond of the host for each step, to build its graph", _first, _one, size=500, start=500, on_host=True
    ),
    "llama-cpp-kernel": Term(
        "A microsecond for each kernel, since it fuses little and launches more",
        lambda kernel: True,
        _one,
        size=5,
        start=3,
    ),
    "llama-cpp-vector": Term(
        "An instruction for each packed weight in a step, which it multiplies on the vector units",
        lambda kernel: _is_weight_only(kernel) and _decodes(kernel),
        _per_weight_us,
        size=3,
        start=2,
    ),
    "llama-cpp-unpacking": Term(
        "The time to unpack a product's weights for each piece of a prompt",
        lambda kernel: _is_weight_only(kernel) and not _decodes(kernel),
        _unpacking_us,
        (0, 2),
        size=0.5,
        start=1,
    ),
    "llama-cpp-conversions": Term(
        "The time to convert a product's activations from fp32 and back, over a prompt",
        _is("matmul", decoding=False),
        _conversions_us,
        (0, 2),
        size=0.5,
        start=1,
    ),
    "llama-cpp-activations": Term(
        "The time of a prompt's small kernels again, which it runs singly and in fp32",
        _is_light_in_prompt,
        _alone,
        size=2,
        start=3,
    ),
}
_ENGINES = ("vendor", "vllm", "llama-cpp")


def terms_of(engine: str) -> dict[str, Term]:
    others = tuple(f"{name}-" for name in _ENGINES if name != engine)
    return {
        name: term._replace(applies=lambda kernel: False) if name.startswith(others) else term
        for name, term in _TERMS.items()
    }
