"""A network has one latency, whether it is written as TVM's front ends print it or as an exporter to ONNX does."""

import numpy as np
import pytest
from onnx import numpy_helper

import cdmpp
from helpers import model


class Text:
    """Relay in the making."""

    def __init__(self, *shape, dtype="float32"):
        self.params, self.lines = [], []
        self.input = self.param(*shape, dtype=dtype)

    def param(self, *shape, dtype="float32"):
        self.params.append(f"%v{len(self.params)}: Tensor[({', '.join(map(str, shape))}), {dtype}]")
        return f"%v{len(self.params) - 1}"

    def __call__(self, op, *args):
        self.lines.append(f"  %{len(self.lines)} = {op}({', '.join(args)});\n")
        return f"%{len(self.lines) - 1}"

    def returning(self, x):
        return f'#[version = "0.0.5"]\ndef @main({", ".join(self.params)}) {{\n{"".join(self.lines)}  {x}\n}}\n'


def relay_cnn(last):
    r = Text(8, 56, 56, 16) if last else Text(8, 16, 56, 56)
    layout, axis = 'layout="NHWC"' if last else 'layout="NCHW"', f"axis={3 if last else 1}"

    def conv(x, inputs, outputs, k, groups=1):
        shape = (
            ((k, k, inputs, 1) if groups > 1 else (k, k, inputs, outputs))
            if last
            else (outputs, inputs // groups, k, k)
        )
        kernel = f'kernel_layout="{("HWOI" if groups > 1 else "HWIO") if last else "OIHW"}"'
        x = r(
            "nn.conv2d",
            x,
            r.param(*shape),
            f"padding=[{k // 2}, {k // 2}]",
            f"groups={groups}",
            f"data_{layout}",
            kernel,
        )
        return r("nn.batch_norm", x, *(r.param(outputs) for _ in range(4)), axis) + ".0"

    x = r("nn.max_pool2d", r("nn.relu", conv(r.input, 16, 64, 3)), "pool_size=[2, 2]", "strides=[2, 2]", layout)
    y = r("clip", conv(x, 64, 64, 3, groups=64), "a_min=0f", "a_max=6f")
    y = r("nn.relu", r("add", conv(y, 64, 64, 1), x))
    x = r("concatenate", f"({y}, {r('nn.relu', conv(y, 64, 32, 3))})", axis)
    x = r("mean", x, "axis=[1, 2]") if last else r("nn.batch_flatten", r("nn.global_avg_pool2d", x))
    return r.returning(r("nn.softmax", r("nn.bias_add", r("nn.dense", x, r.param(100, 96)), r.param(100))))


def onnx_cnn():
    def conv(y, x, k, groups=1):
        return f"{y}c = Conv<pads={[k // 2] * 4}, group={groups}>({x}, {y}w)  {y} = BatchNormalization({y}c, {y}0, {y}1, {y}2, {y}3)"

    kernels = {"a": (64, 16, 3, 3), "b": (64, 1, 3, 3), "c": (64, 64, 1, 1), "d": (32, 64, 3, 3)}
    weights = {f"{n}w": shape for n, shape in kernels.items()} | {
        f"{n}{i}": shape[:1] for n, shape in kernels.items() for i in range(4)
    }
    text = f"""g (float[8,16,56,56] x) => (float[8,100] y) <float low = {{0}}, float high = {{6}}> {{
        {conv("a", "x", 3)}  ar = Relu(a)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(ar)
        {conv("b", "p", 3, 64)}  br = Clip(b, low, high)  {conv("c", "br", 1)}  s = Add(c, p)  sr = Relu(s)
        {conv("d", "sr", 3)}  dr = Relu(d)  j = Concat<axis=1>(sr, dr)  m = GlobalAveragePool(j)  f = Flatten(m)
        z = Gemm<transB=1>(f, zw, zb)  y = Softmax(z) }}"""
    return model(text, zw=(100, 96), zb=(100,), **weights)


def relay_transformer(old):
    """Until TVM 0.8, a linear layer was a batch_matmul with copies of its weight."""
    r = Text(2, 128, 256)

    def linear(x, inputs, outputs):
        w = r("transpose", r.param(outputs, inputs), "axes=[1, 0]")
        if old:
            w = r(
                "broadcast_to",
                r("reshape", w, f"newshape=[-1, {inputs}, {outputs}]"),
                f"shape=[2, {inputs}, {outputs}]",
            )
            y = r(
                "nn.batch_matmul", r("reshape", x, f"newshape=[-1, 128, {inputs}]"), r("transpose", w, "axes=[0, 2, 1]")
            )
        else:
            y = r(
                "nn.dense", r("reshape", x, f"newshape=[-1, {inputs}]"), r("transpose", w, "axes=[1, 0]"), "units=None"
            )
        return r("add", r("reshape", y, f"newshape=[2, 128, {outputs}]"), r.param(outputs))

    def product(a, b, rows, inner, columns):
        a, b = r("reshape", a, f"newshape=[-1, {rows}, {inner}]"), r("reshape", b, f"newshape=[-1, {inner}, {columns}]")
        y = r("nn.batch_matmul", a, r("transpose", b, "axes=[0, 2, 1]"), "transpose_b=True")
        return r("reshape", y, f"newshape=[2, 4, {rows}, {columns}]")

    q, k, v = (
        r("transpose", r("reshape", linear(r.input, 256, 256), "newshape=[2, 128, 4, 64]"), "axes=[0, 2, 1, 3]")
        for _ in "qkv"
    )
    scores = r("divide", product(q, r("transpose", k, "axes=[0, 1, 3, 2]"), 128, 64, 128), "8f")
    x = product(r("nn.dropout", r("nn.softmax", scores), "rate=0.1f") + ".0", v, 128, 128, 64)
    x = r("reshape", r("copy", r("transpose", x, "axes=[0, 2, 1, 3]")), "newshape=[2, 128, 256]")
    x = r("nn.layer_norm", r("add", r.input, linear(x, 256, 256)), r.param(256), r.param(256))
    u = linear(x, 256, 1024)
    gelu = r("multiply", u, r("add", "0.5f", r("multiply", r("erf", r("multiply", u, "0.707107f")), "0.5f")))
    return r.returning(r("add", x, linear(gelu, 1024, 256)))


def onnx_transformer():
    def linear(y, x, name):
        return f"{name}m = MatMul({x}, {name}w)  {y} = Add({name}m, {name}b)"

    heads = "".join(
        f"{linear(f'{n}1', 'x', n)}  {n}2 = Reshape({n}1, split)  {n} = Transpose<perm=[0,2,{p}]>({n}2)\n"
        for n, p in zip("qkv", ("1,3", "3,1", "1,3"), strict=True)
    )
    text = f"""g (float[2,128,256] x) => (float[2,128,256] y) <int64[4] split = {{2,128,4,64}}, int64[3] join = {{2,128,256}}, float c = {{0.125}}> {{
        {heads} s = MatMul(q, k)  t = Mul(s, c)  p = Softmax(t)  a = MatMul(p, v)  at = Transpose<perm=[0,2,1,3]>(a)  j = Reshape(at, join)
        {linear("o", "j", "o")}  r = Add(x, o)  n = LayerNormalization(r, gamma, beta)
        {linear("u", "n", "u")}  e = Gelu(u)  {linear("d", "e", "d")}  y = Add(n, d) }}"""
    shapes = dict.fromkeys("qkvo", (256, 256)) | {"u": (256, 1024), "d": (1024, 256)}
    weights = {f"{n}w": shape for n, shape in shapes.items()} | {f"{n}b": shape[1:] for n, shape in shapes.items()}
    return model(text, gamma=(256,), beta=(256,), **weights)


def relay_quantised(clipped):
    """From TFLite, with a ReLU as a clip of the int32 sums if `clipped`."""
    r = Text(8, 56, 56, 64, dtype="int8")

    def conv(x):
        layouts = 'data_layout="NHWC"', 'kernel_layout="HWIO"', 'out_dtype="int32"'
        x = r(
            "qnn.conv2d", x, r.param(3, 3, 64, 64, dtype="int8"), "0, 0, 0.5f, 0.5f", "padding=[1, 1, 1, 1]", *layouts
        )
        x = r("nn.bias_add", x, r.param(64, dtype="int32"), "axis=3")
        x = r("qnn.requantize", x, "0.25f, 0, 0.5f, 0", "axis=3", f'out_dtype="{"int32" if clipped else "int8"}"')
        return r("cast", r("clip", x, "a_min=-128f", "a_max=127f"), 'dtype="int8"') if clipped else x

    x = conv(r.input)
    return r.returning(conv(r("qnn.add", conv(x), x, *["0.5f, 0"] * 3)))


def onnx_quantised():
    def conv(y, x):
        return f"{y}d = DequantizeLinear({y}w, s, z)  {y}c = Conv<pads=[1,1,1,1]>({x}, {y}d, {y}b)  {y} = QuantizeLinear({y}c, s, z)"

    text = f"""g (int8[8,56,56,64] image) => (int8[8,56,56,64] out) <float s = {{0.5}}, int8 z = {{0}}> {{
        x = Transpose<perm=[0,3,1,2]>(image)  xf = DequantizeLinear(x, s, z)  {conv("a", "xf")}  af = DequantizeLinear(a, s, z)  {conv("b", "af")}
        bf = DequantizeLinear(b, s, z)  r = Add(bf, af)  q = QuantizeLinear(r, s, z)  qf = DequantizeLinear(q, s, z)  {conv("y", "qf")}
        out = Transpose<perm=[0,2,3,1]>(y) }}"""
    proto = model(text, ab=(64,), bb=(64,), yb=(64,))
    proto.graph.initializer.extend(numpy_helper.from_array(np.ones((64, 64, 3, 3), "int8"), f"{n}w") for n in "aby")
    return proto


@pytest.mark.parametrize("batch", [None, 16])
@pytest.mark.parametrize("variant", [False, True])
@pytest.mark.parametrize(
    ("relay", "twin"), [(relay_cnn, onnx_cnn), (relay_transformer, onnx_transformer), (relay_quantised, onnx_quantised)]
)
def test_twins_agree(relay, twin, variant, batch, tmp_path):
    (tmp_path / "model.relay").write_text(relay(variant))
    found, expected = (cdmpp.estimate(source, "a100", batch=batch) for source in (tmp_path / "model.relay", twin()))
    assert (found.macs, found.fallback_share) == (expected.macs, 0)
    assert found.latency_ms == pytest.approx(expected.latency_ms, rel=0.02)
