"""Turn the text of a tuning record back into the program that was measured."""

import base64
import functools
import importlib
import inspect
import json
import re
from typing import Any

import tvm
from tvm import s_tir, tirx

from cdmpp.e2e.schedules import refusing
from cdmpp.e2e.schedules.metaschedule import old_tir
from cdmpp.errors import DataError

_RENAMED = {"GetBlock": "GetSBlock"}
# Instructions have gained attributes at the end. These are the values that mean what older versions did.
_ATTRIBUTES: dict[str, list[Any]] = {
    "Blockize": [1],
    "ComputeAt": [1, -1],
    "Fuse": [1],
    "ReverseComputeAt": [1, -1],
    "Split": [1, 0],
    "Tensorize": ["", 1],
    "TransformLayout": [0, 0, None, False],
}
# TVM's loader makes any object that a graph names, compiled modules included.
_TIR_NODE = re.compile(r"None|bool|int|float|DataType|ffi\.(String|Array|Map|Shape)|(ir|prim|tirx|s_tir|relax)\..*")


@functools.lru_cache(maxsize=256)
def load_workload(definition: str) -> tvm.IRModule:
    """A module with one TIR function. Callers share it, so they must not change it."""
    with refusing("The workload cannot be read"):
        module = _load_graph(base64.b64decode(definition)[8:].decode())  # The text follows its length.
        functions = list(module.functions.values()) if isinstance(module, tvm.IRModule) else []
        if len(functions) != 1 or not isinstance(functions[0], tirx.PrimFunc):
            raise DataError("it is not one TIR function")
        return module


def replay_trace(definition: str, trace: str) -> s_tir.Schedule:
    """The workload with every instruction applied, post-processing included. The schedule keeps no trace."""
    module = load_workload(definition)
    with refusing("The trace cannot be replayed"):
        instructions, decisions = json.loads(trace)
        _check_decisions([instruction[0] for instruction in instructions], dict(decisions))
        steps = [_upgraded(*instruction) for instruction in instructions]
        schedule = s_tir.Schedule._create_non_traced(module, seed=1, error_render_level="fast", enable_check=False)
        s_tir.Trace.apply_json_to_schedule([steps, decisions], schedule)
        return schedule


def _load_graph(text: str) -> Any:
    graph = json.loads(text)
    if "root_index" not in graph:
        return old_tir.convert(graph)
    for node in graph["nodes"]:
        if not _TIR_NODE.fullmatch(node["type"]):
            raise DataError(f"its TIR has a {node['type']}, which is not supported")
    return tvm.ir.load_json(text)


def _check_decisions(names: list[str], decisions: dict[int, Any]) -> None:
    """TVM would draw a missing decision at random, and crash on a stray one or on an empty tile."""
    if decisions.keys() != {position for position, name in enumerate(names) if name.startswith("Sample")}:
        raise DataError("its decisions do not fit its instructions")
    if any(isinstance(decision, list) and 0 in decision for decision in decisions.values()):
        raise DataError("it has a tile of size 0")


def _upgraded(name: str, inputs: list[Any], attributes: list[Any], outputs: list[str]) -> list[Any]:
    # TVM crashes on an empty argument, but for the factor that a split leaves open and a layout's pad value.
    needed = inputs[: 1 if name in ("Split", "LoopPartition") else None]
    if "None" in needed or None in (*needed, *attributes[: 2 if name == "TransformLayout" else None]):
        raise DataError(f"a {name} lacks an argument")
    if name == "TransformLayout" and len(inputs) == 1:  # The index map was once an attribute.
        inputs = [*inputs, attributes.pop(2)]
    if name in ("CacheRead", "CacheWrite") and len(inputs) == 1:  # They once took no list of consumers.
        inputs = [*inputs, []]
    if name == "Tensorize" and s_tir.TensorIntrin.get(attributes[0], allow_missing=True) is None:
        _register_intrinsics()
    attributes = attributes + _ATTRIBUTES.get(name, [])[len(attributes) :]
    return [_RENAMED.get(name, name), _with_current_graphs(inputs), _with_current_graphs(attributes), outputs]


def _register_intrinsics() -> None:
    # TVMScript inspects the stack for each intrinsic, and `inspect` searches all modules for each frame without a file.
    for name in ("importlib._bootstrap", "importlib._bootstrap_external", "runpy"):
        inspect.modulesbyfile.setdefault(f"<frozen {name}>", name)
    importlib.import_module("tvm.s_tir.tensor_intrin")


def _with_current_graphs(values: list[Any]) -> list[Any]:
    """An index map is a node graph of its own, inside a string."""
    return [_current_graph(value) if isinstance(value, str) and value[:1] == "{" else value for value in values]


@functools.lru_cache(maxsize=256)
def _current_graph(text: str) -> str:
    return str(tvm.ir.save_json(_load_graph(text)))
