"""Calibrating PyTorch on a GPU, from made-up times. They test the way from trials to constants, and not accuracy."""

import itertools
import math
from collections import Counter
from types import SimpleNamespace

from cdmpp.e2e.estimator import choose_estimator
from cdmpp.e2e.pricing.in_model import CALL, HOST
from cdmpp.e2e.runtimes import find_runtime, runtime_names
from cdmpp.profiler.calibrating import probes, saving
from cdmpp.profiler.calibrating.on_device import Calibrator
from cdmpp.profiler.calibrating.pool import pool_tasks
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.task_text import task_text
from cdmpp.profiler.training.trial_data import featurised, identity_of
from cdmpp.zoo.calibrated import Calibration
from cdmpp.zoo.dtypes import DTYPES
from cdmpp.zoo.lookup import find_device
from helpers import ROOT

CUDA = Setup("torch-eager", "cuda", 1, tf32=True, tf32_convolutions_only=True)


def test_every_kind_of_kernel_can_be_learned_in_pytorchs_default_precision():
    device, by_kind = find_device("a100"), {x.task.kind: x.task for x in pool_tasks(range(6), CUDA, None, 0)}
    trials = [
        SimpleNamespace(runtime=CUDA.runtime, workload=task_text(task), device=device, tf32=CUDA.runs_tf32(kind))
        for kind, task in by_kind.items()
    ]
    assert featurised(trials, lambda *_: None, Counter()).trials == trials
    dtypes = {kind: identity_of(trial)[1] for kind, trial in zip(by_kind, trials, strict=True)}
    assert (dtypes["conv"], dtypes["matmul"], dtypes["attention"]) == ("tf32", "fp32", "fp32")


def test_the_hosts_time_is_kept_and_terms_that_the_kernels_taught_are_dropped(tmp_path):
    device, chains = find_device("a100"), {length: probes.chain(length) for length in probes.CHAINS}
    networks = list(itertools.islice(probes.network_probes(CUDA.runtime, None), 3))
    times = {runnable: 10 + 5 * length for length, runnable in chains.items()}
    times |= {probe.runnable: 10 * len(probe.graph.nodes) for probe in networks}
    profiler = SimpleNamespace(trials=lambda runnable: [SimpleNamespace(latency_us=times[runnable])])
    calibrator = Calibrator("mine", tmp_path, CUDA, None, "finetune", [], print, print)
    start = Calibration(None, 0, {}, (0.9, 1.1), {}, CUDA._asdict(), {}, {})
    files, rounds = saving.files_in(ROOT / "zoo/predictor"), SimpleNamespace(chains=chains, probes=networks)
    constants = calibrator._in_context(start, device, files, rounds, profiler).correction
    assert constants[CALL] == 10 and math.isfinite(constants[HOST])
    terms = choose_estimator(device, CUDA.runtime).runtime.terms
    dropped = constants.keys() & terms.keys()
    assert dropped and not any(constants[name] or terms[name].on_host for name in dropped)


def test_no_term_is_named_as_a_trait():
    """A calibration's constants and a runtime's share one mapping."""
    traits = {
        "all",
        "light",
        "short",
        "memory-bound",
        "residual",
        "conv",
        "grouped-conv",
        "depthwise-conv",
        "matmul",
        *DTYPES,
    }
    assert {name for runtime in runtime_names() for name in find_runtime(runtime).terms} & traits == set()
