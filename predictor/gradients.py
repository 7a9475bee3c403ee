"""The time of a convolution's gradient, as a factor on that of the forward convolution.

The factor is a weighted sum of features. Each is a time that the spec sheet gives the gradient, over the forward
convolution's base. No weight is negative and none of those times falls as the work grows, so sizes and devices that
were never measured stay plausible. Cards store the weights by name, so a name must keep its meaning.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple, cast

import numpy as np

from cdmpp.predictor.roofline import Column, Work, roofline_columns
from cdmpp.predictor.workload import ConvGradient, Workload, canonical
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.device import OTHER_VENDOR

GradientWeights = Mapping[str, Mapping[str, Mapping[str, float]]]  # by vendor, `ConvGradient.of` and feature

FEATURES = {
    "forward": "The forward convolution",
    "launch": "A launch",
    "arithmetic": "The gradient's own matrix product, in whole tiles: a weight gradient reduces over all pixels",
    "memory": "Its bytes, at the memory's bandwidth",
    "stride_arithmetic": "An input gradient's products with the zeros that a stride puts between the outputs",
    "stride_memory": "A pass over the part of the input that a stride steps over",
}
LEAST_FACTOR, MOST_FACTOR = 0.5, 8.0

_PIXELS_PER_SPLIT = 4096  # A weight gradient's long reduction is shared among thread blocks.
_MOST_STRIDE_AREA = 4  # Few measurements have a stride beyond 2 by 2, so the waste is not extrapolated.


class _Sizes(NamedTuple):
    """Of the gradient's matrix product, and of what a stride adds to it."""

    batch: float
    m: float
    n: float
    k: float
    wasted_products: float  # for each useful one
    unread_elements: float  # of the input: the forward convolution skips them, but their gradient is written
    stepped_over_elements: float


def gradient_factors(weights: GradientWeights, workloads: Sequence[Workload], device: Device) -> Column:
    """Every shape must be a ConvGradient."""
    shapes = [cast(ConvGradient, workload.shape) for workload in workloads]
    return weighted_factors(weights, device.vendor, [x.of for x in shapes], gradient_features(workloads, device))


def weighted_factors(weights: GradientWeights, vendor: str, directions: Sequence[str], features: Column) -> Column:
    own = weights.get(vendor) or weights[OTHER_VENDOR]
    table = np.array([[own[direction].get(name, 0.0) for name in FEATURES] for direction in directions])
    return np.asarray(np.clip((table * features).sum(axis=1), LEAST_FACTOR, MOST_FACTOR))


def gradient_features(workloads: Sequence[Workload], device: Device) -> Column:
    """A row for each workload, and a column for each of FEATURES."""
    forward = Work.of(list(map(canonical, workloads)), device)
    launch, _, tiled, memory, _ = roofline_columns(forward, device)
    base = launch + np.hypot(tiled, memory)
    sizes = np.array([_sizes(cast(ConvGradient, workload.shape)) for workload in workloads], float)
    batch, m, n, k, wasted_products, unread_elements, stepped_over_elements = sizes.T
    _, _, arithmetic, _, _ = roofline_columns(forward._replace(batch=batch, m=m, n=n, k=k), device)
    element_us = forward.width / (device.bandwidth_gbs * 1e3)
    times = {
        "forward": base,
        "launch": launch,
        "arithmetic": arithmetic,
        "memory": memory + unread_elements * element_us,
        "stride_arithmetic": arithmetic * wasted_products,
        "stride_memory": stepped_over_elements * element_us,
    }
    return np.column_stack([times[name] / base for name in FEATURES])


def _sizes(shape: ConvGradient) -> _Sizes:
    channels, filters = shape.channels // shape.groups, shape.filters // shape.groups
    elements, stride_area = shape.batch * shape.channels * prod(shape.size), prod(shape.stride)
    stepped_over = elements * (1 - 1 / stride_area)
    if shape.of == "weight":
        splits = max(1, shape.pixels / _PIXELS_PER_SPLIT)
        product = shape.groups * splits, filters, channels * shape.window_area, shape.pixels / splits
        return _Sizes(*product, 0, 0, stepped_over)
    # Under a stride, neighbouring input pixels meet different parts of the window.
    parts = prod(map(min, shape.stride, shape.kernel))
    product = shape.groups, shape.pixels * parts, channels, filters * shape.window_area / parts
    return _Sizes(*product, min(stride_area, _MOST_STRIDE_AREA) - 1, elements - shape.input_elements, stepped_over)
