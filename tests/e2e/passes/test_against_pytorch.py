"""Operators, work and memory, held to what PyTorch itself does on the CPU."""

import functools
import io
import warnings
from collections import Counter

import onnx
import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode

import cdmpp
from modules import MODULES, bert

# They launch no kernel.
ALLOCATING = {"empty", "empty_like", "_unsafe_view", "empty_strided"}
aten = torch.ops.aten


class Dispatched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and (name := operator.overloadpacket.__name__) not in ALLOCATING:
            self.names[name] += 1
        return operator(*args, **(kwargs or {}))


@functools.cache
def exported(build):
    module, x = build()
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (x,), file, dynamo=False, do_constant_folding=False, opset_version=17)
    return onnx.ModelProto.FromString(file.getvalue())


@pytest.fixture(params=["module", "export"])
def estimate(request):
    def run(build, **settings):
        module, x = build()
        given = {"model": module, "example_inputs": (x,)} if request.param == "module" else {"model": exported(build)}
        attention = "plain" if build is bert else "fused"
        return cdmpp.estimate(device="a100", runtime="torch-eager", attention=attention, **given, **settings)

    return run


each_module = pytest.mark.parametrize("build", MODULES)


@each_module
def test_forward_operators(estimate, build):
    module, x = build()
    with torch.no_grad(), Dispatched() as dispatched:
        module.eval()(x)
    ours = Counter(kernel.ops[0] for kernel in estimate(build).kernels)
    assert ours.total() == pytest.approx(dispatched.names.total(), rel=0.05), (ours, dispatched.names)


@each_module
def test_training_operators(estimate, build):
    module, x = build()
    with Dispatched() as forward:
        loss = module(x).mean()
    seed = torch.ones(())
    with Dispatched() as backward:
        loss.backward(seed)
    kernels = estimate(build, train=True, optimizer="none").kernels
    for phase, dispatched in {"forward": forward.names, "backward": backward.names}.items():
        ours = Counter(kernel.ops[0] for kernel in kernels if kernel.phase == phase)
        assert ours.total() == pytest.approx(dispatched.total(), rel=0.05), (phase, ours, dispatched)


def convolution_gradients(dy, x, weight, *rest, out_shape):
    """PyTorch's own formula counts a grouped convolution's weight gradient as if it had no groups."""
    transposed, wanted = rest[4], rest[7]
    return sum(wanted[:2]) * flop_counter.conv_flop_count(x, weight, dy, transposed)


def attention(q, k, v, *_, **__):
    return flop_counter.sdpa_flop_count(q, k, v)


# The counter has no formula for the CPU's fused attention. Its gradient is counted as that of the plain form.
FORMULAS = {
    aten.convolution_backward: convolution_gradients,
    aten._scaled_dot_product_flash_attention_for_cpu: attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda dy, *rest, **_: 2 * attention(*rest),
}


@each_module
def test_training_flops(estimate, build):
    module, x = build()
    with flop_counter.FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
        module(x).mean().backward()
    assert 2 * estimate(build, train=True).macs == pytest.approx(counter.get_total_flops(), rel=0.02)


def allocated_peak(module, x, optimizer):
    """Of a step after the first, with the weights, the optimiser's state and the input."""

    def step():
        output = module(x)
        output.mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        step()
    events = sorted((e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())  # fmt: skip
    states = [value for state in optimizer.state.values() for value in state.values()]
    lasting = sum(tensor.nbytes for tensor in (x, *module.parameters(), *module.buffers(), *states))
    return lasting + int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


@each_module
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_training_memory(estimate, build, optimizer):
    module, x = build()
    stepper = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer](module.parameters(), foreach=True)
    ours = estimate(build, train=True, optimizer=optimizer).peak_memory_bytes
    assert ours == pytest.approx(allocated_peak(module, x, stepper), rel=0.1)
