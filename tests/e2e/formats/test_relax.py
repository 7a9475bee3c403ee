"""Relax modules, live and as JSON."""

import copy
import json
import random
import tracemalloc

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op
from tvm.relax.frontend import nn

import cdmpp
from cdmpp.e2e.formats.tvm.relax import read_relax_json, read_relax_module
from cdmpp.e2e.formats.tvm.relax_objects import is_link
from helpers import graph_of, model

from .test_relay_twins import onnx_transformer

F, I = "float32", "int64"  # noqa: E741


def tensor(*shape, dtype=F):
    return relax.TensorType(shape, dtype)


def module(build, *types, name="main", attrs=None):
    """`build` takes the builder and the parameters. A type may be given as a shape."""
    builder = relax.BlockBuilder()
    params = [relax.Var(f"x{i}", tensor(*t) if isinstance(t, tuple) else t) for i, t in enumerate(types)]
    with builder.function(name, params, attrs=attrs):
        builder.emit_func_output(build(builder, *params))
    return builder.get()


def as_json(mod):
    return json.loads(tvm.ir.save_json(mod))


def outputs(mod, **sizes):
    """The shapes and dtypes, and the graph. Both sources have to give the same model."""
    proto = read_relax_module(mod)
    assert proto == read_relax_json(as_json(mod), "model.json")
    graph = graph_of(proto, **sizes)
    return [(graph.tensors[name].shape, graph.tensors[name].dtype) for name in graph.outputs], graph


def size(name):
    return tvm.tirx.Var(name, I)


