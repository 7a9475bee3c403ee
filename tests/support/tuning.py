"""Small MetaSchedule databases, written by the installed TVM or in the format of TVM 0.16."""

import base64
import json
import struct

import tvm
import tvm_ffi
from tvm import ir, s_tir, te, tirx, topi
from tvm.s_tir import meta_schedule

from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.lowering.tir import lower
from cdmpp.e2e.schedules.metaschedule.tuning_records import RECORD_FILE, WORKLOAD_FILE

CUDA = {"kind": "cuda", "arch": "sm_80"}
THREADS = (32, 64, 128, 256)


def module_of(program):
    """From a task, or from the tensors that are a function's parameters."""
    return tvm.IRModule({"main": lower(program) if isinstance(program, Task) else te.create_prim_func(program)})


def dense(m=16, n=24, k=8, dtype="float32"):
    x, w = te.placeholder((m, k), dtype), te.placeholder((n, k), dtype)
    return [x, w, topi.nn.relu(topi.nn.dense(x, w))]


def gpu_schedule(module, trial=0):
    """Each block becomes a kernel, with one thread for each element. The trial chooses the threads in a block."""
    schedule = s_tir.Schedule(module)
    threads = schedule.sample_categorical(THREADS, [1 / len(THREADS)] * len(THREADS), trial % len(THREADS))
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        spatial = sum(axis.iter_type == tirx.IterVar.DataPar for axis in schedule.get(block).iter_vars)
        loops = schedule.get_loops(block)[:spatial] or [schedule.add_unit_loop(block)]
        outer, inner = schedule.split(schedule.fuse(*loops), [None, threads])
        schedule.bind(outer, "blockIdx.x")
        schedule.bind(inner, "threadIdx.x")
    schedule.enter_postproc()
    schedule.annotate(outer, "pragma_auto_unroll_max_step", 16)
    return schedule


def write_database(folder, programs=None, costs=(3e-5, 1e-5, 2e-5), target=CUDA):
    """Add a record for each program (see `module_of`) and each cost in seconds, and return the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    database = meta_schedule.database.JSONDatabase(work_dir=str(folder))
    for module in map(module_of, [dense()] if programs is None else programs):
        workload = database.commit_workload(module)
        arguments = meta_schedule.arg_info.ArgInfo.from_prim_func(module["main"])
        for trial, cost in enumerate(costs):
            trace = gpu_schedule(module, trial).trace
            record = meta_schedule.database.TuningRecord(trace, workload, [cost], tvm.target.Target(target), arguments)
            database.commit_tuning_record(record)
    return folder


def write_old_database(folder, programs=None, costs=(3e-5, 1e-5, 2e-5), target=CUDA):
    """The same records as TVM 0.16 would have written them, in a new database."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / WORKLOAD_FILE).open("w") as workloads, (folder / RECORD_FILE).open("w") as records:
        for index, module in enumerate(map(module_of, [dense()] if programs is None else programs)):
            print(json.dumps([str(index), encode(old_graph(module))]), file=workloads)
            for trial, cost in enumerate(costs):
                record = [index, [old_trace(gpu_schedule(module, trial)), [cost], target, []]]
                print(json.dumps(record, separators=(",", ":")), file=records)
    return folder


def encode(graph):
    text = json.dumps(graph).encode()
    return base64.b64encode(struct.pack("<Q", len(text)) + text).decode()


def trace_of(schedule):
    return json.loads(json.dumps(schedule.trace.as_json(remove_postproc=False), default=lambda number: number.value))


def old_trace(schedule):
    instructions, decisions = trace_of(schedule)
    for instruction in instructions:
        name, _, attributes, _ = instruction
        instruction[0] = name.replace("SBlock", "Block")
        instruction[2] = attributes[:1] if name == "Split" else attributes
    return [instructions, decisions]


