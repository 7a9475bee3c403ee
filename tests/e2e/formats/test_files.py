"""Model files and objects: weights are never read, and damage gets a clean refusal."""

import base64
import contextlib
import io
import json
import random
import struct
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import cdmpp
from cdmpp.e2e.formats.files import read_model
from cdmpp.e2e.formats.onnx_binary import read_binary
from cdmpp.e2e.formats.tvm.arrays import read_without_weights
from cdmpp.zoo.networks import cnns, transformers
from helpers import graph_of, model, with_random_weights

TEXT = """# A comment, with a brace {
<ir_version: 10, opset_import: ["" : 20]>
g (float[batch,8] x, float[8,4] w) => (float[batch,4] y) {
    y = MatMul(x, w)
}
"""


class Counting(io.BytesIO):
    taken = 0

    def read(self, size=-1):
        data = super().read(size)
        self.taken += len(data)
        return data


def weights_everywhere(side=512, picks=2000):
    """As an initializer, a Constant, in a branch and in a function, both as raw bytes and as lists of numbers."""
    constant = "Constant<value = float[1] {0}>()"
    branch = f"g1 () => (float[] t) {{ inner = {constant} t = MatMul(b, inner) }}"
    proto = model(
        f"""g (float[2,{side}] x) => (float[] y) {{ k = {constant} a = MatMul(x, w) b = MatMul(a, k) on = Constant<value = bool {{1}}>()
        c = If(on) <then_branch = {branch}, else_branch = {branch}> d = custom.F(c) y = Gather<axis = 1>(d, picks) }}
        <domain: "custom", opset_import: ["" : 20]> F (p) => (q) {{ own = {constant} q = MatMul(p, own) }}""",
        w=(side, side),
    )
    proto.graph.initializer.append(numpy_helper.from_array(np.arange(picks) % side, "picks"))
    branches = (attribute.g.node[0] for attribute in proto.graph.node[4].attribute)
    for node in (proto.graph.node[0], proto.functions[0].node[0], *branches):
        node.attribute[0].t.CopyFrom(helper.make_tensor("", onnx.TensorProto.FLOAT, [side, side], [0.5] * side**2))
    return proto


def test_weights_are_skipped_wherever_they_are(tmp_path):
    proto = weights_everywhere()
    file = Counting(proto.SerializeToString())
    stripped = read_binary(file)
    assert file.taken < 20_000 < 5_000_000 < len(file.getvalue())
    assert stripped.graph.initializer[1] == proto.graph.initializer[1]  # integers may be sizes
    onnx.save(proto, tmp_path / "m.onnx")
    assert cdmpp.estimate(tmp_path / "m.onnx", "t4").kernels == cdmpp.estimate(proto, "t4").kernels


def test_arrays_in_tvms_files_are_cut_off_after_their_shape():
    def array(kind, bits, count):
        header = struct.pack("<QQiiiBBHqq", 0xDD5E40F096B4A13F, 0, 1, 0, 1, kind, bits, 1, count, count * bits // 8)
        return base64.b64encode(header + bytes(count * bits // 8)).decode()

    arrays = [array(2, 32, 10**6), array(0, 8, 10**6), array(0, 64, 65536), array(2, 32, 1024), "other " * 10**6]
    read = json.loads(read_without_weights(io.BytesIO(json.dumps(arrays).encode())))
    assert read[2:] == arrays[2:]
    assert all(len(cut) < 10_000 and whole.startswith(cut) for cut, whole in zip(read[:2], arrays, strict=False))


@pytest.mark.parametrize("location", ["../secret.bin", "/dev/zero", "weights.bin"])
def test_external_data_is_never_opened(tmp_path, location, monkeypatch):
    proto = cnns.resnet((1,), bottleneck=False, width=8, size=16)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = location
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    monkeypatch.setattr("onnx.external_data_helper.load_external_data_for_tensor", pytest.fail)
    assert cdmpp.estimate(tmp_path / "m.onnx", "t4").kernels == cdmpp.estimate(proto, "t4").kernels


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_onnx_text_loads_however_it_was_saved_and_named(tmp_path, encoding):
    (tmp_path / "model.txt").write_text(TEXT, encoding, newline="\r\n")
    assert cdmpp.estimate(tmp_path / "model.txt", "t4", batch=3).macs == 96


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("(x, w)", "(x, w"), "error in ONNX's text syntax on line 5"),
        (TEXT.replace("8,4", "8," + "9" * 30), "error in ONNX's text syntax"),
        (TEXT.replace("y = MatMul(x, w)", "y = If(x) <then_branch = g () => () { " * 50_000), "over 32 levels"),
        ('{"hidden_size": 8', "not valid JSON"),
        ('{"a": ' + "[" * 100_000, "nests too deeply"),
        ("import os", "is not an ONNX model, Relay text"),
    ],
    ids=range(6),
)
def test_bad_text(tmp_path, refusal, text, message):
    (tmp_path / "model").write_text(text)
    assert message in refusal("estimate", tmp_path / "model", "--device", "t4")


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        # Away from the long runs of weights, where a change would do nothing.
        places = [i for i in chance.choices(range(len(data)), k=50) if b"\x00\x00\x00?" not in data[i : i + 8]]
        at, kind = places[0] if places else 0, chance.randrange(4)
        data[at : at + [1, 1, 0, chance.randrange(1, 9)][kind]] = [
            bytes([chance.randrange(256)]),
            bytes([data[at] ^ 1 << chance.randrange(8)]),
            chance.randbytes(chance.randrange(1, 4)),
            b"",
        ][kind]
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.05 else data)


