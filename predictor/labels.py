"""Label transforms. Each turns the decoder's output into the logarithm of the latency over the base."""

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

from cdmpp.errors import DataError
from cdmpp.predictor.samples import Samples


class Ratio(nn.Module):
    """The output is that logarithm already, or it is taken over the roofline."""

    def __init__(self, *, to_roofline: bool) -> None:
        super().__init__()
        self.to_roofline = to_roofline

    def forward(self, output: Tensor, scales: Tensor) -> Tensor:
        return output + scales[..., 1] - scales[..., 0] if self.to_roofline else output


class BoxCox(nn.Module):
    """The paper's: the output is (latency ** power - 1) / power, standardised."""

    def __init__(self, samples: Samples) -> None:
        super().__init__()
        if np.ptp(samples.latency_us) == 0:
            raise DataError("The box-cox label needs two different latencies to train on.")
        transformed, power = stats.boxcox(samples.latency_us)
        self.power, self.mean, self.spread = float(power) or 1e-6, float(transformed.mean()), float(np.std(transformed))

    def forward(self, output: Tensor, scales: Tensor) -> Tensor:
        powered = 1 + self.power * (output * self.spread + self.mean)
        return torch.log(powered.clamp(min=1e-3)) / self.power - scales[..., 0]


def label_transform(name: str, samples: Samples) -> nn.Module:
    return BoxCox(samples) if name == "box-cox" else Ratio(to_roofline=name == "roofline")
