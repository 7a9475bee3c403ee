"""Tensor parallelism gives one GPU's graph."""

import onnx
import pytest

from cdmpp.e2e.case import Case
from cdmpp.e2e.ir import ops
from cdmpp.e2e.loading.load import load
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.e2e.passes.shard import shard
from cdmpp.e2e.request import Request
from cdmpp.errors import Error, ModelError
from cdmpp.estimating.model import OpenModel, Run, target_of
from cdmpp.zoo.language_models.decoder import from_config
from cdmpp.zoo.networks.builder import Builder

LLAMA = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_hidden_layers": 3,
    "vocab_size": 32001,
}


def llama(gpus, **changes):
    return shard(load(from_config(LLAMA | changes, "config").model, Sizes(2, {"seq": 1, "past": 9})).graph, gpus)


def weights(graph):
    operands = {node.name: graph.tensors[node.inputs[1]] for node in graph.nodes if node.op in ops.PRODUCTS}
    return {name.split(".")[-1]: tensor.shape for name, tensor in operands.items() if tensor.constant}


def collectives(graph):
    return [(node.op, graph.tensors[node.output].shape) for node in graph.nodes if node.op in ops.COLLECTIVES]


def estimate(**settings):
    case, target = Case(batch=2, prompt_tokens=64, output_tokens=8, **settings), target_of("h100-sxm")
    request = Request(from_config(LLAMA, "config"), case, target.device, target.estimator)
    return Run("model", case, request, request.run()).estimate()


@pytest.mark.parametrize(("gpus", "key_heads"), [(2, 2), (4, 1), (8, 1)])
def test_heads_and_widths_are_divided_and_too_few_key_heads_are_replicated(gpus, key_heads):
    graph = llama(gpus, num_hidden_layers=1)
    assert weights(graph) == {
        "q_proj": (1024, 1024 // gpus),
        "k_proj": (1024, 64 * key_heads),
        "v_proj": (1024, 64 * key_heads),
        "o_proj": (1024 // gpus, 1024),
        "gate_up_proj": (1024, 2 * 2816 // gpus),
        "down_proj": (2816 // gpus, 1024),
        "lm_head": (1024, 32000 // gpus + 1),
    }
    assert graph.tensors["past_key_values.0.key"].shape == (2, key_heads, 9, 64)
    assert collectives(graph) == [*[("AllReduce", (2, 1, 1024))] * 3, ("AllGather", (2, 1, 32001))]


def test_a_split_that_the_model_does_not_allow_names_those_that_it_does():
    with pytest.raises(ModelError, match=r"--gpus 3 does not divide .* allows --gpus 1, 2, 4, 8, 16\.$"):
        llama(3)


def test_fused_queries_keys_and_values_shrink_each_by_its_own_share():
    b = Builder(opset=23)
    qkv = b.linear("qkv", b.layer_norm("norm", b.input("x", [2, 5, 64]), 64), 64, 96)
    b.op("q", "Split", qkv, b.constant("widths", [64, 16, 16]), more=["k", "v"], axis=-1)
    y = b.op("attention", "Attention", "q", "k", "v", q_num_heads=8, kv_num_heads=2)
    graph = shard(load(b.model("fused", b.linear("out", y, 64, 64)), Sizes()).graph, 4)
    assert weights(graph) == {"qkv": (64, 16 + 8 + 8), "out": (16, 64)}
    assert collectives(graph) == [("AllReduce", (2, 5, 64))]


@pytest.mark.parametrize("tokens", [1, 32])
def test_routed_and_shared_experts_are_divided_and_share_one_reduction(tokens):
    b = Builder()
    x = b.layer_norm("norm", b.input("x", [tokens, 64]), 64)
    stacks = b.weight("up", 8, 256, 64), "", b.weight("down", 8, 64, 128)
    options = {"domain": "com.microsoft", "k": 2, "activation_type": "swiglu", "swiglu_fusion": 2}
    routed = b.op("experts", "MoE", x, b.linear("router", x, 64, 8, bias=False), *stacks, **options)
    shared = b.linear("shared_down", b.op("act", "Relu", b.linear("shared_up", x, 64, 32)), 32, 64)
    model = b.model("mixture", b.op("residual", "Add", b.op("both", "Add", routed, shared), "x"))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    graph = shard(load(model, Sizes()).graph, 4)
    products = [graph.tensors[node.inputs[1]].shape[-2:] for node in graph.nodes if node.op in ops.PRODUCTS]
    assert sorted(products) == [(8, 64), (32, 64), (64, 8), (64, 8), (64, 64)]
    (reduction,) = (node for node in graph.nodes if node.op in ops.COLLECTIVES)
    assert graph.producer[reduction.inputs[0]].name == "both"


def test_memory_is_for_each_gpu_and_the_work_is_the_whole_models():
    one, four = estimate(), estimate(gpus=4)
    assert (four.gpus, four.macs, four.kv_cache_bytes, four.kv_dtype) == (4, one.macs, one.kv_cache_bytes // 4, "fp16")
    assert four.peak_memory_bytes == pytest.approx(one.peak_memory_bytes / 4, rel=0.05)
    assert [kernel.unit for kernel in four.kernels if kernel.kind == "collective"] == ["link"] * 2 * (2 * 3 + 2)
    assert not any("side by side" in warning.message for warning in four.warnings)
    assert four.tokens_per_s == pytest.approx(2 * 8 / four.latency_ms * 1e3, rel=1e-4)
    assert four.ttft_interval_ms[0] < four.ttft_ms < four.ttft_interval_ms[1]
    assert four.tpot_interval_ms[0] < four.tpot_ms < four.tpot_interval_ms[1]


@pytest.mark.parametrize(
    ("name", "device", "runtime", "train", "message"),
    [
        ("resnet18", "a100", "vendor", False, "next to none"),
        ("gpt2", "a100", "tvm", False, "under tvm"),
        ("gpt2", "cpu", None, False, "is a CPU"),
        ("gpt2", "a100", "torch-eager", True, "with --train"),
    ],
)
def test_what_cannot_be_split_is_refused(name, device, runtime, train, message):
    with pytest.raises(Error, match=message):
        OpenModel(f"zoo:{name}").run(target_of(device, runtime), Case(gpus=2, train=train))
