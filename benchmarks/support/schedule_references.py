"""What each computation of time_schedules.py should give, by PyTorch in float64. It shares no code with the replay."""

import json
from collections.abc import Sequence
from math import inf, sqrt

import torch
from torch import Tensor
from torch.nn import functional


def reference(key: str, inputs: Sequence[Tensor]) -> Tensor:
    """The flattened output. The inputs come in the order of their stages."""
    first, *others = (tensor.double() for tensor in inputs)
    after: list[str] = []
    match json.loads(key):
        case ["conv", _, image, filters, kernel, stride, pads, dilation, groups, after]:
            weight = others.pop(0).view(filters, -1, *kernel)
            out = functional.conv2d(_padded(first.view(image), pads), weight, None, stride, 0, dilation, groups)
        case ["depthwise", _, image, _, kernel, stride, pads, dilation, after]:
            weight = others.pop(0).view(-1, 1, *kernel)
            out = functional.conv2d(_padded(first, pads), weight, None, stride, 0, dilation, image[1])
        case ["matmul", *_, after]:
            out = first @ others.pop(0)
        case ["pool", _, False, _, kernel, stride, pads]:
            out = functional.max_pool2d(_padded(first, pads, -inf), kernel, stride)
        case ["reduce", _, _, axes, _]:
            out = first.sum(axes)
        case ["pointwise", _, _, after]:
            out = first
        case _:
            raise ValueError(f"There is no reference for {key}.")
    for operation in after:
        out = out + others.pop(0).view(out.shape) if operation == "add" else out.relu()
    return out.flatten()


def agrees(out: Tensor, wanted: Tensor, terms: int) -> bool:
    """A sum of normal terms grows as their count's root, and its rounding error as the count. NaN never agrees."""
    error = torch.dist(out.flatten().double(), wanted).item() / sqrt(wanted.numel())
    return error <= torch.finfo(out.dtype).eps * (4 * sqrt(terms) + terms)


def _padded(image: Tensor, pads: Sequence[Sequence[int]], fill: float = 0) -> Tensor:
    return functional.pad(image, [*pads[1], *pads[0]], value=fill)
