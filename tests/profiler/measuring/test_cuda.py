"""The GPU's paths. Without one: the programs are built, and CUPTI is a stand-in that records what it is told."""

import io
import re
import shutil
import subprocess
import sys
import types
import zipfile

import pytest

from cdmpp.e2e.sizes import Sizes
from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring import nvidia
from cdmpp.profiler.measuring.host import Setup, detect_host, device_of
from cdmpp.profiler.measuring.models import read_models, subjects_of
from cdmpp.profiler.measuring.tvm_backend import TvmBackend
from cdmpp.profiler.measuring.tvm_model import compile_model
from cdmpp.zoo.finding import find_device
from processes import products, trials

CUDA = Setup("tvm", "cuda", 1)


def has_gpu():
    try:
        return bool(nvidia.describe_gpu())
    except DeviceError:
        return False


def gpu_host(name="", arch="sm_80", sms=0, mebibytes=0):
    host = detect_host(Setup("tvm", "cpu", 1), 1)
    return host._replace(gpu=name, gpu_arch=arch, gpu_sms=sms, gpu_bytes=mebibytes * 2**20)


@pytest.fixture(scope="module")
def subjects():
    """The smallest convolution, product, pooling and normalisation of two real networks."""
    every = subjects_of(read_models(["zoo:resnet18", "zoo:bert_base"], Sizes(), None, CUDA), "tvm")
    every.sort(key=lambda subject: -sum(tensor.size for tensor in subject.task.tensors.values()))
    return list({subject.task.kind: subject for subject in every}.values())


@pytest.mark.parametrize("arch", ["sm_70", "sm_80", "sm_90"])
def test_cuda_source_builds_without_a_gpu(arch, subjects, tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")  # as on a machine without one
    backend = TvmBackend(CUDA, gpu_host(arch=arch), remote=True)
    assert {subject.task.kind for subject in subjects} >= {"conv", "matmul", "pool", "rows", "pointwise"}
    for subject in subjects:
        definition = backend.define(subject.task, subject.inputs)
        schedule = backend.first_schedule(definition)
        (kernels,) = backend.compile(definition, schedule).imports
        source = kernels.inspect_source()
        assert re.search(r'extern "C" __global__ void __launch_bounds__\(\d+\) main_kernel', source)
        assert "threadIdx.x" in source and (subject.task.kind != "conv" or "__shared__" in source)
    with zipfile.ZipFile(io.BytesIO(backend.build(definition, schedule))) as objects:
        assert any(b"__global__" in objects.read(name) for name in objects.namelist())
    nvcc = shutil.which("nvcc")
    if nvcc and arch in subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True).stdout.split():
        (tmp_path / "k.cu").write_text(source)
        subprocess.run([nvcc, "-cubin", f"-arch={arch}", "k.cu"], cwd=tmp_path, check=True)
        assert b"main_kernel" in (tmp_path / "k.cubin").read_bytes()


def test_a_whole_model_builds_for_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
    (model,) = read_models([str(products(tmp_path / "m.onnx", 2))], Sizes(), None, CUDA)
    (host,) = compile_model(model.graph, TvmBackend(CUDA, gpu_host()), {}).mod.imports
    assert len(set(re.findall(r"task_\w+_kernel", host.imports[0].inspect_source()))) == 2


def test_cupti_sums_the_activities_of_the_calls_alone(monkeypatch):
    callbacks, enabled, pending = [], [], []

    def flush(_):
        callbacks[1]([pending.pop() for _ in list(pending)])

    def run(calls):
        pending.extend(types.SimpleNamespace(start=1000 * i, end=1000 * i + 250) for i in range(1, 2 * calls + 1))

    cupti = types.SimpleNamespace(
        activity_register_callbacks=lambda *given: callbacks.extend(given),
        activity_enable=enabled.append,
        activity_flush_all=flush,
        ActivityKind=types.SimpleNamespace(CONCURRENT_KERNEL="kernel", MEMCPY="copy", MEMSET="fill"),
    )
    monkeypatch.setitem(sys.modules, "cupti", types.SimpleNamespace(cupti=cupti))
    clock = nvidia.KernelClock()
    run(7)  # the warm-up
    assert (clock.seconds(run, 10), enabled[0]) == (pytest.approx(5e-6), "kernel")
    with pytest.raises(RuntimeError, match="no kernel"):
        clock.seconds(lambda calls: None, 1)


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        (("NVIDIA A100-SXM4-40GB", "sm_80", 108, 40326), "a100-sxm4-40gb"),
        (("NVIDIA A100 80GB PCIe", "sm_80", 108, 81038), "a100-pcie-80gb"),
        (("NVIDIA H100 80GB HBM3", "sm_90", 132, 81008), "h100-sxm"),
        (("NVIDIA H200", "sm_90", 132, 143167), "h200-sxm"),
        (("Tesla T4", "sm_75", 40, 14918), "t4"),
        (("NVIDIA A10G", "sm_86", 80, 22503), "a10g"),
        (("NVIDIA GeForce RTX 3090 Ti", "sm_86", 84, 24245), None),
        (("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "sm_80", 14, 4864), None),
    ],
)
def test_a_gpu_is_found_in_the_catalogue_only_if_its_figures_agree(reported, name):
    assert device_of(gpu_host(*reported), CUDA, None) == (name and find_device(name))


def test_a_device_of_another_architecture_is_refused():
    with pytest.raises(DeviceError, match="which is sm_75"):
        device_of(gpu_host("Tesla T4", "sm_75"), CUDA, find_device("a100"))


@pytest.mark.skipif(has_gpu(), reason="needs a machine without a GPU")
def test_without_a_gpu_nothing_falls_back_to_the_cpu(tmp_path, refusal):
    model = products(tmp_path / "m.onnx", 1)
    assert "NVIDIA GPU" in refusal("profile", model, "--store", tmp_path / "store.db", "--provider", "cuda")
    assert re.search("no provider 'tensorrt'|NVIDIA GPU", refusal("measure", model, "--provider", "TensorRT"))


@pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU and the extra `cuda`")
@pytest.mark.parametrize("runtime", ["tvm", "onnxruntime"])
def test_on_a_gpu(runtime, tmp_path, cli_json):
    if (
        runtime == "onnxruntime"
        and "CUDAExecutionProvider" not in pytest.importorskip(runtime).get_available_providers()
    ):
        pytest.skip("needs onnxruntime-gpu")
    flags = products(tmp_path / "m.onnx", 3), "--runtime", runtime, "--provider", "cuda"
    report = cli_json("profile", *flags, "--store", tmp_path / "store.db", "--trials", 8)
    assert report["host"]["gpu"] and not report["failed"]
    assert all(0.2 < trial.latency_us < 1000 for trial in trials(tmp_path / "store.db").values())
    assert cli_json("measure", *flags)["estimate_error"] is not None
