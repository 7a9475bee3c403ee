"""TVM as a back end: MetaSchedule's schedules, compiled for a CPU through LLVM or for an NVIDIA GPU."""

import contextlib
import importlib.metadata
import io
import json
import os
import shlex
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.lowering.to_onnx import UnwritableError
from cdmpp.e2e.programs.program import definition_of
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring.backends.backend import Backend, Executable, LoadedModel
from cdmpp.profiler.measuring.host import Host, Setup
from cdmpp.profiler.measuring.models import RunnableModel
from cdmpp.profiler.measuring.operands import Array, Operand
from cdmpp.profiler.measuring.ort.sessions import run_plainly
from cdmpp.profiler.measuring.timing import looped
from cdmpp.profiler.measuring.weights import constants_of, read_stored
from cdmpp.zoo.cpus import cpu_info

# TVM's timer loops in C++, but starts with a call that it discards. From here on that costs less than Python's loop.
_CALLS_FOR_TIMER = 16
_MOST_UNSCHEDULED_MACS = 10**7
# What every CUDA GPU allows a kernel that asks for nothing special.
_CUDA_LIMITS = {"max_threads_per_block": 1024, "max_num_threads": 1024, "max_shared_memory_per_block": 49152}
# A hypervisor can hide these from a CPU whose name promises them to LLVM, and a program then dies of SIGILL.
_MAY_BE_HIDDEN = ("avx", "avx2", "avx512f")


class TvmBackend(Backend):
    title = "TVM"
    has_schedules = True
    # A schedule may be fifty times slower than a library's kernel.
    pool_batches = (1, 1, 1, 1, 1, 1, 2, 4, 8)
    pool_most_macs = 5e8
    pool_most_bytes = 2**25
    probes_networks = False  # They take too long to compile.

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
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # TVM would spend seconds importing it.
        for name in ("cdmpp.e2e.lowering.tir", "cdmpp.e2e.schedules.metaschedule.sampling"):
            importlib.import_module(name)

    @staticmethod
    def with_library(host: Host, setup: Setup) -> Host:
        from tvm.target import codegen

        if setup.provider not in ("cpu", "cuda"):
            raise DeviceError(f"The tvm runtime has the providers cpu and cuda, not '{setup.provider}'.")
        flags = cpu_info().get("flags", "").split()
        return host._replace(
            library=f"tvm {importlib.metadata.version('apache-tvm')}",
            llvm_triple=str(codegen.llvm_get_system_triple()),
            llvm_cpu=str(codegen.llvm_get_system_cpu()),
            llvm_lacks=" ".join(feature for feature in _MAY_BE_HIDDEN if flags and feature not in flags),
        )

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
        executable = _bound(tvm.tirx.build(load_workload(definition), "llvm"), tvm.cpu(), inputs, outputs)
        executable.run(1)
        if task.kind != "routine" and any(array.dtype.name in ("float16", "bfloat16") for array in inputs):
            with contextlib.suppress(UnwritableError):
                return [run_plainly(task.graph, inputs), executable.outputs()]
        return [executable.outputs()]

    def load(self, binary: bytes, inputs: Sequence[Array], outputs: Sequence[Operand]) -> Executable:
        import tvm_ffi

        device = self.device
        with tempfile.TemporaryDirectory(prefix="cdmpp-") as folder:
            library = Path(folder, "program.so")
            library.write_bytes(_linked(binary) if self.remote else binary)
            module = tvm_ffi.load_module(library, keep_module_alive=False)
        return _bound(module, device, inputs, outputs)

    def load_model(self, model: RunnableModel, schedules: Mapping[str, str]) -> LoadedModel:
        import tvm
        from tvm import relax

        constants, origin = constants_of(model, read_stored(model))
        device, values = self.device, model.random_inputs() | constants
        machine = relax.VirtualMachine(compile_model(model.graph, self, schedules), device)
        machine.set_input("main", *(tvm.runtime.tensor(values[name], device) for name in model.graph.leaves))
        executable = Executable(
            lambda calls: looped(lambda: machine.invoke_stateful("main"), calls, device.sync),
            lambda: [tensor.numpy() for tensor in machine.get_outputs("main")],
        )
        return LoadedModel(executable, origin, rewritten=True)


BACKEND = TvmBackend


def compile_model(graph: Graph, backend: TvmBackend, schedules: Mapping[str, str]) -> Any:
    """The graph's tasks as one Relax function. A task without a schedule gets the first that is drawn."""
    import tvm
    from tvm import relax

    from cdmpp.e2e.schedules.metaschedule.traces import replay_trace

    builder, functions = relax.BlockBuilder(), dict[str, Any]()

    def typed(name: str) -> Any:
        return relax.TensorType(graph.tensors[name].shape, graph.tensors[name].dtype)

    def call(task: Task) -> list[Any]:
        inputs, shape = [values[name] for name in task.inputs], task.tensors[task.outputs[0]].shape
        if all(node.op == "Reshape" for node in task.nodes):
            view = relax.call_pure_packed(
                "vm.builtin.reshape", *inputs, relax.ShapeExpr(shape), ty_args=typed(*task.outputs)
            )
            return [builder.emit(view)]
        if task.key not in functions:
            definition = backend.define(task, ())
            module = replay_trace(definition, schedules.get(task.key) or backend.first_schedule(definition)).mod
            function = module["main"].without_attr("global_symbol").with_attr("tirx.is_scheduled", True)
            functions[task.key] = builder.add_func(function, f"task_{task.key}")
        result = builder.emit(relax.call_tir(functions[task.key], inputs, list(map(typed, task.outputs))))
        return [result] if len(task.outputs) == 1 else [builder.emit(result[i]) for i in range(len(task.outputs))]

    values = {name: relax.Var(f"input{i}", typed(name)) for i, name in enumerate(graph.leaves)}
    with builder.function("main", list(values.values())):
        for task in find_runtime(backend.setup.runtime).fuse(graph):
            values.update(zip(task.outputs, call(task), strict=True))
        builder.emit_func_output(relax.Tuple([values[name] for name in graph.outputs]))
    with tvm.target.Target(backend.target) as target, tvm.transform.PassContext(config=backend.pass_config):
        return relax.build(builder.get(), target, relax_pipeline="default_build")


def _bound(module: Any, device: Any, inputs: Sequence[Array], outputs: Sequence[Operand]) -> Executable:
    import tvm

    unwritten = [np.full(out.shape, np.nan if "float" in out.dtype else 0, out.dtype) for out in outputs]
    tensors = [tvm.runtime.tensor(array, device) for array in (*inputs, *unwritten)]

    def run(calls: int) -> float:
        if calls >= _CALLS_FOR_TIMER and device == tvm.cpu():
            return calls * float(module.time_evaluator("main", device, number=calls)(*tensors).mean)
        function = module["main"]
        return looped(lambda: function(*tensors), calls, device.sync)

    return Executable(run, lambda: [tensor.numpy() for tensor in tensors[len(inputs) :]])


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