@pytest.mark.parametrize(
    "build",
    [
        lambda: weights_everywhere(40).SerializeToString(),
        lambda: transformers.bert(transformers.Size(1, 8, 2)).SerializeToString(),
        lambda: onnx.printer.to_text(weights_everywhere(2, picks=2)).encode(),
    ],
    ids=["weights", "bert", "text"],
)
def test_damaged_files_load_or_are_refused(tmp_path, build):
    whole, chance, loaded = build(), random.Random(0), 0
    for _ in range(700):
        (tmp_path / "m").write_bytes(mutated(whole, chance))
        with contextlib.suppress(cdmpp.Error):
            graph_of(read_model(tmp_path / "m").model, defaults={"seq": 4})
            loaded += 1
    assert 10 < loaded < 690


def with_weights_as(form, proto):
    for tensor in [tensor for tensor in proto.graph.initializer if tensor.dims and tensor.data_type == 1]:
        if form == "constants":
            proto.graph.node.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            place = 0 if form == "inputs first" else len(proto.graph.input)
            proto.graph.input.insert(place, helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
        proto.graph.initializer.remove(tensor)
    return proto


@pytest.mark.parametrize("form", ["constants", "inputs", "inputs first"])
@pytest.mark.parametrize(
    ("build", "dims"),
    [
        (lambda: cnns.resnet((1, 1), bottleneck=True, width=8, size=32), {}),
        (lambda: transformers.bert(transformers.Size(2, 32, 4)), {"seq": 16}),
        (lambda: transformers.vit(transformers.Size(2, 32, 4), image=32), {}),
    ],
)
def test_weights_give_one_answer_in_every_form(build, dims, form):
    stored, other = (
        cdmpp.estimate(proto, "t4", batch=4, dims=dims)
        for proto in (build(), with_weights_as(form, with_random_weights(build())))
    )
    assert (other.macs, other.batch, len(other.kernels)) == (stored.macs, 4, len(stored.kernels))
    assert other.latency_ms == pytest.approx(stored.latency_ms, rel=0.02)


@pytest.mark.parametrize("order", ["float[4,3,1,1] w, float[1,3,8,8] x", "float[1,3,8,8] x, float[4,3,1,1] w"])
def test_weight_inputs_are_not_re_batched(order):
    result = cdmpp.estimate(model(f"g ({order}) => (float[] y) {{ y = Conv(x, w) }}"), "t4", batch=5)
    assert (result.inputs, result.macs) == ({"x": (5, 3, 8, 8)}, 5 * 64 * 12)


def test_a_second_data_input_is_no_weight():
    text = """g (float[5,8] x, float[7,8] memory, float[8,8] w) => (float[] y) {
        k = MatMul(memory, w)  t = Transpose(k)  y = MatMul(x, t) }"""
    result = cdmpp.estimate(model(text), "t4")
    assert (list(result.inputs), result.macs) == (["x", "memory"], 7 * 64 + 5 * 8 * 7)


def test_work_on_a_second_input_is_not_taken_for_arithmetic_on_weights():
    text = (
        "g (float[5,8] x, float[7,8] k) => (float[] y) { n = LpNormalization(k)  t = Transpose(n)  y = MatMul(x, t) }"
    )
    assert [kernel.kind for kernel in cdmpp.estimate(model(text), "t4").kernels] == ["rows", "matmul"]


def test_bf16_is_taken_in_opsets_that_lack_it():
    proto = model(
        "g (bfloat16[1,3,8,8] x, bfloat16[4,3,1,1] w) => (bfloat16[] y) { c = Conv(x, w)  y = Cos(c) }", opset=18
    )
    assert [kernel.dtype for kernel in cdmpp.estimate(proto, "a100").kernels] == ["bf16"]


def test_an_input_of_a_dead_branch_needs_no_size():
    proto = model("g (float[2,8] x, float[count,8] labels) => (float[] y) { y = Relu(x)  loss = Sub(y, labels) }")
    assert cdmpp.estimate(proto, "t4").inputs == {"x": (2, 8)}


@pytest.mark.parametrize("name", ["seq-len", "time steps", "2*n", "a=b", "\u5e8f\u5217", "__import__('os')"])
def test_oddly_named_dimensions(tmp_path, cli_json, refusal, name):
    proto = model("g (float[1,n] x) => (float[] y) { y = Relu(x) }")
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_param = name
    onnx.save(proto, tmp_path / "m.onnx")
    assert name.split("(")[0] in refusal("estimate", tmp_path / "m.onnx", "--device", "t4")
    assert cli_json("estimate", tmp_path / "m.onnx", "--device", "t4", "--dim", f"{name}=6")["inputs"] == {"x": [1, 6]}


@pytest.mark.parametrize("name", ["None", "-1", "?"])
def test_dimensions_that_share_a_placeholder_are_not_all_the_batch(name):
    proto = model("g (float[a,b] x) => (float[] y) { y = Relu(x) }")
    for dim in proto.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = name
    with pytest.raises(cdmpp.Error, match="--shape x:1xN"):
        cdmpp.estimate(proto, "t4")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(3, 48, 3), torch.nn.BatchNorm2d(48)
        self.drop, self.head = torch.nn.Dropout(), torch.nn.Linear(48, 32)

    def forward(self, image):
        return self.head(self.drop(self.norm(self.conv(image)).relu().mean((2, 3))))


NET_MACS = 36 * 48 * 27 + 48 * 32


def test_a_torch_module_is_estimated_and_left_as_it_was(capsys):
    net, image = Net(), torch.zeros(1, 3, 8, 8)
    net.drop.eval()
    result = cdmpp.estimate(net, "t4", example_inputs=image, strict=True)
    assert (result.model, result.macs, [k.kind for k in result.kernels]) == (
        "Net",
        NET_MACS,
        ["conv", "rows", "matmul"],
    )
    assert (net.training, net.drop.training, net.norm.num_batches_tracked, capsys.readouterr().out) == (
        True,
        False,
        0,
        "",
    )
    assert cdmpp.estimate(net, "t4", example_inputs={"image": image}, batch=4).macs == 4 * NET_MACS


def test_a_module_needs_no_weights():
    with torch.device("meta"):
        net, image = Net(), torch.zeros(2, 3, 8, 8)
    assert cdmpp.estimate(net, "t4", example_inputs=(image,)).macs == 2 * NET_MACS


def test_a_module_is_traced_where_onnxscript_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    result = cdmpp.estimate(Net(), "t4", example_inputs=[torch.zeros(1, 3, 8, 8)], batch=2, strict=True)
    assert (result.macs, len(result.inputs), len(result.kernels)) == (2 * NET_MACS, 1, 3)


@pytest.mark.parametrize(
    ("given", "inputs", "message"),
    [
        (Net, None, "needs example_inputs"),
        (Net, torch.zeros(1, 5, 8, 8), "Net cannot run on these inputs at conv"),
        (lambda: "zoo:resnet18", torch.zeros(1), "applies only to a torch.nn.Module"),
    ],
)
def test_bad_modules(given, inputs, message):
    with pytest.raises(cdmpp.Error, match=message):
        cdmpp.estimate(given(), "t4", example_inputs=inputs)


def test_a_module_with_a_fixed_batch_is_told_which_input_was_resized():
    class OneAtATime(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.view(1, -1))

    with pytest.raises(cdmpp.Error, match=r"example inputs, which were then resized: 'x' from \[1, 8\] to \[20, 8\]"):
        cdmpp.estimate(OneAtATime(8, 4), "t4", example_inputs=torch.zeros(1, 8), batch=20)
    with pytest.raises(cdmpp.Error) as refusal:
        cdmpp.estimate(OneAtATime(8, 4), "t4", example_inputs=torch.zeros(1, 9))
    assert "resized" not in str(refusal.value)
