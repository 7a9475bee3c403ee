"""Rebuild TIR from the JSON node graph that TVM wrote until about 0.20, which today's TVM refuses to load.

Each node goes to one of TVM's constructors. Printing TVMScript would be shorter, but parsing that runs Python.
"""

import base64
from collections.abc import Callable
from typing import Any

from tvm import ir, s_tir, tirx

from cdmpp.errors import DataError

_BINARY = ("Add", "Sub", "Mul", "Div", "Mod", "FloorDiv", "FloorMod", "Min", "Max")
_LOGICAL = ("EQ", "NE", "LT", "LE", "GT", "GE", "And", "Or")
# Old TVM wrote these as calls. Now they are nodes of their own.
_BITWISE = {
    "tirx.shift_left": tirx.LShift,
    "tirx.shift_right": tirx.RShift,
    "tirx.bitwise_and": tirx.BitwiseAnd,
    "tirx.bitwise_or": tirx.BitwiseOr,
    "tirx.bitwise_xor": tirx.BitwiseXor,
    "tirx.bitwise_not": tirx.BitwiseNot,
}


def convert(graph: dict[str, Any]) -> Any:
    """The object at the graph's root: a module, or the index map of a layout transform."""
    return _Graph(graph["nodes"]).build(graph["root"])


class _Graph:
    def __init__(self, nodes: list[dict[str, Any]]) -> None:
        self._nodes = nodes
        self._built: dict[int, Any] = {0: None}  # A variable or a buffer must be one object wherever it is used.

    def node(self, index: int | str) -> "_Node":
        return _Node(self, self._nodes[int(index)])

    def build(self, index: int | str) -> Any:
        index = int(index)
        if index not in self._built:
            key = self._nodes[index]["type_key"]
            if (builder := _BUILDERS.get(key.rpartition(".")[2])) is None:  # The namespaces differ between versions.
                raise DataError(f"its TIR has a {key}, which is not supported")
            self._built[index] = builder(self.node(index))
        return self._built[index]


class _Node:
    """A field is text in any case: either a plain value, or the index of another node."""

    def __init__(self, graph: _Graph, entry: dict[str, Any]) -> None:
        self.graph, self.entry = graph, entry
        self.fields: dict[str, str] = entry.get("attrs", {})

    def __getitem__(self, name: str) -> Any:
        if (value := self.optional(name)) is None:  # TVM's constructors crash on some missing operands.
            raise DataError(f"a {self.entry['type_key']} in its TIR has no {name}")
        return value

    def optional(self, name: str) -> Any:
        return self.graph.build(self.fields.get(name, 0))

    def child(self, name: str) -> "_Node":
        return self.graph.node(self.fields[name])

    @property
    def dtype(self) -> str:
        return "bool" if self.fields["dtype"] == "uint1" else self.fields["dtype"]

    @property
    def text(self) -> str:
        return str(self.entry.get("repr_str") or base64.b64decode(self.entry.get("repr_b64", "")).decode())

    def members(self) -> list[Any]:
        members = [self.graph.build(index) for index in self.entry.get("data", [])]
        if any(member is None for member in members):
            raise DataError("a list in its TIR has a gap")
        return members


def _renamed(name: str) -> str:
    return "tirx." + name.removeprefix("tir.") if name.startswith("tir.") else name


def _map(node: _Node) -> dict[Any, Any]:
    members = node.members()
    if "keys" in node.entry:
        return dict(zip(node.entry["keys"], members, strict=True))
    return dict(zip(members[::2], members[1::2], strict=True))


def _plain(value: Any) -> Any:
    """In old TVM annotations held TIR constants. Now they hold plain values."""
    if isinstance(value, tirx.IntImm):
        return bool(value.value) if value.ty.dtype == "bool" else value.value
    return [_plain(member) for member in value] if isinstance(value, list) else value


def _annotations(given: dict[str, Any] | None) -> dict[str, Any]:
    return {_renamed(key): _plain(value) for key, value in (given or {}).items()}


def _function(node: _Node) -> tirx.PrimFunc:
    """The function's attributes are dropped: they may hold Relay's objects, and no trace reads them."""
    buffers = node["buffer_map"]
    function = tirx.PrimFunc([buffers.get(param, param) for param in node["params"]], node["body"])
    return function.with_attr({"global_symbol": "main", "tirx.noalias": True, "s_tir": True})


