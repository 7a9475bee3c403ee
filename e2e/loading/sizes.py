"""Fix the shapes of a model's inputs from `--batch`, `--dim` and `--shape`."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import NamedTuple

from cdmpp.e2e.ir.graph import Declared, format_shape
from cdmpp.e2e.loading import expressions
from cdmpp.e2e.loading.shared_flags import SizeFlags, StrayFlagError
from cdmpp.errors import ModelError, suggestion

_SHORT_BATCH = ("n", "b", "bs", "bsz")
_LENGTH = re.compile(r".*(seq|len|time|token|frame|sample).*|t|l|s", re.IGNORECASE)
_GENERATED = re.compile(r"|unk__\d+|s\d+|.*dynamic.*", re.IGNORECASE)
_LARGEST = 2**31
_MOST_LISTED = 8  # names in a message


class OpenSizeError(ModelError):
    """The user has to give a size."""


@dataclass(frozen=True)
class Sizes(SizeFlags):
    """What the user asked for."""

    defaults: Mapping[str, int] = field(default_factory=dict)  # for dimensions that nothing else fixes
    axes: Mapping[tuple[str, int], int] = field(default_factory=dict)  # single axes of inputs, whatever their names
    values: Mapping[str, int] = field(default_factory=dict)  # of inputs that pick a branch or fix a size

    def __post_init__(self) -> None:
        if not isinstance(self.dims, Mapping) or not isinstance(self.shapes, Mapping):
            raise ModelError("dims and shapes must be mappings, such as {'seq': 128} and {'image': [1, 3, 224, 224]}.")


@dataclass(frozen=True)
class Binding:
    """The input shapes that the flags give a model, and what was assumed on the way."""

    shapes: dict[str, tuple[int, ...]]  # to load the model with
    dims: dict[str, int]
    batch: int
    exported_batch: int | None  # set where the model is static, and has to be re-batched from this size
    resized: bool  # a size that was fixed at export, other than the batch, has changed
    assumptions: list[str]
    batch_axes: dict[str, int] = field(default_factory=dict)  # the inputs that are known to hold it, and where


class BatchHint(NamedTuple):
    """What only the graph can tell about the batch."""

    axis: int = 0  # the axis of the first input that holds the batch, unless a name says otherwise
    baked: int | None = None  # its size inside the graph, though the inputs leave it open


AS_DECLARED = BatchHint()


def resolve(dim: int | str, dims: Mapping[str, int]) -> int | str:
    """The size of a dimension, if it or all that its expression names are known. Otherwise the dimension itself."""
    if isinstance(dim, int) or dim in dims:
        return dims[dim] if isinstance(dim, str) else dim
    size = expressions.evaluate(dim, dims)
    return dim if size is None else size


def bind(
    inputs: Mapping[str, Declared], sizes: Sizes, unused: Collection[str] = (), hint: BatchHint = AS_DECLARED
) -> Binding:
    """An input in `unused` needs no flag, and is left out if it stays open. `check_names` finds stray flags."""
    _check(inputs, sizes)
    declared = {
        name: shape if shape is not None else _rank_of(name, sizes)
        for name, shape in inputs.items()
        if shape is not None or name not in unused
    }
    dims, axes, assumptions = _named_sizes(declared, sizes), batch_axes(declared, hint.axis), []
    first = axes[0] if axes else next(((name, hint.axis) for name, shape in declared.items() if len(shape) > 1), None)
    stated = declared[first[0]][first[1]] if first else ""
    exported = stated if isinstance(stated, int) and stated else None
    if sizes.batch is not None and not axes and not exported:
        raise ModelError("--batch cannot apply: no input has a batch dimension. Use --dim or --shape.")
    given = _given_batch(*first, stated, dims, sizes) if first and (axes or exported) else None
    batch = given or exported or 1
    if first and not given and (axes or batch > 1):
        which = "second" if hint.axis else "first"
        why = "is open, so it is 1. Set it with --batch" if axes else f"is taken to be its {which}, of {batch}"
        assumptions.append(f"The batch dimension of '{first[0]}' {why}.")
    exported = hint.baked or exported
    for name, axis in axes:
        if dim := declared[name][axis]:
            dims[str(dim)] = hint.baked or dims.get(str(dim), batch)
    for dim, size in sizes.defaults.items():
        if dim not in dims:
            dims[dim] = size
            assumptions.append(f"{dim} is {size}. Set it with --dim {dim}=N.")
    dims |= {dim: _expression(dim, text, dims) for dim, text in sizes.dims.items() if isinstance(text, str)}

    shapes: dict[str, list[int | str]] = {}
    resized, rebatched_from = False, exported if exported != batch else None
    for name, shape in declared.items():
        unnamed = (
            sizes.axes.get((name, i), batch if (name, i) in axes and dim not in dims else dim)
            for i, dim in enumerate(shape)
        )
        shapes[name] = list(sizes.shapes.get(name) or (resolve(dim, dims) for dim in unnamed))
        if rebatched_from:
            held = [i for i, dim in enumerate(shape) if dim == rebatched_from or (name, i) in axes]
            asked = [i for i in held if shapes[name][i] == batch]
            if name in sizes.shapes and hint.axis in held and not asked:
                other = shapes[name][hint.axis]
                raise ModelError(f"--shape {name} gives a batch of {other}, but the batch is {batch}.")
            for i in asked:
                shapes[name][i] = rebatched_from
        original = tuple(old if isinstance(old, int) else new for old, new in zip(shape, shapes[name], strict=True))
        if original != tuple(shapes[name]):
            resized = True
            was = format_shape(original)
            assumptions.append(f"'{name}' was exported as {was}. Sizes written into the graph are kept.")
    shapes = {k: v for k, v in shapes.items() if k not in unused or not any(isinstance(dim, str) for dim in v)}
    if any(isinstance(dim, str) for shape in shapes.values() for dim in shape):
        check_names(inputs, sizes)
        raise _still_open(shapes, _plain_dims(inputs), dims)
    fixed = {name: tuple(map(int, shape)) for name, shape in shapes.items()}
    holders = {name: axis for name, axis in axes or ([first] if first else []) if name in fixed}
    return Binding(fixed, dims, batch, rebatched_from, resized, assumptions, holders)


def check_names(inputs: Mapping[str, Declared], sizes: Sizes, inner: Collection[str] = ()) -> None:
    """`inner` names the sizes and shapes inside the model that flags can set."""
    names = {dim for shape in inputs.values() for dim in shape or () if isinstance(dim, str) and dim}
    usable = names.union(inner, *map(expressions.symbols, names))
    for dim in sizes.dims:
        if dim not in usable:
            listed = ", ".join([*sorted(names), *list(inner)[:_MOST_LISTED]])
            known = f"Its open dimensions are {listed}." if listed else "It has no named open ones."
            raise StrayFlagError(f"--dim {dim} matches no dimension of the model. {known}", ("dims", dim))
    for name in sizes.shapes:
        if name not in inputs and name not in inner:
            known = suggestion(name, inputs) or f" Its inputs are {', '.join(list(inputs)[:_MOST_LISTED])}."
            raise StrayFlagError(f"--shape {name} matches no input of the model.{known}", ("shapes", name))


def check_sizes(sizes: Sizes) -> None:
    if sizes.batch is not None:
        check_size("--batch", sizes.batch, 1)
    for dim, size in sizes.dims.items():
        if not isinstance(size, str):
            check_size(f"--dim {dim}", size, 0)
    for name, shape in sizes.shapes.items():
        if isinstance(shape, str) or not isinstance(shape, Sequence):
            raise ModelError(f"The shape of '{name}' must be a sequence of whole numbers, not {shape!r}.")
        for size in shape:
            check_size(f"Each size of --shape {name}", size, 0)


def _check(inputs: Mapping[str, Declared], sizes: Sizes) -> None:
    check_sizes(sizes)
    for name, shape in sizes.shapes.items():
        if (stated := inputs.get(name)) is not None and len(stated) != len(shape):
            text = format_shape(tuple("?" if dim == "" else dim for dim in stated))
            raise ModelError(f"--shape {name} has {len(shape)} dimensions, but the input has {len(stated)}: {text}.")


def _expression(dim: str, text: str, dims: Mapping[str, int]) -> int:
    if (size := expressions.evaluate(text, dims)) is None:
        raise ModelError(f"--dim {dim} must be a whole number, or arithmetic on other dimensions, not '{text}'.")
    check_size(f"--dim {dim}", size, 0)
    return size


def _plain_dims(inputs: Mapping[str, Declared]) -> set[str]:
    return {dim for shape in inputs.values() for dim in shape or () if isinstance(dim, str) and dim.isidentifier()}


def _is_derived(dim: str, plain: Collection[str]) -> bool:
    """`past + seq` is arithmetic if `past` or `seq` is a dimension too. Otherwise it may be a name, like `seq-len`."""
    return not dim.isidentifier() and any(symbol in plain for symbol in expressions.symbols(dim))


def check_size(what: str, size: object, least: int) -> None:
    if isinstance(size, bool) or not isinstance(size, Integral) or not least <= int(size) <= _LARGEST:
        raise ModelError(f"{what} must be a whole number from {least} to {_LARGEST}, not {size!r}.")


def _rank_of(name: str, sizes: Sizes) -> tuple[int | str, ...]:
    if name not in sizes.shapes:
        flag = shlex.quote(f"{name}:1x3x224x224")
        raise ModelError(f"The model states no shape for its input '{name}'. Give one, such as --shape {flag}.")
    return ("",) * len(sizes.shapes[name])


def _named_sizes(declared: Mapping[str, tuple[int | str, ...]], sizes: Sizes) -> dict[str, int]:
    """A shape given for one input also fixes the dimensions that it shares with others."""
    dims = {dim: int(size) for dim, size in sizes.dims.items() if not isinstance(size, str)}
    for name, text in sizes.dims.items():
        if isinstance(text, str) and dims.keys() >= set(expressions.symbols(text)):
            dims[name] = _expression(name, text, dims)
    for name, shape in sizes.shapes.items():
        for dim, size in zip(declared.get(name, ()), shape, strict=False):
            if isinstance(dim, str) and dim and dims.setdefault(dim, int(size)) != size:
                raise ModelError(f"--shape {name} makes '{dim}' {size}, but it is also given as {dims[dim]}.")
    return dims


def batch_axes(declared: Mapping[str, tuple[int | str, ...]], axis: int = 0) -> list[tuple[str, int]]:
    """The open axes that hold the batch: those named so, or else `axis` of the first input, unless that is a length."""
    open_axes = [(name, i, d) for name, shape in declared.items() for i, d in enumerate(shape) if isinstance(d, str)]
    plain = _plain_dims(declared)
    names = {dim for _, _, dim in open_axes if "batch" in dim.lower() and not _is_derived(dim, plain)}
    # A name such as "batch x heads" holds the batch's, and is another dimension.
    names = {dim for dim in names if dim.isidentifier() or not any(name in dim for name in names - {dim})}
    names = names or set([dim for _, i, dim in open_axes if dim.lower() in _SHORT_BATCH and i == axis][:1])
    first = next((shape[axis] for shape in declared.values() if len(shape) > 1), None)
    if not names and isinstance(first, str) and not _LENGTH.fullmatch(first):
        names = {first}
    if not names:
        return []
    return [
        (name, i) for name, i, dim in open_axes if (dim and dim in names) or (i == axis and _GENERATED.fullmatch(dim))
    ]


def names_batch(declared: Mapping[str, Declared]) -> bool:
    return any("batch" in str(dim).lower() for shape in declared.values() for dim in shape or ())


def _given_batch(name: str, axis: int, dim: int | str, dims: Mapping[str, int], sizes: Sizes) -> int | None:
    """The batch size, if a flag gives it. The first input with a batch decides; the others only default to it."""
    if name in sizes.shapes:
        size, flag = int(sizes.shapes[name][axis]), f"--shape {name}"
    elif isinstance(dim, str) and dim in dims:
        size, flag = dims[dim], f"--dim {dim}"
    else:
        return sizes.batch and int(sizes.batch)
    if sizes.batch not in (None, size):
        raise ModelError(f"The batch size is given twice: --batch makes it {sizes.batch}, but {flag} makes it {size}.")
    if not size:
        raise ModelError(f"{flag} makes the batch empty.")
    return size


def _still_open(shapes: Mapping[str, list[int | str]], plain: Collection[str], known: Collection[str]) -> ModelError:
    flags: dict[str, None] = {}
    inputs = []
    for name, shape in shapes.items():
        open_dims = [dim for dim in shape if isinstance(dim, str)]
        if open_dims:
            inputs.append(f"'{name}' is [{', '.join('?' if d == '' else str(d) for d in shape)}]")
        if "" in open_dims:
            template = format_shape(tuple("N" if isinstance(dim, str) else dim for dim in shape))
            flags[f"--shape {shlex.quote(f'{name}:{template}')}"] = None
        else:
            for dim in open_dims:
                parts = [name for name in expressions.symbols(dim) if name not in known and _is_derived(dim, plain)]
                flags |= {f"--dim {shlex.quote(f'{part}=N')}": None for part in parts or [dim]}
    return OpenSizeError(f"The model has an open dimension: its input {inputs[0]}. Add {' '.join(flags)}.")
