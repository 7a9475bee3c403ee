"""A model's tasks as one Relax function in TVM's virtual machine."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax

from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.e2e.schedules.metaschedule.traces import replay_trace
from cdmpp.profiler.measuring.backends.backend import Program
from cdmpp.profiler.measuring.backends.tvm import TvmBackend
from cdmpp.profiler.measuring.operands import Array
from cdmpp.profiler.measuring.timing import looped


def virtual_machine(
    graph: Graph, backend: TvmBackend, schedules: Mapping[str, str], values: Mapping[str, Array]
) -> Program:
    """`values` has the inputs and the weights. A task without a schedule gets the first that is drawn."""
    device = backend.device
    machine = relax.VirtualMachine(compile_model(graph, backend, schedules), device)
    machine.set_input("main", *(tvm.runtime.tensor(values[name], device) for name in graph.leaves))
    return Program(
        lambda calls: looped(lambda: machine.invoke_stateful("main"), calls, device.sync),
        lambda: [tensor.numpy() for tensor in machine.get_outputs("main")],
    )


def compile_model(graph: Graph, backend: TvmBackend, schedules: Mapping[str, str]) -> Any:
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
        for task in find_runtime("tvm").fuse(graph):
            values.update(zip(task.outputs, call(task), strict=True))
        builder.emit_func_output(relax.Tuple([values[name] for name in graph.outputs]))
    with tvm.target.Target(backend.target) as target, tvm.transform.PassContext(config=backend.pass_config):
        return relax.build(builder.get(), target, relax_pipeline="default_build")
