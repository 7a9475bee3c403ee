"""What the two PyTorch runtimes decide: precision, copies, fusion, the host, and a training step."""

import io
import warnings
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import onnx
import pytest
import torch
from torch import nn

import cdmpp
import modules
from cdmpp.zoo.lookup import find_device
from helpers import model


def eager(given, device="a100", **settings):
    if callable(given):
        given, example = given()
        settings["example_inputs"] = (example,)
    return cdmpp.estimate(given, device, **{"runtime": "torch-eager", **settings})


def operators(result, phase=None):
    return Counter(kernel.ops[0] for kernel in result.kernels if phase in (None, kernel.phase))


def dtypes(result):
    return {kernel.kind: kernel.dtype for kernel in result.kernels if kernel.kind in ("conv", "matmul")}


@pytest.mark.parametrize(("dtype", "conv", "matmul"), [(None, "tf32", "fp32"), ("fp32",) * 3, ("tf32",) * 3])
def test_precision_defaults(dtype, conv, matmul):
    assert dtypes(eager("zoo:resnet18", dtype=dtype)) == {"conv": conv, "matmul": matmul}


def test_a_part_without_fast_fp16_still_stores_it():
    half, whole = (eager("zoo:resnet50", "titan-xp", batch=32, dtype=dtype) for dtype in ("fp16", "fp32"))
    assert half.peak_memory_bytes == pytest.approx(whole.peak_memory_bytes / 2, rel=0.01)
    assert half.latency_ms > half.macs * 2 / find_device("titan-xp").peak_tflops["fp32"] / 1e9 / 3


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("s = Sigmoid(x)  y = Mul(x, s)", "silu"),
        ("s = HardSigmoid(x)  y = Mul(s, x)", "hardswish"),
        ("p = Softplus(x)  t = Tanh(p)  y = Mul(x, t)", "mish"),
        ("d = Div(x, c)  e = Erf(d)  a = Add(e, c)  m = Mul(x, a)  y = Mul(m, c)", "gelu"),
        ("h = Mul(x, c)  d = Mul(x, c)  e = Erf(d)  a = Add(e, c)  y = Mul(h, a)", "gelu"),
        ("q = Mul(x, x)  u = Mul(x, q)  k = Mul(c, u)  i = Add(x, k)  j = Mul(c, i)  t = Tanh(j)  a = Add(c, t)  m = Mul(x, a)  y = Mul(c, m)", "gelu"),
        ("m = ReduceMean<axes = [-1]>(x)  s = Sub(x, m)  p = Pow(s, c)  v = ReduceMean<axes = [-1]>(p)  e = Add(v, c)  r = Sqrt(e)  d = Div(s, r)  g = Mul(d, b)  y = Add(g, b)", "layer_norm"),
        ("p = MatMul(x, w)  y = Add(b, p)", "addmm"),
    ],
)  # fmt: skip
def test_an_operator_is_one_kernel_however_it_is_spelt(body, name):
    proto = model(f"g (float[8,64] x) => (float[] y) {{ c = Constant<value_float = 2.0>()  {body} }}", opset=13, w=(64, 64), b=(64,))  # fmt: skip
    assert operators(eager(proto)) == {name: 1}


def test_autocast_casts_each_weight_once_and_keeps_norms_in_fp32():
    result = eager(modules.vit, dtype="bf16", autocast=True)
    assert {x.dtype for x in result.kernels if x.ops[0] == "layer_norm"} == {"fp32"}
    assert set(dtypes(result).values()) == {"bf16"}
    # A weight and a bias for each of 20 layers, the image, the first norm's input, and 13 inputs of products
    assert operators(result)["_to_copy"] == 40 + 1 + 1 + 13
    assert result.peak_memory_bytes > eager(modules.vit, dtype="bf16").peak_memory_bytes


def test_attention_is_as_the_flag_says_unless_the_model_does():
    fused, plain = (operators(eager("zoo:bert_base", batch=2, attention=x)) for x in ("fused", "plain"))
    assert (fused["scaled_dot_product_attention"], fused["softmax"], fused["clone"]) == (12, 0, 0)
    assert (plain["scaled_dot_product_attention"], plain["softmax"], plain["clone"]) == (0, 12, 48)
    assert operators(eager(modules.vit, attention="plain"))["scaled_dot_product_attention"] == 3
    assert operators(eager(modules.bert, attention="fused"))["softmax"] == 3


def test_channels_last_spares_the_transposes_and_is_harmless_elsewhere():
    nchw, nhwc = (eager("zoo:resnet50", batch=256, dtype="fp16", layout=x).latency_ms for x in ("nchw", "nhwc"))
    assert 0.6 * nchw < nhwc < 0.95 * nchw
    assert eager("zoo:bert_base", layout="nhwc").latency_ms == eager("zoo:bert_base").latency_ms
    assert cdmpp.estimate("zoo:vit_b_16", "t4", layout="nhwc", attention="plain") == cdmpp.estimate("zoo:vit_b_16", "t4")  # fmt: skip


