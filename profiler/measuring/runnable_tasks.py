"""A task with a description of inputs that it can run on: the form in which it goes to a worker."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cdmpp.e2e.ir.graph import format_shape
from cdmpp.e2e.ir.task import Task
from cdmpp.profiler.measuring.host import Host, Setup
from cdmpp.profiler.measuring.operands import Operand, operands_of
from cdmpp.profiler.store import digest


@dataclass(frozen=True, eq=False)
class RunnableTask:
    task: Task  # with only its own tensors
    inputs: tuple[Operand, ...]

    @property
    def description(self) -> str:
        task = self.task
        large = [task.tensors[name] for name in task.inputs if len(task.tensors[name].shape) > 1]
        out = task.tensors[task.outputs[0]]
        shapes = ", ".join(format_shape(tensor.shape) for tensor in large or [task.tensors[x] for x in task.inputs])
        layout = "" if task.layout in ("", "plain") else f", {task.layout}"
        return f"{'+'.join(task.ops)} {shapes} to {format_shape(out.shape)} {out.dtype}{layout}"

    def series(self, setup: Setup, host: Host) -> int:
        """Trials with the same number are comparable, so one run can go on where another stopped."""
        tf32 = setup.runs_tf32(self.task.kind)
        return digest(f"{self.task.key} {host.kind} {setup.runtime} {setup.provider} {setup.threads} {tf32}")


def runnable_task(task: Task, known: Mapping[str, Any]) -> RunnableTask:
    names = [*task.inputs, *(name for node in task.nodes for name in node.outputs)]
    own = replace(task, tensors={name: task.tensors[name] for name in names})
    return RunnableTask(own, operands_of(own.graph, own.inputs, known))
