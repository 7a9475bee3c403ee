"""Write a Relay or Relax function as an ONNX graph of TVM's operators. Calls are inlined, and tuples taken apart."""

import contextlib
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cdmpp.e2e.formats.tvm import syntax as syntax
from cdmpp.e2e.formats.tvm.protos import add_subgraph, attribute_of, set_outputs, value_info
from cdmpp.e2e.formats.tvm.syntax import Expr, TensorType
from cdmpp.e2e.ir import limits
from cdmpp.e2e.operators.onnx_inference import DTYPE_CODES, OPSET
from cdmpp.errors import ModelError

Resolve = Callable[[syntax.Reference], Any]
_PROJECTION = re.compile(r"(.+)\.(\d{1,6})")


@dataclass(frozen=True)
class _Context:
    """Where an expression stands."""

    graph: onnx.GraphProto
    names: ChainMap[str, "Value"]
    prefix: str = ""  # of the names of its nodes
    depth: int = 0

    def inner(self, **changes: Any) -> "_Context":
        limits.check_nesting(self.depth + 1)
        return replace(self, **{"names": self.names.new_child(), "depth": self.depth + 1, **changes})


@dataclass(frozen=True, eq=False)
class _Closure:
    function: syntax.Function
    names: ChainMap[str, "Value"]
    prefix: str


Value = str | list["Value"] | _Closure


def write_model(entry: Expr, resolve: Resolve, domain: str, label: str) -> onnx.ModelProto:
    """`entry` is a function, or an expression in free variables."""
    model = helper.make_model(onnx.GraphProto(name="main"), opset_imports=[helper.make_opsetid("", OPSET)])
    model.opset_import.add(domain=domain, version=1)
    try:
        _Writer(model.graph, resolve, domain, label).write(entry)
    except RecursionError:
        raise ModelError(f"{label} nests its expressions too deeply. Bind some of them to variables.") from None
    return model


