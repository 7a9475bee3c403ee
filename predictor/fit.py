"""Train one network on arrays. A run that stops goes on from its last epoch to the same weights."""

import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cdmpp.predictor.compact_ast import Floats
from cdmpp.predictor.inputs import Inputs
from cdmpp.predictor.network import Network
from cdmpp.predictor.samples import Samples
from cdmpp.predictor.settings import Settings


@dataclass(frozen=True)
class Fitted:
    network: Network
    overhead_share: NDArray[np.float64]  # for each harness, of its limit

    def log_ratio(self, inputs: Inputs) -> Floats:
        with torch.no_grad():
            parts = [_forward(self.network, inputs.take(slice(i, i + 4096))) for i in range(0, len(inputs), 4096)]
        return torch.cat(parts).numpy()


def as_measured(members: list[Fitted], samples: Samples) -> NDArray[np.float64]:
    """What each row's own harness would show: the ensemble's kernel time, plus that harness's overhead."""
    log_ratio = np.mean([member.log_ratio(samples.inputs) for member in members], axis=0)
    share = np.mean([member.overhead_share for member in members], axis=0)
    return np.asarray(samples.inputs.latency_us(log_ratio) + share[samples.harness] * samples.overhead_limit_us)


def fit(
    samples: Samples,
    settings: Settings,
    seed: int,
    checkpoint: Path | None = None,
    on_epoch: Callable[[int], None] = lambda done: None,
) -> Fitted:
    torch.manual_seed(seed)
    network = Network(samples.inputs, settings)
    overhead = nn.Parameter(torch.zeros(samples.harnesses))
    parameters = [*network.parameters(), overhead]
    optimiser = torch.optim.AdamW(
        [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
        ],
        fused=True,
    )
    first = _restore(checkpoint, parameters, optimiser) if checkpoint else 0
    steps = math.ceil(len(samples) / settings.batch)
    on_epoch(first)
    for epoch in range(first, settings.epochs):
        random = np.random.default_rng([seed, epoch])
        torch.manual_seed(int(random.integers(2**31)))
        draws = random.choice(len(samples), (steps, settings.batch), p=samples.weight / samples.weight.sum())
        for step, rows in enumerate(draws):
            done = (epoch * steps + step + 0.5) / (settings.epochs * steps)
            for group in optimiser.param_groups:
                group["lr"] = settings.learning_rate * min(done / 0.05, (1 + math.cos(math.pi * done)) / 2)
            optimiser.zero_grad()
            _loss(network, overhead, samples.take(rows)).backward()
            nn.utils.clip_grad_norm_(parameters, 2.0)
            optimiser.step()
        if checkpoint:
            _save(checkpoint, epoch + 1, parameters, optimiser)
        on_epoch(epoch + 1)
    return Fitted(network.eval(), overhead.detach().sigmoid().double().numpy())


def _loss(network: Network, overhead: Tensor, batch: Samples) -> Tensor:
    def both(name: str) -> Tensor:
        return _tensor(np.stack([getattr(batch.inputs, name), getattr(batch.twins, name)]))

    log_us, twin_log_us = both("base_us").log() + network.decode(
        _encode(network, batch.inputs), both("task"), both("device")
    )
    predicted = log_us.exp() + _tensor(batch.overhead_limit_us) * overhead.sigmoid()[batch.harness]
    # Nearly the absolute error of the logarithm: relative, like MAPE, and deaf to a library's odd bad kernel.
    error = nn.functional.smooth_l1_loss(predicted.log(), _tensor(batch.latency_us).log(), beta=0.1)
    # A device that is twice as fast in one respect is between one and two times as fast.
    gain, most = log_us - twin_log_us, _tensor(batch.speedup).log()
    impossible: Tensor = (gain - most.clamp(min=0)).relu() + (most.clamp(max=0) - gain).relu()
    return error + network.settings.physics_weight * impossible.mean()


def _tensor(array: NDArray[np.floating]) -> Tensor:
    return torch.from_numpy(array).float()


def _forward(network: Network, inputs: Inputs) -> Tensor:
    return network.decode(_encode(network, inputs), _tensor(inputs.task), _tensor(inputs.device))


def _encode(network: Network, inputs: Inputs) -> Tensor:
    """Encode programs in groups of equal leaf count: padding would triple the work."""
    counts = (inputs.positions > 0).sum(axis=1)
    groups = [(np.flatnonzero(counts == count), count) for count in np.unique(counts)]
    codes = [
        network.encode(torch.from_numpy(inputs.leaves[rows, :count]), torch.from_numpy(inputs.positions[rows, :count]))
        for rows, count in groups
    ]
    return torch.cat(codes)[np.argsort(np.concatenate([rows for rows, _ in groups]))]


def _save(path: Path, epoch: int, parameters: list[nn.Parameter], optimiser: torch.optim.Optimizer) -> None:
    arrays = {"epoch": np.array(epoch)}
    for i, parameter in enumerate(parameters):
        for name, tensor in {"value": parameter, **optimiser.state[parameter]}.items():
            arrays[f"{i}.{name}"] = tensor.detach().numpy()
    partial = path.with_suffix(".partial.npz")
    np.savez(partial, allow_pickle=False, **arrays)
    partial.replace(path)


def _restore(path: Path, parameters: list[nn.Parameter], optimiser: torch.optim.Optimizer) -> int:
    """The number of epochs that the checkpoint holds: none if it is missing or damaged."""
    try:
        with np.load(path) as file:
            arrays = {name: torch.from_numpy(file[name]) for name in file}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return 0
    for i, parameter in enumerate(parameters):
        parameter.data.copy_(arrays[f"{i}.value"])
        optimiser.state[parameter] = {name: arrays[f"{i}.{name}"] for name in ("step", "exp_avg", "exp_avg_sq")}
    return int(arrays["epoch"])
