"""Walk an ONNX model once, at fixed input shapes: fold its small constants, and give each other node to its rule."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

import onnx

from cdmpp.e2e import operators
from cdmpp.e2e.ir import limits, ops
from cdmpp.e2e.ir.graph import Node
from cdmpp.e2e.loading.known_nodes import KNOWN, Rewritten, key_of, may_keep
from cdmpp.e2e.loading.origins import Origins
from cdmpp.e2e.loading.sizes import Binding, Sizes, resolve
from cdmpp.e2e.loading.wiring import Body, Wiring, WrittenNode, domain_of
from cdmpp.e2e.operators import loop_bounds
from cdmpp.e2e.operators.data_dependent import Guesses
from cdmpp.e2e.operators.draft import Draft
from cdmpp.e2e.operators.onnx_inference import Oracle, Type, definition, read_type
from cdmpp.e2e.operators.site import MISREADINGS, Frame, Site, SourceNode, UnsupportedError
from cdmpp.errors import ModelError

_SHAPED_BY_SHAPES_ALONE = ops.POINTWISE | ops.CONTRACTIONS | ops.NORMALISATIONS | {"Concat", "Gather"}


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(opset.domain): opset.version for opset in owner.opset_import}


class Tracer:
    def __init__(self, wiring: Wiring, sizes: Sizes, binding: Binding, guesses: Guesses) -> None:
        self.draft, self.oracle, self.guesses = Draft(), Oracle(), guesses
        self.resized = binding.resized  # The shapes in the file are then stale.
        self.visits, self._origins = limits.NodeCount(), Origins()
        self._wiring, self._dims, self._given = wiring, binding.dims, sizes.shapes
        self._batch, self._batched = binding.exported_batch or binding.batch, binding.batch_axes

    def run(self, body: Body, outer: Frame, inputs: Mapping[str, str]) -> list[str]:
        """Trace a graph or a function on these tensors, and return its outputs."""
        limits.check_nesting(outer.depth)
        _, needed, stated, outputs, repeats = self._wiring.live(body)
        frame = replace(outer, names=outer.names.new_child(), needed=needed, stated=stated, depth=outer.depth + 1)
        own = frame.names.maps[0]
        if isinstance(body, onnx.GraphProto):
            for tensor in body.initializer[:]:
                if (name := tensor.name) in needed:
                    own[name] = self.draft.add_stored(name, tensor)
            for sparse in body.sparse_initializer:
                if (name := sparse.values.name) in needed:
                    own[name] = self.draft.add_stored(name, sparse)
        own.update(inputs)
        self.visits.add(1)
        functions, opset = self._wiring.functions, frame.opsets.get("", 1)
        for index, node in enumerate(self._wiring.written(body)):
            label = _name_of(node)
            origin = frame.origin or self._origins.of(node, label, frame.prefix)
            operands = [own.get(name) or _look_up(frame, name) for name in node.inputs]
            if functions and (function := functions.get(node.function)):
                with self.visits.first_of(repeats[index]):
                    results = self._call(self._site(node, origin, operands, frame), function, frame.origin)
            elif (key := key_of(node, opset, operands, self.draft.tensors)) is None:
                results = self.apply(self._site(node, origin, operands, frame))
            elif known := KNOWN.get(key):
                own[node.outputs[0]] = self._repeat(known, origin, operands, node.outputs[0])
                continue
            else:
                results = self._apply_and_keep(self._site(node, origin, operands, frame), node, key)
            for name, result in zip_longest(node.outputs, results):
                if name and result:
                    own[name] = result
                elif name in needed and name not in frame.names:
                    raise ModelError(f"The node {origin} gives no output '{name}'.")
        return [_look_up(frame, name) for name in outputs]

    def apply(self, site: Site) -> list[str]:
        self.visits.add(1)
        try:
            if rule := operators.structural_rules().get((site.domain, site.op_type)):
                results = rule(site)
            else:
                results = self._folded(site) or self._rewritten(site)
        except MISREADINGS:  # Only ONNX's own operators have a checker.
            raise site.mismatch("they or its attributes are not what the operator takes") from None
        return [results] if isinstance(results, str) else list(results)

    def output_types(self, site: Site) -> list[Type]:
        types = self._inferred(site)
        if all(found.static is not None for found, name in zip(types, site.outputs, strict=True) if name):
            return types
        types = [self._stated(site, name, found) for name, found in zip(site.outputs, types, strict=True)]
        if types[0].static is None and self.guesses.fix_operands(site):
            return self._inferred(site)
        return types

    def unknown_shape(self, site: Site, index: int) -> ModelError:
        who = f"The output shape of the node {site.origin}"
        why = "depends on the data" if site.signature.schema else "is unknown: cdmpp has no rule for this operator"
        dims = dict.fromkeys(dim for dim in site.types[index].shape or () if isinstance(dim, str))
        flag = " ".join(f"--dim {shlex.quote(f'{dim}=N')}" for dim in dims)
        if not dims or "" in dims:
            flag = f"--shape {shlex.quote(f'{site.outputs[index]}:NxN')}"
        return ModelError(f"{who} {why}, and the file states none for these inputs. Give it with {flag}.")

    def _apply_and_keep(self, site: Site, node: WrittenNode, key: object) -> list[str]:
        draft, inputs = self.draft, tuple(site.inputs)
        nodes, tensors = len(draft.nodes), len(draft.tensors)
        results = self.apply(site)
        if (len(draft.nodes), len(draft.tensors)) == (nodes + 1, tensors + 1) and may_keep(node):
            made = draft.nodes[-1]
            is_plain = made.op != ops.OPAQUE and made.inputs == inputs and [*made.outputs] == results == site.outputs
            # A shape that ONNX cannot infer came from this file, or from the user.
            if is_plain and not draft.tensors[made.output].constant and self._inferred(site)[0].static is not None:
                KNOWN.keep(key, Rewritten(made.op, made.attrs, draft.tensors[made.output]))
        return results

    def _repeat(self, known: Rewritten, origin: SourceNode, inputs: list[str], output: str) -> str:
        self.visits.add(1)
        draft, (name, source_op, operator, layer) = self.draft, origin
        output = draft.add_like(output, known.output)
        made = Node(layer or name, known.op, tuple(inputs), (output,), known.attrs, source_op, operator, name)
        draft.nodes.append(made)
        draft.producer[output] = made
        return output

    def _inferred(self, site: Site) -> list[Type]:
        names, shapes_alone = site.present, site.op_type in _SHAPED_BY_SHAPES_ALONE
        values = [None if shapes_alone else site.value(name) for name in names]
        try:
            return self.oracle.types(site.signature, [self.draft.tensors[name] for name in names], values)
        except ValueError as error:
            raise site.mismatch(str(error)) from None

    def _stated(self, site: Site, name: str, inferred: Type) -> Type:
        if inferred.static is not None or site.frame is None:
            return inferred
        stated = read_type(site.frame.stated[name]) if name in site.frame.stated else Type()
        dtype = inferred.dtype or stated.dtype or (site.dtype() if site.input(0) else "float32")
        if name in self._given:
            self.guesses.used.add(name)
            return Type(dtype, tuple(self._given[name]))
        if stated.shape is None or self.resized:
            return inferred
        shape = stated.shape
        if self._writes_open_batch(site.frame.stated[name]):
            shape = self._batch, *shape[1:]
        self.guesses.used.update(dim for dim in shape if isinstance(dim, str) and dim in self._dims)
        return Type(dtype, tuple(resolve(dim, self._dims) for dim in shape))

    def _writes_open_batch(self, stated: onnx.TypeProto) -> bool:
        """Whether a stated shape starts with the 0 or -1 that the model's inputs have for their batch."""

        def mark(info: onnx.TypeProto) -> int | None:
            dims = info.tensor_type.shape.dim
            return dims[0].dim_value if dims and dims[0].HasField("dim_value") and dims[0].dim_value <= 0 else None

        marks = {mark(info.type) for info in self._wiring.graph.input if info.name in self._batched}
        return mark(stated) in marks - {None}

    def _folded(self, site: Site) -> list[str]:
        if site.signature.schema is None or site.op_type in operators.UNCHECKED:
            return []
        types = [found for found, name in zip(site.types, site.outputs, strict=True) if name]
        values = [value for name in site.present if (value := site.value(name)) is not None]
        if len(values) < len(site.present) or not operators.foldable(site):
            return []
        shrinks = site.op_type in operators.SELECTIONS
        if not shrinks and not all(t.static is not None and self.draft.may_fold(t.static, t.dtype) for t in types):
            return []
        results = self.oracle.values(site.signature, values) or []
        if not results or any(t.static not in (None, x.shape) for t, x in zip(types, results, strict=True)):
            return []
        typed = (x.astype(t.dtype or x.dtype, copy=False) for t, x in zip(types, results, strict=True))
        names = [name and self.draft.add_value(name, next(typed)) for name in site.outputs]
        loop_bounds.note_margin(site, names[0])
        return names

    def _rewritten(self, site: Site) -> str | Sequence[str]:
        try:
            results = (operators.rule(site.domain, site.op_type) or _no_rule)(site)
        except UnsupportedError:
            results = self._by_definition(site) or self._opaque(site)
        self.guesses.remember(site, results)
        return results

    def _by_definition(self, site: Site) -> list[str]:
        tensors = [self.draft.tensors[name] for name in site.present]
        if not operators.by_definition(site.op_type) or (body := definition(site.signature, tensors)) is None:
            return []
        try:
            return self._call(site, body, site.origin)
        except limits.LimitError:
            raise
        except ModelError:  # It needs values that are data.
            return []

    def _opaque(self, site: Site) -> list[str]:
        kept = [i for i in range(len(site.outputs)) if site.wants(i)]
        typed = [(site.outputs[i], site.out_shape(i), site.types[i].dtype) for i in kept]
        attrs = {"op": site.op_type, "varies": operators.is_random(site.op_type)}
        names = dict(zip(kept, site.write(ops.OPAQUE, site.present, typed, attrs), strict=True))
        return [names.get(i, "") for i in range(len(site.outputs))]

    def _call(self, site: Site, function: onnx.FunctionProto, origin: SourceNode | None) -> list[str]:
        caller = site.frame or Frame({"": site.opset})
        frame = Frame(
            {**caller.opsets, **opsets_of(function)},
            attributes={default.name: default for default in function.attribute_proto} | site.attributes,
            prefix=f"{site.origin.name}/",
            origin=origin,
            depth=caller.depth,
        )
        return self.run(function, frame, {name: site.input(i) for i, name in enumerate(function.input)})

    def _site(self, node: WrittenNode, origin: SourceNode, inputs: list[str], frame: Frame) -> Site:
        attributes = []
        for attribute in node.attributes:
            if not attribute.ref_attr_name:
                attributes.append(attribute)
            elif attribute.ref_attr_name in frame.attributes:
                attributes.append(onnx.AttributeProto())
                attributes[-1].CopyFrom(frame.attributes[attribute.ref_attr_name])
                attributes[-1].name = attribute.name
        operator = node.domain, node.op_type, frame.opsets.get(node.domain, 1)
        return Site(self, origin, operator, inputs, node.outputs, attributes, frame)


def _name_of(node: WrittenNode) -> str:
    """Its own, or else that of its output. All its text is checked here."""
    texts = [name := node.proto.name, node.op_type, node.domain, *node.inputs, *node.outputs]
    for attribute in node.attributes:
        texts.append(attribute.name)
    try:
        "".join(texts)
    except TypeError:
        check_text(*texts)
    return name or f"{node.op_type}:{next(filter(None, node.outputs), '')}"


def check_text(*names: object) -> None:
    """protobuf hands over bytes where a string is not valid UTF-8."""
    for name in names:
        if not isinstance(name, str):
            raise ModelError(f"The model is damaged: the name {name!r} is not UTF-8 text.")


def _no_rule(site: Site) -> str:
    raise UnsupportedError


def _look_up(frame: Frame, name: str) -> str:
    try:
        return name and frame.names[name]
    except KeyError:
        raise ModelError(f"The model is damaged: nothing produces its tensor '{name}'.") from None
