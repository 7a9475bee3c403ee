"""The 80% range, and what widens it."""

import csv
import json
from dataclasses import replace

import pytest

import cdmpp
from cdmpp.e2e.pricing.interval import Interval, is_far, reach_of
from cdmpp.predictor.trained import shipped_predictor
from cdmpp.predictor.workload import MatMul, Rows, Workload
from cdmpp.zoo.lookup import find_device
from networks import mlp, save

LARGE = mlp((4096, 4096), rows=(4096,))


def factors(result):
    return tuple(end / result.latency_ms for end in result.interval_ms)


def test_less_evidence_widens_the_range_and_says_so():
    results = [cdmpp.estimate(mlp(), device, dtype="fp16") for device in ("a100", "h100", "rtx-4090")]
    evidence = [(x.evidence, x.interval_widened_by) for x in results]
    assert evidence == [("whole-model", ()), ("kernels", ("kernels",)), ("spec-sheet", ("spec-sheet",))]
    large = (cdmpp.estimate(LARGE, device, dtype="fp16") for device in ("a100", "h100", "rtx-4090"))
    usual, wider, widest = (high / low for low, high in map(factors, large))
    assert usual <= wider <= widest and usual < widest


def test_a_large_product_has_a_narrower_range_than_a_network_of_short_kernels():
    product, network = cdmpp.estimate(LARGE, "a100", dtype="fp16"), cdmpp.estimate("zoo:mobilenet_v2", "rtx-4090")
    classes = shipped_predictor().card["whole_models"]["vendor"]["interval_by_class"]
    assert factors(product) == pytest.approx(classes["products"], 1e-3)
    assert factors(network)[1] / factors(network)[0] > 1.1 * factors(product)[1] / factors(product)[0]


def test_other_figures_under_a_measured_name_are_a_spec_sheet():
    result = cdmpp.estimate(mlp(), replace(find_device("a100"), bandwidth_gbs=3000), dtype="fp16")
    assert (result.evidence, result.interval_widened_by) == ("spec-sheet", ("spec-sheet",))


def test_tasks_far_from_the_training_data_widen_the_range():
    near, far = (cdmpp.estimate("zoo:resnet18", "l40s", dtype=dtype) for dtype in ("fp16", "fp8"))
    assert far.interval_widened_by == ("far-tasks",)
    assert factors(far)[0] < factors(near)[0] and factors(far)[1] > factors(near)[1]
    assert any("of the time is in tasks far from the training data" in line for line in far.assumptions)


def test_the_text_names_both_reasons(cli, tmp_path):
    path = save(mlp(), tmp_path / "mlp.onnx")
    text = " ".join(cli("estimate", "zoo:resnet18", "--device", "rtx-4090", "--dtype", "fp8").stdout.split())
    assert "widened for a device known only from its spec sheet and tasks far from the training data" in text
    assert "widened" not in cli("estimate", path, "--device", "a100").stdout


def test_one_step_of_a_decoder_has_the_range_of_a_further_token(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}
    (config := tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 1024, **sizes}))
    step, request = (cdmpp.estimate(config, "a100", dims=dims) for dims in ({"seq": 1, "past": 64}, {}))
    assert step.interval_widened_by == ()
    assert factors(step) == pytest.approx([end / request.tpot_ms for end in request.tpot_interval_ms], 0.05)


def test_rankings_diffs_and_csv_give_the_reasons_too(cli, cli_json, tmp_path):
    path, device = save(mlp(), tmp_path / "mlp.onnx"), ("--device", "rtx-4090")
    sides = cli_json("rank", path, *device)["rows"][0], cli_json("diff", path, path, *device)["new"]
    assert [side["interval_widened_by"] for side in sides] == [["spec-sheet"]] * 2
    for command in ("estimate", "rank"):
        rows = csv.DictReader(cli(command, path, *device, "--format", "csv").stdout.splitlines())
        assert next(rows)["interval_widened_by"] == "spec-sheet"


def test_far_tasks_widen_by_their_share_and_never_narrow():
    assert Interval((0.8, 1.2), (0.6, 2.0), far_share=0.25).factors == pytest.approx((0.75, 1.4))
    narrower = Interval((0.8, 1.2), (0.9, 1.1), far_share=1)
    assert (narrower.factors, narrower.reasons) == ((0.8, 1.2), ())


@pytest.mark.parametrize(
    ("shape", "dtype", "far"),
    [
        (MatMul(1, 8, 64, 64), "fp16", False),
        (MatMul(1, 8, 64, 64), "bf16", False),
        (MatMul(1, 8, 64, 64), "int8", True),
        (MatMul(1, 8, 64, 65), "fp16", True),
        (MatMul(1, 31, 64, 64), "fp16", True),
        (Rows(8, 64, 2, 1, False), "fp16", True),
    ],
)
def test_far_is_another_kind_or_dtype_or_a_larger_size(shape, dtype, far):
    trained = [Workload(MatMul(1, m, 64, 64), "fp16") for m in range(1, 31)] + [Workload(MatMul(1, 1, 1, 1), "int8")]
    assert is_far(Workload(shape, dtype), reach_of(trained)) is far


def test_only_a_runtime_whose_kernels_were_timed_narrows_its_range_for_products(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2, "num_attention_heads": 32}
    (config := tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 1024, **sizes}))
    prompts = [cdmpp.estimate(config, "a100", runtime=x, dims={"seq": 512, "past": 0}) for x in ("vendor", "llama-cpp")]
    timed, other = (x.interval_ms[1] / x.interval_ms[0] for x in prompts)
    assert timed < 1.9 < other
