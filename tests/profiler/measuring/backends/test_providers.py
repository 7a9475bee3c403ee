"""ONNX Runtime's providers for NVIDIA GPUs, against a stand-in for its session."""

import asyncio
import contextlib
import os
import sys
import types

import numpy as np
import onnxruntime
import pytest

from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring import nvidia
from cdmpp.profiler.measuring.backends import onnxruntime as onnxruntime_backend
from cdmpp.profiler.measuring.backends.backend import Executable, TimingJob
from cdmpp.profiler.measuring.bench import LocalBench
from cdmpp.profiler.measuring.checking import Check
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.ort import tensorrt
from cdmpp.profiler.measuring.timing import QUICK, RunTiming
from cdmpp.zoo.cpus import usable_cores
from helpers import model
from slow_engines import SlowToBuild

PROVIDERS = ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]
LOGGED = (
    b"\x1b[1;31m2026-01-01 10:00:00.1 [E:onnxruntime:Default, provider_bridge_ort.cc:1 operator()] bridge.cc:2 Get()"
    b" [ONNXRuntimeError] : 1 : FAIL : Failed to load library p.so with error: libcublasLt.so.13: cannot open\n\x1b[m\n"
)


@pytest.fixture
def load(monkeypatch, tmp_path):
    """It returns what the session was opened with."""
    seen = {}

    def session(model, options, providers, **_):
        seen.update(dict(providers), override=os.environ.get("NVIDIA_TF32_OVERRIDE"))
        return types.SimpleNamespace(get_providers=lambda: PROVIDERS)

    def load(provider="tensorrt", tf32=False, size=8, dtype="float32", weight=1, run=float):
        monkeypatch.setattr(onnxruntime_backend, "_bound", lambda *_: Executable(run, list))
        proto = model("g (float[n] x, float[1] w) => (float[n] y) { y = Mul(x, w) }")
        setup, weights = Setup("onnxruntime", provider, 1, tf32), {"w": np.full(1, weight, dtype)}
        onnxruntime_backend.load_proto(setup, proto, weights, {"x": np.zeros(size, dtype)}, wholly=True)
        return dict(seen)

    monkeypatch.setenv("CDMPP_HOME", str(tmp_path))
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setattr(nvidia, "describe_gpu", lambda: {"gpu": "Tesla T4"})
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: PROVIDERS)
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    return load


def folder_of(seen):
    return seen[PROVIDERS[0]]["trt_engine_cache_path"]


@pytest.mark.parametrize("raises", [False, True])
def test_the_missing_library_is_named(load, monkeypatch, raises):
    def session(*_, **__):
        os.write(2, LOGGED)
        if raises:
            raise RuntimeError("Nodes are assigned to the CPU")
        return types.SimpleNamespace(get_providers=lambda: PROVIDERS[2:])

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    with pytest.raises(
        DeviceError, match=r"cuda: Failed to load library p.so with error: libcublasLt.so.13: cannot open\."
    ):
        load("cuda")


@pytest.mark.parametrize(("tf32", "override"), [(False, "0"), (True, None)])
def test_tf32_is_as_it_is_recorded(load, tf32, override):
    seen = load(tf32=tf32)
    assert (seen["override"], seen[PROVIDERS[1]]) == (override, {"use_tf32": int(tf32)})


def test_an_engine_serves_only_what_it_was_built_for(load):
    first, half = load(), load(dtype="float16")
    assert folder_of(load()) == folder_of(first)
    assert len({folder_of(seen) for seen in (first, half, load(tf32=True), load(size=9), load(weight=2))}) == 5
    assert [seen[PROVIDERS[0]]["trt_fp16_enable"] for seen in (first, half)] == [False, True]


def test_an_engine_is_kept_until_it_fails_or_the_cache_is_full(load, monkeypatch, tmp_path):
    engine = tmp_path / folder_of(load()) / "a.engine"
    engine.write_bytes(b"plan")
    load()
    assert engine.exists()
    with pytest.raises(ZeroDivisionError):
        load(run=lambda calls: calls / 0)
    load()
    assert not engine.exists()
    engine.write_bytes(b"plan")
    monkeypatch.setattr(tensorrt, "_MOST_BYTES", 3)
    load(size=9)
    assert not engine.exists()


def test_a_build_does_not_count_against_the_timeout_of_a_run(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    backend = SlowToBuild(
        Setup("onnxruntime", "tensorrt", 1), SlowToBuild.detect_host(Setup("onnxruntime", "cpu", 1), 1)
    )
    outcomes = []
    with contextlib.closing(LocalBench(backend, usable_cores()[:1], timeout_s=SlowToBuild.BUILD_S / 2)) as bench:
        for binary in (b"good", b"bad"):
            asyncio.run(bench.time([TimingJob(binary, Check((), (), (), 0))], QUICK, lambda _, x: outcomes.append(x)))
    assert isinstance(outcomes[0], RunTiming) and outcomes[1] == ("build", "no such engine")
