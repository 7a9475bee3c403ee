"""TVM as a back end: MetaSchedule's schedules, compiled for a CPU through LLVM or for an NVIDIA GPU."""

import contextlib
import importlib
import io
import json
import os
import shlex
import subprocess
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.lowering.to_onnx import UnwritableError
from cdmpp.e2e.programs.program import definition_of
from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring.backends.backend import Backend, Program
from cdmpp.profiler.measuring.backends.onnxruntime import run_plainly
from cdmpp.profiler.measuring.operands import Array, Operand
from cdmpp.profiler.measuring.timing import looped

# TVM's timer loops in C++, but starts with a call that it discards. From here on that costs less than Python's loop.
_CALLS_FOR_TIMER = 16
_MOST_UNSCHEDULED_MACS = 10**7
# What every CUDA GPU allows a kernel that asks for nothing special.
_CUDA_LIMITS = {"max_threads_per_block": 1024, "max_num_threads": 1024, "max_shared_memory_per_block": 49152}


class TvmBackend(Backend):
    @property
    def target(self) -> str:
        host = self.host
        cpu = {"kind": "llvm", "mtriple": host.llvm_triple, "mcpu": host.llvm_cpu, "num-cores": self.setup.threads}
        cpu["mattr"] = [f"-{feature}" for feature in host.llvm_lacks.split()]
        gpu = {"kind": "cuda", "arch": host.gpu_arch, "host": cpu, **_CUDA_LIMITS}
        return json.dumps(gpu if self.setup.on_nvidia else cpu)

    @property
    def pass_config(self) -> dict[str, bool]:
        """TVM cannot place barriers once it has named a vector of indices. NVRTC finds common subexpressions itself."""
        return {"tirx.disable_cse_tir": self.setup.on_nvidia}

    @property
    def device(self) -> Any:
        import tvm

        if self.setup.on_nvidia and not tvm.cuda().exist:
            raise DeviceError("TVM finds no GPU. Its CUDA runtime needs libcudart.so.13, of the CUDA 13 toolkit.")
        return tvm.cuda() if self.setup.on_nvidia else tvm.cpu()

    @staticmethod
    def prepare() -> None:
        for name in ("cdmpp.e2e.lowering.tir", "cdmpp.e2e.schedules.metaschedule.sampling"):
            importlib.import_module(name)

    def define(self, task: Task, inputs: Sequence[Operand]) -> str:
        return definition_of(task)

    def draw(self, definition: str, seed: int) -> str | None:
        from cdmpp.e2e.schedules.metaschedule import sampling

        return sampling.draw(definition, self.target, seed)

    def compile(self, definition: str, schedule: str) -> Any:
        """Without a GPU, a CUDA module holds its source, which the machine that loads it compiles."""
        import tvm

        from cdmpp.e2e.schedules.metaschedule.traces import replay_trace

        # The checks of the arguments' shapes are no part of the kernel, and take an eighth of the time to compile.
        config = self.pass_config | {"tirx.disable_assert": True}
        with tvm.target.Target(self.target) as target, tvm.transform.PassContext(config=config):
            return tvm.tirx.build(replay_trace(definition, schedule).mod, target)

    def build(self, definition: str, schedule: str) -> bytes:
        """A shared library. For a farm, a zip archive of object files, so that no cross-linker is needed."""
        module, packed = self.compile(definition, schedule), io.BytesIO()

        def pack(_: str, objects: list[str]) -> None:
            with zipfile.ZipFile(packed, "w") as archive:
                for number, path in enumerate(objects):
                    archive.write(path, f"{number}.o")

        with tempfile.TemporaryDirectory(prefix="cdmpp-") as folder:
            module.export_library("unused", fcompile=pack, workspace_dir=folder)
        return packed.getvalue() if self.remote else _linked(packed.getvalue())

    def references(self, task: Task, definition: str, inputs: Sequence[Array]) -> list[list[Array]]:
        """The function without a schedule, unless that would take long.

        A long sum in 16 bits stalls, and less so the more a schedule splits it. Such a task is worked out in fp32 too.
        """
        import tvm

        from cdmpp.e2e.schedules.metaschedule.traces import load_workload

        if task.kind != "routine" and describe.macs(task) > _MOST_UNSCHEDULED_MACS:
            return [run_plainly(task.graph, inputs)]
        outputs = [Operand(task.tensors[name].shape, task.tensors[name].dtype) for name in task.outputs]
        program = _bound(tvm.tirx.build(load_workload(definition), "llvm"), tvm.cpu(), inputs, outputs)
        program.run(1)
        if task.kind != "routine" and any(array.dtype.name in ("float16", "bfloat16") for array in inputs):
            with contextlib.suppress(UnwritableError):
                return [run_plainly(task.graph, inputs), program.outputs()]
        return [program.outputs()]

    def load(self, binary: bytes, inputs: Sequence[Array], outputs: Sequence[Operand]) -> Program:
        import tvm_ffi

        device = self.device
        with tempfile.TemporaryDirectory(prefix="cdmpp-") as folder:
            library = Path(folder, "program.so")
            library.write_bytes(_linked(binary) if self.remote else binary)
            module = tvm_ffi.load_module(library, keep_module_alive=False)
        return _bound(module, device, inputs, outputs)


def _bound(module: Any, device: Any, inputs: Sequence[Array], outputs: Sequence[Operand]) -> Program:
    import tvm

    unwritten = [np.full(out.shape, np.nan if "float" in out.dtype else 0, out.dtype) for out in outputs]
    tensors = [tvm.runtime.tensor(array, device) for array in (*inputs, *unwritten)]

    def run(calls: int) -> float:
        if calls >= _CALLS_FOR_TIMER and device == tvm.cpu():
            return calls * float(module.time_evaluator("main", device, number=calls)(*tensors).mean)
        function = module["main"]
        return looped(lambda: function(*tensors), calls, device.sync)

    return Program(run, lambda: [tensor.numpy() for tensor in tensors[len(inputs) :]])


def _linked(objects: bytes) -> bytes:
    """Without the maths library by name, `expf` would bind to its oldest version, which is much slower."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory(prefix="cdmpp-") as folder, zipfile.ZipFile(io.BytesIO(objects)) as archive:
        paths, library = [archive.extract(name, folder) for name in archive.namelist()], Path(folder, "program.so")
        try:
            subprocess.run([*compiler, "-shared", *paths, "-lm", "-o", library], check=True, capture_output=True)
        except FileNotFoundError:
            raise DeviceError(f"Linking TVM's programs needs a C compiler, and there is no {compiler[0]}.") from None
        except subprocess.CalledProcessError as error:
            cause = error.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise DeviceError(f"Cannot link a program: {cause}.") from None
        return library.read_bytes()
