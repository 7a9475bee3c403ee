"""The central moment discrepancy (Zellinger et al., 2017), CDMPP's regulariser for new networks and new devices."""

import torch
from torch import Tensor

_MOMENTS = 5


def central_moment_discrepancy(source: Tensor, target: Tensor) -> Tensor:
    """How unlike two sets of codes are. The definition needs a range of 1, so they are squashed into one first."""
    source, target = source.tanh() / 2, target.tanh() / 2
    means = source.mean(0), target.mean(0)
    source, target = source - means[0], target - means[1]
    gaps = [means[0] - means[1], *((source**k).mean(0) - (target**k).mean(0) for k in range(2, _MOMENTS + 1))]
    return torch.stack(gaps).norm(dim=1).sum()  # type: ignore[no-any-return]
