"""CDMPP's predictor: a transformer over the compact AST's leaves, a device encoder, and a decoder.

It gives two logarithms: of a kernel's latency over its physical base, and of the factor by which it may be slower.
The heads share the transformer, and each has its own encoders and decoder.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from cdmpp.predictor.ast.compact import Floats
from cdmpp.predictor.heads import CPU_SCHEDULE, GPU_LIBRARY
from cdmpp.predictor.heads.cpu_schedule import RESOURCES, SLOTS
from cdmpp.predictor.heads.library import MISALIGNMENTS, STARTS, TILING, Resources
from cdmpp.predictor.learning.labels import label_transform
from cdmpp.predictor.learning.samples import Samples
from cdmpp.predictor.settings import Settings

_MOST_SPREADS = 8  # in the range of a standardised column
_MOST_REFINED = 0.012  # the logarithm of the most that a reference program changes a time
_TILING_SHARPNESS = 8  # of the soft minimum over tilings: infinity would take the quickest alone
_MOST_MISALIGNED = 1.1  # the logarithm of 3: an engine would pad a kernel that is slower still


def positional_encoding(positions: Tensor, width: int) -> Tensor:
    """The textbook sinusoids of each leaf's pre-order position, along a new last axis."""
    angles = positions[..., None] / 10000 ** (torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


class _Scale(nn.Module):
    """Standardise each column, and hold it to its range in training: the base extrapolates, not the network."""

    low: Tensor
    high: Tensor
    middle: Tensor
    gain: Tensor

    def __init__(self, table: Floats) -> None:
        super().__init__()
        low, high = table.min(axis=0), table.max(axis=0)
        # A column that is nearly constant must not turn its rare values into huge ones.
        spread = np.maximum(table.std(axis=0, dtype=np.float64), np.maximum((high - low) / _MOST_SPREADS, 1e-3))
        figures = {"low": low, "high": high, "middle": table.mean(axis=0, dtype=np.float64), "gain": 1 / spread}
        for name, values in figures.items():
            self.register_buffer(name, torch.from_numpy(values).float())

    def forward(self, x: Tensor) -> Tensor:
        return (x.clamp(self.low, self.high) - self.middle) * self.gain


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


class HeadNetwork(nn.Module):
    """One head's encoders of the task and the device, and its decoder."""

    def __init__(self, samples: Samples, settings: Settings) -> None:
        super().__init__()
        inputs, width, hidden = samples.inputs, settings.width, settings.hidden
        self.settings, self.task_columns, self.device_columns = settings, inputs.task.shape[1], inputs.device.shape[1]
        self.names, noise = inputs.names, settings.by_head[inputs.head].task_noise
        self.task_noise = settings.task_noise if noise is None else noise
        table = self._table(inputs.task)
        self.scale_task = _Scale(table)
        if self.reads_programs:
            self.program_encoder = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden))
        self.task_encoder = _mlp(table.shape[1], hidden, hidden)
        self._add_device_encoder(inputs.device)
        self.norm = nn.LayerNorm(hidden)
        self.label = label_transform(settings, samples)
        self.decoder = _mlp(hidden, hidden, hidden, self.label.width + 1)
        self.decoder.get_parameter(f"{len(self.decoder) - 1}.weight").data *= 0.1  # training starts near the base

    @property
    def reads_programs(self) -> bool:
        return True

    def forward(self, program: Tensor, task: Tensor, device: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The two outputs and the label's strain along a last axis, and the code that they were decoded from.

        In training, all but `program` have a further leading axis, of variants of the same programs.
        """
        code = self._code(program, task[..., : self.task_columns], device[..., : self.device_columns])
        outputs, margin = self.decoder(code).split(self.label.width, dim=-1)
        return torch.stack([self.label(outputs, task, scales), margin[..., 0], self.label.strain(outputs)], -1), code

    def _table(self, task: Floats) -> Floats:
        """The rows that the task encoder reads."""
        return task

    def _add_device_encoder(self, table: Floats) -> None:
        self.scale_device = _Scale(table)
        self.device_encoder: nn.Module = _mlp(table.shape[1], self.settings.width, self.settings.hidden)

    def _device_code(self, device: Tensor) -> Tensor:
        device = self.scale_device(device)
        if self.training:
            # There are only a few dozen devices. Blurred, they cannot be recognised in place of being understood.
            device = device + self.settings.device_noise * torch.randn(device.shape[1:])
        return self.device_encoder(device)  # type: ignore[no-any-return]

    def _code(self, program: Tensor | float, task: Tensor, device: Tensor) -> Tensor:
        scaled = self.scale_task(task)
        if self.training:
            scaled = scaled + self.task_noise * torch.randn(scaled.shape[1:])
        code = program + self.task_encoder(scaled)
        if self.settings.device_encoder:
            code = code + self._device_code(device)
        return self.norm(code)  # type: ignore[no-any-return]


class LibraryHead(HeadNetwork):
    """For libraries' kernels. The resources' times only weigh the factors, and never reach the decoder.

    The device is its compiler target. Training hides that from half of the rows, so a target that it never saw, whose
    weights stay zero, gets what holds on all of them.

    Two limits keep a larger kernel from looking quicker. Misalignment can only slow a kernel down. The reference
    program, whose figures jump at the edge of every tile, moves the time by no more than _MOST_REFINED.
    """

    _first = len(Resources._fields) + MISALIGNMENTS  # of the form's columns

    def __init__(self, samples: Samples, settings: Settings) -> None:
        super().__init__(samples, settings)
        self.misaligned = nn.Linear(settings.hidden, MISALIGNMENTS)
        nn.init.constant_(self.misaligned.bias, -3)
        if self.reads_programs:
            self.refine = nn.Linear(settings.hidden, 1)
        if tilings := self.task_columns - self._end:
            self.tilings = nn.Linear(settings.hidden, tilings)
            self.tilings.weight.data *= 0.1

    @property
    def reads_programs(self) -> bool:
        return bool(self.names.leaves)

    @property
    def _end(self) -> int:
        """Of the form's columns."""
        return int(self.task_columns) - sum(name.startswith(TILING) for name in self.names.task)

    def forward(self, program: Tensor, task: Tensor, device: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        code = self._code(0, task[..., self._first : self._end], device[..., : self.device_columns])
        outputs, margin = self.decoder(code).split(self.label.width, dim=-1)
        flags = task[..., len(Resources._fields) : self._first]
        slower = (nn.functional.softplus(self.misaligned(code)) * flags).sum(-1, keepdim=True)
        slower = _MOST_MISALIGNED * (slower / _MOST_MISALIGNED).tanh()
        places = torch.arange(self.label.width)
        factors = outputs + slower * (places >= STARTS)
        if self._end < self.task_columns:
            tiled = places == min(Resources._fields.index("tiled"), self.label.width - 1)
            factors = factors + self._chosen_tiling(code, task[..., self._end : self.task_columns]) * tiled
        ratio = self.label(factors, task, scales)
        if self.reads_programs:
            ratio = ratio + _MOST_REFINED * self.refine(program)[..., 0].tanh()
        return torch.stack([ratio, margin[..., 0], self.label.strain(outputs)], -1), code

    def _chosen_tiling(self, code: Tensor, slower: Tensor) -> Tensor:
        """The logarithm of a factor on the best tiling's time. It is 0 where all tilings are alike."""
        taken: Tensor = self.tilings(code).mul(_TILING_SHARPNESS).log_softmax(-1)  # how readily the library takes each
        return -(taken - _TILING_SHARPNESS * slower).logsumexp(-1, keepdim=True) / _TILING_SHARPNESS

    def _table(self, task: Floats) -> Floats:
        return task[:, self._first : self._end]

    def _add_device_encoder(self, table: Floats) -> None:
        self.device_encoder = nn.Linear(table.shape[1], self.settings.hidden)
        nn.init.zeros_(self.device_encoder.weight)

    def _device_code(self, device: Tensor) -> Tensor:
        if self.training:
            device = device * (torch.rand(device.shape[-2], 1) >= self.settings.target_dropout)
        return self.device_encoder(device)  # type: ignore[no-any-return]


class LeafHead(HeadNetwork):
    """For schedules on a CPU. Each of the longest leaves is encoded and decoded by itself, with the same weights."""

    def forward(self, program: Tensor, task: Tensor, device: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        slots = task[..., : self.task_columns].unflatten(-1, (SLOTS, -1))
        codes = self._code(program[..., None, :], slots[..., RESOURCES:], device[..., None, : self.device_columns])
        outputs, margin = self.decoder(codes).split(self.label.width, dim=-1)
        shares = slots[..., :RESOURCES].sum(-1)
        means = ((figure * shares).sum(-1) for figure in (margin[..., 0], self.label.strain(outputs)))
        return torch.stack([self.label(outputs, slots, scales), *means], -1), (codes * shares[..., None]).sum(-2)

    def _table(self, task: Floats) -> Floats:
        slots = task.reshape(len(task) * SLOTS, -1)
        return slots[slots[:, :RESOURCES].any(axis=1), RESOURCES:]


class Network(nn.Module):
    def __init__(self, training: Sequence[Samples], settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        if programs := [s.inputs for s in training if s.inputs.names.leaves or s.inputs.head != GPU_LIBRARY]:
            self.scale_leaves = _Scale(np.concatenate([x.leaves[x.positions > 0] for x in programs]))
            self.embed = nn.Linear(len(self.scale_leaves.middle), settings.width)
            self.layers = nn.ModuleList(_Layer(settings.width, settings.heads) for _ in range(settings.layers))
        kinds = {GPU_LIBRARY: LibraryHead, CPU_SCHEDULE: LeafHead}
        self.heads = nn.ModuleDict(
            {s.inputs.head: kinds.get(s.inputs.head, HeadNetwork)(s, settings) for s in training}
        )

    def on_frame(self, other: "Network") -> "Network":
        """Take the other's transformer, which then stays as it is, and those of its heads that this one lacks."""
        self.scale_leaves, self.embed, self.layers = other.scale_leaves, other.embed, other.layers
        for own in (head for head in map(self.head, self.heads) if head.reads_programs):
            own.names = own.names._replace(leaves=other.head(next(iter(other.heads))).names.leaves)
        self.heads.update({name: head for name, head in other.heads.items() if name not in self.heads})
        other.requires_grad_(False)
        return self

    def head(self, name: str) -> HeadNetwork:
        return self.heads[name]  # type: ignore[return-value]

    def forward(self, leaves: Tensor, positions: Tensor, task: Tensor, device: Tensor, scales: Tensor) -> Tensor:
        """Heads by queries by outputs."""
        heads = list(map(self.head, self.heads))
        program = self.encode(leaves, positions) if any(head.reads_programs for head in heads) else None
        codes = [head.program_encoder(program) if head.reads_programs else None for head in heads]
        return torch.stack([head(x, task, device, scales)[0] for head, x in zip(heads, codes, strict=True)])[..., :2]

    def encode(self, leaves: Tensor, positions: Tensor) -> Tensor:
        present = (positions > 0).float()
        x = self.embed(self.scale_leaves(leaves))
        if self.settings.positional_encoding:
            x = x + positional_encoding(positions, self.settings.width)
        for layer in self.layers:
            x = layer(x, present)
        return (x * present[..., None]).sum(1) / present.sum(1, keepdim=True)  # type: ignore[no-any-return]


class Ensemble(nn.Module):
    def __init__(self, members: list[Network]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(
        self, leaves: Tensor, positions: Tensor, task: Tensor, device: Tensor, scales: Tensor
    ) -> tuple[Tensor, ...]:
        """An output for each head."""
        return pooled(torch.stack([m(leaves, positions, task, device, scales) for m in self.members])).unbind()


def pooled(outputs: Tensor) -> Tensor:
    """The mean of the members, along the first axis. The margin grows by how far their cautious latencies disagree."""
    ratio, margin = outputs[..., 0], outputs[..., 1].relu()
    cautious = ratio + margin
    spread = (cautious - cautious.mean(0)).square().mean(0).sqrt()
    return torch.stack([ratio.mean(0), margin.mean(0) + spread], dim=-1)


def _mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.SiLU()]
    return nn.Sequential(*layers[:-1])
