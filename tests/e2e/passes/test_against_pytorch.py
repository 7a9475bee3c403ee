"""Operators, work and memory, held to what PyTorch itself does on the CPU."""

import functools
import io
import warnings
from collections import Counter

import onnx
import pytest
import torch
from pytorch_counts import FORMULAS, Dispatched, allocated_peak
from torch.utils import flop_counter

import cdmpp
from modules import MODULES, bert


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


@each_module
def test_training_flops(estimate, build):
    module, x = build()
    with flop_counter.FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
        module(x).mean().backward()
    assert 2 * estimate(build, train=True).macs == pytest.approx(counter.get_total_flops(), rel=0.02)


@each_module
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_training_memory(estimate, build, optimizer):
    module, x = build()
    stepper = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer](module.parameters(), foreach=True)
    ours = estimate(build, train=True, optimizer=optimizer).peak_memory_bytes
    assert ours == pytest.approx(allocated_peak(module, x, stepper), rel=0.1)