def test_a_small_batch_waits_for_the_host_and_says_so():
    small, large = (eager("zoo:resnet50", dtype="fp16", batch=batch) for batch in (1, 256))
    assert small.latency_ms == pytest.approx(7.7, rel=0.25)  # as AITemplate published
    assert all(kernel.bound == "host" for kernel in small.kernels)
    assert [any("host-bound" in note for note in x.assumptions) for x in (small, large)] == [True, False]


def test_a_spec_gives_the_hosts_time():
    mine = replace(find_device("a100"), host_us_per_operator=100.0)
    result = eager("zoo:resnet18", mine, dtype="fp16")
    assert result.latency_ms == pytest.approx(0.1 * len(result.kernels), rel=0.01)
    assert result.estimator_id != eager("zoo:resnet18").estimator_id
    assert result.evidence == eager("zoo:resnet18").evidence == "whole-model"


def test_inductor_fuses_all_between_the_libraries_kernels():
    result = eager(modules.resnet, runtime="torch-compile")
    assert len(result.kernels) == 7 + 7 + 3  # with the change of layout, the pool and the last product
    assert ("batch_norm", "add", "relu") in [kernel.ops for kernel in result.kernels]
    assert result.macs == eager(modules.resnet).macs


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_with_folded_batch_norms_is_flagged(dynamo):
    module, x = modules.resnet()
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(module.eval(), (x,), None if dynamo else (file := io.BytesIO()), dynamo=dynamo)
    proto = program.model_proto if dynamo else onnx.ModelProto.FromString(file.getvalue())
    assert [warning.code for warning in eager(proto).warnings] == ["folded-batch-norm"]
    assert eager(modules.resnet).warnings == cdmpp.estimate(proto, "a100").warnings == ()


def test_a_training_step_has_three_phases_and_implies_eager(cli_json):
    result = cli_json("estimate", "zoo:resnet18", "--device", "t4", "--train")
    assert result["runtime"] == "torch-eager"
    assert list(dict.fromkeys(kernel["phase"] for kernel in result["kernels"])) == ["forward", "backward", "optimizer"]


def test_adam_keeps_two_more_values_for_each_weight():
    weights = 4 * sum(weight.numel() for weight in modules.perceptron()[0].parameters())
    none, sgd, adam = (eager(modules.perceptron, train=True, optimizer=x, batch=1) for x in ("none", "sgd", "adam"))
    assert none.peak_memory_bytes == sgd.peak_memory_bytes == pytest.approx(2 * weights, rel=0.01)
    assert adam.peak_memory_bytes == pytest.approx(5 * weights, rel=0.01)  # and its denominators, for a moment
    assert none.latency_ms < sgd.latency_ms < adam.latency_ms


class Detached(nn.Sequential):
    def forward(self, x):
        return super().forward(x).detach()


@pytest.mark.parametrize("frozen", [lambda x: x.requires_grad_(False), Detached])
def test_a_frozen_backbone_has_no_gradients(frozen):
    def build():
        return nn.Sequential(frozen(nn.Sequential(nn.Linear(64, 64), nn.ReLU())), nn.Dropout(), nn.Linear(64, 8)), torch.ones(4, 64)  # fmt: skip

    result = eager(build, train=True, optimizer="none")
    assert operators(result, "backward") == {"div": 1, "mm": 1, "sum": 1}
    assert operators(result, "forward")["dropout"] == 1


def test_the_largest_batch_that_trains_is_the_largest_that_fits():
    (row,) = cdmpp.rank("zoo:resnet50", "t4", train=True, max_batch_under_ms=1e6)
    assert row.runtime == "torch-eager" and 100 < row.batch < 200
    assert not eager("zoo:resnet50", "t4", train=True, batch=row.batch + 1).fits


def test_a_check_takes_training_from_its_config(project, cli_json):
    (project / "cdmpp.toml").write_text('[[cases]]\nmodel = "zoo:resnet18"\ndevice = "t4"\ntrain = true\nbatch = 8\nbudget_ms = 1000')  # fmt: skip
    (case,) = cli_json("check")["cases"]
    assert (case["runtime"], case["latency_ms"]) == ("torch-eager", eager("zoo:resnet18", "t4", train=True, batch=8).latency_ms)  # fmt: skip


@pytest.mark.parametrize("runtime", ["torch-eager", "torch-compile"])
@pytest.mark.parametrize("train", [False, True])
def test_a_larger_batch_is_never_much_quicker(runtime, train):
    rows = cdmpp.rank("zoo:resnet18", "a100", batch=[1, 2, 7, 8, 31, 32, 33, 64], dtype="fp16", runtime=runtime, train=train)  # fmt: skip
    times = [row.latency_ms for row in sorted(rows, key=lambda row: row.batch)]
    assert all(later > 0.97 * earlier for earlier, later in pairwise(times))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--train --runtime vendor", "--train applies to PyTorch"),
        ("--autocast --dtype fp16 --runtime tvm", "--autocast applies to PyTorch"),
        ("--autocast", "needs a 16-bit --dtype"),
        ("--optimizer sgd", "only to --train"),
        ("--runtime torch-eager --dtype int8", "have no int8"),
        ("--train --prompt-tokens 8", "built for serving"),
    ],
)
def test_flags_that_do_not_go_together(refusal, flags, cause):
    assert cause in refusal("estimate", "zoo:resnet18", "--device", "a100", *flags.split())
