"""The computation behind an Ansor workload key.

A key holds only the name and arguments of a Python function in the tuning script. These are Roller's and Bennu's.
The project's own logs hold a computation's key itself.
"""

import functools
import json
import re
from typing import Any

from cdmpp.e2e.schedules.computation import computation, computation_key
from cdmpp.errors import SkipError

# One function built all three, so only the steps tell them apart.
_CONV_EPILOGUES: tuple[list[str], ...] = ([], ["add"], ["add", "relu"])
_OWN_DTYPES = (["float32"], ["float16"], ["int8"])


@functools.lru_cache(1024)
def computation_keys(workload_key: str) -> tuple[str, ...]:
    """Every computation that the key can stand for, shortest first."""
    try:
        name, *arguments = json.loads(workload_key)
    except (ValueError, TypeError, RecursionError):
        name, arguments = workload_key, []
    if not isinstance(name, str) or not re.fullmatch(r"[\w.]{1,64}", name):
        raise SkipError("malformed workload key")
    if re.fullmatch(r"[0-9a-f]{32,}", name):
        raise SkipError("unknown workload (a hash, as in TenSet, does not say what is computed)")
    try:
        if arguments[:1] in _OWN_DTYPES:
            keys: tuple[str, ...] = (_own_key(name, arguments),)
        else:
            keys = tuple(computation_key(builder, "float32", *rest) for builder, *rest in _builders(name, arguments))
        _sizes(*(size for stage in computation(keys[0]).stages for size in (*stage.shape, *stage.reduction)))
    except (ValueError, TypeError):
        raise SkipError(f"unknown workload '{name}' (its arguments are not those of the known one)") from None
    return keys


def _own_key(builder: str, arguments: list[Any]) -> str:
    key = computation_key(builder, *arguments)
    if re.search(r"[-.]", key):  # Sizes, steps and pads are whole numbers.
        raise ValueError(key)
    try:
        computation(key)
    except (LookupError, ZeroDivisionError):
        raise SkipError(f"unknown workload '{builder}'") from None
    return key


def _builders(name: str, arguments: list[Any]) -> list[tuple[Any, ...]]:
    match name:
        case "conv2d_layer":
            *image, filters, kh, kw, stride, pad = arguments
            conv = _sizes(*image, count=4), *_sizes(filters), *_window([kh, kw], stride, pad), [1, 1], 1
            return [("conv", *conv, after) for after in _CONV_EPILOGUES]
        case "conv2d_ansor" | "conv3d_ansor":
            image, (filters, _, *kernel) = arguments
            rank = 2 if name == "conv2d_ansor" else 3
            window = _window(_sizes(*kernel, count=rank), 1, 1)
            return [("conv", _sizes(*image, count=rank + 2), *_sizes(filters), *window, [1] * rank, 1, [])]
        case "depthwise_conv2d_layer":
            *image, kh, kw, stride, pad = arguments
            return [("depthwise", _sizes(*image, count=4), 1, *_window([kh, kw], stride, pad), [1, 1], [])]
        case "ansor_depthwise":
            image, (kh, kw, _, multiplier) = _without_dtype(arguments)
            return [("depthwise_channels_last", _sizes(*image, count=4), *_sizes(multiplier), *_window([kh, kw], 1, 1))]
        case "matmul_layer" | "ansor_mm":
            m, k, n = _sizes(*_without_dtype(arguments))
            return [("matmul", [], m, n, k, [])]
        case "batch_matmul_layer":
            batch, heads, m, k, n = _sizes(*arguments)
            return [("matmul", [batch * heads], m, n, k, [])]
        case "pool_layer":
            kind, *image, kh, kw, stride, pad = arguments
            mean = bool(("max", "avg").index(kind))
            return [("pool", mean, _sizes(*image, count=4), *_window([kh, kw], stride, pad))]
        case "ansor_pool2d":
            (image,) = _without_dtype(arguments)
            return [("pool", True, _sizes(*image, count=4), *_window([1, 1], 2, 0))]
        case "reduction_layer":
            shape, axes, keep = arguments
            return [("reduce", _sizes(*shape), _axes(axes, len(shape)), bool(keep))]
        case "relu_layer":
            return [("pointwise", _sizes(*arguments), ["relu"])]
    raise SkipError(f"unknown workload '{name}'")


def _without_dtype(arguments: list[Any]) -> list[Any]:
    return arguments[:-1] if arguments[-1:] == ["float32"] else arguments


def _sizes(*values: Any, count: int | None = None, least: int = 1) -> list[int]:
    if not values or count not in (None, len(values)) or not all(type(v) is int and least <= v < 2**48 for v in values):
        raise ValueError(values)
    return list(values)


def _window(kernel: list[Any], stride: Any, pad: Any) -> tuple[list[int], list[int], list[list[int]]]:
    """Kernel, strides and pads. TOPI's SAME ignores the stride, and puts the larger half in front."""
    kernel = _sizes(*kernel)
    if pad == "SAME":
        pads = [[taps // 2, (taps - 1) // 2] for taps in kernel]
    else:
        pads = [_sizes(0 if pad == "VALID" else pad, least=0) * 2] * len(kernel)
    return kernel, _sizes(stride) * len(kernel), pads


def _axes(axes: Any, rank: int) -> list[int]:
    given = _sizes(*(axes if isinstance(axes, list) else [axes]), least=-rank)
    if max(given) >= rank:
        raise ValueError(axes)
    return sorted({axis % rank for axis in given})
