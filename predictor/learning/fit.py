"""Train one network on arrays. A run that stops goes on from its last epoch to the same weights."""

import copy
import math
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cdmpp.predictor.ast.compact import Floats, to_width
from cdmpp.predictor.heads import GPU_LIBRARY
from cdmpp.predictor.inputs import Inputs, Prediction
from cdmpp.predictor.learning.growth import growing_pairs
from cdmpp.predictor.learning.moment_discrepancy import central_moment_discrepancy
from cdmpp.predictor.learning.network import Network, pooled
from cdmpp.predictor.learning.optimiser import Optimiser
from cdmpp.predictor.learning.samples import Samples
from cdmpp.predictor.learning.whole_models import ModelSamples
from cdmpp.predictor.settings import Settings

_CAUTION = 0.95  # the quantile of the error that the second output learns
_WARM_UP = 0.05  # of the steps


@dataclass(frozen=True)
class Fitted:
    network: Network
    overhead_share: dict[str, NDArray[np.float64]]  # for each head and harness, of its limit

    def outputs(self, inputs: Inputs) -> Floats:
        with torch.no_grad():
            return torch.cat([forward(self.network, chunk)[0][0, :, :2] for chunk in inputs.chunks()]).numpy()


def predicted(members: Sequence[Network], inputs: Inputs) -> Prediction:
    outputs = np.stack([Fitted(member, {}).outputs(inputs) for member in members])
    return inputs.prediction(pooled(_tensor(outputs)).numpy())


def as_measured(members: Sequence[Fitted], samples: Samples) -> Prediction:
    """What each row's own harness would show: the ensemble's kernel time, plus that harness's overhead."""
    kernel = predicted([member.network for member in members], samples.inputs)
    share = np.mean([member.overhead_share[samples.inputs.head] for member in members], axis=0)
    return Prediction(*(time + share[samples.harness] * samples.overhead_limit_us for time in kernel))