class _Writer:
    def __init__(self, graph: onnx.GraphProto, resolve: Resolve, domain: str, label: str) -> None:
        self._root, self._resolve, self._domain, self._label = graph, resolve, domain, label
        self._uses: dict[str, int] = {}
        self._once: dict[Expr, Value] = {}
        self._untyped: dict[str, onnx.NodeProto] = {}  # by its first output: a node that may turn out to have more
        self._sizes: dict[syntax.Function, int] = {}
        self._visits = limits.NodeCount()

    def write(self, entry: Expr) -> None:
        limits.check_nodes(self._inlined_size(entry, ChainMap(), 0))
        top = _Context(self._root, ChainMap())
        result = self._value(entry, top, "")
        if isinstance(result, _Closure):
            inputs = [self._value(param, top, "") for param in result.function.params]
            result = self._apply(replace(result, prefix=""), inputs, top, "", 0)
        set_outputs(self._root, self._tensors(result, 0))

    def _inlined_size(self, expr: object, local: ChainMap[str, int], depth: int) -> int:
        """Counted ahead, because functions that each call the next twice would take long to reach the limit.

        `local` has the size of the function that each variable holds.
        """
        parts: Sequence[object] = ()
        match expr:
            case syntax.Reference(name=name) if name.startswith("@"):
                return self._inlined_size(self._resolve(expr), ChainMap(), depth)
            case syntax.Function():
                limits.check_nesting(depth)
                if expr not in self._sizes:
                    self._sizes[expr] = 0  # It may call itself, as a loop does.
                    inner = local.new_child({param.name: 0 for param in expr.params})
                    self._sizes[expr] = self._inlined_size(expr.body, inner, depth + 1)
                return self._sizes[expr]
            case syntax.Var():
                return local.get(expr.name, 0)
            case syntax.Block():
                local, total = local.new_child(), 0
                for name, value in expr.bindings:
                    size = self._inlined_size(value, local, depth)
                    if isinstance(value, syntax.Function | syntax.Reference | syntax.Var):
                        local[name] = size  # A function counts where it is used.
                    else:
                        local[name], total = 0, total + size
                return total + self._inlined_size(expr.result, local, depth)
            case syntax.Call():
                return 1 + sum(self._inlined_size(x, local, depth) for x in [expr.callee, *expr.args])
            case syntax.If():
                parts = expr.condition, expr.then, expr.otherwise
            case syntax.Tuple():
                parts = expr.fields
            case syntax.Item():
                parts = [expr.source]
        return sum(self._inlined_size(x, local, depth) for x in parts)

    def _value(self, expr: Expr, at: _Context, name: str) -> Value:
        """`name` is that of the variable that the expression is bound to, if any."""
        match expr:
            case syntax.Var():
                return self._variable(expr, at)
            case syntax.Call(callee=str()):
                return self._operator(expr, at, name)
            case syntax.Call(callee=Expr() as callee):
                function, args = self._value(callee, at, ""), [self._value(arg, at, "") for arg in expr.args]
                return self._apply(function, args, at, name, expr.line)
            case syntax.Tuple():
                return [self._value(part, at, "") for part in expr.fields]
            case syntax.Item():
                return self._item(self._value(expr.source, at, ""), expr.index, expr.line)
            case syntax.Block():
                at = replace(at, names=at.names.new_child())
                self._bind(expr, at)
                return self._value(expr.result, at, name)
            case syntax.If():
                return self._branch(expr, at, name)
            case syntax.Function():
                return _Closure(expr, at.names, at.prefix)
            case syntax.Reference():
                found = self._resolve(expr)
                if isinstance(found, syntax.Function):
                    return _Closure(found, ChainMap(), f"{expr.name[1:]}/")
                if not isinstance(found, Expr):
                    raise self._error(expr.line, f"{expr.name} is not a tensor")
                return self._value(found, at, name)
        if expr not in self._once:
            self._once[expr] = self._source(expr)
        return self._once[expr]

    def _bind(self, block: syntax.Block, at: _Context) -> None:
        for name, expr in block.bindings:
            at.names[name] = self._value(expr, at, at.prefix + name)

    def _variable(self, var: syntax.Var, at: _Context) -> Value:
        """`%input.1` is a variable if one has that name, and otherwise a field of the tuple `%input`."""
        if var.name in at.names:
            return at.names[var.name]
        if not (parts := _PROJECTION.fullmatch(var.name)):
            raise self._error(var.line, f"the variable {var.name} is not defined")
        return self._item(self._variable(syntax.Var(parts[1], var.line), at), int(parts[2]), var.line)

    def _item(self, value: Value, index: int, line: int) -> Value:
        if isinstance(value, list) and 0 <= index < len(value):
            return value[index]
        if not isinstance(value, str) or value not in self._untyped or not 0 <= index < limits.MAX_RANK:
            raise self._error(line, f"a value has no field {index}")
        outputs = self._untyped[value].output
        outputs.extend([self._fresh(f"{value}.{i}") for i in range(len(outputs), index + 1)])
        return str(outputs[index])

    def _source(self, expr: Expr) -> Value:
        if isinstance(expr, syntax.Input):
            return self._input(expr, expr.name.removeprefix("%"), expr.type)
        if isinstance(expr, syntax.Literal):
            with np.errstate(all="ignore"):
                tensor = numpy_helper.from_array(np.array(expr.value).astype(expr.dtype), self._fresh("(literal)"))
            self._root.initializer.append(tensor)
            return tensor.name
        assert isinstance(expr, syntax.Constant)
        return self._stored(expr.name, expr.type, expr.data)

    def _input(self, param: syntax.Input, name: str, typed: syntax.Type) -> Value:
        if isinstance(typed, list):
            return [self._input(param, f"{name}.{i}", part) for i, part in enumerate(typed)]
        if typed is None:
            raise self._error(param.line, f"the input {param.name} has no tensor type. Let TVM infer the types first")
        if param.is_weight and typed.static:
            return self._stored(name, typed, None)
        self._root.input.append(value_info(self._fresh(name), typed))
        return str(self._root.input[-1].name)

    def _stored(self, name: str, typed: TensorType, data: bytes | None) -> str:
        dims = [int(dim) for dim in typed.shape or ()]
        tensor = self._root.initializer.add(name=self._fresh(name), data_type=DTYPE_CODES[typed.dtype], dims=dims)
        if data is None:
            tensor.data_location = onnx.TensorProto.EXTERNAL
        else:
            tensor.raw_data = data
        return str(tensor.name)

    def _operator(self, call: syntax.Call, at: _Context, name: str) -> Value:
        op, attrs, args = str(call.callee), dict(call.attrs), []
        for arg in call.args:
            if isinstance(arg, syntax.Reference) and "Attrs]" in arg.name:
                found = self._resolve(arg)
                attrs |= found or {}
                op = op if found is not None else self._without_attributes(call, arg)
            else:
                args.append(self._value(arg, at, ""))
        name = name or _unnamed(at, op, call.line)
        node = self._node(at, op, f"{name} ({call.span})" if call.span else name, self._tensors(args, call.line))
        node.domain = self._domain
        plain = {key: self._plain(value) for key, value in attrs.items()}
        node.attribute.extend(filter(None, (attribute_of(key, value) for key, value in plain.items())))
        result = self._outputs(at, node, name, _sections(plain) if call.type is None else call.type)
        if call.type is None and isinstance(result, str):
            self._untyped[result] = node
        return result

    def _without_attributes(self, call: syntax.Call, missing: syntax.Reference) -> str:
        """The name of an operator that no rule knows, so that it gets a fallback price."""
        if call.type is None:
            reason = f"{missing.name} is not in the file. Print the model with astext(show_meta_data=True)"
            raise self._error(call.line, reason)
        return f"{call.callee} without its attributes"

    def _plain(self, value: Any) -> Any:
        if isinstance(value, syntax.Reference):
            with contextlib.suppress(ModelError):  # Some operators repeat their operands as attributes.
                value = self._resolve(value)
        if isinstance(value, syntax.Constant) and value.data is not None:
            return np.frombuffer(value.data, value.type.dtype).tolist()
        if isinstance(value, list):
            parts = [self._plain(part) for part in value]
            return [x for part in parts for x in (part if isinstance(part, list) else [part])]
        return value.value if isinstance(value, syntax.Literal) else value

    def _node(self, at: _Context, op: str, name: str, inputs: Sequence[str]) -> onnx.NodeProto:
        self._visits.add(1)
        node: onnx.NodeProto = at.graph.node.add(op_type=op, name=name, input=inputs)
        return node

    def _outputs(self, at: _Context, node: onnx.NodeProto, name: str, like: syntax.Type | Value) -> Value:
        """Give the node an output for each tensor in a type, or in another value."""
        if isinstance(like, list):
            return [self._outputs(at, node, f"{name}.{i}", part) for i, part in enumerate(like)]
        node.output.append(name := self._fresh(name))
        if isinstance(like, TensorType):
            at.graph.value_info.append(value_info(name, like))
        return name

    def _apply(self, closure: Value, args: Sequence[Value], at: _Context, name: str, line: int) -> Value:
        if not isinstance(closure, _Closure) or len(args) != len(closure.function.params):
            raise self._error(line, f"what is called is not a function of {len(args)} arguments")
        self._visits.add(1)
        inner, result = self._enter(closure, args, at), closure.function.body.result
        if isinstance(result, syntax.If) and self._calls(result.then.result, closure, inner):
            return self._loop(closure, result, args, inner, name)
        return self._value(result, inner, name)

    def _enter(self, closure: _Closure, args: Sequence[Value], at: _Context) -> _Context:
        """Write all of a function but its result."""
        params = dict(zip((param.name for param in closure.function.params), args, strict=True))
        inner = at.inner(names=closure.names.new_child(params), prefix=closure.prefix)
        self._bind(closure.function.body, inner)
        return inner

    def _calls(self, expr: Expr, closure: _Closure, at: _Context) -> bool:
        callee = expr.callee if isinstance(expr, syntax.Call) else None
        if isinstance(callee, syntax.Reference):
            return self._resolve(callee) is closure.function
        return isinstance(callee, syntax.Var) and at.names.get(callee.name) is closure

    def _branch(self, expr: syntax.If, at: _Context, name: str) -> Value:
        name = name or _unnamed(at, "if", expr.line)
        node = self._node(at, "If", name, self._tensors(self._value(expr.condition, at, ""), expr.line))
        for key, block in (("then_branch", expr.then), ("else_branch", expr.otherwise)):
            graph = add_subgraph(node, key)
            result = self._value(block, at.inner(graph=graph), "")
            set_outputs(graph, self._tensors(result, expr.line))
        if len(node.input) != 1 or len({len(attribute.g.output) for attribute in node.attribute}) > 1:
            raise self._error(expr.line, "an `if` needs one condition, and branches of the same type")
        return self._outputs(at, node, name, result)

    def _loop(self, closure: _Closure, test: syntax.If, args: Sequence[Value], at: _Context, name: str) -> Value:
        """TVM's front ends write a loop as a function that calls itself last, for as long as a condition holds."""
        again, line = test.then.result, test.line
        assert isinstance(again, syntax.Call)
        name = name or _unnamed(at, "loop", line)
        first = self._tensors([self._value(test.condition, at, ""), *args], line)
        node = self._node(at, "Loop", name, ["", *first])
        body, carried = add_subgraph(node, "body"), onnx.NodeProto()
        state = [self._outputs(at, carried, f"{name} state", x) for x in ["trip", "condition", *args]][2:]
        body.input.extend(onnx.ValueInfoProto(name=x) for x in carried.output)
        inner = self._enter(closure, state, at.inner(graph=body))
        self._bind(test.then, inner)
        state = [self._value(arg, inner, "") for arg in again.args]
        if len(state) != len(args) or len(self._tensors(state, line)) != len(first) - 1:
            raise self._error(line, "a loop does not keep the types of its variables")
        condition = self._value(test.condition, self._enter(closure, state, inner), "")
        set_outputs(body, self._tensors([condition, *state], line))
        last = [self._outputs(at, node, name, arg) for arg in args]
        return self._value(test.otherwise, self._enter(closure, last, at), "")

    def _tensors(self, value: Value, line: int) -> list[str]:
        def leaves(part: Value) -> Iterator[str]:
            if isinstance(part, _Closure):
                raise self._error(line, "a function stands where a tensor is needed")
            if isinstance(part, str):
                yield part
            else:
                if part is not value:  # Tuples of shared tuples grow exponentially.
                    self._visits.add(1)
                for field in part:
                    yield from leaves(field)

        return list(leaves(value))

    def _fresh(self, name: str) -> str:
        while name in self._uses:
            self._uses[name] += 1
            name = f"{name}#{self._uses[name]}"
        self._uses[name] = 1
        return name

    def _error(self, line: int, reason: str) -> ModelError:
        return ModelError(f"{self._label}, line {line}: {reason}." if line else f"{self._label}: {reason}.")


def _unnamed(at: _Context, op: str, line: int) -> str:
    return f"{at.prefix}{op} at line {line}" if line else at.prefix + op


def _sections(attrs: Mapping[str, Any]) -> syntax.Type:
    """The result of a split is often passed on whole, so its length has to be known without a type."""
    cuts = attrs.get("indices_or_sections")
    if not isinstance(count := len(cuts) + 1 if isinstance(cuts, list) else cuts, int):
        return None
    limits.check_nodes(count)
    return [None] * max(count, 1)
