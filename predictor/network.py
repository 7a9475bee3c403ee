"""CDMPP's predictor: a transformer over the compact AST's leaves, a device encoder, and a decoder.

It gives the logarithm of a kernel's latency over its physical base.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from cdmpp.predictor.compact_ast import COLUMNS, Floats
from cdmpp.predictor.inputs import Inputs
from cdmpp.predictor.settings import Settings


def positional_encoding(positions: Tensor) -> Tensor:
    """The textbook sinusoids of each leaf's pre-order position, along a new last axis."""
    angles = positions[..., None] / 10000 ** (torch.arange(0, COLUMNS, 2) / COLUMNS)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


class _Scale(nn.Module):
    """Map each column's range in training to [-1, 1], and hold it there: the base extrapolates, not the network."""

    middle: Tensor
    gain: Tensor

    def __init__(self, table: Floats) -> None:
        super().__init__()
        low, high = table.min(axis=0), table.max(axis=0)
        self.register_buffer("middle", torch.from_numpy((low + high) / 2))
        self.register_buffer("gain", torch.from_numpy(np.where(high > low, 2 / np.maximum(high - low, 1e-6), 0)))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.middle) * self.gain).clamp(-1, 1)


class _Layer(nn.Module):
    """A pre-norm encoder layer. PyTorch's own fixes the number of leaves when it is exported."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), *_mlp(width, 2 * width, width))

    def forward(self, x: Tensor, present: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5 + (present[:, None, None, :] - 1) * 1e4
        x = x + self.merge((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        return x + self.feed(x)  # type: ignore[no-any-return]


class Network(nn.Module):
    def __init__(self, training_inputs: Inputs, settings: Settings) -> None:
        super().__init__()
        inputs, width, hidden = training_inputs, settings.width, settings.hidden
        self.settings = settings
        self.scale_leaves = _Scale(inputs.leaves[inputs.positions > 0])
        self.scale_task, self.scale_device = _Scale(inputs.task), _Scale(inputs.device)
        self.embed = nn.Linear(COLUMNS, width)
        self.layers = nn.ModuleList(_Layer(width, settings.heads) for _ in range(settings.layers))
        self.program_encoder = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden))
        self.task_encoder = _mlp(inputs.task.shape[1], hidden, hidden)
        self.device_encoder = _mlp(inputs.device.shape[1], width, hidden)
        self.decoder = nn.Sequential(nn.LayerNorm(hidden), *_mlp(hidden, hidden, hidden, 1))

    def forward(self, leaves: Tensor, positions: Tensor, task: Tensor, device: Tensor) -> Tensor:
        return self.decode(self.encode(leaves, positions), task, device)

    def encode(self, leaves: Tensor, positions: Tensor) -> Tensor:
        present = (positions > 0).float()
        x = self.embed(self.scale_leaves(leaves) + positional_encoding(positions))
        for layer in self.layers:
            x = layer(x, present)
        mean = (x * present[..., None]).sum(1) / present.sum(1, keepdim=True)
        return self.program_encoder(mean)  # type: ignore[no-any-return]

    def decode(self, program: Tensor, task: Tensor, device: Tensor) -> Tensor:
        """`task` and `device` may have a further leading axis, of variants of the same programs."""
        device = self.scale_device(device)
        if self.training:
            # There are only a few dozen devices, each with its sources' own shapes. Blurring the one and sometimes
            # hiding the other stops the network from recognising them in place of learning from their figures.
            device = device + self.settings.device_noise * torch.randn(device.shape[-2:])
            program = program * (torch.rand(len(program), 1) >= self.settings.program_dropout)
        code = program + self.task_encoder(self.scale_task(task)) + self.device_encoder(device)
        return self.decoder(code).squeeze(-1)  # type: ignore[no-any-return]


class Ensemble(nn.Module):
    def __init__(self, members: list[Network]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, leaves: Tensor, positions: Tensor, task: Tensor, device: Tensor) -> Tensor:
        return torch.stack([member(leaves, positions, task, device) for member in self.members]).mean(0)


def _mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.SiLU()]
    return nn.Sequential(*layers[:-1])
