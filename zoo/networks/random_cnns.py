"""Convolutional networks of random blocks and sizes. They have the kernels of real ones, and are none of them."""

from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

import onnx

from cdmpp.zoo.networks.builder import Builder


class _Map(NamedTuple):
    name: str
    channels: int
    size: int


def random_cnn(seed: int, blocks: int = 1) -> onnx.ModelProto:
    """`blocks` is how many each stage has after its first."""
    return _Cnn(seed).model(blocks)


class _Cnn:
    def __init__(self, seed: int) -> None:
        self.b, self.random, self.count = Builder(), Random(f"cnn {seed}"), 0
        self.pick = self.random.choice
        self.step = self.pick([32, 16, 16, 16, 8, 8, 8, 4, 2])  # of the channel counts
        self.activation = self.pick(
            ["Relu"] * 6 + ["Clip", "Clip", "Silu", "Silu", "HardSwish", "HardSwish", "LeakyRelu", "Gelu"]
        )

    def model(self, blocks: int) -> onnx.ModelProto:
        size, width = self.pick([64, 96, 128, 160, 192, *[224] * 6, 240, 256, 288, 299, 320, 384, 512]), self._width()
        x = _Map(self.b.input("image", ["batch", 3, size, size]), 3, size)
        kernel, stride = self.pick([(3, 2), (3, 2), (3, 2), (7, 2), (7, 2), (5, 2), (3, 1), (4, 4), (11, 4)])
        x = self.act(self.conv(x, width, kernel, stride))
        kinds = [self.plain, self.basic, self.bottleneck, self.inverted, self.dense, self.branches, self.shuffle]
        usual = self.random.choices([*kinds, self.separable, self.modern], [2, 2, 4, 5, 2, 2, 1, 2, 1], k=2)
        while x.size > self.pick([6, 10, 12]):
            width = min(width * self.random.uniform(1.4, 2.4), 1024)
            x = self.pick(usual)(self.pool(x) if (pooled := self.random.random() < 0.3) else x, width, 2 - pooled)
            for _ in range(blocks):
                x = self.pick([*usual * 4, self.decoder])(x, width, 1)
        return self.b.model("cnn", self.head(x))

    def _width(self) -> float:
        return 2 ** self.random.uniform(3.3, 6.3)

    def name(self) -> str:
        self.count += 1
        return f"n{self.count}"

    def rounded(self, channels: float, step: int = 0) -> int:
        step = step or self.step
        return max(1, round(channels / step)) * step

    def op(self, op_type: str, x: _Map, *others: str, **attrs: Any) -> _Map:
        return x._replace(name=self.b.op(self.name(), op_type, x.name, *others, **attrs))

    def weights(self, count: int, *shape: int) -> list[str]:
        return [self.b.weight(self.name(), *shape) for _ in range(count)]

    def constant(self, value: float | Sequence[int]) -> str:
        return self.b.constant(self.name(), value)

    def conv(self, x: _Map, width: float, kernel: int | tuple[int, int] = 1, stride: int = 1, **attrs: Any) -> _Map:
        groups, dilation = attrs.setdefault("group", 1), attrs.get("dilations", [1])[0]
        filters = int(width) if groups > 1 or isinstance(width, int) else self.rounded(width)
        window = kernel if isinstance(kernel, tuple) else (kernel, kernel)
        pads = [(side - 1) // 2 * dilation for side in window]
        operands = *self.weights(1, filters, x.channels // groups, *window), *self.weights(1, filters)
        y = self.op("Conv", x, *operands, strides=[stride] * 2, pads=pads * 2, **attrs)
        return _Map(y.name, filters, (x.size + 2 * pads[0] - (window[0] - 1) * dilation - 1) // stride + 1)

    def depthwise(self, x: _Map, kernel: int, stride: int = 1) -> _Map:
        return self.conv(x, x.channels, kernel, stride, group=x.channels)

    def act(self, x: _Map) -> _Map:
        if self.activation == "Silu":
            return self.op("Mul", x, self.op("Sigmoid", x).name)
        bounds = [self.constant(0.0), self.constant(6.0)] if self.activation == "Clip" else []
        return self.op(self.activation, x, *bounds)

    def norm(self, x: _Map) -> _Map:
        return self.op("BatchNormalization", x, *self.weights(4, x.channels))

    def pool(self, x: _Map, stride: int = 2) -> _Map:
        kernel = self.pick([2, 3]) if stride > 1 else self.pick([3, 3, 5])
        pad = (kernel - 1) // 2
        attrs = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        y = self.op(self.pick(["MaxPool", "AveragePool"]), x, **attrs)
        return y._replace(size=(x.size + 2 * pad - kernel) // stride + 1)

    def concat(self, first: _Map, *others: _Map) -> _Map:
        y = self.op("Concat", first, *(other.name for other in others), axis=1)
        return y._replace(channels=first.channels + sum(other.channels for other in others))

    def mean(self, x: _Map) -> _Map:
        spelt = self.random.random() < 0.25
        y = self.op("ReduceMean", x, self.constant([2, 3])) if spelt else self.op("GlobalAveragePool", x)
        return y._replace(size=1)

    def excite(self, x: _Map) -> _Map:
        y = self.act(self.conv(self.mean(x), self.rounded(x.channels / self.pick([4, 16, 24]), self.pick([1, 8]))))
        return self.op("Mul", x, self.op(self.pick(["Sigmoid", "HardSigmoid"]), self.conv(y, x.channels)).name)

    def residual(self, x: _Map, y: _Map, stride: int) -> _Map:
        shortcut = x if x[1:] == y[1:] else self.conv(x, y.channels, 1, stride)
        return self.act(self.op("Add", y, shortcut.name))

    def plain(self, x: _Map, width: float, stride: int) -> _Map:
        return self.act(self.conv(x, width, self.pick([3, 3, 3, 5]), stride))

    def basic(self, x: _Map, width: float, stride: int) -> _Map:
        return self.residual(x, self.conv(self.act(self.conv(x, width, 3, stride)), width, 3), stride)

    def bottleneck(self, x: _Map, width: float, stride: int) -> _Map:
        groups = self.pick([1, 1, 1, 1, 2, 8, 32, 32])
        inner = groups * 2 ** max(2, round(width / groups).bit_length() - 1) if groups > 1 else self.rounded(width / 2)
        y = self.act(self.conv(self.act(self.conv(x, inner)), inner, 3, stride, group=groups))
        y = self.conv(y, width * 2)
        return self.residual(x, self.excite(y) if self.random.random() < 0.15 else y, stride)

    def inverted(self, x: _Map, width: float, stride: int) -> _Map:
        y = self.act(self.conv(x, min(x.channels * self.pick([2.0, 3.0, 4.0, 6.0]), width * 3)))
        y = self.act(self.depthwise(y, self.pick([3, 3, 5, 5, 7]), stride))
        y = self.conv(self.excite(y) if self.random.random() < 0.4 else y, width / 2)
        return self.op("Add", y, x.name) if x[1:] == y[1:] else y

    def separable(self, x: _Map, width: float, stride: int) -> _Map:
        return self.act(self.conv(self.act(self.depthwise(x, self.pick([3, 3, 5]), stride)), width))

    def dense(self, x: _Map, width: float, stride: int) -> _Map:
        x = self.pool(self.conv(self.act(self.norm(x)), width)) if stride > 1 else x
        growth = self.pick([12, 24, 32, 32, 48])
        return self.concat(x, self.conv(self.act(self.conv(self.act(self.norm(x)), 4 * growth)), growth, 3))

    def branches(self, x: _Map, width: float, stride: int) -> _Map:
        x, side = self.pool(x) if stride > 1 else x, self.pick([3, 5, 7])
        narrow = self.act(self.conv(x, width / 3))
        crossed = self.conv(self.act(self.conv(narrow, width / 3, (1, side))), width / 2, (side, 1))
        square, pooled = self.conv(narrow, width / 2, self.pick([3, 5])), self.conv(self.pool(x, 1), width / 4)
        return self.concat(*map(self.act, (square, crossed, pooled)))

    def shuffle(self, x: _Map, width: float, stride: int) -> _Map:
        x = self.separable(x, width, stride) if stride > 1 or x.channels % 2 else x
        half = x.channels // 2
        left, right = (
            self.op("Slice", x, *(self.constant([n]) for n in (start, start + half, 1)))._replace(channels=half)
            for start in (0, half)
        )
        y = self.concat(left, self.act(self.conv(self.depthwise(self.act(self.conv(right, half)), 3), half)))
        y = self.op("Transpose", self.op("Reshape", y, self.constant([0, 2, half, x.size, -1])), perm=[0, 2, 1, 3, 4])
        return self.op("Reshape", y, self.constant([0, 2 * half, x.size, -1]))

    def modern(self, x: _Map, width: float, stride: int) -> _Map:
        x = self.conv(x, width / 2, 2, 2) if stride > 1 else x
        y, b = self.op("Transpose", self.depthwise(x, 7), perm=[0, 2, 3, 1]).name, self.b
        y = b.linear(self.name(), b.layer_norm(self.name(), y, x.channels), x.channels, 4 * x.channels)
        y = b.linear(self.name(), b.op(self.name(), "Gelu", y), 4 * x.channels, x.channels)
        y = b.op(self.name(), "Mul", y, *self.weights(1, x.channels))
        return self.op("Add", x, b.op(self.name(), "Transpose", y, perm=[0, 3, 1, 2]))

    def decoder(self, x: _Map, width: float, stride: int) -> _Map:
        """Down, and up again, as segmentation and detection do."""
        y = self.conv(x, x.channels, 3, 2, dilations=[self.pick([1, 1, 2, 4])] * 2)
        y = self.op("InstanceNormalization", y, *self.weights(2, y.channels)) if self.random.random() < 0.25 else y
        if self.random.random() < 0.3:
            weight = self.weights(1, y.channels, y.channels, side := self.pick([2, 4]), side)
            y = self.op("ConvTranspose", y, *weight, strides=[2, 2], pads=[side // 2 - 1] * 4)
        else:
            mode = self.pick([{"mode": "linear"}, *[{"mode": "nearest", "nearest_mode": "floor"}] * 2])
            mode |= {"coordinate_transformation_mode": "asymmetric"} if mode["mode"] == "nearest" else {}
            scales = self.b.op(self.name(), "Constant", value_floats=[1.0, 1.0, 2.0, 2.0])
            y = self.op("Resize", y, "", scales, **mode)
        if x.size % 2:
            x = self.op("Pad", x, self.constant([0] * 6 + [1, 1]), mode=self.pick(["constant", "reflect"]))
        return self.act(self.op("Add", x._replace(size=2 * y.size), y.name))

    def head(self, x: _Map) -> str:
        x = self.act(self.conv(x, 2 ** self.random.uniform(9, 11))) if self.random.random() < 0.4 else x
        x = x if x.channels * x.size**2 < 10_000 else self.mean(x)
        y, width = self.op("Flatten", x).name, x.channels * x.size**2
        for outputs in [self.pick([512, 1024, 2048, 4096])] * self.pick([0, 0, 1, 2]) + [self.pick([10, 100, 1000])]:
            weights = *self.weights(1, outputs, width), *self.weights(1, outputs)
            y, width = self.b.op(self.name(), "Relu", self.b.op(self.name(), "Gemm", y, *weights, transB=1)), outputs
        return y
