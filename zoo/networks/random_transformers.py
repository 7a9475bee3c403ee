"""Transformers of random sizes, with each part spelt in one of the ways that exporters have."""

from collections.abc import Sequence
from math import isqrt
from random import Random
from typing import Any

import onnx
from onnx import TensorProto

from cdmpp.zoo.networks.builder import Builder

_UNARY = "Abs Cos Elu Erf Exp Floor HardSwish LeakyRelu Log Mish Neg Reciprocal Relu Sigmoid Sin Softplus Sqrt Tanh"


def random_transformer(seed: int, layers: int = 1) -> onnx.ModelProto:
    return _Transformer(seed).model(layers)


class _Transformer:
    def __init__(self, seed: int) -> None:
        self.b, self.random, self.count = Builder(), Random(f"transformer {seed}"), 0
        self.pick = self.random.choice
        self.head = self.pick([32, 32, 48, 64, 64, 64, 64, 80, 128])
        self.heads = max(1, round(2 ** self.random.uniform(6.5, 10.6) / self.head))
        self.width, self.tokens, self.window = self.heads * self.head, 0, 0

    def model(self, layers: int) -> onnx.ModelProto:
        x, first = self.text() if self.random.random() < 0.55 else self.patches(), self.random.random() < 0.5
        for _ in range(layers):
            for part in (self.windows if self.window else self.attention, self.feed_forward):
                x = self.op("Add", x, part(self.norm(x))) if first else self.norm(self.op("Add", x, part(x)))
        return self.b.model("transformer", self.tail(x))

    def name(self) -> str:
        self.count += 1
        return f"n{self.count}"

    def op(self, op_type: str, *inputs: str | float | Sequence[int], **attrs: Any) -> str:
        names = [x if isinstance(x, str) else self.b.constant(self.name(), x) for x in inputs]
        return self.b.op(self.name(), op_type, *names, **attrs)

    def weight(self, *shape: int) -> str:
        return self.b.weight(self.name(), *shape)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        return self.b.linear(self.name(), x, inputs, outputs, bias=self.random.random() < 0.85)

    def text(self) -> str:
        self.tokens = self.pick([1, 4, 16, 32, 64, 77, 128, 128, 256, 384, 512, self.random.randint(8, 400)])
        ids = self.b.input("ids", ["batch", self.tokens], TensorProto.INT64)
        words = self.op("Gather", self.weight(self.random.randint(500, 8000), self.width), ids)
        return self.op("Add", words, self.weight(1, self.tokens, self.width))

    def patches(self) -> str:
        self.window = self.pick([4, 7, 7, 8, 12]) if self.width <= 512 and self.random.random() < 0.6 else 0
        side = self.window * self.pick([1, 2, 2, 4, 6]) or self.random.randint(6, 24)
        patch = 4 if self.window else self.pick([8, 14, 16, 16, 32])
        image = self.b.input("image", ["batch", 3, side * patch, side * patch])
        x = self.op("Conv", image, self.weight(self.width, 3, patch, patch), strides=[patch] * 2)
        x = self.op("Transpose", self.op("Reshape", x, [0, self.width, -1]), perm=[0, 2, 1])
        self.tokens = side**2 if self.window else side**2 + 1  # with a class token
        return x if self.window else self.op("Concat", self.op("Slice", x, [0], [1], [1]), x, axis=1)

    def norm(self, x: str) -> str:
        if self.random.random() < 0.8:
            return self.b.layer_norm(self.name(), x, self.width)
        root = self.op("Sqrt", self.op("Add", self.op("ReduceMean", self.op("Pow", x, 2.0), [-1]), 1e-5))
        return self.op("Mul", self.op("Div", x, root), self.weight(self.width))

    def windows(self, x: str) -> str:
        side, window, width = isqrt(self.tokens), self.window, self.width
        x = self.op("Reshape", x, [-1, side, side, width])
        for axis in (1, 2):
            parts = self.op("Slice", x, [2], [side], [axis]), self.op("Slice", x, [0], [2], [axis])
            x = self.op("Concat", *parts, axis=axis)
        x = self.op("Reshape", x, [-1, side // window, window, side // window, window, width])
        x = self.op("Reshape", self.op("Transpose", x, perm=[0, 1, 3, 2, 4, 5]), [-1, window**2, width])
        x = self.op("Reshape", self.attention(x), [-1, side // window, side // window, window, window, width])
        return self.op("Reshape", self.op("Transpose", x, perm=[0, 1, 3, 2, 4, 5]), [-1, side**2, width])

    def attention(self, x: str) -> str:
        query, key, value = self.split_heads(x)
        tokens = self.window**2 or self.tokens
        scores = self.op("Mul", self.op("MatMul", query, key), self.head**-0.5)
        if (mask := self.pick([None, (1, 1, 1), (1, 1, tokens), (1, self.heads, tokens), "Where"])) == "Where":
            scores = self.op("Where", self.op("Greater", self.weight(tokens, tokens), 0.0), scores, -1e4)
        elif isinstance(mask, tuple):
            scores = self.op("Add", scores, self.weight(*mask, tokens))
        mixed = self.op("Transpose", self.op("MatMul", self.op("Softmax", scores), value), perm=[0, 2, 1, 3])
        return self.linear(self.op("Reshape", mixed, [0, 0, -1]), self.width, self.width)

    def split_heads(self, x: str) -> tuple[str, str, str]:
        width, style = self.width, self.pick(["apart", "apart", "rotary", "sliced", "stacked"])
        if style == "stacked":
            stack = self.op("Reshape", self.linear(x, width, 3 * width), [0, 0, 3, self.heads, -1])
            stack = self.op("Transpose", stack, perm=[2, 0, 3, 1, 4])
            query, key, value = (self.op("Squeeze", self.op("Gather", stack, [i]), [0]) for i in range(3))
            return query, self.op("Transpose", key, perm=[0, 1, 3, 2]), value
        if style == "sliced":
            joint = self.linear(x, width, 3 * width)
            parts = [self.op("Slice", joint, [i * width], [(i + 1) * width], [2]) for i in range(3)]
        else:
            parts = [self.linear(x, width, width) for _ in range(3)]
        parts = [self.op("Reshape", part, [0, 0, self.heads, -1]) for part in parts]
        parts[:2] = map(self.rotated, parts[:2]) if style == "rotary" else parts[:2]
        orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
        query, key, value = (self.op("Transpose", part, perm=perm) for part, perm in zip(parts, orders, strict=True))
        return query, key, value

    def rotated(self, x: str) -> str:
        half, tokens = self.head // 2, self.window**2 or self.tokens
        low, high = (self.op("Slice", x, [start], [start + half], [3]) for start in (0, half))
        turned = self.op("Concat", self.op("Neg", high), low, axis=3)
        return self.op("Add", *(self.op("Mul", part, self.weight(1, tokens, 1, self.head)) for part in (x, turned)))

    def feed_forward(self, x: str) -> str:
        inner = self.width * self.pick([2, 3, 4, 4, 4])
        y, style = self.linear(x, self.width, inner), self.pick(["erf", "erf", "tanh", "none", "gated", "other"])
        if style == "erf":
            y = self.op("Mul", self.op("Mul", y, self.op("Add", self.op("Erf", self.op("Div", y, 2**0.5)), 1.0)), 0.5)
        elif style == "gated":
            y = self.op("Mul", self.op("Mul", y, self.op("Sigmoid", y)), self.linear(x, self.width, inner))
        elif style == "other":
            op_type = self.pick(_UNARY.split())
            y = self.op(op_type, self.op("Add", self.op("Abs", y), 1.0) if op_type in ("Log", "Sqrt") else y)
        else:
            y = self.op("Gelu", y, approximate=style)
        return self.linear(y, inner, self.width)

    def tail(self, x: str) -> str:
        match self.pick(["first", "mean", "words", "other"]):
            case "first":
                x = self.op("Gather", x, [0], axis=1)
            case "mean":
                x = self.op(self.pick(["ReduceMean", "ReduceMean", "ReduceMax", "ReduceSum"]), x, [1])
            case "words":
                words = self.linear(x, self.width, self.random.randint(1000, 8000))
                return self.op(self.pick(["LogSoftmax", "Softmax"]), words)
            case _:
                x = self.op("Cast", self.op(self.pick(["Greater", "Less"]), x, 0.0), to=TensorProto.FLOAT)
                x = self.op("Expand", self.op("Unsqueeze", x, [1]), [1, self.pick([2, 4]), 1, 1])
                return self.op(self.pick(["Sub", "Div", "Max"]), self.op("Pow", x, self.pick([2.0, 3.0])), 1.5)
        return self.op("Tanh", self.linear(x, self.width, self.pick([2, self.width, 1000])))
