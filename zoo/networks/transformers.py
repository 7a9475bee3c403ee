"""BERT (Devlin et al.), ViT (Dosovitskiy et al.) and GPT-2 (Radford et al.). The defaults are their base sizes."""

from dataclasses import dataclass

import onnx
from onnx import TensorProto

from cdmpp.zoo.networks.builder import Builder

_MASKED = -1e4


@dataclass(frozen=True)
class Size:
    layers: int = 12
    width: int = 768
    heads: int = 12


_BASE = Size()


def bert(size: Size = _BASE) -> onnx.ModelProto:
    """The encoder, without a pooler or a task's head."""
    b = Builder()
    x, _ = _embed(b, 30522, 512, size.width)
    x = b.op("embeddings.segment", "Add", x, b.weight("embeddings.segment.weight", size.width))
    x = b.layer_norm("embeddings.norm", x, size.width)
    keep = b.op(
        "mask.cast", "Cast", b.input("attention_mask", ["batch", "seq"], TensorProto.INT64), to=TensorProto.BOOL
    )
    keep = b.reshape("mask.reshape", keep, [0, 1, 1, -1])
    mask = b.op("mask", "Where", keep, b.constant("mask.kept", 0.0), b.constant("mask.masked", _MASKED))
    for layer in range(size.layers):
        name = f"layer{layer}"
        x = b.op(f"{name}.add1", "Add", x, _attention(b, f"{name}.attention", x, size, mask))
        x = b.layer_norm(f"{name}.norm1", x, size.width)
        x = b.op(f"{name}.add2", "Add", x, _feed_forward(b, f"{name}.mlp", x, size, "none"))
        x = b.layer_norm(f"{name}.norm2", x, size.width)
    return b.model("bert", x)


def gpt2(size: Size = _BASE) -> onnx.ModelProto:
    """One pass over a prompt, up to the last hidden state: no vocabulary projection and no KV cache."""
    b = Builder()
    x, length = _embed(b, 50257, 1024, size.width)
    square = b.op("mask.shape", "Concat", length, length, axis=0)
    full = b.op("mask.full", "Expand", b.constant("mask.masked", _MASKED), square)
    mask = b.op("mask", "Trilu", full, b.op("mask.k", "Squeeze", b.constant("mask.diagonal", [1])))
    return b.model("gpt2", _pre_norm_layers(b, x, size, mask, "tanh"))


def vit(size: Size = _BASE, image: int = 224, patch: int = 16) -> onnx.ModelProto:
    b, width = Builder(), size.width
    pixels = b.input("image", ["batch", 3, image, image])
    weights = b.weight("patches.weight", width, 3, patch, patch), b.weight("patches.bias", width)
    x = b.reshape("patches.flatten", b.op("patches", "Conv", pixels, *weights, strides=[patch] * 2), [0, width, -1])
    x = b.op("patches.transpose", "Transpose", x, perm=[0, 2, 1])
    batch = b.op("class.batch", "Shape", pixels, end=1)
    shape = b.op("class.shape", "Concat", batch, b.constant("class.rest", [1, width]), axis=0)
    x = b.op("tokens", "Concat", b.op("class", "Expand", b.weight("class.weight", 1, 1, width), shape), x, axis=1)
    x = b.op("positions", "Add", x, b.weight("positions.weight", 1, (image // patch) ** 2 + 1, width))
    x = b.op("first", "Gather", _pre_norm_layers(b, x, size, None, "none"), b.constant("first.index", [0]), axis=1)
    return b.model("vit", b.linear("classifier", b.op("flatten", "Flatten", x), width, 1000))


def _embed(b: Builder, vocabulary: int, positions: int, width: int) -> tuple[str, str]:
    """The embedded tokens, and their count."""
    ids = b.input("input_ids", ["batch", "seq"], TensorProto.INT64)
    words = b.op("embeddings.words", "Gather", b.weight("embeddings.words.weight", vocabulary, width), ids)
    length, table = b.op("length", "Shape", ids, start=1), b.weight("embeddings.positions.weight", positions, width)
    places = b.op("embeddings.positions", "Slice", table, b.constant("embeddings.start", [0]), length)
    return b.op("embeddings.add", "Add", words, places), length


def _pre_norm_layers(b: Builder, x: str, size: Size, mask: str | None, gelu: str) -> str:
    for layer in range(size.layers):
        name = f"layer{layer}"
        y = _attention(b, f"{name}.attention", b.layer_norm(f"{name}.norm1", x, size.width), size, mask)
        x = b.op(f"{name}.add1", "Add", x, y)
        y = _feed_forward(b, f"{name}.mlp", b.layer_norm(f"{name}.norm2", x, size.width), size, gelu)
        x = b.op(f"{name}.add2", "Add", x, y)
    return b.layer_norm("norm", x, size.width)


def _attention(b: Builder, name: str, x: str, size: Size, mask: str | None) -> str:
    def heads(part: str, perm: list[int]) -> str:
        y = b.linear(f"{name}.{part}", x, size.width, size.width)
        y = b.reshape(f"{name}.{part}.split", y, [0, 0, size.heads, -1])
        return b.op(f"{name}.{part}.heads", "Transpose", y, perm=perm)

    query, key, value = heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]), heads("value", [0, 2, 1, 3])
    scale = b.constant(f"{name}.scale.value", (size.width / size.heads) ** -0.5)
    y = b.op(f"{name}.scale", "Mul", b.op(f"{name}.scores", "MatMul", query, key), scale)
    y = b.op(f"{name}.softmax", "Softmax", b.op(f"{name}.mask", "Add", y, mask) if mask else y)
    y = b.op(f"{name}.tokens", "Transpose", b.op(f"{name}.mix", "MatMul", y, value), perm=[0, 2, 1, 3])
    return b.linear(f"{name}.out", b.reshape(f"{name}.merge", y, [0, 0, -1]), size.width, size.width)


def _feed_forward(b: Builder, name: str, x: str, size: Size, gelu: str) -> str:
    y = b.op(f"{name}.gelu", "Gelu", b.linear(f"{name}.up", x, size.width, 4 * size.width), approximate=gelu)
    return b.linear(f"{name}.down", y, 4 * size.width, size.width)
