"""TVM, with some candidates replaced by compiled programs that really crash, hang or give wrong numbers."""

import os
import signal
from pathlib import Path

import tvm
from tvm import te, tirx

from cdmpp.e2e.schedules.metaschedule.traces import load_workload
from cdmpp.profiler.measuring.backends.backend import Failure
from cdmpp.profiler.measuring.backends.tvm import TvmBackend
from cdmpp.profiler.measuring.timing import CAREFUL

FAULTS = {1: "crash", 2: "hang", 3: "wrong", 4: "idle", 5: "unbuildable"}


class Faulty(TvmBackend):
    def draw(self, definition, seed):
        return FAULTS.get(seed) or super().draw(definition, seed)

    def compile(self, definition, schedule):
        if schedule not in FAULTS.values():
            return super().compile(definition, schedule)
        if schedule == "unbuildable":
            raise RuntimeError("no such program")
        function = load_workload(definition)["main"]
        *inputs, out = (te.placeholder(buffer.shape, buffer.dtype) for buffer in function.params)
        call = {"crash": ("raise", 11), "hang": ("pause",), "idle": ("getpid",)}.get(schedule)
        if call:
            result = te.extern([out.shape], inputs, lambda *_: tirx.call_extern("int32", *call), dtype="float32")
        else:
            result = te.compute(out.shape, lambda *_: tirx.const(1, "float32"))
        return tvm.tirx.build(te.create_prim_func([*inputs, result]), "llvm")


class Unlucky(TvmBackend):
    """The first builder is killed, no time can be confirmed, and a task with 16 columns has no reference."""

    def compile(self, definition, schedule):
        if (mark := Path(os.environ["UNLUCKY_MARK"])).exists():
            mark.unlink()
            signal.raise_signal(signal.SIGKILL)
        return super().compile(definition, schedule)

    def references(self, task, definition, inputs):
        if task.tensors[task.outputs[0]].shape[-1] == 16:
            raise RuntimeError("too wide")
        return super().references(task, definition, inputs)

    def time(self, job, budget):
        return Failure("timeout", "a busy machine") if budget == CAREFUL else super().time(job, budget)
