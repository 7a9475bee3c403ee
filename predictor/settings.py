"""The choices of a training run. The defaults made the shipped predictor."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cdmpp.predictor.heads import HEADS, Head

# What the network learns: a factor on each resource's time, the ratio to the base, the ratio to the roofline, or the
# latency itself under the paper's transform. A library's schedule is unknown, so its base and roofline are one.
LABELS = ("resources", "base", "roofline", "box-cox")
METHODS = ("moses", "finetune", "cmd")  # of adapting to a new device
DEFAULT_METHOD = "moses"


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    rows: int = 130_000  # measurements chosen from the store, for each head
    members: int = 4  # networks that are averaged
    epochs: int = 30
    batch: int = 512
    learning_rate: float = 6e-3
    matrix_rate: float = 0.012
    weight_decay: float = 0.03
    width: int = 48  # of the transformer
    heads: int = 4  # of the transformer's attention
    layers: int = 1
    hidden: int = 128  # of the codes and the decoder
    device_noise: float = 0.2  # in training, in standard deviations of each figure
    task_noise: float = 0.1  # the same for the task's features
    target_dropout: float = 0.5  # the share of a library's rows whose compiler target is hidden
    by_head: Mapping[str, Head] = field(default_factory=HEADS.copy)
    strain_weight: float = 0.1  # of the penalty on a resource's factor that is far from 1
    physics_weight: float = 1.0  # of the penalty on answers that no hardware could give
    growth_weight: float = 60.0  # of the penalty on a library's kernel that looks quicker with more work
    cmd_weight: float = 0.0  # of the distance between the codes of measured programs and of the target's
    tuning_steps: int = 100  # of fine-tuning on a new device, rounded to whole epochs
    tuning_rate: float = 0.2  # its share of the rates above
    model_steps: int = 100  # of learning from whole models too, after the kernels alone
    model_batch: int = 32
    model_weight: float = 2.0  # of their error, against that of the kernels
    model_rate: float = 0.03  # the share of the rates above
    label: str = "resources"
    positional_encoding: bool = False
    device_encoder: bool = True

    def seed_of(self, network: int) -> int:
        return self.seed * 1000 + network

    def to_card(self) -> dict[str, Any]:
        """A card has a table for each of the heads' choices."""
        heads = self.by_head.values()
        return {name: value for name, value in vars(self).items() if name != "by_head"} | {
            "cpu_task_noise": {head.name: head.task_noise for head in heads if head.task_noise is not None},
            "program_dropout": {head.name: head.program_dropout for head in heads},
            "beta": {head.name: head.beta for head in heads},
            "percentage_loss": [head.name for head in heads if head.percentage_loss],
        }

    @classmethod
    def from_card(cls, stored: Mapping[str, Any]) -> "Settings":
        rest, by_head = dict(stored), HEADS.copy()
        noise, dropout, beta, percentage = map(
            rest.pop, ("cpu_task_noise", "program_dropout", "beta", "percentage_loss")
        )
        for name in HEADS.keys() & beta.keys():
            loss = {"percentage_loss": name in percentage, "beta": beta[name]}
            by_head[name] = HEADS[name]._replace(**loss, program_dropout=dropout[name], task_noise=noise.get(name))
        return cls(**rest, by_head=by_head)
