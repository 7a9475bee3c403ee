"""What modules do beside their layers, held to PyTorch on the CPU: losses, writes in place, work on weights alone."""

import io
import warnings

import onnx
import pytest
import torch
from pytorch_counts import FORMULAS, Dispatched, allocated_peak
from torch import nn
from torch.nn import functional
from torch.utils import flop_counter

import cdmpp


class Calling(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def weight(*shape, trained=True):
    return nn.Parameter(torch.randn(shape), trained)


def merged_adapter():
    def forward(self, x):
        return functional.linear(self.first(x), self.base + self.up @ self.down)

    parts = {"base": weight(256, 256, trained=False), "up": weight(256, 16), "down": weight(16, 256)}
    return Calling(forward, first=nn.Linear(256, 256), **parts), torch.randn(16, 256)


def learnt_positions():
    def forward(self, x):
        return self.head(x + self.positions(torch.arange(x.shape[1], device=x.device))) * self.scale

    parts = {"positions": nn.Embedding(4096, 64), "head": nn.Linear(64, 1), "scale": weight(1)}
    return Calling(forward, **parts), torch.randn(4, 16, 64)


def own_loss():
    def forward(self, x):
        return functional.cross_entropy(self.head(self.table(x)), x)

    return Calling(forward, table=nn.Embedding(2000, 16), head=nn.Linear(16, 2000)), torch.randint(2000, (512,))


def noisy_regression():
    def forward(self, x):
        return functional.mse_loss(self.outer(self.inner(x + torch.randn_like(x)).relu()), x)

    return Calling(forward, inner=nn.Linear(32, 512), outer=nn.Linear(512, 32)), torch.randn(512, 32)


def in_place():
    activations = [nn.LeakyReLU, nn.ELU, nn.LeakyReLU, nn.SiLU, nn.LeakyReLU, nn.ReLU6]
    layers = (layer for kind in activations for layer in (nn.Linear(32, 32), nn.BatchNorm1d(32), kind(inplace=True)))
    return nn.Sequential(*layers), torch.randn(4096, 32)


def halves():
    def forward(self, x):
        y = self.inner(x)
        return self.outer(y[:, :64] * y[:, 64:] + functional.linear(x, self.packed.chunk(2)[0]) * (x @ self.whole))

    parts = {"packed": weight(128, 64), "whole": weight(64, 64)}
    return Calling(forward, inner=nn.Linear(64, 128), outer=nn.Linear(64, 8), **parts), torch.randn(512, 64)


def shared_heads():
    def forward(self, x):
        query, key = (layer(x).unflatten(2, (-1, 16)).transpose(1, 2) for layer in (self.query, self.key))
        value = self.value(x).unflatten(2, (-1, 16)).transpose(1, 2)
        return self.out(functional.scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(1, 2).flatten(2))  # fmt: skip

    parts = {"query": nn.Linear(64, 64), "key": nn.Linear(64, 16), "value": nn.Linear(64, 16), "out": nn.Linear(64, 64)}
    return Calling(forward, **parts), torch.randn(16, 64, 64)


def time_major():
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0)
    return Calling(lambda self, x: self.layer(self.first(x)), first=nn.Linear(64, 64), layer=layer), torch.randn(
        32, 8, 64
    )


def unused_branch():
    def forward(self, x):
        functional.scaled_dot_product_attention(*[functional.layer_norm(x, [16])] * 3).clone()
        return self.head(x)

    return Calling(forward, head=nn.Linear(16, 16)), torch.randn(2, 2, 4, 16)


def estimate(model, x=None, **settings):
    return cdmpp.estimate(
        model, example_inputs=x if x is None else (x,), device="a100", runtime="torch-eager", **settings
    )


def exported(module, x):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (x,), file, dynamo=False, opset_version=17)
    return onnx.ModelProto.FromString(file.getvalue())


each_module = pytest.mark.parametrize(
    "build", [merged_adapter, learnt_positions, own_loss, noisy_regression, in_place, halves, shared_heads, time_major]
)


@each_module
def test_inference_operators(build):
    module, x = build()
    with torch.no_grad(), Dispatched() as dispatched:
        module.eval()(x)
    assert len(estimate(module, x).kernels) == dispatched.names.total()


@each_module
def test_training_operators_and_flops(build):
    module, x = build()
    seed = torch.ones(())
    with Dispatched() as dispatched:
        output = module(x)
        (output.mean() if output.dim() else output).backward(seed)
    with flop_counter.FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
        module(x).mean().backward()
    ours = estimate(module, x, train=True, optimizer="none")
    assert len(ours.kernels) == pytest.approx(dispatched.names.total(), rel=0.05), dispatched.names
    assert 2 * ours.macs == pytest.approx(counter.get_total_flops(), rel=0.02)
    assert {notice.code for notice in ours.warnings} <= {"not-validated"}


@each_module
def test_training_memory(build):
    if build is shared_heads:
        pytest.skip("We give each query head its own key and value gradients, which the CPU's kernel does not.")
    module, x = build()
    peak = allocated_peak(module, x, torch.optim.Adam(module.parameters(), foreach=True))
    assert estimate(module, x, train=True).peak_memory_bytes == pytest.approx(peak, rel=0.1)


def test_a_call_that_no_output_needs_is_still_issued():
    module, x = unused_branch()
    assert len(estimate(module, x, dtype="fp16").kernels) == 4
    assert estimate(module, x, train=True, autocast=True, dtype="fp16").latency_ms > 0
    assert len(cdmpp.estimate(module, example_inputs=(x,), device="a100", runtime="torch-compile").kernels) == 1


def test_an_exported_cross_entropy_keeps_its_probabilities():
    module, x = own_loss()
    peak = allocated_peak(module, x, torch.optim.Adam(module.parameters(), foreach=True))
    assert estimate(exported(module, x), train=True).peak_memory_bytes == pytest.approx(peak, rel=0.1)


def test_an_export_has_no_gradient_for_noise_or_a_rotary_table():
    def forward(self, x):
        y = self.first(x) * self.table
        return self.second(y + torch.randn_like(y)) * self.table

    module, x = Calling(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8, bias=False)), torch.randn(4, 16, 8)
    module.register_buffer("table", torch.randn(16, 8))
    both = estimate(module, x, train=True), estimate(exported(module, x), train=True)
    assert len({sum(kernel.phase == "backward" for kernel in one.kernels) for one in both}) == 1
