"""Look for estimates that fall as the work grows, or rise as a device gets better.

    python benchmarks/cliffs.py [--runtime R] [--train] [--device D,D] [--dtype T,T]

A fall is from any size to any larger one. Alignment explains it if the larger size is a multiple of a higher power of
two, up to 32; a batch, an image or a chain has no such excuse. The exit code is 1 if a target is missed.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from math import gcd, inf
from typing import Any, NamedTuple

import onnx
from support.printing import print_table, verdict

import cdmpp
from cdmpp.predictor.roofline import uses_tensor_cores
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.lookup import find_device
from cdmpp.zoo.networks import cnns, transformers

MOST_FALL, MOST_ALIGNED_FALL, MOST_RISE = 0.03, 0.25, 0.01
DEVICES = ("a100", "h100", "l4", "t4", "v100", "rtx-4090", "mi250", "mi50", "jetson-agx-orin", "jetson-nano")
DTYPES = ("fp32", "fp16", "int8")
NETWORKS = ("resnet50", "mobilenet_v2", "bert_base", "vit_b_16")
BATCHES = (*range(1, 35), 40, 48, 63, 64, 65, 96, 127, 128, 129, 256)
LENGTHS = (*range(1, 20), *range(20, 140, 3), 32, 64, 127, 129, *range(144, 513, 16), 255, 257, 383, 385)
WIDTHS = (*range(8, 256, 8), *range(256, 4097, 256))
# Every size to 72, and from there each multiple of 32 with its neighbours and a size of each lesser alignment
CHANNELS = (*range(1, 73), *(n + step for n in range(96, 1024, 32) for step in (-16, -8, -4, -2, -1, 0, 1)), 1023, 1024)
ALIGNED = ("width", "layer width", "sequence length")  # the kinds of sweep in which alignment may explain a fall
CHAINS = (*range(1, 13), 16, 24, 32, 50, 64, 100, 127, 128, 129, 130, 200, 256, 257, 400)
# The inputs and the body of each, with {n} for its width
LAYERS = {
    "3x3 convolution": ("float[batch,{n},56,56] x, float[{n},{n},3,3] w", "Conv<pads = [1,1,1,1]>(x, w)"),
    "its channels alone": ("float[batch,{n},14,14] x, float[128,{n},3,3] w", "Conv<pads = [1,1,1,1]>(x, w)"),
    "its filters alone": ("float[batch,128,14,14] x, float[{n},128,3,3] w", "Conv<pads = [1,1,1,1]>(x, w)"),
    "1x1 convolution": ("float[batch,{n},28,28] x, float[{n},{n},1,1] w", "Conv(x, w)"),
    "depthwise convolution": ("float[batch,{n},56,56] x, float[{n},1,3,3] w", "Conv<group = {n}>(x, w)"),
    "product": ("float[batch,128,{n}] x, float[{n},{n}] w", "MatMul(x, w)"),
    "product of vectors": ("float[batch,4096] x, float[4096,{n}] w", "MatMul(x, w)"),
    "pooling": ("float[batch,{n},56,56] x", "MaxPool<kernel_shape = [3,3], strides = [2,2]>(x)"),
    "softmax": ("float[batch,1024,{n}] x", "Softmax(x)"),
}
CHAIN_STARTS = {
    "alone": ("float[batch,262144] x", "Identity(x)"),
    "after a product": ("float[batch,128,512] x, float[512,512] w", "MatMul(x, w)"),
    "after a softmax": ("float[batch,128,512] x", "Softmax(x)"),
}
GAINS = (0.5, 0.7, 1, 1.05, 1.2, 1.5, 2, 4)


class Sweep(NamedTuple):
    kind: str
    title: str
    sizes: Sequence[int]
    case: Callable[[int], tuple[Any, dict[str, Any]]]  # the model and the keywords at a size


def _encoder(width: int, heads: int) -> Any:
    return transformers.bert(transformers.Size(2, width, heads))


def _parsed(inputs: str, body: str) -> onnx.ModelProto:
    text = f'<ir_version: 10, opset_import: ["" : 20]> g ({inputs}) => (float[] y) {{ {body} }}'
    return onnx.parser.parse_model(text)


def _perceptron(width: int) -> onnx.ModelProto:
    inputs = f"float[batch,4096] x, float[4096,{width}] v, float[{width},4096] w"
    return _parsed(inputs, "h = MatMul(x, v)  r = Relu(h)  y = MatMul(r, w)")


def _layer(name: str, batch: int, width: int) -> tuple[Any, dict[str, Any]]:
    inputs, call = (text.format(n=width) for text in LAYERS[name])
    return _parsed(inputs, f"y = {call}"), {"batch": batch}


def _chain(start: str, batch: int, length: int) -> tuple[Any, dict[str, Any]]:
    inputs, call = CHAIN_STARTS[start]
    links = " ".join(f"t{i + 1} = Tanh(t{i})" for i in range(length))
    return _parsed(inputs, f"t0 = {call}  {links}  y = Identity(t{length})"), {"batch": batch}


def sweeps() -> Iterator[Sweep]:
    def of(name: str, batch: int) -> Iterator[Sweep]:
        given: dict[str, Any] = {"batch": batch}
        yield Sweep("sequence length", f"{name} x {batch}", LENGTHS, lambda n: (name, given | {"dims": {"seq": n}}))

    def widths(batch: int) -> Iterator[Sweep]:
        image, text = {"batch": batch}, {"batch": batch, "dims": {"seq": 128}}
        resnet, sizes = cnns.resnet, (*range(8, 70), *range(72, 137, 4))
        yield Sweep("width", f"ResNet x {batch}", sizes, lambda n: (resnet((1, 1, 1, 1), True, n), image))
        yield Sweep("width", f"head size x {batch}", range(8, 161, 2), lambda n: (_encoder(8 * n, 8), text))
        yield Sweep("width", f"heads x {batch}", range(64, 2049, 64), lambda n: (_encoder(n, n // 64), text))

    def batches(name: str) -> Sweep:
        return Sweep("batch", name, BATCHES, lambda n: (name, {"batch": n}))

    def pictures(batch: int, side: int) -> tuple[Any, dict[str, Any]]:
        return "zoo:resnet18", {"shapes": {"image": (batch, 3, side, side)}}

    def layers(width: int, batch: int) -> tuple[Any, dict[str, Any]]:
        return _perceptron(width), {"batch": batch}

    yield from (batches(f"zoo:{name}") for name in NETWORKS)
    yield Sweep("batch", "ResNet-18 of 32x32", BATCHES, lambda n: pictures(n, 32))
    yield from (Sweep("batch", f"MLP of {width}", BATCHES, partial(layers, width)) for width in (256, 4096))
    yield Sweep("image size", "ResNet-18", (*range(32, 320, 16), 225, 299), partial(pictures, 1))
    yield from (Sweep("width", f"MLP x {batch}", WIDTHS, partial(layers, batch=batch)) for batch in (1, 64))
    for batch in (1, 16):
        yield from (*of("zoo:bert_base", batch), *of("zoo:gpt2", batch), *widths(batch))
    for batch in (1, 32):
        yield from (Sweep("layer width", f"{x} x {batch}", CHANNELS, partial(_layer, x, batch)) for x in LAYERS)
        yield from (Sweep("chain length", f"{x} x {batch}", CHAINS, partial(_chain, x, batch)) for x in CHAIN_STARTS)


def falls(
    sweep: Sweep, devices: Sequence[str], dtypes: Sequence[str], **settings: Any
) -> Iterator[tuple[float, bool, str]]:
    """For each pair of sizes: the fall, whether alignment explains it, and where it is."""
    times: dict[tuple[str, str], dict[int, float]] = {}
    for size in sorted(set(sweep.sizes)):
        model, keywords = sweep.case(size)
        for row in cdmpp.rank(model, devices, dtype=dtypes, **keywords, **settings):
            if row.latency_ms:
                times.setdefault((row.device, next(x for x in dtypes if x in row.case)), {})[size] = row.latency_ms
    for (device, dtype), own in times.items():
        for small, large in combinations(own, 2):
            explained = sweep.kind in ALIGNED and gcd(large, 32) > gcd(small, 32)
            yield 1 - own[large] / own[small], explained, f"{sweep.title}, {device}, {dtype}, {small} to {large}"


def _with_peaks(device: Device, gain: float, only: str | None = None) -> Device:
    peaks = device.peak_tflops
    return replace(device, peak_tflops={x: peak * (gain if only in (None, x) else 1) for x, peak in peaks.items()})


BETTER: Mapping[str, Callable[[Device, float], Device]] = {
    "bandwidth": lambda device, gain: replace(device, bandwidth_gbs=device.bandwidth_gbs * gain),
    "every peak rate": _with_peaks,
    "the fp32 peak": lambda device, gain: _with_peaks(device, gain, "fp32"),
    "the fp16 peak": lambda device, gain: _with_peaks(device, gain, "fp16"),
    "SMs, with the peak rates": lambda device, gain: replace(
        _with_peaks(device, round(device.sm_count * gain + 0.5) / device.sm_count),
        sm_count=round(device.sm_count * gain + 0.5),
    ),
}


def rises(figure: str, name: str, networks: Sequence[str] = NETWORKS, **settings: Any) -> Iterator[tuple[float, str]]:
    specs = [replace(BETTER[figure](find_device(name), gain), name=str(gain), aliases=()) for gain in GAINS]
    # Turing's peaks say whether a card has tensor cores. A spec that loses them that way is no better one.
    specs = [spec for spec in specs if uses_tensor_cores(spec, "fp16") == uses_tensor_cores(find_device(name), "fp16")]
    times: dict[tuple[str, str], dict[float, float]] = {}
    for row in cdmpp.rank([f"zoo:{x}" for x in networks], specs, batch=(1, 32), dtype=DTYPES, **settings):
        if row.latency_ms:
            times.setdefault((row.model, row.case), {})[float(row.device)] = row.latency_ms
    for (model, case), own in times.items():
        for less, more in combinations(sorted(own), 2):
            yield own[more] / own[less] - 1, f"{model}, {name}, {case}, {less:g} to {more:g} times"


def main(devices: Sequence[str], dtypes: Sequence[str], **settings: Any) -> int:
    found: dict[tuple[str, bool], tuple[float, str]] = {}
    pairs = Counter[tuple[str, bool]]()
    for sweep in sweeps():
        for fall, explained, where in falls(sweep, devices, dtypes, **settings):
            key = sweep.kind, explained
            found[key] = max(found.get(key, (-inf, "")), (fall, where))
            pairs[key] += 1
    rows = (
        [kind, "yes" if explained else "no", where, f"{pairs[kind, explained]:,}", f"{max(fall, 0):.1%}"]
        for (kind, explained), (fall, where) in sorted(found.items())
    )
    print_table(["Sweep", "Better aligned", "Worst case", "Pairs", "Largest fall"], rows, labels=3)
    worst = {figure: max(rise for name in devices for rise in rises(figure, name, **settings)) for figure in BETTER}
    rows = ([figure, where, f"{max(rise, 0):.1%}"] for figure, (rise, where) in worst.items())
    print_table(["More of", "Worst case", "Largest rise"], rows, labels=2)
    steepest = max(fall for (_, explained), (fall, _) in found.items() if not explained)
    return verdict(
        {
            f"no fall over {MOST_FALL:.0%} that alignment does not explain": steepest <= MOST_FALL,
            f"no fall over {MOST_ALIGNED_FALL:.0%} at all": max(found.values())[0] <= MOST_ALIGNED_FALL,
            f"no rise over {MOST_RISE:.0%}": max(worst.values())[0] <= MOST_RISE,
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runtime")
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--device", default=",".join(DEVICES))
    parser.add_argument("--dtype", default=",".join(DTYPES))
    args = parser.parse_args()
    sys.exit(main(args.device.split(","), args.dtype.split(","), runtime=args.runtime, train=args.train))
