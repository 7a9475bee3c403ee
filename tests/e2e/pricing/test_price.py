"""Padding, fused arithmetic and precisions: costs that a kernel's shape alone does not show."""

import json

import pytest

import cdmpp
from cdmpp.zoo.catalogue import catalogue
from cdmpp.zoo.lookup import find_device
from helpers import model

LAYERS = {
    "convolution": "g (float[32,{n},56,56] x, float[{n},{n},3,3] w) => (float[] y) {{ y = Conv(x, w) }}",
    "depthwise": "g (float[32,{n},56,56] x, float[{n},1,3,3] w) => (float[] y) {{ y = Conv<group = {n}>(x, w) }}",
    "product": "g (float[4096,{n}] x, float[{n},{n}] w) => (float[] y) {{ y = MatMul(x, w) }}",
    "small product": "g (float[8,{n}] x, float[{n},{n}] w) => (float[] y) {{ y = MatMul(x, w) }}",
    "softmax": "g (float[4096,{n}] x) => (float[] y) {{ y = Softmax(x) }}",
}


@pytest.mark.parametrize(("device", "dtype"), [("a100", "fp16"), ("t4", "int8"), ("mi250", "fp16"), ("l4", "tf32")])
@pytest.mark.parametrize("layer", LAYERS)
def test_an_unaligned_layer_costs_at_most_the_aligned_one_and_a_copy(layer, device, dtype):
    odd, aligned, wider = (cdmpp.estimate(model(LAYERS[layer].format(n=n)), device, dtype=dtype) for n in (255, 256, 400))  # fmt: skip
    copy_ms = 2 * odd.kernels[0].bytes / (find_device(device).bandwidth_gbs * 1e6)
    if layer != "depthwise" or device != "t4":  # There the copy is among what an engine does slowly.
        assert odd.latency_ms <= 1.03 * aligned.latency_ms + 1.3 * copy_ms
    assert odd.latency_ms <= 1.3 * aligned.latency_ms
    assert odd.latency_ms <= 1.03 * wider.latency_ms


def chain(length, start, link="Tanh(t{})", rows=8192):
    links = " ".join(f"t{i + 1} = {link.format(i)}" for i in range(length))
    text = f"g (float[{rows},512] x) => (float[] t{length}) {{ t0 = {start}  {links} }}"
    return model(text, w=(512, 512), b=(512,))


@pytest.mark.parametrize("runtime", ["vendor", "tvm"])
@pytest.mark.parametrize("start", ["Relu(x)", "MatMul(x, w)", "Softmax(x)"])
def test_a_chain_of_tanh_takes_the_time_of_its_arithmetic(start, runtime):
    one, hundred, more = (cdmpp.estimate(chain(n, start), "a100", runtime=runtime) for n in (1, 100, 200))
    special_functions_per_ms = 16 * 108 * 1410e3  # An SM has 16 units for them.
    assert one.latency_ms < hundred.latency_ms < more.latency_ms
    assert 1 < more.latency_ms / (200 * 8192 * 512 / special_functions_per_ms) < 3
    assert hundred.kernels[0].bound == "compute"


def test_only_the_first_sums_after_a_product_are_free():
    two, hundred = (cdmpp.estimate(chain(n, "MatMul(x, w)", "Add(t{}, b)"), "a100", dtype="fp16") for n in (2, 100))
    assert hundred.latency_ms > 1.3 * two.latency_ms


def test_a_chain_on_a_small_tensor_waits_for_its_own_results():
    one, many = (cdmpp.estimate(chain(n, "Relu(x)", rows=1), "a100").latency_ms for n in (1, 400))
    assert many > 1.5 * one


def product(dtype, size):
    return model(f"g ({dtype}[{size},{size}] a, {dtype}[{size},{size}] b) => ({dtype}[] y) {{ y = MatMul(a, b) }}")


