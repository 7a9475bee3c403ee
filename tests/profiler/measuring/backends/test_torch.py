"""The PyTorch back ends: on this CPU, and with a mock of CUDA. Nothing here has run on a GPU."""

import contextlib
import math
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

from cdmpp.commands.running import setup_of
from cdmpp.e2e.case import Case
from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.estimator import choose_estimator
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.e2e.pipeline import timeline
from cdmpp.e2e.pricing.in_model import CALL, HOST
from cdmpp.errors import DeviceError
from cdmpp.profiler.calibrating.correction import host_overheads, priced
from cdmpp.profiler.calibrating.probes import chain
from cdmpp.profiler.measuring import torch_steps
from cdmpp.profiler.measuring.backends.torch_eager import TorchEagerBackend
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.models import read_models, runnable_tasks
from cdmpp.profiler.measuring.task_text import read_task, task_text
from cdmpp.zoo.lookup import find_device
from helpers import model

CPU, CUDA = Setup("torch-eager", "cpu", 1), Setup("torch-eager", "cuda", 1)
BRIEF = ("--seconds", 0.02, "--threads", 1)
SMALL = """g (float[2,4,8,8] x) => (float[] y) {
    c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) k = Transpose<perm=[0,1,3,2]>(r) s = MatMul(r, k) p = Softmax(s)
    a = MatMul(p, r) t = Transpose<perm=[0,3,2,1]>(a) f = Flatten(t) y = Gemm(f, u, b) }"""


@pytest.fixture
def small(tmp_path):
    onnx.save(model(SMALL, w=(4, 4, 3, 3), u=(256, 5), b=(5,)), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.fixture(autouse=True)
def _threads_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_a_training_step_is_measured_beside_its_estimate(small, cli_json):
    flags = "--train", "--optimizer", "sgd", "--layout", "nhwc", "--attention", "plain"
    measured = cli_json("measure", small, *flags, "--device", "t4", *BRIEF)
    assert measured["runtime"] == "torch-eager" and measured["host"]["library"].startswith("torch ")
    assert measured["settings"] == {"train": True, "optimizer": "sgd", "layout": "nhwc", "attention": "plain"}
    assert measured["estimated_ms"] == cli_json("estimate", small, *flags, "--device", "t4")["latency_ms"]


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
def test_a_compiled_model_is_measured(small, cli_json):
    assert cli_json("measure", small, "--runtime", "torch-compile", "--device", "cpu", *BRIEF)["estimated_ms"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--runtime", "onnxruntime", "--train"), "--train applies to PyTorch"),
        (("--layout", "nhwc"), "--layout applies to PyTorch"),
        (("--autocast",), "needs a 16-bit --dtype"),
        (("--runtime", "torch-eager", "--optimizer", "sgd"), "applies only to --train"),
        (("--runtime", "torch-eager", "--provider", "tensorrt"), "only cpu and cuda"),
    ],
)
def test_refusals(small, refusal, flags, message):
    assert message in refusal("measure", small, *flags, *BRIEF)


def test_each_operator_is_profiled_and_checked(small, tmp_path, cli_json):
    result = cli_json("profile", small, "--runtime", "torch-eager", "--store", tmp_path / "s.db", "--parallel", 1)
    names = [task["description"].split()[0] for task in result["tasks"]]
    assert names == ["convolution", "relu", "scaled_dot_product_attention", "clone", "addmm"]
    assert (result["failed"], result["skipped"]) == (0, [])


@pytest.mark.parametrize("runtime", ["torch-eager", "torch-compile"])
def test_a_stored_task_is_the_same_task(small, runtime):
    for runnable in runnable_tasks(read_models([str(small)], Sizes(), None, CPU), runtime):
        task = read_task(task_text(runnable.task))
        assert (task.key, task.operator.name) == (runnable.task.key, runnable.task.operator.name)


def test_any_module_can_be_stepped():
    module, seen = torch.nn.Conv2d(2, 2, 3), []
    module.register_forward_hook(lambda _, args, y: seen.append((args[0].stride(1), y.dtype)))
    before, case = module.weight.detach().clone(), Case(dtype="bf16", autocast=True, layout="nhwc", train=True)
    torch_steps.model_executable(torch_steps.step_of(module, [torch.ones(1, 2, 5, 5)], {}, case, CPU, False), CPU).run(
        2
    )
    assert seen == [(1, torch.bfloat16)] * 2
    assert module.weight.dtype == torch.float32 and not torch.equal(module.weight, before)


@pytest.mark.parametrize(("dtype", "wanted"), [(None, (True, False)), ("tf32", (True, True)), ("fp32", (False, False))])
def test_tf32_is_as_in_pytorch_unless_a_dtype_is_given(monkeypatch, dtype, wanted):
    backends = SimpleNamespace(cudnn=SimpleNamespace(), cuda=SimpleNamespace(matmul=SimpleNamespace()))
    monkeypatch.setattr(torch, "backends", backends)
    torch_steps.configure(setup_of("torch-eager", "cuda", 1, dtype))
    assert (backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32) == wanted


def test_pytorch_describes_the_gpu(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(DeviceError, match="built without CUDA"):
        TorchEagerBackend.detect_host(CUDA, 1)
    gpu = SimpleNamespace(name="Tesla T4", major=7, minor=5, multi_processor_count=40, total_memory=15 * 2**30)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "cuda", SimpleNamespace(is_available=lambda: True, get_device_properties=lambda _: gpu))
    host = TorchEagerBackend.detect_host(CUDA, 1)
    assert (host.gpu, host.gpu_arch, host.gpu_sms) == ("Tesla T4", "sm_75", 40)


def test_a_gpus_kernel_is_timed_without_its_host(monkeypatch):
    """On a clock where issuing the kernel takes 20 us, and running it 3."""
    state = SimpleNamespace(now=0.0, captured=0, capturing=False)

    def step():
        state.now += 20e-6
        state.captured += state.capturing

    def replay():
        state.now += 3e-6 * state.captured

    @contextlib.contextmanager
    def capture(graph):
        state.capturing, state.captured = True, 0
        yield
        state.capturing = False

    cuda = SimpleNamespace(CUDAGraph=lambda: SimpleNamespace(replay=replay), graph=capture, synchronize=tuple)
    cuda.Stream, cuda.stream = object, contextlib.nullcontext
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr("cdmpp.profiler.measuring.timing.time", SimpleNamespace(perf_counter=lambda: state.now))
    kernel, whole = torch_steps.kernel_executable(step, CUDA), torch_steps.model_executable(step, CUDA)
    np.testing.assert_allclose([kernel.run(1), kernel.run(100), whole.run(2)], [3e-6, 300e-6, 40e-6])
    assert state.captured == 167  # enough to fill half a millisecond on the GPU


@pytest.mark.parametrize("runtime", ["torch-eager", "torch-compile"])
def test_a_chain_of_empty_kernels_gives_the_hosts_time(runtime):
    device = find_device("a100")
    estimator = choose_estimator(device, runtime)
    precision, passes = estimator.runtime.precision(Case(), device), estimator.runtime.passes(Case())
    long_chain, _ = priced(timeline(Cutter(chain(257).task.graph), precision, estimator, 1, passes), estimator, 1)
    constants = host_overheads({1: 10 + 8, 257: 10 + 8 * 257}, long_chain, device.launch_gap_us)
    if runtime == "torch-compile":
        assert HOST not in constants
    else:
        assert constants[CALL] == 10 and math.isclose(long_chain.total_us(constants), 10 + 8 * 257, rel_tol=0.01)
