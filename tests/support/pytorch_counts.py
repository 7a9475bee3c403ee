"""Count PyTorch's own operators, work and memory on the CPU."""

from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode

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
