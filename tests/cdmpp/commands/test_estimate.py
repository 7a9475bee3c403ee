import csv
import dataclasses
import io
import json

import onnx
import pytest

import cdmpp
from cdmpp.zoo.networks.network import NETWORKS
from helpers import ROOT, model

RESNET = ("estimate", "zoo:resnet50", "--device", "a100")


@pytest.fixture
def saved(tmp_path):
    def save(proto):
        onnx.save(proto, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


def test_json_is_the_python_result_and_all_of_it_is_in_the_schema(cli_json):
    data, result = cli_json(*RESNET, "--batch", 8), cdmpp.estimate("zoo:resnet50", "a100", batch=8)
    assert data == result.to_dict()
    schema = json.loads((ROOT / "cdmpp/schemas/estimate.json").read_text())["properties"]
    assert (set(data), set(data["kernels"][0])) == (set(schema), set(schema["kernels"]["items"]["properties"]))
    assert (result.device, result.runtime, result.dtype, result.batch) == ("a100-sxm4-80gb", "vendor", "tf32", 8)
    assert result.inputs == {"image": (8, 3, 224, 224)}
    assert result.throughput_per_s == pytest.approx(8000 / result.latency_ms, rel=1e-5)
    assert result.interval_ms[0] < result.latency_ms < result.interval_ms[1]
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.latency_ms = 0


def test_latency_is_the_kernels_and_the_gaps_between_them():
    result = cdmpp.estimate("zoo:resnet50", "a100")
    total = sum(kernel.latency_us for kernel in result.kernels) + 1.5 * (len(result.kernels) - 1)
    last = result.kernels[-1]
    assert result.latency_ms * 1e3 == pytest.approx(total, rel=1e-5) == last.start_us + last.latency_us
    assert result.kernels[0].nodes == ("stem", "stem.bn", "stem.relu")


def test_the_table_says_what_was_assumed(cli):
    result = cli(*RESNET)
    assert (result.exit_code, result.stderr) == (0, "")
    for text in ("A100 SXM4 80 GB", "vendor", "tf32", "1x3x224x224", "--batch", "Costliest kernels", "layer4."):
        assert text in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


def test_csv_has_a_row_for_each_kernel(cli):
    rows, result = (
        list(csv.DictReader(io.StringIO(cli(*RESNET, "--format", "csv").stdout))),
        cdmpp.estimate(*RESNET[1::2]),
    )
    assert [float(row["latency_us"]) for row in rows] == [kernel.latency_us for kernel in result.kernels]
    assert {float(row["latency_ms"]) for row in rows} == {result.latency_ms}


def test_names_stay_text_in_every_format(cli, saved):
    proto = model("g (float[1,8] x) => (float[] y) { y = Relu(x) }")
    proto.graph.node[0].name = "=[red]<b>|*a*\x1b[2J\n"
    table, markdown, sheet, data = (
        cli("estimate", saved(proto), "--device", "t4", "--format", name).stdout
        for name in ("table", "markdown", "csv", "json")
    )
    assert r"=[red]<b>|*a*\x1b[2J\n" in table
    assert r"| =\[red\]&lt;b&gt;\|\*a\*\\x1b\[2J\\n |" in markdown
    assert next(csv.DictReader(io.StringIO(sheet)))["nodes"] == r"'=[red]<b>|*a*\x1b[2J\n"
    assert json.loads(data)["kernels"][0]["nodes"] == [proto.graph.node[0].name]


def test_faster_hardware_and_narrower_types_are_faster():
    def latency(device, dtype):
        return cdmpp.estimate("zoo:bert_base", device, batch=32, dtype=dtype).latency_ms

    by_device = [
        latency(device, "fp16") for device in ("h100", "a100", "v100", "t4", "jetson-agx-xavier", "jetson-nano")
    ]
    by_dtype = [latency("a100", dtype) for dtype in ("int8", "fp16", "tf32", "fp32")]
    assert (by_device, by_dtype) == (sorted(set(by_device)), sorted(set(by_dtype)))


@pytest.mark.parametrize(
    ("device", "products", "rest"), [("a100", "int8", "fp16"), ("p4", "int8", "fp32"), ("v100", "fp16", "fp16")]
)
def test_int8_applies_to_products_where_it_is_the_fastest_type(device, products, rest):
    result = cdmpp.estimate("zoo:bert_base", device, dtype="int8")
    assert {k.dtype for k in result.kernels if k.kind == "matmul"} == {products}
    assert {k.dtype for k in result.kernels if k.kind != "matmul"} == {rest}
    assert result.dtype == products and any("int8" in line for line in result.assumptions)


def test_a_model_keeps_its_own_types_unless_converted():
    proto = model(
        "g (float[8,64] x, float16[64,64] w) => (float[] y) { h = Cast<to = 10>(x)  m = MatMul(h, w)  y = Cast<to = 1>(m) }"
    )
    own, converted = cdmpp.estimate(proto, "a100"), cdmpp.estimate(proto, "a100", dtype="fp32")
    assert (own.dtype, len(own.kernels), converted.dtype, len(converted.kernels)) == ("fp16", 2, "fp32", 1)
    with pytest.raises(cdmpp.Error, match="in fp16, which k80 lacks"):
        cdmpp.estimate(proto, "k80")


def test_memory_follows_the_dtype():
    fp32, fp16, int8 = (
        cdmpp.estimate("zoo:resnet50", "a100", dtype=t).peak_memory_bytes for t in ("fp32", "fp16", "int8")
    )
    assert 25.5e6 * 4 < fp32 < 25.5e6 * 4 + 12e6
    assert (fp16, int8) == (fp32 // 2, pytest.approx(fp32 / 4, rel=0.03))


def test_a_model_that_does_not_fit_is_a_warning(cli):
    result = cli("estimate", "zoo:resnet50", "--device", "jetson-nano", "--batch", 2048, "--format", "json")
    data = json.loads(result.stdout)
    assert (result.exit_code, data["fits"], [w["code"] for w in data["warnings"]]) == (0, False, ["does-not-fit"])
    assert "does not fit" in result.stderr


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("g (float[64,8,8] x) => (float[] y) { a = Relu(x)  y = Det(a) }", "1 Det"),
        ("g (float[8,64] x) => (float[8,64] y) { a = Relu(x)  y = custom.Magic(a) }", "1 Magic"),
        ("g (int32[8,8] x) => (int32[] y) { a = Relu(x)  y = MatMul(a, a) }", "1 matmul in int32"),
    ],
)
def test_what_cannot_be_lowered_is_priced_in_the_open(saved, refusal, text, named):
    result = cdmpp.estimate(model(text), "t4")
    assert [kernel.source for kernel in result.kernels] == ["predictor", "fallback"]
    assert result.fallback_share == pytest.approx(result.kernels[1].latency_us / result.latency_ms / 1e3, rel=1e-3)
    assert result.fallback_share > 0 and named in result.warnings[0].message
    assert named in refusal("estimate", saved(model(text)), "--device", "t4", "--strict")


