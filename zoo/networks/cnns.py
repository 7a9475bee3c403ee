"""ResNet (He et al., with the stride on the 3x3 convolution) and MobileNetV2 (Sandler et al.)."""

from collections.abc import Sequence

import onnx

from cdmpp.zoo.networks.builder import Builder

# Expansion, channels, repeats, stride.
_MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def resnet(blocks: Sequence[int], bottleneck: bool, width: int = 64, size: int = 224) -> onnx.ModelProto:
    b = Builder()
    x = b.op("stem.relu", "Relu", _conv(b, "stem", b.input("image", ["batch", 3, size, size]), 3, width, 7, 2))
    x = b.op("stem.pool", "MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = width
    for stage, count in enumerate(blocks):
        inner = width << stage
        out = 4 * inner if bottleneck else inner
        for block in range(count):
            name, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
            layers = (
                [(inner, 1, 1), (inner, 3, stride), (out, 1, 1)] if bottleneck else [(inner, 3, stride), (out, 3, 1)]
            )
            y, previous = x, channels
            for i, (filters, kernel, step) in enumerate(layers, 1):
                y, previous = _conv(b, f"{name}.conv{i}", y, previous, filters, kernel, step), filters
                y = b.op(f"{name}.relu{i}", "Relu", y) if i < len(layers) else y
            if stride > 1 or channels != out:
                x = _conv(b, f"{name}.downsample", x, channels, out, 1, stride)
            x, channels = b.op(f"{name}.relu", "Relu", b.op(f"{name}.add", "Add", x, y)), out
    return b.model("resnet", _classify(b, x, channels))


def mobilenet_v2() -> onnx.ModelProto:
    b = Builder()
    bounds = b.constant("zero", 0.0), b.constant("six", 6.0)

    def unit(name: str, x: str, channels: int, filters: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> str:
        return b.op(f"{name}.relu6", "Clip", _conv(b, name, x, channels, filters, kernel, stride, groups), *bounds)

    x, channels = unit("stem", b.input("image", ["batch", 3, 224, 224]), 3, 32, 3, 2), 32
    for stage, (expansion, out, repeats, stride) in enumerate(_MOBILENET_STAGES, 1):
        for block in range(repeats):
            name, inner = f"stage{stage}.{block}", channels * expansion
            y = unit(f"{name}.expand", x, channels, inner) if expansion > 1 else x
            y = unit(f"{name}.depthwise", y, inner, inner, 3, 1 if block else stride, inner)
            y = _conv(b, f"{name}.project", y, inner, out, 1, 1)
            x, channels = b.op(f"{name}.add", "Add", x, y) if block else y, out
    return b.model("mobilenet_v2", _classify(b, unit("head", x, channels, 1280), 1280))


def _conv(b: Builder, name: str, x: str, channels: int, filters: int, kernel: int, stride: int, groups: int = 1) -> str:
    weight = b.weight(f"{name}.weight", filters, channels // groups, kernel, kernel)
    y = b.op(name, "Conv", x, weight, strides=[stride] * 2, pads=[kernel // 2] * 4, group=groups)
    statistics = (b.weight(f"{name}.bn.{part}", filters) for part in ("weight", "bias", "mean", "variance"))
    return b.op(f"{name}.bn", "BatchNormalization", y, *statistics)


def _classify(b: Builder, x: str, channels: int) -> str:
    return b.linear("classifier", b.op("flatten", "Flatten", b.op("pool", "GlobalAveragePool", x)), channels, 1000)
