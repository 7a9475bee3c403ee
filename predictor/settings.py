"""The choices of a training run. The defaults made the shipped predictor."""

from dataclasses import dataclass, field

# What the network learns: a factor on each resource's time, the ratio to the base, the ratio to the roofline, or the
# latency itself under the paper's transform. A library's schedule is unknown, so its base and roofline are one.
LABELS = ("resources", "base", "roofline", "box-cox")
METHODS = ("moses", "finetune", "cmd")  # of adapting to a new device
DEFAULT_METHOD = "moses"


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    rows: int = 130_000  # measurements chosen from the store, for each runtime
    members: int = 4  # networks that are averaged
    epochs: int = 30
    batch: int = 512
    learning_rate: float = 6e-3
    matrix_rate: float = 0.012
    weight_decay: float = 0.03
    width: int = 48  # of the transformer
    heads: int = 4
    layers: int = 1
    hidden: int = 128  # of the codes and the decoder
    device_noise: float = 0.2  # in training, in standard deviations of each figure
    target_dropout: float = 0.5  # the share of a library's rows whose compiler target is hidden
    task_noise: float = 0.1  # the same for the task's features
    cpu_task_noise: dict[str, float] = field(default_factory=lambda: {"onnxruntime": 0.1, "tvm-cpu": 0.2})
    # For each runtime: the share of rows whose AST is hidden, and the error below which the loss is quadratic.
    program_dropout: dict[str, float] = field(
        default_factory=lambda: {"vendor": 0.7, "tvm": 0.5, "onnxruntime": 0.0, "tvm-cpu": 0.9}
    )
    beta: dict[str, float] = field(
        default_factory=lambda: {"vendor": 0.1, "tvm": 0.02, "onnxruntime": 0.05, "tvm-cpu": 0.1}
    )
    # The runtimes whose loss is MAPE. The others' is the error of the logarithm.
    percentage_loss: tuple[str, ...] = ("vendor", "tvm")
    strain_weight: float = 0.1  # of the penalty on a resource's factor that is far from 1
    physics_weight: float = 1.0  # of the penalty on answers that no hardware could give
    growth_weight: float = 60.0  # of the penalty on a library's kernel that looks quicker with more work
    cmd_weight: float = 0.0  # of the distance between the codes of measured programs and of the target's
    tuning_steps: int = 100  # of fine-tuning on a new device, rounded to whole epochs
    tuning_rate: float = 0.2  # its share of the rates above
    label: str = "resources"
    positional_encoding: bool = False
    device_encoder: bool = True

    def seed_of(self, network: int) -> int:
        return self.seed * 1000 + network