def _buffer(node: _Node) -> tirx.Buffer:
    return tirx.decl_buffer(
        node["shape"],
        node.dtype,
        node["name"],
        strides=node["strides"],
        elem_offset=node.optional("elem_offset"),
        scope=node.child("data").child("type_annotation").optional("storage_scope") or "global",
        data_alignment=int(node.fields["data_alignment"]),
        offset_factor=int(node.fields["offset_factor"]),
        layout=None,
    )


def _block(node: _Node) -> s_tir.SBlock:
    return s_tir.SBlock(
        *(node[name] for name in ("iter_vars", "reads", "writes", "name_hint", "body")),
        node.optional("init"),
        node["alloc_buffers"],
        node["match_buffers"],
        _annotations(node["annotations"]),
    )


def _loop(node: _Node) -> tirx.For:
    return tirx.For(
        *(node[name] for name in ("loop_var", "min", "extent")),
        tirx.ForKind(int(node.fields["kind"])),
        node["body"],
        node.optional("thread_binding"),
        _annotations(node["annotations"]),
    )


def _call(node: _Node) -> ir.Expr:
    name = _renamed(node.child("op").text)
    if name in _BITWISE:
        return _BITWISE[name](*node["args"])
    if name == "tirx.if_then_else":
        return tirx.if_then_else(*node["args"])
    return tirx.call_intrin(node.dtype, name, *node["args"])


def _of_fields(constructor: Callable[..., Any], *names: str) -> Callable[[_Node], Any]:
    return lambda node: constructor(*(node[name] for name in names))


_BUILDERS: dict[str, Callable[[_Node], Any]] = {
    **{name: _of_fields(getattr(tirx, name), "a", "b") for name in (*_BINARY, *_LOGICAL)},
    "Array": _Node.members,
    "Block": _block,
    "BlockRealize": _of_fields(s_tir.SBlockRealize, "iter_values", "predicate", "block"),
    "BoxBool": lambda node: node.text == "true",
    "BoxFloat": lambda node: float(node.text),
    "BoxInt": lambda node: int(node.text),
    "Buffer": _buffer,
    "BufferLoad": _of_fields(tirx.BufferLoad, "buffer", "indices"),
    "BufferRegion": _of_fields(tirx.BufferRegion, "buffer", "region"),
    "BufferStore": _of_fields(tirx.BufferStore, "buffer", "value", "indices"),
    "Call": _call,
    "Cast": lambda node: tirx.Cast(node.dtype, node["value"]),
    "Evaluate": _of_fields(tirx.Evaluate, "value"),
    "FloatImm": lambda node: tirx.FloatImm(node.dtype, float(node.fields["value"])),
    "For": _loop,
    "GlobalVar": lambda node: node["name_hint"],
    "IRModule": _of_fields(ir.IRModule, "functions"),
    "IfThenElse": lambda node: tirx.IfThenElse(node["condition"], node["then_case"], node.optional("else_case")),
    "IndexMap": lambda node: tirx.IndexMap(
        node["initial_indices"], node["final_indices"], node.optional("inverse_index_map")
    ),
    "IntImm": lambda node: tirx.IntImm(node.dtype, int(node.fields["value"])),
    "IterVar": lambda node: tirx.IterVar(
        node.optional("dom"), node["var"], int(node.fields["iter_type"]), node["thread_tag"]
    ),
    "Let": _of_fields(tirx.Let, "var", "value", "body"),
    "LetStmt": lambda node: tirx.stmt_seq(tirx.Bind(node["var"], node["value"]), node["body"]),
    "Map": _map,
    "MatchBufferRegion": _of_fields(s_tir.MatchBufferRegion, "buffer", "source"),
    "Not": _of_fields(tirx.Not, "a"),
    "PrimFunc": _function,
    "Range": _of_fields(ir.Range.from_min_extent, "min", "extent"),
    "Select": _of_fields(tirx.Select, "condition", "true_value", "false_value"),
    "SeqStmt": _of_fields(tirx.SeqStmt, "seq"),
    "SizeVar": lambda node: tirx.Var(node["name"], node.dtype),
    "String": lambda node: node.text,
    "StringImm": _of_fields(ir.StringImm, "value"),
    "Var": lambda node: tirx.Var(node["name"], node.dtype),
}
