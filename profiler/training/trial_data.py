"""Turn the profiler's trials into the predictor's inputs."""

import base64
import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from cdmpp.e2e.ir.graph import FLOAT_DTYPES
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.loading.load import load
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.e2e.pricing.cpu_library import call_of
from cdmpp.e2e.pricing.cpu_pytorch import pytorch_call_of
from cdmpp.e2e.pricing.gpu_library import reference_queries
from cdmpp.e2e.programs.program import Scheduled
from cdmpp.errors import Error
from cdmpp.predictor.heads import HEADS
from cdmpp.predictor.inputs import Inputs, call_inputs, library_inputs, schedule_inputs
from cdmpp.predictor.learning.samples import Samples
from cdmpp.predictor.trained import Predictor
from cdmpp.predictor.workload import Workload, canonical
from cdmpp.profiler.measuring.backends.onnxruntime import about_task
from cdmpp.profiler.measuring.task_text import is_task_text, read_task
from cdmpp.profiler.store import ScheduleRecord, Trial
from cdmpp.profiler.training.featurise import Progress, featurise
from cdmpp.zoo.catalogue import Device, by_name
from cdmpp.zoo.cpus import nominal_cpu

_KERNELS = ("conv", "matmul", "rows", "pool", "pointwise")


class Featurised(NamedTuple):
    trials: list[Trial]  # those that could be
    inputs_on: Callable[[Sequence[Device]], Inputs]  # takes a device for each

    def samples(self, device: Device | None = None) -> Samples:
        """`device` stands in for the trials' own."""
        inputs = self.inputs_on([device or trial.device for trial in self.trials])
        return Samples.of(inputs, np.array([trial.latency_us for trial in self.trials]))


def featurised(trials: Sequence[Trial], progress: Progress, dropped: Counter[str]) -> Featurised:
    """The trials are timed ones of one runtime, and all on CPUs or all on GPUs."""
    if trials and trials[0].runtime == "tvm":
        asts, failures = featurise(map(program_of, trials), progress)
        dropped.update(f"no replay: {failures[program]}" for program in map(program_of, trials) if program in failures)
        kept = [trial for trial in trials if program_of(trial) in asts]
        return Featurised(kept, functools.partial(schedule_inputs, [asts[program_of(trial)] for trial in kept]))
    found = [(trial, task) for trial in trials if (task := stored_task(trial.workload))]
    dropped += Counter({"not a single kernel of ONNX Runtime's": len(trials) - len(found)})
    kept, works = [trial for trial, _ in found], [_workload(task, trial) for trial, task in found]
    if not kept or kept[0].device.is_cpu:
        as_call = pytorch_call_of if kept and is_task_text(kept[0].workload) else call_of
        calls = [as_call(task, work) for (_, task), work in zip(found, works, strict=True)]
        return Featurised(kept, functools.partial(call_inputs, calls))
    cases = [(canonical(work), trial.device) for work, trial in zip(works, kept, strict=True)]
    queries = reference_queries(cases, lambda programs: featurise(programs, progress)[0])
    return Featurised(
        kept, lambda devices: library_inputs([q._replace(device=d) for q, d in zip(queries, devices, strict=True)])
    )


def source_devices(predictor: Predictor, head: str) -> list[Device]:
    """Those that a shipped predictor learned from, as far as they can be told from its card."""
    names = predictor.card["runtimes"][head]["devices"]
    cpus = [re.search(r"-(\d+)x(\d+)$", name) for name in names]
    if HEADS[head].on_cpu:
        return [nominal_cpu(int(cpu[1]), int(cpu[2]) // 8) for cpu in cpus if cpu]
    return [by_name()[name] for name in names if name in by_name()]


def program_of(row: ScheduleRecord | Trial) -> Scheduled:
    form = "metaschedule" if isinstance(row, Trial) else row.format
    return Scheduled(form, row.workload, row.schedule, row.device.is_cpu)


def identity_of(trial: Trial) -> tuple[str, str]:
    """Its kind of kernel and its dtype. Under `tvm` the description has to tell them."""
    if trial.runtime != "tvm" and (task := stored_task(trial.workload)):
        work = canonical(_workload(task, trial))
        return work.shape.kind, work.dtype
    words = {"Conv": "conv", "MatMul": "matmul", "Gemm": "matmul", "Norm": "rows", "Reduce": "rows", "max": "rows"}
    words |= {"Global": "rows", "Pool": "pool"}
    kind = next((kind for word, kind in words.items() if word in trial.description), "pointwise")
    return kind, FLOAT_DTYPES.get(trial.description.rpartition(" ")[2], "other")


@functools.lru_cache(2**15)
def stored_task(definition: str) -> Task | None:
    """None for a whole network, a routine, or what cannot be read."""
    try:
        if is_task_text(definition):
            task = read_task(definition)
            return task if task.kind in (*_KERNELS, "attention") and describe.own_dtype(task) else None
        model = onnx.ModelProto.FromString(base64.b64decode(definition))
        if (about := about_task(model))["kind"] not in _KERNELS:
            return None
        weights = {tensor.name for tensor in model.graph.initializer}
        for tensor in model.graph.initializer:
            tensor.data_location = onnx.TensorProto.EXTERNAL
        data = {info.name: info.type.tensor_type.shape.dim for info in model.graph.input if info.name not in weights}
        graph = load(model, Sizes(shapes={name: [dim.dim_value for dim in dims] for name, dims in data.items()})).graph
    except (Error, ValueError, onnx.checker.ValidationError):
        return None
    inputs = tuple(dict.fromkeys(x for node in graph.nodes for x in node.inputs if x not in graph.producer))
    task = Task(about["kind"], graph.nodes, inputs, graph.outputs, graph.tensors, about["layout"])
    return task if graph.nodes and describe.own_dtype(task) else None


def _workload(task: Task, trial: Trial) -> Workload:
    dtype = describe.own_dtype(task) or "fp32"
    as_tf32 = trial.tf32 and dtype == "fp32" and task.kind in ("conv", "matmul") and "tf32" in trial.device.dtypes
    return describe.workload(task, "tf32" if as_tf32 else dtype)
