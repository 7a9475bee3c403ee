"""Digests of a model's structure: its operators, wiring, shapes, dtypes and the constants that steer it.

Names, the file's order and learned values are left out, so a renamed or retrained model keeps its digest. It is taken
from the model as it was read, ahead of every rule of the estimator, so an upgrade keeps it too. Baselines store it:
a change to what is hashed here makes all of their models look changed.
"""

import hashlib
from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import onnx
from onnx import AttributeProto, TensorProto, numpy_helper

from cdmpp.e2e.ir.ops import names
from cdmpp.e2e.loading.wiring import Body, Wiring, domain_of
from cdmpp.e2e.operators.pytorch import STRUCTURE
from cdmpp.zoo.networks.network import Network
from cdmpp.zoo.networks.repeats import unrolled

_MOST_VALUES = 64  # of a constant that may hold sizes
_MOST_FACTORS = 8  # the same for floats, which are otherwise learned
_TAKES_FACTORS = names("Cast Concat Greater GreaterOrEqual Less LessOrEqual OneHot Range Resize Upsample")
_QUANTISES = ("Quant", "QLinear", "Integer", "QGemm", "qnn")  # Their scales and zero points are learned.


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class _Tensor(NamedTuple):
    digest: str
    stored: TensorProto | None = None
    is_size: bool = False  # it is worked out from shapes and constants alone


class Structure:
    def __init__(self, network: Network) -> None:
        network = unrolled(network)
        self._wiring = Wiring(network.model)
        self._functions: dict[tuple[str, str, str], str] = {}
        self._open_sizes: dict[str, int] = {}
        # For each operator, the attributes and constant operands that its nodes have.
        self.settings = defaultdict[str, set[str]](set)
        formats = sorted((form.dtype, form.bits, form.activations or "") for form in network.packed.values())
        body = self._body(network.model.graph, {}, 0)
        # A module goes by the operators that it called, since an upgrade may translate them differently.
        calls = next((entry.value for entry in network.model.metadata_props if entry.key == STRUCTURE), None)
        self.digest = digest(calls or body, formats)

    def _body(self, body: Body, outer: Mapping[str, _Tensor], depth: int) -> str:
        nodes, _, stated, outputs, _ = self._wiring.live(body)
        own: dict[str, _Tensor] = {}
        if isinstance(body, onnx.GraphProto):
            own = {tensor.name: _constant(tensor) for tensor in body.initializer}
            own |= {tensor.values.name: _Tensor(digest(list(tensor.dims))) for tensor in body.sparse_initializer}
            inputs = [(info.name, self._type(info.type)) for info in body.input if info.name not in own]
        else:
            inputs = [(name, "") for name in body.input]
        own |= {name: _Tensor(digest(depth, i, kind)) for i, (name, kind) in enumerate(inputs)}
        tensors, written = ChainMap(own, dict(outer)), []
        for node in nodes:
            if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                own[node.output[0]] = _constant(node.attribute[0].t)
                continue
            written.append(node_digest := self._node(node, tensors, depth))
            is_size = _gives_sizes(node, tensors)
            for i, name in enumerate(node.output):
                # Only the file can tell the shape of an unknown operator's result.
                kind = self._type(stated[name]) if domain_of(node.domain) and name in stated else ""
                own[name] = _Tensor(digest(node_digest, i, kind), is_size=is_size)
        return digest(sorted(written), sorted(tensors[name].digest for name in outputs if name in tensors))

    def _node(self, node: onnx.NodeProto, tensors: Mapping[str, _Tensor], depth: int) -> str:
        operands = [tensors.get(name, _Tensor("")) for name in node.input]
        attributes = sorted((x.name, self._attribute(x, tensors, depth)) for x in node.attribute)
        on_sizes = _gives_sizes(node, tensors)
        settings = digest(attributes, [_steering_values(node, x.stored, on_sizes=on_sizes) for x in operands])
        self.settings[node.op_type].add(settings)
        key = domain_of(node.domain), node.op_type, node.overload
        if (function := self._wiring.functions.get(key)) and key not in self._functions:
            defaults = sorted((x.name, self._attribute(x, {}, 0)) for x in function.attribute_proto)
            self._functions[key] = digest(self._body(function, {}, 0), defaults)
        return digest(self._functions.get(key, key), settings, [operand.digest for operand in operands])

    def _attribute(self, attribute: AttributeProto, tensors: Mapping[str, _Tensor], depth: int) -> str:
        if attribute.ref_attr_name:
            return attribute.ref_attr_name
        if attribute.HasField("g"):
            return self._body(attribute.g, tensors, depth + 1)
        if attribute.HasField("t"):
            return digest(_constant(attribute.t).digest, _values(attribute.t))
        lists = list(attribute.ints), list(attribute.floats), list(attribute.strings)
        return digest(attribute.i, attribute.f, attribute.s, *lists)

    def _type(self, kind: onnx.TypeProto) -> str:
        """An open size goes by its number among the open ones, not by its name."""
        sizes = [
            f"open {self._open_sizes.setdefault(dim.dim_param, len(self._open_sizes))}"
            if dim.dim_param
            else dim.dim_value
            for dim in kind.tensor_type.shape.dim
        ]
        return digest(kind.tensor_type.elem_type, sizes)


def _constant(tensor: TensorProto) -> _Tensor:
    return _Tensor(digest(tensor.data_type, list(tensor.dims)), tensor)


def _gives_sizes(node: onnx.NodeProto, tensors: Mapping[str, _Tensor]) -> bool:
    computed = [tensors[name] for name in node.input if name in tensors and tensors[name].stored is None]
    return node.op_type in ("Shape", "Size") or (bool(computed) and all(tensor.is_size for tensor in computed))


def _steering_values(node: onnx.NodeProto, tensor: TensorProto | None, *, on_sizes: bool) -> Sequence[object]:
    """The values of a constant operand, if they can decide a size, a branch or a number of trips."""
    if tensor is None or any(word in f"{node.domain} {node.op_type}" for word in _QUANTISES):
        return ()
    takes_factors = tensor.data_type == TensorProto.INT32 or node.op_type in _TAKES_FACTORS or domain_of(node.domain)
    is_factor = not tensor.dims or ((takes_factors or on_sizes) and prod(tensor.dims) <= _MOST_FACTORS)
    return _values(tensor) if is_factor or tensor.data_type in (TensorProto.INT64, TensorProto.BOOL) else ()


def _values(tensor: TensorProto) -> Sequence[object]:
    if tensor.data_location == TensorProto.EXTERNAL or prod(tensor.dims) > _MOST_VALUES:
        return ()
    try:
        return list(numpy_helper.to_array(tensor).ravel().tolist())
    except (ValueError, TypeError, KeyError):  # The file states its shape and holds no values.
        return ()
