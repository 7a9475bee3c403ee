import json
from pathlib import Path

import pytest

import cdmpp
from cdmpp.zoo.lookup import find_device
from helpers import model
from networks import mlp, save

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "intermediate_size": 128,
    "vocab_size": 1000,
}
RELU = "g (float[batch,512,512] x) => (float[] y) { y = Relu(x) }"


def copies_ms(*byte_counts, device="t4"):
    return pytest.approx(sum(map(find_device(device).transfer_us, byte_counts)) / 1e3, abs=1e-6)


@pytest.mark.parametrize("dtype", [None, "fp16", "int8"])
def test_inputs_and_outputs_cross_in_the_models_own_types(dtype):
    result = cdmpp.estimate(mlp((512, 128)), "t4", batch=4, dtype=dtype)
    assert result.transfer_ms == copies_ms(4 * 256 * 512 * 4, 4 * 256 * 128 * 4)


@pytest.mark.parametrize(
    ("text", "byte_counts"),
    [
        pytest.param(
            "g (float[8,512] x, float[512,64] w) => (float[] y) { y = MatMul(x, w) }", [16384, 2048], id="weight"
        ),
        pytest.param(
            "g (uint8[8,512] x, float[8,999] idle) => (float16[] y) { y = Cast<to = 10>(x) }", [4096, 8192], id="unread"
        ),
        pytest.param(
            "g (float[8,512] x) => (int64[] y) { r = Relu(x)  y = NonZero(r) }", [16384, 65536], id="fixes a size"
        ),
        pytest.param(
            "g (float[1,4,1,64] x, float[1,4,900,64] past_0) => (float[] y, float[] present_0)"
            " { present_0 = Concat<axis = 2>(past_0, x)  y = ReduceSum(present_0) }",
            [1024, 4],
            id="cache",
        ),
        pytest.param(
            "g (float[1,4,1,64] x, float[1,4,900,64] key_cache) => (float[] y, float[] out_1)"
            " { out_1 = Concat<axis = 2>(key_cache, x)  y = ReduceSum(out_1) }",
            [1024, 4],
            id="unnamed cache output",
        ),
        pytest.param(
            "g (float[1,4,1,64] x, float[1,4,900,64] a) => (float[] y, float[] b)"
            " { b = Concat<axis = 2>(a, x)  y = ReduceSum(b) }",
            [1024, 4],
            id="cache without a telling name",
        ),
        pytest.param(
            "g (float[1,512,8] past_values) => (float[] representations) { representations = Relu(past_values) }",
            [16384, 16384],
            id="forecaster",
        ),
    ],
)
def test_only_data_is_copied(text, byte_counts):
    assert cdmpp.estimate(model(text), "t4").transfer_ms == copies_ms(*byte_counts)


def test_the_cache_of_an_attention_operator_stays_and_its_result_is_copied():
    new, past = "float[1,4,1,64]", "float[1,4,900,64]"
    text = f"""g ({new} q, {new} k, {new} v, {past} a, {past} b) => (float[] y, float[] c, float[] d)
        {{ y, c, d = Attention(q, k, v, "", a, b) }}"""
    assert cdmpp.estimate(model(text, opset=23), "t4").transfer_ms == copies_ms(*[1024] * 4)


def test_a_static_export_is_copied_at_its_new_batch():
    static = model(RELU.replace("batch", "1"))
    assert cdmpp.estimate(static, "t4", batch=8).transfer_ms == copies_ms(8 * 2**20, 8 * 2**20)


def test_a_language_models_request_copies_only_tokens_and_one_pass_no_cache(project):
    Path("config.json").write_text(json.dumps(CONFIG))
    request = cdmpp.estimate("config.json", "t4", batch=2, prompt_tokens=100, output_tokens=10)
    assert request.transfer_ms == copies_ms(2 * 100 * 8, *[2 * 8] * 10)
    step = cdmpp.estimate("config.json", "t4", dims={"seq": 1, "past": 2000})
    assert step.transfer_ms == copies_ms(8, 8, 1000 * 2)


def test_each_row_has_the_copies_of_its_own_device():
    rows = {row.device: row.transfer_ms for row in cdmpp.rank(model(RELU), ["t4", "h100-sxm", "jetson-nano", "cpu"])}
    assert rows == {name: copies_ms(2**20, 2**20, device=name) for name in rows}
    assert rows["cpu"] == 0 < rows["h100-sxm"] < rows["t4"] / 3


def test_it_is_shown_only_where_it_matters(project, cli):
    light, heavy = save(model(RELU), "light.onnx"), save(mlp((8, 8192, 8192, 8)), "heavy.onnx")
    for path, shown in ((light, True), (heavy, False)):
        for command, word in ((["estimate"], "Transfer"), (["rank"], "Copy ms"), (["diff", path], "Transfer")):
            table = cli(*command, path, "--device", "t4", "--report", "page.html").stdout
            assert (word in table, word in Path("page.html").read_text()) == (shown, shown)
            assert "transfer_ms" in cli(*command, path, "--device", "t4", "--format", "csv").stdout


def test_a_cache_of_a_fixed_size_stays_on_the_device_whatever_its_name():
    tokens = "float16[8,1,512] q, float16[8,1,512] k, float16[8,1,512] v"
    inputs = f"{tokens}, float16[8,4,4096,128] k_in, float16[8,4,4096,128] v_in, int32[8] lengths"
    attention = (
        "com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 4>(q, k, v, k_in, v_in, lengths, total)"
    )
    body = f"total = Constant<value = int32 {{4096}}>()  y, a, b = {attention}"
    result = cdmpp.estimate(model(f"g ({inputs}) => (float16[] y, float16[] a, float16[] b) {{ {body} }}"), "a100")
    assert result.transfer_ms < 0.05
