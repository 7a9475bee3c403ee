"""PyTorch modules to try cdmpp on. Each function gives a module and its example inputs: examples/models.py:embedder"""

from collections import OrderedDict

import torch
from torch import Tensor, nn


class Encoder(nn.Module):
    """Of the sizes of MiniLM, for each text's first token."""

    def __init__(self, layers: int, outputs: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(30522, 384)
        layer = nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(384, outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(tokens))[:, 0])


def embedder() -> tuple[nn.Module, Tensor]:
    return Encoder(6, 384), torch.zeros(1, 64, dtype=torch.long)


def reranker() -> tuple[nn.Module, Tensor]:
    return Encoder(12, 1), torch.zeros(1, 256, dtype=torch.long)


def classifier() -> tuple[nn.Module, Tensor]:
    def stage(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    backbone = nn.Sequential(stage(3, 60), stage(60, 125), stage(125, 250), stage(250, 500))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(500, 1000))
    return nn.Sequential(OrderedDict(backbone=backbone, head=head)), torch.zeros(1, 3, 224, 224)
