"""`cdmpp tune`, and the cost model and the runner in MetaSchedule's own hands, on this machine's CPU."""

import json

import numpy as np
import onnx
import pytest
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

import cdmpp
from cdmpp.e2e.programs.program import definition_of, seeded_programs
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.e2e.schedules.metaschedule import sampling
from cdmpp.e2e.schedules.metaschedule.traces import load_workload
from cdmpp.metaschedule import CostModel, Runner
from helpers import graph_of
from processes import products

TARGET = json.dumps({"kind": "llvm", "num-cores": 1})


@pytest.fixture
def task(tmp_path):
    return next(iter(find_runtime("tvm").fuse(graph_of(onnx.load(products(tmp_path / "m.onnx", 1))))))


def test_it_writes_a_standard_database_that_goes_on_and_that_the_other_commands_use(tmp_path, cli_json, refusal, capfd):
    model, folder = products(tmp_path / "m.onnx", 2), tmp_path / "db"
    command = "tune", model, "--database", folder, "--threads", 1
    first = cli_json(*command, "--trials", 4)
    with (folder / "database_tuning_record.json").open("a") as file:
        file.write('[0,[[["GetSBl')  # as a kill leaves it
    report = cli_json(*command, "--trials", 12)
    assert (first["measured"], report["measured"], report["failed"]) == (8, 16, 0)
    assert "evolutionary_search" not in capfd.readouterr().err

    records = ms.database.JSONDatabase(work_dir=str(folder)).get_all_tuning_records()
    assert (
        len({sampling.trace_text(record.as_measure_candidate().sch) + str(record.args_info) for record in records})
        == 24
    )
    assert min(float(x.run_secs[0]) for x in records) * 1e6 == pytest.approx(
        min(x["best_us"] for x in report["tasks"]), abs=1e-3
    )
    assert {kernel.schedule for kernel in cdmpp.estimate(model, "cpu", database=folder).kernels} == {"database"}
    assert (
        cli_json("measure", model, "--database", folder, "--threads", 1, "--seconds", 0.05, "--strict")["runtime"]
        == "tvm"
    )

    path = folder / "database_tuning_record.json"
    path.write_text(other := path.read_text().replace('"num-cores":1', '"num-cores":64'))
    assert "num-cores=64" in refusal(*command) and path.read_text() == other


def test_the_cost_model_learns_from_results_and_is_saved(tmp_path, task):
    candidates = [ms.MeasureCandidate(program.tir(), []) for program in seeded_programs(task, 1)]
    model, context = CostModel("cpu"), sampling.tune_context(load_workload(definition_of(task)), TARGET, None)
    before = model.predict(context, candidates)
    results = [ms.runner.RunnerResult([10e-6 / rate], None) for rate in before[:8]]  # invented: ten times as slow
    model.update(context, candidates[:9], [*results, ms.runner.RunnerResult(None, "it crashed")])
    assert np.median(before / model.predict(context, candidates)) == pytest.approx(10, rel=0.15)
    model.save(str(tmp_path / "model"))
    (other := CostModel("cpu")).load(str(tmp_path / "model"))
    np.testing.assert_allclose(other.predict(context, candidates), model.predict(context, candidates), rtol=1e-5)
    with pytest.raises(RuntimeError, match="not a saved cost model"):
        other.load(str(tmp_path / "m.onnx"))


def test_metaschedule_tunes_with_both(tmp_path, task):
    @derived_object
    class Builder(ms.builder.PyBuilder):
        """What LocalBuilder makes, without the processes that take long to start."""

        def build(self, inputs):
            built = (tvm.tirx.build(x.mod, target=x.target) for x in inputs)
            return [ms.builder.BuilderResult(ms.builder.local_builder.default_export(x), None) for x in built]

    module, strategy = (
        load_workload(definition_of(task)),
        ms.search_strategy.EvolutionarySearch(population_size=16, init_min_unmeasured=8),
    )
    context = sampling.tune_context(module, TARGET, sampling.space_generator(TARGET), strategy, 1)
    database = ms.tune_tasks(
        tasks=[context],
        task_weights=[1.0],
        work_dir=str(tmp_path),
        max_trials_global=8,
        num_trials_per_iter=4,
        builder=Builder(),
        runner=Runner(threads=1),
        cost_model=CostModel("cpu"),
    )
    times = [float(record.run_secs[0]) for record in database.get_all_tuning_records()]
    assert len(times) == 8 and 0 < min(times) <= max(times) < 1
    assert database.query_schedule(module, tvm.target.Target(TARGET), "main") is not None


def test_the_runner_reports_a_bad_artifact_as_that_candidates_error(tmp_path):
    (result,) = Runner(threads=1).run([ms.runner.RunnerInput(str(tmp_path / "gone.tar"), "cpu", [])])
    assert "gone.tar is not the tar archive" in result.result().error_msg
