"""Read a Relax module, from TVM's JSON or from a live IRModule. TVM is not imported."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from cdmpp.e2e.formats.tvm import syntax as syntax
from cdmpp.e2e.formats.tvm.relax_objects import Object, Table, view
from cdmpp.e2e.formats.tvm.syntax import Call, Expr, TensorType
from cdmpp.e2e.formats.tvm.writer import write_model
from cdmpp.e2e.ir import limits
from cdmpp.e2e.operators import RELAX
from cdmpp.errors import ModelError

_Binding = tuple[str, Expr]

_FUNCTION = "relax.expr.Function"
_VARIABLES = ("ir.Var", "relax.expr.DataflowVar")
_NUMBERS = ("ir.IntImm", "ir.FloatImm")
_ENTRIES = ("main", "forward")
# Arithmetic on sizes: the operator that works it out, and its spelling in the name of a dimension.
_ARITHMETIC = {
    "prim.Add": ("add", "({} + {})"),
    "prim.Div": ("divide", "({} // {})"),
    "prim.FloorDiv": ("floor_divide", "({} // {})"),
    "prim.FloorMod": ("floor_mod", "({} % {})"),
    "prim.Max": ("maximum", "max({}, {})"),
    "prim.Min": ("minimum", "min({}, {})"),
    "prim.Mod": ("mod", "({} % {})"),
    "prim.Mul": ("multiply", "({} * {})"),
    "prim.Sub": ("subtract", "({} - {})"),
}
_BINARY = {kind: op for kind, (op, _) in _ARITHMETIC.items()} | {"prim.And": "logical_and", "prim.Or": "logical_or"}
_BINARY |= {"prim.EQ": "equal", "prim.GE": "greater_equal", "prim.GT": "greater"}
_BINARY |= {"prim.LE": "less_equal", "prim.LT": "less", "prim.NE": "not_equal"}


def looks_like_relax(document: dict[str, Any]) -> bool:
    """Whether TVM wrote it. `read_relax_json` says so if it is not a module that can be read."""
    return "nodes" in document and ("root_index" in document or "b64ndarrays" in document)


def read_relax_json(document: dict[str, Any], label: str) -> onnx.ModelProto:
    if "root_index" not in document:
        raise ModelError(
            f"{label} is in the JSON format of an older TVM. Give a Relay model as text, from astext(),"
            " and save a Relax module with a current TVM."
        )
    try:
        rows = document["nodes"]
        return _read(Table(rows).read(document["root_index"], len(rows)), label)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise ModelError(f"{label} is damaged, or is not a Relax module as TVM 0.27 saves it.") from None


def read_relax_module(module: Any) -> onnx.ModelProto:
    return _read(view(module), "The IRModule")


def _read(module: Object, label: str) -> onnx.ModelProto:
    try:
        if module.kind != "ir.IRModule":
            raise ModelError(f"{label} holds a {module.kind}, where an IRModule is needed.")
        converter = _Converter(module, label)
        return write_model(converter.entry(), converter.resolve, RELAX, label)
    except RecursionError:
        raise ModelError(f"{label} nests too deeply to be a model.") from None


class _Converter:
    def __init__(self, module: Object, label: str) -> None:
        self._label = label
        functions = module["functions"].items()
        self._functions = {name["name_hint"]: function for name, function in functions if function.kind == _FUNCTION}
        self._resolved: dict[str, Expr] = {}
        self._constants: dict[Object, Expr] = {}
        self._names: dict[Object, str] = {}
        self._taken: set[str] = set()

    def entry(self) -> Expr:
        public = [name for name, function in self._functions.items() if "global_symbol" in _function_attrs(function)]
        names = [name for name in _ENTRIES if name in self._functions][:1]
        names = names or [name for name in sorted(public or self._functions) if not name.startswith("_")]
        if len(names) != 1:
            found = f"Rename the one to estimate, of {', '.join(names[:8])}" if names else "It has no others either"
            raise ModelError(f"{self._label} has no Relax function called main or forward. {found}.")
        return self._function(self._functions[names[0]], is_entry=True)

    def resolve(self, reference: syntax.Reference) -> Expr:
        if reference.name not in self._resolved:
            self._resolved[reference.name] = self._function(self._functions[reference.name[1:]])
        return self._resolved[reference.name]

    def _name(self, var: Object) -> str:
        """Variables are told apart by identity, and their names may repeat."""
        if var not in self._names:
            name = str(var["name"]) or "unnamed"
            self._names[var] = f"{name}#{len(self._names)}" if name in self._taken else name
            self._taken.add(self._names[var])
        return self._names[var]

    def _function(self, function: Object, *, is_entry: bool = False) -> syntax.Function:
        params, bindings = [], list[_Binding]()
        inputs = _function_attrs(function).get("num_input")
        for i, var in enumerate(function["params"]):
            name, stated = self._name(var), var["ty"]
            typed = _type(stated)
            if is_entry and stated.kind in ("relax.ShapeType", "ir.PrimType") and (sizes := _sizes(var)):
                # The user gives sizes as dimensions, so the input is a tensor that has them as its shape.
                typed, shape = TensorType("bool", tuple(map(_dimension, sizes))), Call("shape_of", [syntax.Var(name)])
                bindings.append((name, _element(shape, 0) if stated.kind == "ir.PrimType" else shape))
            elif stated.kind == "relax.AnyType":
                typed = []
            params.append(syntax.Input(name, typed, is_weight=inputs is not None and i >= _plain(inputs)))
            bindings += self._symbols(syntax.Var(name), stated)
        body = self._block(function["body"])
        return syntax.Function(params, syntax.Block([*bindings, *body.bindings], body.result))

    def _symbols(self, value: Expr, stated: Object) -> Iterator[_Binding]:
        """A symbolic dimension is a variable, which takes its value from the first shape that it stands in."""
        if stated.kind == "ir.TupleType":
            for i, part in enumerate(stated["fields"]):
                yield from self._symbols(syntax.Item(value, i), part)
        shape = Call("shape_of", [value]) if stated.kind == "relax.TensorType" else value
        for axis, dim in enumerate(_dims(stated) or ()):
            if dim.kind in _VARIABLES:
                yield self._name(dim), _element(shape, axis)

    def _block(self, body: Object) -> syntax.Block:
        if body.kind != "relax.expr.SeqExpr":
            return syntax.Block([], self._expr(body))
        bindings = list[_Binding]()
        for binding in (binding for block in body["blocks"] for binding in block["bindings"]):
            name = self._name(binding["var"])
            bindings.append((name, self._expr(binding["value"])))
            if binding.kind == "relax.expr.MatchCast":
                bindings += self._symbols(syntax.Var(name), binding["ty"])
        return syntax.Block(bindings, self._expr(body["body"]))

    def _expr(self, node: Object) -> Expr:
        match node.kind:
            case kind if kind in _VARIABLES:
                return syntax.Var(self._name(node))
            case kind if kind in _NUMBERS:
                return syntax.Literal(node["value"] + 0, "float32" if kind == "ir.FloatImm" else "int64")
            case kind if kind in _BINARY:
                return Call(_BINARY[kind], [self._expr(node["a"]), self._expr(node["b"])])
            case "prim.Cast":
                return Call("astype", [self._expr(node["value"])], {"dtype": node["ty"]["dtype"]})
            case "prim.Not":
                return Call("logical_not", [self._expr(node["a"])])
            case "prim.Select":
                return Call("where", [self._expr(node[name]) for name in ("condition", "true_value", "false_value")])
            case "ir.Call":
                return self._call(node)
            case "ir.GenericConst":
                return self._constant(node)
            case "ir.GlobalVar" if node["name_hint"] in self._functions:
                return syntax.Reference(f"@{node['name_hint']}")
            case "ir.Tuple":
                return syntax.Tuple([self._expr(part) for part in node["fields"]])
            case "ir.TupleGetItem":
                return syntax.Item(self._expr(node["tuple_value"]), int(node["index"]))
            case "relax.expr.ShapeExpr":
                return self._vector(node["values"])
            case "relax.expr.If":
                then, otherwise = (self._block(node[f"{name}_branch"]) for name in ("true", "false"))
                return syntax.If(self._expr(node["cond"]), then, otherwise)
            case "relax.expr.SeqExpr":
                return self._block(node)
            case "relax.expr.Function":
                return self._function(node)
            case "ir.GlobalVar" | "ir.StringImm" | "relax.expr.ExternFunc":
                return syntax.Tuple([])  # It is no tensor.
        raise ModelError(f"{self._label} has an expression of the kind {node.kind!r}, which cannot be read.")

    def _call(self, call: Object) -> Expr:
        callee, args, attrs = call["op"], call["args"], call["attrs"]
        if callee.kind != "ir.Op" and not isinstance(function := self._expr(callee), syntax.Tuple):
            return Call(function, [self._expr(arg) for arg in args])
        op = callee["name"].removeprefix("relax.") if callee.kind == "ir.Op" else "call_packed"
        if op == "strided_slice":  # Its tuples of numbers have to stay apart.
            operands = [self._vector(arg["fields"]) if arg.kind == "ir.Tuple" else self._expr(arg) for arg in args]
        else:
            operands = [self._expr(arg) for arg in args]
        called = "".join(map(_function_name, [callee, *args[:1]]))
        plain = {name: _plain(attrs[name]) for name in attrs.fields()} if attrs else {}
        return Call(op, operands, plain | {"function": called}, _type(call["ty"]), called)

    def _vector(self, sizes: Sequence[Object]) -> Expr:
        if any(size.kind != "ir.IntImm" for size in sizes):
            return Call("stack", [self._expr(size) for size in sizes])
        data = np.array([size["value"] for size in sizes], "<i8").tobytes()
        return syntax.Constant("(shape)", TensorType("int64", (len(sizes),)), data)

    def _constant(self, node: Object) -> Expr:
        if node not in self._constants:
            typed, value = _type(node["ty"]), node["value"]
            if not isinstance(typed, TensorType) or not typed.static:
                return syntax.Tuple([])  # such as a dtype
            data = value.data() if typed.is_small and typed.dtype not in ("int4", "uint4") else None
            self._constants[node] = syntax.Constant(f"constant {len(self._constants)}", typed, data)
        return self._constants[node]


def _function_attrs(function: Object) -> dict[str, Any]:
    return dict(attrs["__dict__"]) if (attrs := function["attrs"]) else {}


def _function_name(node: Object) -> str:
    field = {"ir.GlobalVar": "name_hint", "relax.expr.ExternFunc": "global_symbol"}.get(node.kind)
    return str(node[field]) if field else ""


def _element(vector: Expr, index: int) -> Expr:
    return Call("take", [vector, syntax.Literal(index, "int64")], {"axis": 0})


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(part) for part in value]
    if isinstance(value, Object):
        return value["value"] if value.kind in _NUMBERS else value["dtype"] if value.kind == "ir.PrimType" else None
    return value


def _dims(stated: Object) -> list[Object] | None:
    if stated.kind == "relax.TensorType" and (shape := stated["shape"]):
        stated = shape["ty"]
    dims: list[Object] | None = stated["values"] if stated.kind == "relax.ShapeType" else None
    return dims


def _sizes(param: Object) -> list[Object] | None:
    """The sizes that a parameter stands for, if it is a shape or an integer."""
    stated = param["ty"]
    if stated.kind != "ir.PrimType":
        return _dims(stated)
    return [param] if "int" in stated["dtype"] else None


def _type(stated: Object | None) -> syntax.Type:
    if stated is None:
        return None
    match stated.kind:
        case "ir.TupleType":
            return [_type(part) for part in stated["fields"]]
        case "ir.PrimType":
            return syntax.tensor_type(stated["dtype"], ())
        case "relax.ShapeType":
            return syntax.tensor_type("int64", (int(stated["ndim"]),))
        case "relax.TensorType" if stated["dtype"]:
            dims, rank = _dims(stated), stated["ndim"]
            unnamed = [""] * rank if 0 <= rank <= limits.MAX_RANK else None
            return syntax.tensor_type(stated["dtype"]["dtype"], unnamed if dims is None else [*map(_dimension, dims)])
    return None


def _dimension(dim: Object) -> int | str:
    def text(node: Object) -> str:
        if node.kind in _ARITHMETIC:
            return _ARITHMETIC[node.kind][1].format(text(node["a"]), text(node["b"]))
        if node.kind == "prim.Cast":
            return text(node["value"])
        return str(node["name"] if node.kind in _VARIABLES else node["value"] if node.kind in _NUMBERS else "?")

    if dim.kind == "ir.IntImm":
        return int(dim["value"])
    name = text(dim)
    return "" if "?" in name else name[1:-1] if name.startswith("(") else name
