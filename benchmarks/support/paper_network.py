"""The CDMPP paper's configuration and recipe, on our inputs: the baseline for training speed.

It is given every figure that our network gets, as its leaves have room for them. As in the authors' default run, it
trains on programs of one leaf count, and has no physical base. Its MAPE term is on latencies, not on transformed
labels, where it can explode.
"""

import time
from itertools import pairwise

import numpy as np
import torch
from scipy import special, stats
from sklearn.preprocessing import MinMaxScaler
from torch import Tensor, nn

from cdmpp.predictor.ast.compact import Floats
from cdmpp.predictor.inputs import Inputs
from cdmpp.predictor.learning.network import positional_encoding
from cdmpp.predictor.learning.samples import Samples
from cdmpp.predictor.metrics import Times

LEAVES, BATCH = 4, 600
_WIDTH, _CODE = 164, 69


class PaperNetwork(nn.Module):
    def __init__(self, samples: Samples) -> None:
        super().__init__()
        self.scale = MinMaxScaler(clip=True).fit(_columns(samples.inputs))
        transformed, self.power = stats.boxcox(samples.latency_us)
        self.mean, self.spread = float(transformed.mean()), float(transformed.std())
        self.ends = float(transformed.min()), float(transformed.max())
        layer = nn.TransformerEncoderLayer(_WIDTH, 4, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 11, enable_nested_tensor=False)
        self.embedding = nn.Sequential(*_mlp(_WIDTH * LEAVES, 716, 985, 985, 985, _CODE), nn.BatchNorm1d(_CODE))
        self.device_encoder = nn.Sequential(
            *_mlp(samples.inputs.device.shape[1], 128, 128, 128, _CODE), nn.BatchNorm1d(_CODE)
        )
        self.decoder = nn.Sequential(*_mlp(_CODE, 930, 930, 930, 1))

    def forward(self, inputs: Inputs) -> Tensor:
        """The latency under Box-Cox, standardised."""
        leaves = torch.from_numpy(self.scale.transform(_columns(inputs))).unflatten(0, (-1, LEAVES))
        leaves = nn.functional.pad(leaves, (0, _WIDTH - leaves.shape[-1]))
        encoded = self.encoder(leaves + positional_encoding(torch.from_numpy(inputs.positions[:, :LEAVES]), _WIDTH))
        code = self.embedding(encoded.flatten(1)) + self.device_encoder(torch.from_numpy(inputs.device))
        return self.decoder(code)[:, 0]  # type: ignore[no-any-return]

    def latency_us(self, output: Tensor) -> Tensor:
        return (1 + self.power * (output * self.spread + self.mean).clamp(*self.ends)) ** (1 / self.power)  # type: ignore[no-any-return]

    @torch.no_grad()
    def predict(self, inputs: Inputs) -> Times:
        return torch.cat([self.eval().latency_us(self(chunk)) for chunk in inputs.chunks()]).double().numpy()


def train_for(seconds: float, network: PaperNetwork, samples: Samples) -> int:
    """The number of samples that it got through. The rate makes one cycle in that time."""
    optimiser = torch.optim.Adam(network.train().parameters(), weight_decay=1.3e-3, fused=True)
    labels = (special.boxcox(samples.latency_us, network.power) - network.mean) / network.spread
    random, start, seen = np.random.default_rng(0), time.perf_counter(), 0
    while (done := (time.perf_counter() - start) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = float(np.interp(done, [0, 0.5, 1], [1.7e-6, 1.7e-4, 1.7e-6]))
        rows = random.choice(len(samples), BATCH, p=samples.weight / samples.weight.sum())
        output = network(samples.inputs.take(rows))
        mape = (network.latency_us(output) / torch.from_numpy(samples.latency_us[rows]).float() - 1).abs().mean()
        optimiser.zero_grad()
        (1000 * nn.functional.mse_loss(output, torch.from_numpy(labels[rows]).float()) + mape).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 2)
        optimiser.step()
        seen += BATCH
    return seen


def _columns(inputs: Inputs) -> Floats:
    """A row for each leaf."""
    shared = np.column_stack([inputs.task, inputs.scales]).repeat(LEAVES, axis=0)
    return np.column_stack([inputs.leaves[:, :LEAVES].reshape(len(shared), -1), shared])


def _mlp(*sizes: int) -> list[nn.Module]:
    layers: list[tuple[nn.Module, ...]] = [(nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU()) for a, b in pairwise(sizes)]
    return [layer for three in layers for layer in three][:-2]
