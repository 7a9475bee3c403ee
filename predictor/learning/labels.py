"""Label transforms. Each turns the decoder's outputs into the logarithm of the latency over the base."""

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

from cdmpp.errors import DataError
from cdmpp.predictor.heads.cpu_schedule import RESOURCES
from cdmpp.predictor.heads.gpu_schedule import Limits
from cdmpp.predictor.heads.library import OVERLAP, STARTS, Resources
from cdmpp.predictor.learning.samples import Samples
from cdmpp.predictor.settings import Settings


class Label(nn.Module):
    width = 1  # the outputs that it reads, along the last axis

    def strain(self, outputs: Tensor) -> Tensor:
        """How far the outputs are from what physics suggests. Training keeps it small."""
        return torch.zeros_like(outputs[..., 0])

    def shift(self, bias: Tensor, log_factor: float) -> None:
        """Change the decoder's last bias so that every latency grows by a factor."""
        bias[: self.width] += log_factor


class ByResource(Label):
    """An output is the logarithm of a factor on one resource's time, or on the launch's.

    So what slows the arithmetic down leaves a kernel alone for as long as that kernel waits for memory.
    """

    width = len(Limits._fields) + 1
    sharpness = 4  # of the norm over the resources: 1 would add their times, and infinity take the longest

    def forward(self, outputs: Tensor, task: Tensor, scales: Tensor) -> Tensor:
        times = task[..., : self.width].clamp(min=1e-6).log() + outputs
        running = (self.sharpness * times[..., :-1]).logsumexp(-1) / self.sharpness
        return torch.stack([running, times[..., -1]], dim=-1).logsumexp(-1)

    def strain(self, outputs: Tensor) -> Tensor:
        return nn.functional.smooth_l1_loss(outputs, torch.zeros_like(outputs), reduction="none", beta=0.5).mean(-1)


class ByLibraryResource(ByResource):
    """The same for a library's kernel, whose first resources are those of its launch."""

    width = len(Resources._fields)

    def forward(self, outputs: Tensor, task: Tensor, scales: Tensor) -> Tensor:
        times = task[..., : self.width].clamp(min=1e-9).log() + outputs
        running = (OVERLAP * times[..., STARTS:]).logsumexp(-1, keepdim=True) / OVERLAP
        return torch.cat([times[..., :STARTS], running], dim=-1).logsumexp(-1)


class ByLeaf(ByResource):
    """A CPU runs its leaves in turn. So each leaf has factors of its own, and all the times add up."""

    width = RESOURCES

    def forward(self, outputs: Tensor, task: Tensor, scales: Tensor) -> Tensor:
        return (task[..., : self.width].clamp(min=1e-9).log() + outputs).flatten(-2).logsumexp(-1)


class Ratio(Label):
    """The output is that logarithm already, or it is taken over the roofline."""

    def __init__(self, *, to_roofline: bool) -> None:
        super().__init__()
        self.to_roofline = to_roofline

    def forward(self, outputs: Tensor, task: Tensor, scales: Tensor) -> Tensor:
        return outputs[..., 0] + scales[..., 1] - scales[..., 0] if self.to_roofline else outputs[..., 0]


class BoxCox(Label):
    """The paper's: the output is (latency ** power - 1) / power, standardised."""

    def __init__(self, samples: Samples) -> None:
        super().__init__()
        if np.ptp(samples.latency_us) == 0:
            raise DataError("The box-cox label needs two different latencies to train on.")
        transformed, power = stats.boxcox(samples.latency_us)
        self.power, self.mean, self.spread = float(power) or 1e-6, float(transformed.mean()), float(np.std(transformed))

    def forward(self, outputs: Tensor, task: Tensor, scales: Tensor) -> Tensor:
        powered = 1 + self.power * (outputs[..., 0] * self.spread + self.mean)
        return torch.log(powered.clamp(min=1e-3)) / self.power - scales[..., 0]


def label_transform(settings: Settings, samples: Samples) -> Label:
    """The default setting gives each head its own label. A head that decodes each leaf can have no other."""
    own = settings.by_head[samples.inputs.head].label
    if own == "leaves":
        return ByLeaf()
    if settings.label == "resources" and own != "ratio":
        return ByResource() if own == "resources" else ByLibraryResource()
    return BoxCox(samples) if settings.label == "box-cox" else Ratio(to_roofline=settings.label == "roofline")