def fit(
    training: Sequence[Samples],
    settings: Settings,
    seed: int,
    checkpoint: Path | None = None,
    on_epoch: Callable[[int], None] = lambda done: None,
    *,
    start: Fitted | None = None,
    target: Inputs | None = None,
    frame: Network | None = None,
    models: ModelSamples | None = None,
    steps: int | None = None,
) -> Fitted:
    """Train on the samples of one head or several. Every step takes a batch of each.

    `start` is fine-tuned, and stays as it is. `target` holds programs of the networks or the device that the result is
    meant for. They need no labels: CMD draws their codes and those of the samples together. `frame` gives the
    transformer and the other heads, so that only the samples' own heads learn. Each step also takes a batch of
    any `models`. `steps` sets the length of an epoch.
    """
    torch.manual_seed(seed)
    network = copy.deepcopy(start.network).train() if start else Network(training, settings)
    network = network.on_frame(frame) if frame else network
    overheads = {samples.inputs.head: nn.Parameter(torch.zeros(samples.harnesses)) for samples in training}
    if start:
        for head, overhead in overheads.items():
            overhead.data.copy_(_tensor(start.overhead_share[head]).logit(1e-6))
    optimiser = Optimiser([*(p for p in network.parameters() if p.requires_grad), *overheads.values()], settings)
    resets = [_unmeasured_targets_reset(network, s.inputs) for s in training if s.inputs.head == GPU_LIBRARY]
    first = _restore(checkpoint, optimiser) if checkpoint else 0
    full_steps = math.ceil(max(map(len, training)) / settings.batch)
    steps = steps or full_steps
    on_epoch(first)

    def log_ratios(inputs: Inputs) -> Tensor:
        """Without training's noise, which would bias a sum of many kernels."""
        outputs = forward(network.eval(), inputs)[0]
        network.train()
        return outputs[0, :, 0]

    for epoch in range(first, settings.epochs):
        random = np.random.default_rng([seed, epoch])
        torch.manual_seed(int(random.integers(2**31)))
        draws = [
            random.choice(len(s), (steps, math.ceil(len(s) / full_steps)), p=s.weight / s.weight.sum())
            for s in training
        ]
        for step in range(steps):
            for samples, rows in zip(training, draws, strict=True):
                head = samples.inputs.head
                loss, codes = batch_loss(network, overheads[head], samples.take(rows[step]), settings)
                if settings.growth_weight and head == GPU_LIBRARY:
                    pairs = growing_pairs(len(samples))
                    some = random.integers(len(pairs[0]), size=settings.batch // 2)
                    loss = loss + settings.growth_weight * _growth_penalty(
                        network, *(side.take(some) for side in pairs)
                    )
                if settings.cmd_weight and target and target.head == head:
                    _, others = forward(network, target.take(random.integers(len(target), size=len(codes))))
                    loss = loss + settings.cmd_weight * central_moment_discrepancy(codes, others[0])
                if models and head == GPU_LIBRARY:
                    loss = loss + settings.model_weight * models.loss(log_ratios, random, settings.model_batch)
                loss.backward()
            done = (epoch * steps + step + 0.5) / (settings.epochs * steps)
            optimiser.step(rate_share(done))
        if checkpoint:
            _save(checkpoint, epoch + 1, optimiser)
        on_epoch(epoch + 1)
    for reset in resets:
        reset()
    shares = {name: share.detach().sigmoid().double().numpy() for name, share in overheads.items()}
    return Fitted(network.eval(), (start.overhead_share if start else {}) | shares)


def _unmeasured_targets_reset(network: Network, inputs: Inputs) -> Callable[[], object]:
    """The growing pairs move the weights of compiler targets that have no measurement. The result restores those."""
    weights = network.head(inputs.head).device_encoder.get_parameter("weight")
    measured, before = torch.from_numpy(inputs.device.any(axis=0)), weights.detach().clone()
    return lambda: weights.data.copy_(torch.where(measured, weights.data, before))


def rate_share(done: float) -> float:
    """The learning rate's schedule, for a share of the steps: a warm-up, and then a cosine decay."""
    return min(done / _WARM_UP, (1 + math.cos(math.pi * done)) / 2)


def batch_loss(network: Network, overhead: Tensor, batch: Samples, settings: Settings) -> tuple[Tensor, Tensor]:
    """The loss, and the batch's codes."""
    head = settings.by_head[batch.inputs.head]
    twins = [batch.twins] if settings.physics_weight and (batch.speedup != 1).any() else []
    outputs, codes = forward(network, batch.inputs, *twins)
    log_us = outputs[..., 0] + _tensor(np.log([inputs.base_us for inputs in (batch.inputs, *twins)]))
    timed = log_us[0].exp() + _tensor(batch.overhead_limit_us) * overhead.sigmoid()[batch.harness]
    error = _tensor(batch.latency_us).log() - timed.log()
    miss = _percentage(error) if head.percentage_loss else error
    loss = nn.functional.smooth_l1_loss(miss, torch.zeros_like(miss), beta=head.beta)
    loss = loss + settings.strain_weight * outputs[..., 2].mean()
    beyond = error.detach() - outputs[0, :, 1]
    loss = loss + torch.maximum(_CAUTION * beyond, (_CAUTION - 1) * beyond).mean()
    if twins:
        # A device that is twice as fast in one respect is between one and two times as fast.
        gain, most = log_us[0] - log_us[1], _tensor(batch.speedup).log()
        impossible = (gain - most.clamp(min=0)).relu() + (most.clamp(max=0) - gain).relu()
        loss = loss + settings.physics_weight * impossible.mean()
    return loss, codes[0]


def _growth_penalty(network: Network, smaller: Inputs, larger: Inputs) -> Tensor:
    """The mean of how much quicker each larger kernel looks, as a logarithm."""
    outputs = network.head(smaller.head)(torch.zeros(network.settings.hidden), *_arrays(smaller, larger))[0]
    log_us: Tensor = outputs[..., 0] + _tensor(np.log([smaller.base_us, larger.base_us]))
    return (log_us[0] - log_us[1]).relu().mean()


def _percentage(log_error: Tensor) -> Tensor:
    """Predicted over measured, less one.

    Beyond a factor of e it follows its tangent. Otherwise a row that is far too high would rule a step, and one that is
    far too low would teach nothing.
    """
    near = (-log_error).clamp(-1, 1)
    return near.expm1() - near.exp() * (log_error + near)


def _tensor(array: NDArray[np.floating]) -> Tensor:
    return torch.from_numpy(array).float()


def _arrays(*variants: Inputs) -> list[Tensor]:
    return [_tensor(np.stack([getattr(v, name) for v in variants])) for name in ("task", "device", "scales")]


def forward(network: Network, *variants: Inputs) -> tuple[Tensor, Tensor]:
    """The outputs and the codes of the first's programs, on the devices of each variant."""
    head = network.head(variants[0].head)
    selected = [inputs.select(head.names) for inputs in variants]
    program = _encode(network, selected[0]) if head.reads_programs else None
    return head(program, *_arrays(*selected))  # type: ignore[no-any-return]


def _encode(network: Network, inputs: Inputs) -> Tensor:
    """Encode programs in groups of equal leaf count: padding would triple the work."""
    settings, counts = network.settings, (inputs.positions > 0).sum(axis=1)
    if network.training:
        # Each source has shapes of its own. Hiding a program now and then stops the network from recognising them.
        counts[torch.rand(len(counts)).numpy() < settings.by_head[inputs.head].program_dropout] = 0
    codes = torch.zeros(len(counts), settings.hidden)
    if groups := [(np.flatnonzero(counts == count), count) for count in np.unique(counts) if count]:
        arrays = to_width(inputs.leaves, network.embed.in_features), inputs.positions
        programs = [network.encode(*(_tensor(x[rows, :n]) for x in arrays)) for rows, n in groups]
        shown = np.concatenate([rows for rows, _ in groups])
        codes[shown] = network.head(inputs.head).program_encoder(torch.cat(programs))
    return codes


def _save(path: Path, epoch: int, optimiser: Optimiser) -> None:
    arrays = {"epoch": np.array(epoch)} | {name: tensor.numpy() for name, tensor in optimiser.state().items()}
    partial = path.with_suffix(".partial.npz")
    np.savez(partial, allow_pickle=False, **arrays)
    partial.replace(path)


def _restore(path: Path, optimiser: Optimiser) -> int:
    """The number of epochs that the checkpoint holds: none if it is missing or damaged."""
    try:
        with np.load(path) as file:
            state = {name: torch.from_numpy(file[name]) for name in file}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return 0
    optimiser.restore(state)
    return int(state["epoch"])