def old_graph(root):
    """The node graph of a module or an index map. A node's fields are all text: plain values, or indices of nodes."""
    nodes, shared = [{"type_key": ""}], {}

    def add(type_key, **entry):
        nodes.append({"type_key": type_key, **entry})
        return len(nodes) - 1

    def node(type_key, plain=None, **children):
        fields = {name: child if type(child) is int else write(child) for name, child in children.items()}
        return add(type_key, attrs={name: str(value) for name, value in (fields | (plain or {})).items()})

    def like(type_key, value, names, plain=None):
        return node(type_key, plain, **{name: getattr(value, name) for name in names.split()})

    def handle(name, scope="global"):
        pointer = node("PointerType", storage_scope=scope)
        return node("tir.Var", {"dtype": "handle"}, name=name, type_annotation=pointer)

    def variable(value):
        if not tirx.is_buffer_var(value):
            return node("tir.Var", {"dtype": value.ty.dtype}, name=value.name)
        plain = {"dtype": value.dtype, "data_alignment": 64, "offset_factor": 1}
        fields = {name: getattr(value, name) for name in ("name", "shape", "strides", "elem_offset")}
        return node("tir.Buffer", plain, data=handle(value.name, value.scope()), **fields)

    def write(value):
        match value:
            case None:
                return 0
            case str():
                return add("runtime.String", **({"repr_str": str(value)} if value else {}))
            case int():
                return node("IntImm", {"dtype": "int32", "value": value})
            case tvm.IRModule():
                pair = [node("GlobalVar", name_hint="main"), write(value["main"])]
                return node("IRModule", functions=add("Map", data=pair))
            case tirx.PrimFunc():
                params = [handle(f"var_{buffer.name}") for buffer in value.params]
                pairs = [i for param, buffer in zip(params, value.params, strict=True) for i in (param, write(buffer))]
                fields = {"params": add("Array", data=params), "buffer_map": add("Map", data=pairs)}
                return node("tir.PrimFunc", body=value.body, **fields)
            case tirx.Var():
                if value not in shared:
                    shared[value] = variable(value)
                return shared[value]
            case tirx.IntImm() | tirx.FloatImm():
                return node(type(value).__name__, {"dtype": value.ty.dtype, "value": value.value})
            case ir.Range():
                return like("Range", value, "min extent")
            case ir.TensorLoad():
                return node("tir.BufferLoad", buffer=value.source, indices=value.indices)
            case ir.TensorRegion():
                return node("tir.BufferRegion", buffer=value.source, region=value.region)
            case ir.Call():
                op = add("Op", repr_str="tir." + value.op.name.rpartition(".")[2])
                return node("tir.Call", {"dtype": value.ty.dtype}, op=op, args=value.args)
            case tirx.Cast():
                return like("tir.Cast", value, "value", {"dtype": value.ty.dtype})
            case tirx.IterVar():
                return like("tir.IterVar", value, "dom var thread_tag", {"iter_type": value.iter_type})
            case tirx.For():
                return like("tir.For", value, "loop_var min extent body annotations", {"kind": value.kind})
            case s_tir.SBlock():
                names = "iter_vars reads writes name_hint body init alloc_buffers match_buffers annotations"
                return like("tir.Block", value, names)
            case s_tir.SBlockRealize():
                return like("tir.BlockRealize", value, "iter_values predicate block")
            case tirx.SeqStmt():
                # TVM 0.16 had no statement that binds a variable for those after it.
                if isinstance(first := value.seq[0], tirx.Bind):
                    return node("tir.LetStmt", var=first.var, value=first.value, body=tirx.stmt_seq(*value.seq[1:]))
                return like("tir.SeqStmt", value, "seq")
            case tvm_ffi.Map():
                return add("Map", keys=list(value), data=[write(member) for member in value.values()])
            case tvm_ffi.Array():
                return add("Array", data=[write(member) for member in value])
        names = {
            "BufferStore": "buffer value indices",
            "IndexMap": "initial_indices final_indices",
            "Select": "condition true_value false_value",
        }
        return like(f"tir.{type(value).__name__}", value, names.get(type(value).__name__, "a b"))

    return {"root": write(root), "nodes": nodes, "b64ndarrays": [], "attrs": {"tvm_version": "0.16.0"}}