X, IMAGE, LAST, INDEX = (2, 6, 8), (1, 4, 9, 9), (1, 9, 9, 4), tensor(2, 6, 8, dtype=I)
UNARY = "abs acos asinh ceil cos erf exp flatten floor isfinite isinf isnan log negative ones_like round rsqrt sigmoid sign sqrt square tanh tril triu trunc zeros_like argmax argmin max mean min prod std sum variance cumsum cumprod sort argsort permute_dims shape_of size"
BINARY = "add divide equal floor_divide floor_mod greater_equal less log_add_exp maximum mod multiply not_equal power subtract"
CASES = {
    **{name: (getattr(op, name), X) for name in UNARY.split()},
    **{name: (getattr(op, name), X, (8,)) for name in BINARY.split()},
    **{name: (getattr(op, name), INDEX, INDEX) for name in ("bitwise_and", "left_shift", "right_shift")},
    **{name: (getattr(op.nn, name), X) for name in ["batch_flatten", "dropout", "gelu", "gelu_tanh", "leakyrelu", "log_softmax", "relu", "selu", "silu", "softmax", "softplus"]},
    "conv1d": (lambda x, w: op.nn.conv1d(x, w, 2, 1, groups=2), X, (4, 3, 3)),
    "conv2d": (lambda x, w: op.nn.conv2d(x, w, padding=(0, 1, 2, 3), dilation=2), IMAGE, (5, 4, 3, 3)),
    "conv2d NHWC": (lambda x, w: op.nn.conv2d(x, w, data_layout="NHWC", kernel_layout="OHWI", out_layout="NCHW", out_dtype="float16"), LAST, (5, 3, 3, 4)),
    "conv3d": (op.nn.conv3d, (1, 2, 5, 5, 5), (3, 2, 2, 2, 2)),
    "conv2d_transpose": (lambda x, w: op.nn.conv2d_transpose(x, w, 2, 1, 1, groups=2), IMAGE, (4, 3, 3, 3)),
    "max_pool2d": (lambda x: op.nn.max_pool2d(x, 2, 2, ceil_mode=True, layout="NHWC"), LAST),
    "avg_pool1d": (lambda x: op.nn.avg_pool1d(x, 3, 2, 1), X),
    "adaptive": (lambda x: op.nn.adaptive_avg_pool2d(x, (4, 2)), IMAGE),
    "batch_norm": (lambda x, *w: op.nn.batch_norm(x, *w, axis=3)[0], LAST, *[(4,)] * 4),
    "layer_norm": (lambda x, *w: op.nn.layer_norm(x, *w, axes=[-2, -1]), X, (6, 8), (6, 8)),
    "rms_norm": (lambda x, w: op.nn.rms_norm(x, w, axes=1), X, (6,)),
    "group_norm": (lambda x, *w: op.nn.group_norm(x, *w, 2, 1, [2, 3]), IMAGE, (4,), (4,)),
    "instance_norm": (lambda x, *w: op.nn.instance_norm(x, *w, 1, [2, 3]), IMAGE, (4,), (4,)),
    "attention": (lambda *x: op.nn.attention(*x, causal_mask="BottomRight"), (1, 5, 4, 8), (1, 7, 2, 8), (1, 7, 2, 16)),
    "attention_bias": (op.nn.attention_bias, *[(1, 5, 4, 8)] * 3, (1, 4, 5, 5)),
    "pad": (lambda x: op.nn.pad(x, [0, 0, 1, 2, 3, 4], "replicate"), X),
    "prelu": (op.nn.prelu, X, (6,)),
    "pixel_shuffle": (lambda x: op.nn.pixel_shuffle(x, 2), IMAGE),
    "resize2d": (lambda x: op.image.resize2d(x, (18, 20), layout="NHWC", method="nearest_neighbor"), LAST),
    "grid_sample": (op.image.grid_sample, IMAGE, (1, 2, 5, 6)),
    "roi_align": (lambda x, r: op.vision.roi_align(x, r, (3, 3), 0.5), IMAGE, (7, 5)),
    "matmul": (op.matmul, X, (8, 3)),
    "matmul vector": (op.matmul, X, (8,)),
    "einsum": (lambda *x: op.einsum(x, "bij,jk->bki"), X, (8, 3)),
    "outer": (op.outer, (3,), (4,)),
    "clip": (lambda x: op.clip(x, 0, 6), X),
    "astype": (lambda x: op.astype(x, "float16"), X),
    "where": (lambda x: op.where(op.less(x, x), x, relax.const(0.0)), X),
    "argmax axis": (lambda x: op.argmax(x, 1, True), X),
    "mean axes": (lambda x: op.mean(x, [0, -1], True), X),
    "reshape": (lambda x: op.reshape(x, (0, -1)), X),
    "expand_dims": (lambda x: op.expand_dims(x, [0, -1]), X),
    "squeeze": (lambda x: op.squeeze(x, [0]), IMAGE),
    "concat": (lambda x: op.concat([x, x], -1), X),
    "stack": (lambda x: op.stack([x, x], 1), X),
    "split": (lambda x: op.split(x, 3, 2), X),
    "split at": (lambda x: op.split(x, [1, 4], 1), X),
    "strided_slice": (lambda x: op.strided_slice(x, [1, 2], [1, 7], [5, 0], [2, -3]), X),
    "slice_scatter": (lambda x, y: op.slice_scatter(x, y, 1, 5, 2, axis=1), X, (2, 2, 8)),
    "take": (lambda x, i: op.take(x, i, 0), (9, 4), INDEX),
    "gather_elements": (lambda x, i: op.gather_elements(x, i, 1), X, INDEX),
    "gather_nd": (op.gather_nd, X, tensor(5, 2, dtype=I)),
    "index_tensor": (lambda x, *i: op.index_tensor(x, i), X, tensor(3, 1, dtype=I), tensor(4, dtype=I)),
    "index_put": (lambda x, i, y: op.index_put(x, (i, i), y), (4, 4), tensor(3, dtype=I), (3,)),
    "scatter_elements": (lambda x, i: op.scatter_elements(x, i, x, 1), X, INDEX),
    "scatter_nd": (op.scatter_nd, X, tensor(5, 2, dtype=I), (5, 8)),
    "broadcast_to": (lambda x: op.broadcast_to(x, (3, *X)), X),
    "tile": (lambda x: op.tile(x, [2, 3]), X),
    "repeat": (lambda x: op.repeat(x, 2, 1), X),
    "flip": (lambda x: op.flip(x, 1), X),
    "meshgrid": (lambda *x: op.meshgrid(x, "ij"), (3,), (4,)),
    "topk": (lambda x: op.topk(x, 3), X),
    "one_hot": (lambda i: op.one_hot(i, tvm.tirx.const(1.0), tvm.tirx.const(0.0), 5), INDEX),
    "full": (lambda x: op.full((3, 4), x), ()),
    "ones": (lambda x: op.add(x, op.ones((3, 1), F)), (4,)),
    "arange": (lambda x: op.add(x, op.arange(0, 8, 2, F)), (1,)),
    "eye": (lambda x: op.add(x, op.eye(3, 4)), ()),
    "quantize": (lambda x: op.dequantize(op.quantize(x, relax.const(0.5), relax.const(0, "int8")), relax.const(0.5), relax.const(0, "int8")), X),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_an_operator_has_the_type_that_tvm_infers(name):
    build, *types = CASES[name]
    mod = module(lambda _, *params: build(*params), *types)
    found, graph = outputs(mod)
    stated = mod["main"].ret_ty
    if isinstance(stated, relax.ShapeType):
        stated = tensor(stated.ndim, dtype=I)
    stated = stated.fields if isinstance(stated, tvm.ir.TupleType) else [stated]
    assert found == [(tuple(map(int, t.shape.values)), str(t.dtype)) for t in stated]
    assert "Opaque" not in {node.op for node in graph.nodes}


def test_the_table_of_plain_integers_is_tvms():
    import tvm_ffi

    kinds = [str(key) for key in tvm_ffi.registry.get_registered_type_keys() if str(key).startswith("relax.attrs.")]
    for kind in kinds:
        for field in tvm_ffi.core._lookup_or_register_type_info_from_type_key(kind).fields:
            assert is_link(kind, field.name) == (field.field_static_type_index != 1), (kind, field.name)


def test_symbolic_sizes_pass_through_arithmetic_casts_and_calls():
    builder, n, m, k = relax.BlockBuilder(), size("seq"), size("m"), size("k")
    y, x = relax.Var("y", tensor(m, 4)), relax.Var("x", tensor(size("batch"), n, 8))
    with builder.function("halve", [y], private=True):
        halve = builder.emit_func_output(op.strided_slice(y, [0], [0], [m // 2]))
    with builder.function("main", [x]):
        rows = builder.match_cast(halve(halve(op.reshape(x, (-1, 4)))), tensor(k, 4))
        builder.emit_func_output((op.reshape(rows, (k * 2, 2)), op.arange(0, n + 1, dtype=I)))
    assert outputs(builder.get(), batch=3, dims={"seq": 10})[0] == [((30, 2), F), ((11,), I)]
    with pytest.raises(cdmpp.Error, match="--dim seq=N"):
        outputs(builder.get())


def test_a_shape_parameter_is_set_as_a_dimension():
    n = size("past")
    mod = module(lambda _, x, __: op.broadcast_to(x, (n + 1, 8)), (1, 8), relax.ShapeType([n]))
    assert outputs(mod, dims={"past": 4})[0] == [((5, 8), F)]


def test_tuples_branches_and_weights():
    def build(builder, x, flag, packed):
        return relax.If(flag, op.matmul(x, builder.emit(packed[0])), op.nn.relu(x))

    types = (2, 8), tensor(dtype="bool"), tvm.ir.TupleType([tensor(8, 8), tensor(8)])
    found, graph = outputs(module(build, *types, attrs={"num_input": 2}))
    assert (found[0], graph.inputs, [node.op for node in graph.nodes]) == (((2, 8), F), ("x0", "x1"), ["MatMul"])


def test_call_tir_falls_back_by_its_type():
    mod = module(lambda builder, x: op.nn.relu(builder.emit_te(tvm.topi.exp, x)), (size("batch"), 8))
    estimate = cdmpp.estimate(mod, "a100", batch=4)
    assert [kernel.source for kernel in estimate.kernels] == ["fallback", "predictor"]
    assert "exp" in estimate.kernels[0].nodes[0]


def test_what_the_onnx_importer_lowers_early_does_not_fall_back():
    from tvm.relax.frontend.onnx import from_onnx

    text = """g (float[1,4,8,8] x) => (float[1,4,9,22] y) <float low = {0}, float high = {6}, int64[8] pads = {0,0,0,1,0,0,1,2}, int64[4] n = {1,1,1,2}>
        { c = Clip(x, low, high)  p = Pad(c, pads)  y = Tile(p, n) }"""
    found, graph = outputs(from_onnx(model(text)))
    assert (found, [node.op for node in graph.nodes]) == ([((1, 4, 9, 22), F)], ["Max", "Min", "Pad", "Tile"])


def test_the_entry_is_main_forward_or_the_only_function():
    first, second = (module(lambda _, x: op.exp(x), X, name=name) for name in ("prefill", "decode"))
    assert outputs(first)[0] == [(X, F)]
    first.update(second)
    with pytest.raises(cdmpp.Error, match="decode, prefill"):
        read_relax_module(first)


def test_large_constants_are_not_copied():
    mod = module(lambda _, x: op.matmul(x, relax.const(np.ones((1024, 1024), F))), (1, 1024))
    document = as_json(mod)
    tracemalloc.start()
    protos = read_relax_module(mod), read_relax_json(document, "model.json")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000
    assert all(proto.ByteSize() < 1000 for proto in protos)


class Encoder(nn.Module):
    def __init__(self):
        self.q, self.k, self.v, self.o = (nn.Linear(256, 256) for _ in range(4))
        self.up, self.down, self.norm = nn.Linear(256, 1024), nn.Linear(1024, 256), nn.LayerNorm(256)

    def forward(self, x):
        q, k, v = (nn.op.reshape(f(x), (2, 128, 4, 64)) for f in (self.q, self.k, self.v))
        x = self.norm(x + self.o(nn.op.reshape(nn.op.scaled_dot_product_attention(q, k, v), (2, 128, 256))))
        return x + self.down(nn.op.gelu(self.up(x)))


class Convolutional(nn.Module):
    def __init__(self):
        self.a, self.b = nn.Conv2D(3, 64, 7, 2, 3), nn.Conv2D(64, 64, 3, padding=1)

    def forward(self, x):
        x = nn.op.relu(self.a(x))
        return nn.op.relu(self.b(x) + x)


def convolutional_twin():
    text = """g (float[8,3,112,112] x) => (float[8,64,56,56] y) { a = Conv<strides=[2,2], pads=[3,3,3,3]>(x, aw, ab)  r = Relu(a)
        b = Conv<pads=[1,1,1,1]>(r, bw, bb)  s = Add(b, r)  y = Relu(s) }"""
    return model(text, aw=(64, 3, 7, 7), ab=(64,), bw=(64, 64, 3, 3), bb=(64,))


def exported(network, shape):
    return network().export_tvm({"forward": {"x": nn.spec.Tensor(shape, F)}})[0]


@pytest.mark.parametrize(
    ("network", "shape", "twin"),
    [(Encoder, (2, 128, 256), onnx_transformer), (Convolutional, (8, 3, 112, 112), convolutional_twin)],
)
def test_a_module_agrees_with_its_onnx_twin(network, shape, twin, tmp_path):
    from tvm.relax.frontend.onnx import from_onnx

    mod, path, expected = exported(network, shape), tmp_path / "model.json", cdmpp.estimate(twin(), "a100")
    path.write_text(tvm.ir.save_json(mod))
    for source in (mod, path, from_onnx(twin()), from_onnx(twin(), keep_params_in_input=True)):
        estimate = cdmpp.estimate(source, "a100")
        assert (estimate.macs, estimate.fallback_share) == (expected.macs, 0)
        assert estimate.latency_ms == pytest.approx(expected.latency_ms, rel=0.02)


@pytest.mark.filterwarnings("ignore")
def test_an_encoder_layer_from_pytorch_fuses_as_its_onnx_export_does():
    import torch
    from tvm.relax.frontend.torch import from_exported_program

    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True).eval()
    mod = from_exported_program(torch.export.export(layer, (torch.zeros(3, 10, 32),)), keep_params_as_input=True)
    estimate = cdmpp.estimate(mod, "a100", strict=True)
    assert estimate.macs == 3 * 10 * (8 * 32**2 + 2 * 10 * 32)
    assert len(estimate.kernels) <= 8


def test_other_json_of_tvms_is_refused_by_name():
    with pytest.raises(cdmpp.Error, match="older TVM"):
        read_relax_json({"root": 1, "nodes": [], "b64ndarrays": []}, "model.json")
    with pytest.raises(cdmpp.Error, match="where an IRModule is needed"):
        read_relax_json(as_json(relax.const(1)), "model.json")


def test_rows_that_share_rows_cannot_blow_up():
    rows = [{"type": "None"}, *({"type": "ffi.Array", "data": [i, i]} for i in range(60))]
    with pytest.raises(cdmpp.Error, match="damaged"):
        read_relax_json({"root_index": 60, "nodes": rows}, "model.json")


def damaged(document, chance):
    rows = list(document["nodes"])
    for _ in range(chance.randint(1, 2)):
        at = chance.randrange(len(rows))
        row = rows[at] = copy.deepcopy(rows[at])
        odd = chance.choice(
            [chance.randrange(at + 1)] * 8
            + [0, 1, -1, at, 2**40, 2**70, 0.5, float("nan"), "", "x", "\ud800", None, True, [], {}]
        )
        if chance.random() < 0.1:
            rows[at] = (
                chance.choice([odd, row | {"type": chance.choice(document["nodes"])["type"]}])
                if isinstance(row, dict)
                else odd
            )
        elif isinstance(row, dict) and isinstance(data := row.get("data"), dict | list) and data:
            data[chance.choice(list(data) if isinstance(data, dict) else range(len(data)))] = odd
        elif isinstance(row, dict):
            row["data"] = odd
    return document | {"nodes": rows}


def test_damaged_json_is_refused_cleanly():
    chance, trials, refused = random.Random(0), 1500, 0
    modules = [
        module(lambda _, *params, build=build: build(*params), *types) for build, *types in list(CASES.values())[-60:]
    ]
    documents = [as_json(mod) for mod in (*modules, *[exported(Encoder, (2, 128, 256))] * 4)]
    for _ in range(trials):
        try:
            graph_of(read_relax_json(damaged(chance.choice(documents), chance), "model.json"))
        except cdmpp.Error:
            refused += 1
    assert 0.2 * trials < refused < 0.9 * trials
