"""`--runtime tvm`, `--database` and `--explain`."""

import csv
import io

import pytest

import cdmpp
from cdmpp.e2e.pricing.tvm_schedules import CANDIDATES
from cdmpp.e2e.programs.ast_cache import compact_asts
from cdmpp.e2e.programs.program import Scheduled
from cdmpp.e2e.schedules.ansor.sketches import candidates, workload_key
from cdmpp.predictor.ast.compact import NAMES
from cdmpp.predictor.inputs import schedule_inputs
from cdmpp.predictor.trained import shipped_predictor
from cdmpp.predictor.workload import MatMul, Workload
from cdmpp.zoo.lookup import find_device
from helpers import kernels_of, model
from tuning import THREADS, dense, write_database, write_old_database

LAYERS = model("g (float[64,32] x) => (float[] y) { h = MatMul(x, v) y = MatMul(h, w) }", v=(32, 256), w=(256, 48))
RESNET = ("estimate", "zoo:resnet18", "--device", "v100")


def codes(result):
    return {notice.code for notice in result.warnings}


def test_a_kernel_takes_the_candidate_with_the_least_cautious_time():
    key = workload_key(Workload(MatMul(1, 64, 256, 32), "fp32"))
    programs = [Scheduled("ansor", key, steps) for steps in candidates(key, CANDIDATES)]
    asts = compact_asts(programs)
    times = shipped_predictor().predict(schedule_inputs([asts[p] for p in programs], [find_device("t4")] * len(asts)))
    first = cdmpp.estimate(LAYERS, "t4", runtime="tvm").kernels[0]
    assert first.latency_us == pytest.approx(times.latency_us[times.cautious_us.argmin()], abs=1e-3)
    assert first.latency_us < sorted(times.latency_us)[len(programs) // 4]


def test_the_estimate_says_what_it_rests_on(cli_json):
    data, vendor = cli_json(*RESNET, "--runtime", "tvm"), cli_json(*RESNET)
    assert (data["runtime"], data["dtype"], data["evidence"]) == ("tvm", "fp32", "kernels")
    assert {kernel["schedule"] for kernel in data["kernels"]} == {"candidate"}
    assert [warning["code"] for warning in data["warnings"]] == ["not-validated"]
    assert (data["macs"], data["estimator_id"] == vendor["estimator_id"]) == (vendor["macs"], False)
    assert "no-tensor-cores" in codes(cdmpp.estimate(LAYERS, "a100", runtime="tvm", dtype="fp16"))


def test_a_slower_device_and_a_larger_batch_take_longer():
    cases = (("v100", 1), ("k80", 1), ("k80", 16))
    times = [cdmpp.estimate("zoo:resnet18", name, runtime="tvm", batch=batch).latency_ms for name, batch in cases]
    assert 2 * times[0] < times[1] < times[2] / 4


def test_attention_is_not_one_kernel():
    kinds = [{k.kind for k in cdmpp.estimate("zoo:bert_base", "t4", runtime=r).kernels} for r in ("vendor", "tvm")]
    assert ["attention" in found for found in kinds] == [True, False]


@pytest.mark.parametrize("write", [write_database, write_old_database])
def test_the_fastest_record_of_a_database_is_the_program_that_is_scored(tmp_path, write):
    results = []
    for fastest in (0, 2):
        costs = [1e-5 if trial == fastest else 2e-5 for trial in range(3)]
        folder = write(tmp_path / str(fastest), kernels_of(LAYERS)[:1], costs)
        result = cdmpp.estimate(LAYERS, "a100", database=folder, explain="matmul_0")
        assert (result.runtime, [kernel.schedule for kernel in result.kernels]) == ("tvm", ["database", "candidate"])
        assert result.explanation[0].compact_ast[0].features["threads"] == THREADS[fastest]
        assert any(line.startswith("1 of 2 kernels take their schedule") for line in result.assumptions)
        results.append(result)
    assert len({result.latency_ms for result in results}) == len({result.estimator_id for result in results}) == 2


def test_a_database_of_another_model_or_chip_is_said_to_be(tmp_path):
    assert "record-not-used" in codes(
        cdmpp.estimate(LAYERS, "a100", database=write_database(tmp_path / "a", [dense()]))
    )
    elsewhere = cdmpp.estimate(LAYERS, "t4", database=write_database(tmp_path / "b", kernels_of(LAYERS)))
    assert any("tuned for sm_80" in line for line in elsewhere.assumptions)


@pytest.mark.parametrize("runtime", ["vendor", "tvm"])
def test_explain_shows_the_loop_nest_and_the_compact_ast(cli, cli_json, runtime):
    command = *RESNET, "--runtime", runtime, "--explain"
    data = cli_json(*command, "stem.bn")
    (program,) = data["explanation"]
    assert program["kernel"] == "conv_0"
    engine_adds = 0.5 if runtime == "vendor" else 1e-4
    assert data["kernels"][0]["latency_us"] == pytest.approx(program["latency_us"], rel=engine_adds)
    assert sum("leaf" in line for line in program["loop_nest"]) == len(program["compact_ast"])
    assert tuple(program["compact_ast"][0]["features"]) == NAMES
    table = cli(*command, "conv_0").stdout
    assert all(text in table for text in ("Loop nest of conv_0", "(blockIdx.", "Compact AST", "read1.unique"))
    sheet = csv.DictReader(io.StringIO(cli(*command, "conv_0", "--format", "csv").stdout))
    assert [int(row["position"]) for row in sheet] == [leaf["position"] for leaf in program["compact_ast"]]


def test_a_narrow_terminal_cuts_no_figure_short(cli, monkeypatch):
    def last_rows():
        lines = cli(*RESNET, "--runtime", "TVM", "--explain", "conv_0").stdout.splitlines()
        return [line.split() for line in lines if line.startswith(("read", "kernel_"))]

    wide = last_rows()
    monkeypatch.setenv("COLUMNS", "30")
    assert wide and last_rows() == wide


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--explain conv0", "conv_0"),
        ("--database nowhere", "nowhere does not exist"),
        ("--database nowhere --runtime vendor", "Use --runtime tvm"),
        ("--runtime tvm --dtype tf32 --device a100", "tf32"),
    ],
)
def test_bad_usage_gets_one_line(refusal, flags, message):
    assert message in refusal(*RESNET, *flags.split())