def test_a_model_proto_is_left_unchanged():
    proto = NETWORKS["resnet18"]().model
    assert cdmpp.estimate(proto, "t4", batch=2, dtype="fp16").macs == 2 * 1_814_073_344
    assert proto == NETWORKS["resnet18"]().model


def test_a_shape_flag_is_split_at_its_last_colon(cli_json, saved):
    proto = model("g (float[?,?] x) => (float[] y) { y = Relu(x) }")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "input:0"
    assert cli_json("estimate", saved(proto), "--device", "t4", "--shape", "input:0:2x5")["inputs"] == {
        "input:0": [2, 5]
    }


WHOLE = NETWORKS["resnet18"]().model.SerializeToString()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (WHOLE[: len(WHOLE) // 2], "truncated"),
        (WHOLE[:2], "truncated"),
        (WHOLE[:-6], "truncated"),
        (b"hello, world\n", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(50), "PyTorch or Keras checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, refusal, content, message):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    line = refusal("estimate", tmp_path / "model.onnx", "--device", "a100")
    assert message in line and "model.onnx" in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device a1000", "Unknown device 'a1000'. Did you mean a100"),
        ("--device missing.toml", "Cannot read the device spec"),
        ("--device t4 --dtype bf16", "t4 (Tesla T4) has no bf16. It has fp32, fp16, int8."),
        ("--device a100 --dtype fp8", "has no fp8"),
        ("--device a100 --dtype fp64", "'fp64' is not one of"),
        ("--device a100 --runtime onnxruntime", "no basis for the onnxruntime runtime"),
        ("--device a100 --runtime eager", "Unknown runtime"),
        ("--device a100 --dim seq", "not of the form NAME=N"),
        ("--device a100 --dim seq=8", "matches no dimension"),
        ("--device a100 --dim batch=1 --dim batch=2", "given twice"),
        ("--device a100 --shape image:1x3x", "not of the form"),
        ("--device a100 --batch -1", "--batch must be"),
        ("--device a100 --predictor nowhere", "is not a predictor"),
        ("", "Missing option '--device'"),
    ],
)
def test_bad_flags(refusal, flags, message):
    assert message in refusal("estimate", "zoo:resnet18", *flags.split())


def test_other_bad_models(refusal, saved, tmp_path):
    assert "Add --dim seq=N." in refusal("estimate", saved(NETWORKS["bert_base"]().model), "--device", "a100")
    assert "It has resnet18" in refusal("estimate", "zoo:vgg", "--device", "a100")
    assert "Is a directory" in refusal("estimate", tmp_path, "--device", "a100")
    idle = saved(model("g (float[1,0] x) => (float[] y) { y = Identity(x) }"))
    assert "launches no kernel" in refusal("estimate", idle, "--device", "a100")


def test_our_own_fault_exits_3(cli, monkeypatch):
    monkeypatch.setattr("cdmpp.e2e.request.timeline", lambda *args: 1 / 0)
    result = cli(*RESNET)
    assert (result.exit_code, result.stdout) == (3, "") and "fault in cdmpp" in result.stderr


@pytest.mark.parametrize("device", ["v100", "jetson-nano"])
def test_a_residual_costs_something_and_no_more_than_its_traffic(device):
    def latency(last):
        text = f"g (float[1,256,14,14] x, float[256,256,3,3] w) => (float[] y) {{ c = Conv<pads = [1, 1, 1, 1]>(x, w) {last} }}"
        return cdmpp.estimate(model(text), device, dtype="fp16").latency_ms

    image, weights = 256 * 14 * 14, 256 * 256 * 9
    assert 1 < latency("y = Add(c, x)") / latency("y = Identity(c)") < (3 * image + weights) / (2 * image + weights)
