"""Adapt a trained network to a new device from a few of its measurements: by Moses, by CMD, or by plain fine-tuning."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cdmpp.predictor.inputs import Inputs
from cdmpp.predictor.learning.fit import batch_loss, forward, predicted, rate_share
from cdmpp.predictor.learning.moment_discrepancy import central_moment_discrepancy
from cdmpp.predictor.learning.network import Network
from cdmpp.predictor.learning.optimiser import Optimiser
from cdmpp.predictor.learning.samples import Samples
from cdmpp.predictor.settings import DEFAULT_METHOD


@dataclass(frozen=True)
class Recipe:
    """`benchmarks/adaptation.py --validate` compares the choices."""

    method: str = DEFAULT_METHOD
    epochs: int = 30
    least_steps: int = 30
    most_steps: int = 400
    batch: int = 256
    rate: float = 0.3  # as a share of the rates in training
    transferable: float = 0.5  # Moses: the share of the weights that learn
    decay: float = 0.03  # Moses: of the others, for each unit of the rate
    phases: int = 6  # Moses: how often the split is made anew
    adversary: float = 0.01  # Moses: its weight
    cmd_weight: float = 0.01

    def steps(self, rows: int) -> int:
        return min(max(self.least_steps, math.ceil(self.epochs * rows / self.batch)), self.most_steps)


def adapt(start: Network, target: Samples, source: Inputs, recipe: Recipe, seed: int) -> Network:
    """`source` holds programs on the devices that `start` learned from. They need no labels. `start` stays as it is."""
    torch.manual_seed(seed)
    random, network = np.random.default_rng(seed), copy.deepcopy(start)
    _shift(network, target)
    settings = network.settings
    rates = {name: getattr(settings, name) * recipe.rate for name in ("learning_rate", "matrix_rate")}
    settings, moses = replace(settings, **rates), recipe.method == "moses"
    critic = nn.Sequential(nn.Linear(settings.hidden, settings.width), nn.SiLU(), nn.Linear(settings.width, 1))
    weights = list(network.train().parameters())
    optimiser, steps = Optimiser([*weights, *critic.parameters()], settings), recipe.steps(len(target))
    overheads, size, masks = torch.zeros(target.harnesses), min(recipe.batch, len(target)), list[Tensor]()
    for step in range(steps):
        rows = random.choice(len(target), size, p=target.weight / target.weight.sum())
        loss, codes = batch_loss(network, overheads, target.take(rows), settings)
        if moses and step % math.ceil(steps / recipe.phases) == 0:
            masks = transferable(loss, weights, recipe.transferable)
        if recipe.method != "finetune":
            others = forward(network, source.take(random.integers(len(source), size=min(size, recipe.batch // 4))))[1]
            if moses:
                loss = loss + _domain_loss(critic, others[0], codes, recipe.adversary)
            else:
                loss = loss + recipe.cmd_weight * central_moment_discrepancy(others[0], codes)
        loss.backward()
        share = rate_share((step + 0.5) / steps)
        before = [weight.detach().clone() for weight in weights] if moses else []
        optimiser.step(share)
        # The step itself is masked, since momentum would move a weight whose gradient was only zeroed.
        for weight, old, mask in zip(weights, before, masks, strict=False):
            weight.data = torch.where(mask, weight.data, old * (1 - share * settings.learning_rate * recipe.decay))
    return network.eval()


def transferable(loss: Tensor, weights: list[nn.Parameter], share: float) -> list[Tensor]:
    """The lottery ticket: the weights with the largest |w * dloss/dw|, among those that the loss depends on."""
    gradients = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
    scores = [(weight.detach() * gradient).abs() for weight, gradient in zip(weights, gradients, strict=True)]
    flat = torch.cat([score.flatten() for score in scores]).numpy()
    threshold = float(np.quantile(flat[flat > 0], 1 - share)) if flat.any() else math.inf
    return [score >= threshold for score in scores]


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, codes: Tensor, weight: float) -> Tensor:
        context.weight = weight
        return codes.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return -context.weight * gradient, None


def _domain_loss(critic: nn.Module, source: Tensor, target: Tensor, weight: float) -> Tensor:
    """The critic learns to tell the two devices' codes apart, and the encoders, through the reversal, to hide that."""
    verdicts = [critic(_Reversed.apply(codes, weight)) for codes in (source, target)]  # type: ignore[no-untyped-call]
    return (nn.functional.softplus(-verdicts[0]).mean() + nn.functional.softplus(verdicts[1]).mean()) / 2


def _shift(network: Network, target: Samples) -> None:
    """Most of a new device's difference is one factor, which needs no gradient."""
    ratio = np.log(target.latency_us / predicted([network], target.inputs).latency_us)
    head = network.head(target.inputs.head)
    head.label.shift(head.decoder.get_parameter(f"{len(head.decoder) - 1}.bias").data, float(np.median(ratio)))


class Steadiness:
    """Moses's controller: more measuring no longer helps once a fixed set of predictions stops moving."""

    def __init__(self, threshold: float, rounds: int = 3) -> None:
        self._threshold, self._rounds, self._history = threshold, rounds, list[NDArray[np.float64]]()

    def add(self, predictions: NDArray[np.float64]) -> None:
        self._history.append(predictions)

    @property
    def variation(self) -> float:
        """The coefficient of variation of each prediction over the last rounds, averaged."""
        recent = np.array(self._history[-self._rounds :])
        return float(np.mean(recent.std(0) / recent.mean(0))) if len(recent) == self._rounds else math.inf

    @property
    def is_steady(self) -> bool:
        return self.variation < self._threshold


def use_one_thread() -> None:
    """The network is too small for more to gain, and the other cores may be timing programs."""
    torch.set_num_threads(1)
