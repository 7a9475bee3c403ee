"""The GPU's paths. Without one: the programs are built, and CUPTI is a stand-in that records what it is told."""

import io
import itertools
import re
import shutil
import subprocess
import sys
import types
import zipfile

import onnx
import pytest

from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.errors import DeviceError, SkipError
from cdmpp.profiler.calibrating.matching import ran_on
from cdmpp.profiler.importing.log_devices import LogDevice, Target
from cdmpp.profiler.measuring import nvidia
from cdmpp.profiler.measuring.backends.backend import Executable, TimingJob
from cdmpp.profiler.measuring.backends.tvm import TvmBackend, compile_model
from cdmpp.profiler.measuring.checking import Check
from cdmpp.profiler.measuring.host import Setup, device_of
from cdmpp.profiler.measuring.models import read_models, runnable_tasks
from cdmpp.profiler.measuring.timing import Budget
from cdmpp.zoo.lookup import find_device
from helpers import model
from processes import products, trials

CUDA = Setup("tvm", "cuda", 1)


def has_gpu():
    try:
        return bool(nvidia.describe_gpu())
    except DeviceError:
        return False


def gpu_host(name="", arch="sm_80", sms=0, mebibytes=0):
    host = TvmBackend.detect_host(Setup("tvm", "cpu", 1), 1)
    return host._replace(gpu=name, gpu_arch=arch, gpu_sms=sms, gpu_bytes=mebibytes * 2**20)


@pytest.fixture(scope="module")
def runnables():
    """The smallest convolution, product, pooling and normalisation of two real networks."""
    every = runnable_tasks(read_models(["zoo:resnet18", "zoo:bert_base"], Sizes(), None, CUDA), "tvm")
    every.sort(key=lambda runnable: -sum(tensor.size for tensor in runnable.task.tensors.values()))
    return list({runnable.task.kind: runnable for runnable in every}.values())


@pytest.mark.parametrize("arch", ["sm_70", "sm_80", "sm_90"])
def test_cuda_source_builds_without_a_gpu(arch, runnables, tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")  # as on a machine without one
    backend = TvmBackend(CUDA, gpu_host(arch=arch), remote=True)
    assert {runnable.task.kind for runnable in runnables} >= {"conv", "matmul", "pool", "rows", "pointwise"}
    for runnable in runnables:
        definition = backend.define(runnable.task, runnable.inputs)
        schedule = backend.first_schedule(definition)
        (kernels,) = backend.compile(definition, schedule).imports
        source = kernels.inspect_source()
        assert re.search(r'extern "C" __global__ void __launch_bounds__\(\d+\) main_kernel', source)
        assert "threadIdx.x" in source and (runnable.task.kind != "conv" or "__shared__" in source)
    with zipfile.ZipFile(io.BytesIO(backend.build(definition, schedule))) as objects:
        assert any(b"__global__" in objects.read(name) for name in objects.namelist())
    nvcc = shutil.which("nvcc")
    if nvcc and arch in subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True).stdout.split():
        (tmp_path / "k.cu").write_text(source)
        subprocess.run([nvcc, "-cubin", f"-arch={arch}", "k.cu"], cwd=tmp_path, check=True)
        assert b"main_kernel" in (tmp_path / "k.cubin").read_bytes()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_convolutions_build_in_16_bits(dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
    text = "g (float[1,24,12,12] x, float[96,24,3,3] w) => (float[1,96,12,12] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    onnx.save(model(text), tmp_path / "m.onnx")
    (runnable,) = runnable_tasks(read_models([str(tmp_path / "m.onnx")], Sizes(), dtype, CUDA), "tvm")
    backend = TvmBackend(CUDA, gpu_host(), remote=True)
    definition = backend.define(runnable.task, runnable.inputs)
    schedules = itertools.islice(filter(None, (backend.draw(definition, seed) for seed in range(200))), 4)
    sources = [backend.compile(definition, schedule).imports[0].inspect_source() for schedule in schedules]
    assert len(sources) == 4
    if dtype == "bf16" and (nvcc := shutil.which("nvcc")):
        (tmp_path / "k.cu").write_text(min(sources, key=len))
        subprocess.run([nvcc, "-ptx", "-arch=sm_80", "k.cu"], cwd=tmp_path, check=True)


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
        activity_disable=enabled.remove,
        activity_flush_all=flush,
        ActivityKind=types.SimpleNamespace(CONCURRENT_KERNEL="kernel", MEMCPY="copy", MEMSET="fill"),
    )
    monkeypatch.setitem(sys.modules, "cupti", types.SimpleNamespace(cupti=cupti))
    clock = nvidia.KernelClock()
    assert not enabled
    with clock.recording():
        run(7)  # the warm-up
        assert (clock.seconds(run, 10), enabled[0]) == (pytest.approx(5e-6), "kernel")
        with pytest.raises(RuntimeError, match="no kernel"):
            clock.seconds(lambda calls: None, 1)

    class Watching(TvmBackend):
        def load(self, binary, inputs, outputs):
            return Executable(lambda calls: seen.add(bool(enabled)) or run(calls) or 1e-3, list, binary == b"model")

    monkeypatch.setattr(nvidia, "kernel_clock", lambda: clock)
    for binary, recorded in [(b"kernel", True), (b"model", False)]:
        seen = set()
        Watching(CUDA, gpu_host()).time(TimingJob(binary, Check((), (), (), 0)), Budget(0, 1, 1, 0))
        assert (seen, enabled) == ({recorded}, [])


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
        (("NVIDIA H100 80GB HBM3 MIG 7g.80gb", "sm_90", 132, 81008), None),
        (("Tesla V100-SXM2-16GB", "sm_70", 80, 16144), "v100-sxm2-16gb"),
        (("Tesla V100-PCIE-32GB", "sm_70", 80, 32500), "v100-pcie-32gb"),
        (("Tesla V100-SXM2-32GB", "sm_70", 80, 32500), "v100-sxm2-32gb"),
        (("Tesla V100S-PCIE-32GB", "sm_70", 80, 32500), None),
        (("NVIDIA H200 NVL", "sm_90", 132, 143167), "h200-nvl"),
        (("NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm_120", 188, 97250), "rtx-pro-6000-server"),
        (("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "sm_120", 188, 97250), None),
        (("NVIDIA GeForce RTX 4090", "sm_89", 128, 24207), "rtx-4090"),
        (("NVIDIA GeForce RTX 4090", "sm_89", 128, 48500), None),
        (("NVIDIA GeForce RTX 4090 Laptop GPU", "sm_89", 76, 16000), None),
        (("NVIDIA TITAN X (Pascal)", "sm_61", 28, 12196), "titan-x-pascal"),
        (("GeForce GTX TITAN X", "sm_52", 24, 12212), "titan-x-maxwell"),
        (("Orin", "sm_87", 16, 62841), "jetson-agx-orin"),
        (("Orin (nvgpu)", "sm_87", 8, 7620), "jetson-orin-nano"),
        (("Orin", "sm_87", 8, 15656), "jetson-orin-nx"),
        (("Xavier", "sm_72", 8, 31927), "jetson-agx-xavier"),
        (("Xavier", "sm_72", 6, 6854), "jetson-xavier-nx"),
        (("NVIDIA Tegra X1", "sm_53", 1, 3964), "jetson-nano"),
        (("NVIDIA Tegra X1", "sm_53", 1, 1972), "jetson-nano-2gb"),
        (("NVIDIA Tegra X1", "sm_53", 2, 3964), None),
        (("NVIDIA Tegra X2", "sm_62", 2, 7850), "jetson-tx2"),
    ],
)
def test_a_gpu_is_found_in_the_catalogue_only_if_its_figures_agree(reported, name):
    warnings = []
    assert device_of(gpu_host(*reported), CUDA, None, warnings.append) == (name and find_device(name))
    assert len(warnings) == str(name).startswith("jetson")


