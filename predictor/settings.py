"""The choices of a training run. The defaults made the shipped predictor."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    rows: int = 130_000  # measurements chosen from the store
    members: int = 4  # networks that are averaged
    epochs: int = 30
    batch: int = 512
    learning_rate: float = 6e-3
    weight_decay: float = 0.05
    width: int = 48  # of the transformer
    heads: int = 4
    layers: int = 2
    hidden: int = 192  # of the codes and the decoder
    device_noise: float = 0.2
    program_dropout: float = 0.7
    physics_weight: float = 1.0  # of the penalty on answers that no hardware could give
