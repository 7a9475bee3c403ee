"""Record the operators that a module dispatches on the meta device, as ONNX nodes."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cdmpp.e2e.formats.pytorch import layers, pointwise, tensors
from cdmpp.e2e.formats.pytorch.values import Tape, check_bytes, tensors_in
from cdmpp.e2e.formats.pytorch.writer import Arguments, Translation, UntranslatedError, Writer, type_code, value_info
from cdmpp.e2e.ir import limits
from cdmpp.e2e.operators import pytorch as marks
from cdmpp.errors import ModelError

TRANSLATIONS = {**pointwise.TRANSLATIONS, **tensors.TRANSLATIONS, **layers.TRANSLATIONS}
_META = torch.device("meta")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# PyTorch defines these by other operators, though each is one kernel on CUDA, or one call of a library.
_KEPT_WHOLE = {*layers.RESULTS, "batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm", "softmax"}
_KEPT_WHOLE |= {"_weight_norm", "embedding_bag", "log_sigmoid", "log_softmax"}
_PUBLIC_NAMES = {"_convolution": "convolution", "_softmax": "softmax", "_safe_softmax": "softmax"}
_PUBLIC_NAMES |= {"_log_softmax": "log_softmax"}
# Autograd saves other tensors for these when they work in place, so their names then keep the underscore.
_TRAINED_OTHERWISE_IN_PLACE = {"celu", "elu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "silu"}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Schema:
    """What the recorder needs to know of one overload of an operator."""

    def __init__(self, operator: Any) -> None:
        schema, name = operator._schema, operator.overloadpacket.__name__
        self.aten = name if name.startswith("__") else name.removesuffix("_")
        self.translation = TRANSLATIONS.get(self.aten) if operator.namespace == "aten" else None
        self.defaults = {x.name: x.default_value for x in schema.arguments}
        self.written = [x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write]
        self.makes_tensors = any(x.name == "device" and x.kwarg_only for x in schema.arguments)
        self.changes_shape = torch.Tag.inplace_view in operator.tags
        self.is_view = operator.is_view or self.changes_shape
        self.reads_values = not _READS_VALUES.isdisjoint(operator.tags)
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
        self.is_composite = torch._C._dispatch_has_kernel(operator.name()) and has_kernel(_COMPOSITE)
        self.is_split = self.is_composite and self.aten not in _KEPT_WHOLE


_schema_of = functools.cache(_Schema)


@dataclass(eq=False)
class _Traced:
    """A tensor on the meta device, and the ONNX value that it now holds."""

    tensor: torch.Tensor
    name: str
    is_data: bool  # it depends on the module's inputs
    view_of: "_Traced | None" = None
    view: tuple[Arguments, int] | None = None  # the call that took the view, and which of its results this is
    writes: int = 0  # the writes in place to its memory that `name` takes in

    @property
    def base(self) -> "_Traced":
        return self.view_of.base if self.view_of else self


def _meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _signature(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else repr(value)


class Recorder(TorchDispatchMode):
    """Autograd must be bypassed while this is active, or it would split the operators before they arrive here."""

    def __init__(self, *, train: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.path: list[str] = [""]  # of the modules that are running, outermost first
        self.assumptions: dict[str, None] = {}
        self._writer, self._tape = Writer(self._name_of, train=train), Tape()
        self._traced: dict[int, _Traced] = {}
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # tensors from outside, and their stand-ins
        self._owners: dict[int, str] = {}  # the paths of the modules that hold the weights
        self._results: dict[object, Any] = {}
        self._read_by_host: dict[str, torch.Tensor] = {}
        self._digest = hashlib.sha256()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping dynamo would import it, which takes seconds. It is switched off while a module is traced."""
        return False

    def add_input(self, name: str, tensor: torch.Tensor, values: Callable[[], torch.Tensor] | None) -> None:
        self._writer.graph.input.append(value_info(name, tensor))
        self._traced[id(tensor)] = _Traced(tensor, name, is_data=True)
        self._tape.add_leaf(tensor, values or functools.partial(self._assumed_values, name, tensor))

    def weight(self, source: torch.Tensor, name: str = "") -> torch.Tensor:
        """The stand-in for a tensor that is no input, and that no recorded operator made."""
        if id(source) in self._twins:
            return self._twins[id(source)][1]
        twin, is_parameter = _meta_like(source), isinstance(source, torch.nn.Parameter)
        if is_parameter:
            twin = torch.nn.Parameter(twin, source.requires_grad)
        self._owners[id(twin)] = name.rpartition(".")[0]
        if not name or any(name == info.name for info in self._writer.graph.input):
            name = f"{name or 'constant'}#{len(self._twins)}"
        stored = self._writer.graph.initializer.add(name=name, data_type=type_code(source.dtype), dims=source.shape)
        is_small = source.numel() <= limits.most_values(str(source.dtype).removeprefix("torch."))
        if is_small and not (is_parameter or source.is_meta or source.requires_grad):
            stored.raw_data = source.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        else:
            stored.data_location = onnx.TensorProto.EXTERNAL
            stored.external_data.add(key="location", value="weights")
        if source.requires_grad:
            stored.metadata_props.add(key=marks.TRAINED, value="true")
        self._twins[id(source)], self._traced[id(twin)] = (source, twin), _Traced(twin, name, is_data=False)
        assumed = functools.partial(self._assumed_values, name, twin)
        self._tape.add_leaf(twin, assumed if source.is_meta else lambda: source)
        return twin

    def model(self, results: Sequence[torch.Tensor]) -> onnx.ModelProto:
        outputs = {self._name_of(tensor): tensor for tensor in map(self._stand_in, results)} | self._read_by_host
        if not outputs:
            raise ModelError("it returns no tensor")
        self._writer.graph.output.extend(value_info(name, tensor) for name, tensor in outputs.items())
        model = self._writer.model()
        model.metadata_props.add(key=marks.STRUCTURE, value=self._digest.hexdigest())
        return model

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        schema, kwargs = _schema_of(func), dict(kwargs or {})
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if schema.aten in layers.DROPOUTS and not (args[1] and args[2]):  # its probability, and whether it trains
            return args[0]
        if not schema.is_split:
            try:
                return self._record(func, schema, args, kwargs)
            except UntranslatedError:
                pass
        with self:
            return func._op_dk(_COMPOSITE, *args, **kwargs)

    def _record(self, func: Any, schema: _Schema, given: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._stand_in(list(given)), {key: self._stand_in(value) for key, value in kwargs.items()}
        device = kwargs.get("device")
        if schema.makes_tensors:
            kwargs |= {"device": _META, "pin_memory": None}
        a = Arguments(**schema.defaults | dict(zip(schema.defaults, args, strict=False)) | kwargs, aten=schema.aten)
        inputs = tensors_in((args, kwargs))
        if schema.changes_shape:
            a.self = self._as_it_is_now(a.self)
        signature = _signature([str(func), args, *kwargs.items()])
        a.result = self._result(func, schema, a, args, kwargs, signature)
        results = tensors_in(a.result) or tensors_in([getattr(a, name) for name in schema.written])
        if not results:
            return a.result
        self._tape.add(func, args, kwargs, results)
        self._digest.update(repr(signature).encode())
        if schema.aten == "_to_copy" and a.result.dtype == a.self.dtype:
            a.aten = "clone" if device in (None, given[0].device) else "alias"  # All of a model runs on one device.
        self._write(schema, a, inputs, results)
        if schema.aten == "_to_copy" and device is not None and device.type == "cpu":  # as before .tolist()
            values = self._read(torch.ops.aten.clone.default, [a.result], {})
            self._twins[id(values)] = values, a.result
            return values
        return given[0] if schema.written == ["self"] and a.result is args[0] else a.result

    def _result(self, func: Any, schema: _Schema, a: Arguments, args: Any, kwargs: Any, signature: object) -> Any:
        if schema.aten in layers.RESULTS:
            return layers.RESULTS[schema.aten](a)
        if signature in self._results:  # Many of the meta device's kernels are slow, and layers repeat.
            return a.self if schema.written else _meta_like(self._results[signature])
        try:
            result = func(*args, **kwargs)
        except (NotImplementedError, RuntimeError) as error:
            if not schema.reads_values and not isinstance(error, NotImplementedError):
                raise
            if schema.aten in ("index", "masked_select"):  # Only the mask's values decide the result's shape.
                args = [torch.zeros((), dtype=a.self.dtype).expand(a.self.shape), *args[1:]]
            result = self._read(func, args, kwargs)
            if isinstance(result, list | tuple):
                return tuple(_meta_like(x) if isinstance(x, torch.Tensor) else x for x in result)
            return _meta_like(result) if isinstance(result, torch.Tensor) else result
        if schema.aten == "t" and a.self.requires_grad:  # matmul chooses between mm and bmm by this flag of a weight.
            result.requires_grad_()
        shares_memory = schema.is_view or schema.aten == "_unsafe_view"
        if isinstance(result, torch.Tensor) and not shares_memory and schema.written in ([], ["self"]):
            self._results[signature] = result.detach()
        return result

    def _write(self, schema: _Schema, a: Arguments, inputs: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        writer = self._writer
        limits.check_nodes(len(writer.graph.node))
        for tensor in inputs:
            self._name_of(tensor)  # Views that a write has made stale are taken again, ahead of this operator.
        aten = _PUBLIC_NAMES.get(a.aten, a.aten.strip("_") if "__" in a.aten else a.aten)
        is_marked = writer.train and schema.written and aten in _TRAINED_OTHERWISE_IN_PLACE
        writer.begin(f"{aten}_" if is_marked else aten, self._layer(inputs))
        names = self._translated(schema.translation, a, inputs, results)
        if writer.train and not torch.is_grad_enabled() and not schema.written:
            writer.begin("detach", self.path[-1])
            names = [writer.reshape(name, tensor.shape) for name, tensor in zip(names, results, strict=True)]
        is_data = any(self._traced[id(tensor)].base.is_data for tensor in inputs)
        for index, (name, tensor) in enumerate(zip(names, results, strict=True)):
            if schema.is_view and schema.translation:
                whole = self._traced[id(a.self)]
                if tensor is not a.self:
                    self._traced[id(tensor)] = _Traced(tensor, name, is_data, whole, (a, index), whole.base.writes)
            elif id(tensor) in self._traced and not schema.changes_shape:
                self._overwrite(self._traced[id(tensor)], name, is_data)
            else:
                self._traced[id(tensor)] = _Traced(tensor, name, is_data)

    def _translated(
        self, translation: Translation | None, a: Arguments, inputs: list[torch.Tensor], results: list[torch.Tensor]
    ) -> list[str]:
        writer, names = self._writer, list[str]()
        if not any(tensor.numel() for tensor in results):
            return [writer.filled(tensor.shape, 0, tensor.dtype) for tensor in results]
        if translation and not any(tensor.is_complex() for tensor in (*inputs, *results)):
            try:
                found = translation(writer, a)
                names = [found] if isinstance(found, str) else list(found)
            except UntranslatedError:
                pass
        return names + writer.opaque(a.aten, inputs, results[len(names) :]) if len(names) < len(results) else names

    def _layer(self, inputs: list[torch.Tensor]) -> str:
        """The parts of a scripted module run unseen, so only the weights that an operator reads can place it."""
        running = self.path[-1]
        if not running.endswith("."):
            return running
        owners = (self._owners.get(id(self._traced[id(tensor)].base.tensor)) for tensor in inputs)
        return next(filter(None, owners), running.removesuffix("."))

    def _overwrite(self, traced: _Traced, name: str, is_data: bool) -> None:
        """A write in place changes every tensor that this one is a view of."""
        changed = [(traced, name)]
        while traced.view_of and traced.view:
            name = tensors.written_back(self._writer, traced.view[0], traced.tensor, name)
            changed.append((traced := traced.view_of, name))
        writes = traced.writes + 1
        for one, name in changed:
            one.name, one.writes, one.is_data = name, writes, one.is_data or is_data

    def _name_of(self, tensor: torch.Tensor) -> str:
        traced, writer = self._traced[id(tensor)], self._writer
        if traced.view and traced.writes != traced.base.writes:
            (a, index), outer = traced.view, writer.marks
            writer.begin(a.aten, self.path[-1].removesuffix("."))
            names = self._translated(TRANSLATIONS[a.aten], a, [a.self], tensors_in(a.result))
            traced.name, traced.writes = names[index], traced.base.writes
            writer.marks = outer
        return traced.name

    def _as_it_is_now(self, tensor: torch.Tensor) -> torch.Tensor:
        """Another tensor takes this one's place, before an operator such as `unsqueeze_` changes its shape."""
        traced = self._traced[id(tensor)]
        traced.tensor = tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        self._traced[id(traced.tensor)] = traced
        return traced.tensor

    def _stand_in(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value if id(value) in self._traced else self.weight(value)
        return [self._stand_in(item) for item in value] if isinstance(value, list) else value

    def _read(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = self._tape.run(func, args, kwargs)
        data = [x for x in tensors_in((args, kwargs)) if x.is_meta and self._traced[id(x)].base.is_data]
        if data:
            self.assumptions["The module reads its data, and is priced as it runs on the example inputs."] = None
        if not tensors_in(result):
            self._read_by_host |= {self._name_of(tensor): tensor for tensor in data}
        return result

    def _assumed_values(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point() or tensor.is_complex():
            raise ModelError(f"its code depends on the values of '{name}', which the meta device lacks")
        check_bytes(tensor)
        if self._traced[id(tensor)].is_data:
            self.assumptions[f"'{name}' has no values on the meta device, and is taken to be all ones."] = None
        return torch.ones(tensor.shape, dtype=tensor.dtype)
