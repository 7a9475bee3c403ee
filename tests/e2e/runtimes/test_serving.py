"""The engines that serve language models."""

import json

import pytest

import cdmpp
from helpers import ROOT

LLAMA = json.loads((ROOT / "examples/llama-70b.json").read_text()) | {"num_hidden_layers": 8}
EXPERTS = LLAMA | {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 2}


@pytest.fixture
def estimate(tmp_path):
    def run(device="h100", config=LLAMA, **flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return cdmpp.estimate(tmp_path / "config.json", device, **flags)

    return run


def test_vllms_host_adds_more_to_a_step_the_more_requests_it_has(estimate):
    one, many = (estimate(runtime="vllm", batch=n).tpot_ms - estimate(batch=n).tpot_ms for n in (1, 64))
    assert 0.1 < one < many < 10


def test_vllm_holds_memory_back(estimate):
    assert 0.9 < estimate(runtime="vllm").usable_memory_bytes / estimate().usable_memory_bytes < 0.95


def test_llama_cpps_int4_is_larger_and_its_prompts_slower(estimate):
    ours, engine = estimate(runtime="llama-cpp", weight_dtype="int4"), estimate(weight_dtype="int4")
    assert ours.ttft_ms > 1.2 * engine.ttft_ms and ours.tpot_ms > 0.8 * engine.tpot_ms


@pytest.mark.parametrize("runtime", ["vllm", "llama-cpp"])
def test_they_refuse_other_models(runtime):
    with pytest.raises(cdmpp.Error, match="language model"):
        cdmpp.estimate("zoo:resnet18", "h100", runtime=runtime)


def test_evidence_is_of_language_models(estimate):
    assert estimate("h100").evidence == "whole-model" != estimate("t4").evidence


def test_fp4_units_do_not_unpack_fp4_experts(estimate):
    native, unpacked = (estimate("b200", EXPERTS, weight_dtype=x, batch=64).tpot_ms for x in ("mxfp4", "int4"))
    assert native < 0.85 * unpacked


def test_a_table_of_token_times_is_scored_by_its_metric(estimate, tmp_path, cli_json):
    true = estimate(runtime="vllm", gpus=2)
    (tmp_path / "times.csv").write_text(
        "config,device,engine,gpus,metric,value\n"
        f"config,h100,vLLM 0.9,2,tpot_ms,{2 * true.tpot_ms}\nconfig,h100,vLLM 0.9,2,ttft_ms,{2 * true.ttft_ms}\n"
    )
    cli_json("import", tmp_path / "times.csv", "--store", tmp_path / "s.db")
    assert json.dumps(cli_json("evaluate", "--store", tmp_path / "s.db")).count('"mape": 0.5') > 1
