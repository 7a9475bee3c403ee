"""Fix the shapes of a model's inputs from `--batch`, `--dim` and `--shape`."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

from cdmpp.e2e.graph import format_shape
from cdmpp.errors import ModelError, suggestion

Declared = tuple[int | str, ...] | None  # an open dimension is its name, or "" if it has none; None: no stated rank

_BATCH = re.compile(r".*batch.*|n|b|bs|bsz", re.IGNORECASE)
_LENGTH = re.compile(r".*(seq|len|time|token|frame|sample).*|t|l|s", re.IGNORECASE)
_GENERATED = re.compile(r"|\?|none|unk__\d+|s\d+|.*dynamic.*", re.IGNORECASE)
_LARGEST = 2**31


@dataclass(frozen=True)
class Sizes:
    """What the user asked for."""

    batch: int | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    defaults: Mapping[str, int] = field(default_factory=dict)  # for dimensions that nothing else fixes


@dataclass(frozen=True)
class Binding:
    shapes: dict[str, tuple[int, ...]]  # to load the model with
    dims: dict[str, int]
    batch: int
    exported_batch: int | None  # set where the model is static, and has to be re-batched from this size
    assumptions: list[str]


def bind(inputs: Mapping[str, Declared], sizes: Sizes) -> Binding:
    _check(inputs, sizes)
    declared = {name: shape if shape is not None else _rank_of(name, sizes) for name, shape in inputs.items()}
    dims = _named_sizes(declared, sizes)
    axes = _batch_axes(declared)
    leading = next(((name, shape[0]) for name, shape in declared.items() if len(shape) > 1), None)
    exported = leading[1] if leading and not axes and isinstance(leading[1], int) else None
    batch, assumptions = _batch(declared, axes or ([(leading[0], 0)] if leading and exported else []), dims, sizes), []
    if axes and batch is None:
        batch = 1
        assumptions.append(f"The batch dimension of '{axes[0][0]}' is open, so it is 1. Set it with --batch.")
    elif batch is not None and not axes and not exported:
        raise ModelError("--batch cannot apply: no input has a batch dimension. Use --dim or --shape.")
    for name, axis in axes:
        if declared[name][axis] and batch:
            dims[str(declared[name][axis])] = batch
    for dim, size in sizes.defaults.items():
        if dim not in dims:
            dims[dim] = size
            assumptions.append(f"{dim} is {size}. Set it with --dim {dim}=N.")

    shapes: dict[str, list[int | str]] = {}
    for name, shape in declared.items():
        shapes[name] = list(sizes.shapes.get(name) or (dims.get(d, d) if isinstance(d, str) else d for d in shape))
        if exported and shape[:1] == (exported,):
            shapes[name][0] = exported
    for name, axis in axes:
        shapes[name][axis] = batch or 1
    _refuse_open(shapes)
    return Binding(
        {name: tuple(map(int, shape)) for name, shape in shapes.items()},
        dims,
        batch or exported or 1,
        exported if batch not in (None, exported) else None,
        assumptions,
    )


def _check(inputs: Mapping[str, Declared], sizes: Sizes) -> None:
    if sizes.batch is not None:
        _check_size("--batch", sizes.batch, 1)
    names = {dim for shape in inputs.values() for dim in shape or () if isinstance(dim, str) and dim}
    for dim, size in sizes.dims.items():
        if dim not in names:
            known = f"Its open dimensions are {', '.join(sorted(names))}." if names else "It has no named open ones."
            raise ModelError(f"--dim {dim} matches no dimension of the model. {known}")
        _check_size(f"--dim {dim}", size, 0)
    for name, shape in sizes.shapes.items():
        if name not in inputs:
            known = suggestion(name, inputs) or f" Its inputs are {', '.join(list(inputs)[:8])}."
            raise ModelError(f"--shape {name} matches no input of the model.{known}")
        if isinstance(shape, str) or not isinstance(shape, Sequence):
            raise ModelError(f"The shape of '{name}' must be a sequence of whole numbers, not {shape!r}.")
        for size in shape:
            _check_size(f"Each size of --shape {name}", size, 0)
        if (stated := inputs[name]) is not None and len(stated) != len(shape):
            text = format_shape(tuple("?" if dim == "" else dim for dim in stated))
            raise ModelError(f"--shape {name} has {len(shape)} dimensions, but the input has {len(stated)}: {text}.")


def _check_size(what: str, size: object, least: int) -> None:
    if isinstance(size, bool) or not isinstance(size, Integral) or not least <= int(size) <= _LARGEST:
        raise ModelError(f"{what} must be a whole number from {least} to {_LARGEST}, not {size!r}.")


def _rank_of(name: str, sizes: Sizes) -> tuple[int | str, ...]:
    if name not in sizes.shapes:
        flag = shlex.quote(f"{name}:1x3x224x224")
        raise ModelError(f"The model states no shape for its input '{name}'. Give one, such as --shape {flag}.")
    return ("",) * len(sizes.shapes[name])


def _named_sizes(declared: Mapping[str, tuple[int | str, ...]], sizes: Sizes) -> dict[str, int]:
    """A shape given for one input also fixes the dimensions that it shares with others."""
    dims = {dim: int(size) for dim, size in sizes.dims.items()}
    for name, shape in sizes.shapes.items():
        for dim, size in zip(declared[name], shape, strict=True):
            if isinstance(dim, str) and dim and dims.setdefault(dim, int(size)) != size:
                raise ModelError(f"--shape {name} makes '{dim}' {size}, but it is also given as {dims[dim]}.")
    return dims


def _batch_axes(declared: Mapping[str, tuple[int | str, ...]]) -> list[tuple[str, int]]:
    """The open axes that hold the batch: those named so, or else the first input's first, unless that is a length."""
    open_axes = [(name, i, d) for name, shape in declared.items() for i, d in enumerate(shape) if isinstance(d, str)]
    names = {dim for _, i, dim in open_axes if _BATCH.fullmatch(dim) and (i == 0 or len(dim) > 1)}
    first = next((shape[0] for shape in declared.values() if len(shape) > 1), None)
    if not names and isinstance(first, str) and not _LENGTH.fullmatch(first):
        names = {first}
    if not names:
        return []
    return [(name, i) for name, i, dim in open_axes if (dim and dim in names) or (i == 0 and _GENERATED.fullmatch(dim))]


