"""Whole-model times as labels. Each is a weighted sum of kernels' times, so its error has a gradient in the network."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor, nn

from cdmpp.predictor.inputs import Inputs

_SMOOTH = 0.05  # the error of the logarithm, below which the loss is quadratic
_LEAST_RATIO = 0.1  # of a model's time to what it was


@dataclass(frozen=True)
class ModelSamples:
    """Some estimates, and how each follows the predictions of its kernels."""

    inputs: Inputs  # of the distinct kernels
    predicted_us: NDArray[np.float64]  # their times when the estimates were made
    shares: csr_array  # models by kernels: the share by which an estimate grows if the kernel's time doubles
    errors: NDArray[np.float64]  # the logarithm of each estimate, with its source's habits, over the measured time
    weight: NDArray[np.float64]  # how often a model is drawn

    def loss(self, log_ratios: Callable[[Inputs], Tensor], random: np.random.Generator, count: int) -> Tensor:
        """On so many random models. `log_ratios` gives the logarithm of each kernel's time over its base."""
        models = random.choice(len(self.errors), count, p=self.weight / self.weight.sum())
        entries = self.shares[models].tocoo()
        kernels, places = np.unique(entries.col, return_inverse=True)
        inputs = self.inputs.take(kernels)
        base, floor, before, shares, errors = (
            torch.from_numpy(x).float()
            for x in (inputs.base_us, inputs.floor_us, self.predicted_us[kernels], entries.data, self.errors[models])
        )
        growth = torch.maximum(base * log_ratios(inputs).exp(), floor) / before - 1
        ratios = torch.ones(count).index_add(0, torch.from_numpy(entries.row).long(), shares * growth[places])
        errors = errors + ratios.clamp(min=_LEAST_RATIO).log()
        return nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors), beta=_SMOOTH)