def test_an_engine_runs_float64_as_fp32():
    double, single = (cdmpp.estimate(product(dtype, 4096), "rtx-4090") for dtype in ("double", "float"))
    assert (double.latency_ms, double.fallback_share) == (single.latency_ms, 0)
    assert any("no float64" in line for line in double.assumptions)


@pytest.mark.parametrize("size", [8, 1024])
@pytest.mark.parametrize("dtype", ["double", "int32", "int64"])
@pytest.mark.parametrize(("device", "runtime"), [("a100", "vendor"), ("t4", "tvm"), ("cpu", "onnxruntime")])
def test_no_wider_type_is_quicker_than_fp32(device, runtime, dtype, size):
    other = cdmpp.estimate(product(dtype, size), device, runtime=runtime)
    single = cdmpp.estimate(
        product("float", size), device, runtime=runtime, dtype=None if dtype == "double" else "fp32"
    )
    assert other.latency_ms >= 0.97 * single.latency_ms


@pytest.mark.parametrize(("device", "peak_tflops"), [("rtx-4090", 165.2), ("rtx-3090", 71.2), ("l40s", 362.1)])
def test_a_language_models_prefill_keeps_to_the_peak_of_fp32_sums(tmp_path, device, peak_tflops):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 2}
    (path := tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 1024, **sizes}))
    half, brain = (cdmpp.estimate(path, device, dtype=x, prompt_tokens=4096, output_tokens=1) for x in ("fp16", "bf16"))
    assert half.ttft_ms > sum(kernel.flops for kernel in half.kernels) / (peak_tflops * 1e9)
    assert half.ttft_ms == pytest.approx(brain.ttft_ms, rel=0.01)


def test_other_models_may_accumulate_in_fp16():
    half, brain = (cdmpp.estimate(product("float", 8192), "rtx-4090", dtype=x).latency_ms for x in ("fp16", "bf16"))
    assert half < 0.7 * brain


def test_a_language_model_is_known_by_its_attention_and_not_by_a_name():
    def fp16_over_bf16(text):
        half, brain = (cdmpp.estimate(model(text, 23), "rtx-4090", dtype=x).latency_ms for x in ("fp16", "bf16"))
        return half / brain

    inputs = "float[8,8,512,128] past_values, float[128,8192] v, float[8192,8192] w"
    products = "h = MatMul(a, v)  y = MatMul(h, w)"
    assert fp16_over_bf16(f"g ({inputs}) => (float[] y) {{ a = Relu(past_values)  {products} }}") < 0.7
    causal = "a = Attention<is_causal = 1>(x, x, x)"
    text = f"g ({inputs.replace('past_values', 'x')}) => (float[] y) {{ {causal}  {products} }}"
    assert fp16_over_bf16(text) == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("operator", ["Div", "Pow"])
def test_dividing_by_data_costs_more_than_adding(operator):
    sums, others = (cdmpp.estimate(chain(50, "Relu(x)", f"{op}(t{{}}, x)"), "a100") for op in ("Add", operator))
    assert others.latency_ms > 2 * sums.latency_ms


def test_allowing_tf32_is_never_slower():
    devices = [device for device in catalogue() if "tf32" in device.dtypes]
    rows = cdmpp.rank("zoo:resnet18", devices, batch=[1, 32], dtype=["tf32", "fp32"])
    times = {(row.device, row.batch, row.dtype): row.latency_ms for row in rows}
    assert all(time <= times[device, batch, "fp32"] for (device, batch, _), time in times.items())


@pytest.mark.parametrize("name", ["edges", "edge_weight"])
def test_one_input_that_is_named_like_a_parameter_keeps_its_work(name):
    text = f"g (float[64,2048] x, float[2048,2048] {name}) => (float[] y) {{ s = Softmax({name})  y = MatMul(x, s) }}"
    assert [kernel.kind for kernel in cdmpp.estimate(model(text), "a100").kernels] == ["rows", "matmul"]