def _batch(
    declared: Mapping[str, tuple[int | str, ...]], axes: list[tuple[str, int]], dims: Mapping[str, int], sizes: Sizes
) -> int | None:
    """The batch size, by whichever flags give it."""
    given = {} if sizes.batch is None else {int(sizes.batch): "--batch"}
    for name, axis in axes:
        if name in sizes.shapes:
            given.setdefault(int(sizes.shapes[name][axis]), f"--shape {name}")
        elif (dim := declared[name][axis]) in dims:
            given.setdefault(dims[str(dim)], f"--dim {dim}")
    if len(given) > 1:
        stated = ", but ".join(f"{flag} makes it {size}" for size, flag in given.items())
        raise ModelError(f"The batch size is given twice: {stated}.")
    if 0 in given:
        raise ModelError(f"{given[0]} makes the batch empty.")
    return next(iter(given), None)


def _refuse_open(shapes: Mapping[str, list[int | str]]) -> None:
    flags: dict[str, None] = {}
    inputs = []
    for name, shape in shapes.items():
        open_dims = [dim for dim in shape if isinstance(dim, str)]
        inputs += [f"'{name}' is {format_shape(tuple('?' if d == '' else d for d in shape))}"] * bool(open_dims)
        if "" in open_dims:
            template = format_shape(tuple("N" if isinstance(dim, str) else dim for dim in shape))
            flags[f"--shape {shlex.quote(f'{name}:{template}')}"] = None
        else:
            flags |= {f"--dim {shlex.quote(f'{dim}=N')}": None for dim in open_dims}
    if flags:
        raise ModelError(f"The model has an open dimension: its input {inputs[0]}. Add {' '.join(flags)}.")
