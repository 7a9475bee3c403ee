"""The heads of the network. Each has a module here, with its physical base and the named features that it reads.

A stored predictor is fed by those names. So a feature may be added anywhere after the leading ones that its module
points out, and a name must keep its meaning.
"""

from typing import Literal, NamedTuple

# Cards and networks store these names.
GPU_LIBRARY, GPU_SCHEDULE, CPU_LIBRARY, CPU_SCHEDULE = "vendor", "tvm", "onnxruntime", "tvm-cpu"


class Head(NamedTuple):
    """What a head prices, and how it is trained."""

    name: str
    label: Literal["library-resources", "resources", "leaves", "ratio"]  # see learning/labels.py
    percentage_loss: bool  # Its loss is MAPE. Otherwise it is the error of the logarithm.
    beta: float  # the error below which the loss is quadratic
    program_dropout: float  # the share of rows whose AST is hidden
    task_noise: float | None = None  # in place of that of the Settings
    on_cpu: bool = False
    reads_schedules: bool = False


HEADS = {
    head.name: head
    for head in (
        Head(GPU_LIBRARY, "library-resources", percentage_loss=True, beta=0.1, program_dropout=0.7),
        Head(GPU_SCHEDULE, "resources", percentage_loss=True, beta=0.02, program_dropout=0.5, reads_schedules=True),
        Head(CPU_LIBRARY, "ratio", percentage_loss=False, beta=0.05, program_dropout=0.0, task_noise=0.1, on_cpu=True),
        Head(
            CPU_SCHEDULE,
            "leaves",
            percentage_loss=False,
            beta=0.1,
            program_dropout=0.9,
            task_noise=0.2,
            on_cpu=True,
            reads_schedules=True,
        ),
    )
}