def test_a_given_device_with_other_figures_is_not_taken_in_silence():
    warnings, a100 = [], find_device("a100")
    assert device_of(gpu_host("NVIDIA A800-SXM4-80GB", "sm_80", 108, 81050), CUDA, a100, warnings.append) == a100
    assert not warnings
    device_of(gpu_host("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "sm_80", 14, 9728), CUDA, a100, warnings.append)
    assert "has 14 SMs" in warnings[0]


def test_jetsons_with_one_chip_are_not_one_machine():
    nano, agx = gpu_host("Orin", "sm_87", 8, 7620), gpu_host("Orin", "sm_87", 16, 62841)
    calibration = types.SimpleNamespace(host=nano._asdict(), setup=CUDA._asdict())
    assert nano.kind != agx.kind and ran_on(calibration, nano, CUDA) and not ran_on(calibration, agx, CUDA)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("a100-80gb-pcie.log", "a100-pcie-80gb"),
        ("A100_40G_run2.log", "a100-sxm4-40gb"),
        ("H100 80GB HBM3.log", "h100-sxm"),
        ("t4-16gb-mobile-net.log", "t4"),
        ("Tesla_V100-SXM2-32GB.log", "v100-sxm2-32gb"),
        ("v100-pcie.log", None),
        ("h200-nvl.log", "h200-nvl"),
        ("rtx-3090-ti.log", None),
        ("laptop_rtx4090.log", None),
        ("rtx-pro-6000-blackwell-max-q.log", "rtx-pro-6000-max-q"),
        ("a100-mig-1g.log", None),
    ],
)
def test_a_path_that_names_a_variant_is_not_taken_for_its_neighbour(path, name):
    device, target = LogDevice(None, ["k80", path]), Target("cuda", "", 0, 0)
    if name:
        assert device.of(target).name == name
    else:
        with pytest.raises(SkipError, match="only near"):
            device.of(target)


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
