"""Sizes that depend on the data. Each is taken at its bound, or else at a stated default, until `--dim` sets it."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from cdmpp.e2e.ir import limits, ops
from cdmpp.e2e.ir.graph import Node
from cdmpp.e2e.operators.draft import Draft
from cdmpp.e2e.operators.onnx_inference import Value, read_type
from cdmpp.e2e.operators.site import Site
from cdmpp.errors import ModelError, some_of

ASSUMED_LENGTH = 1000
_MOST_LISTED = 4  # names in a warning
_BY_BOUND = {True: "are taken at their upper bounds", False: "have no usable bound, so these are only guesses"}
MOST_SIZES = 16  # in a tensor that can be part of the arithmetic on a size
_LONGEST_DERIVATION = 64
_ARITHMETIC = ops.MOVES | ops.names("""
    Abs Add And Cast CastLike Ceil Clip Div Equal Flatten Floor Greater GreaterOrEqual Identity Less LessOrEqual Max
    Min Mod Mul Neg Not Or Reciprocal ReduceMax ReduceMin Round Split Squeeze Sub Unsqueeze Where
""")
# For each operator, the operands that fix its output's shape and what to assume for them. None: a length.
_OPERANDS: dict[str, dict[int, int | None]] = {
    "ConstantOfShape": {0: None},
    "Expand": {1: None},
    "MaxUnpool": {2: None},
    "OneHot": {1: None},
    "Pad": {1: 0},
    "Range": {0: 0, 1: None, 2: 1},
    "Reshape": {1: None},
    "Resize": {1: 1, 2: 1, 3: None},
    "Slice": {1: 0, 2: None, 4: 1},
    "Tile": {1: None},
    "TopK": {1: None},
    "Upsample": {1: 1},
}


class Guess(NamedTuple):
    size: int
    bounded: bool  # no data can make it larger


class Guesses:
    def __init__(self, dims: Mapping[str, int], retried: Mapping[str, int], values: Mapping[str, int]) -> None:
        """`retried` replaces defaults that did not fit the model. `values` are those of inputs, where known."""
        self.made: dict[str, Guess] = {}
        self.used: set[str] = set()  # the names whose size the user gave
        self.branches: dict[str, str] = {}  # the node, and the branch that was taken
        self.loops: list[int] = []  # the trip counts of the enclosing loops, which divide ASSUMED_LENGTH
        self._dims, self._retried, self._inputs = dims, retried, values
        self._derivations: dict[str, tuple[Site, int]] = {}
        self._values: dict[str, Value] = {}

    def size(self, name: str, default: int, *, bounded: bool = False) -> int:
        if name in self._dims:
            self.used.add(name)
            if bounded and self._dims[name] > default:
                raise ModelError(f"--dim {name} is {self._dims[name]}, but the model gives at most {default}.")
            return self._dims[name]
        size = self._retried.get(name, default)
        self.made[name] = Guess(size, bounded and size == default)
        return size

    def count(self, site: Site, axis: int, bound: int) -> int:
        """How many elements a selection keeps. The size goes by its name in the file, or else by the tensor's."""
        site.draft.read_by_host += site.present
        output, stated = next(filter(None, site.outputs)), site.frame.stated if site.frame else {}
        shape = read_type(stated[output]).shape or () if output in stated else ()
        name = shape[axis] if axis < len(shape) and isinstance(shape[axis], str) else ""
        return self.size(str(name or (output if site.frame else site.origin.name)), bound, bounded=True)

    def remember(self, site: Site, results: str | Sequence[str]) -> None:
        """Note arithmetic on a few numbers, so that sizes which share a source can be given one guess."""
        if site.domain or site.op_type not in _ARITHMETIC or not site.present:
            return
        if all(site.size(name) <= MOST_SIZES or site.value(name) is not None for name in site.present):
            names = [results] if isinstance(results, str) else results
            self._derivations |= {name: (site, i) for i, name in enumerate(names)}

    def fix_operands(self, site: Site) -> bool:
        """Replace the operands that fix the node's shape by constants. Returns whether any was open."""
        operands = {} if site.domain else _OPERANDS.get(site.op_type, {})
        open_ones = [i for i in range(len(site.inputs)) if site.input(i) and site.value(i) is None]
        for i in open_ones:
            if i in operands:
                limit = operands[i] is None and _axis_length(site)
                site.inputs[i] = site.draft.literal(self.value(site, site.inputs[i], limit or operands[i], bool(limit)))
            elif i and site.signature.schema and site.inputs[i] in site.draft.unread and site.dtype(i) == "int64":
                raise self._not_known(site, site.inputs[i])
        return any(i in operands for i in open_ones)

    def value(self, site: Site, name: str, default: int | None = None, bounded: bool = False, depth: int = 0) -> Value:
        """What a small tensor is taken to hold. The guess is made where the data enters its arithmetic."""
        if (known := site.value(name)) is not None:
            return known
        if name not in self._values:
            if site.draft.tensors[name].constant or site.size(name) > limits.MAX_RANK * 2:
                raise self._not_known(site, name)
            results = None
            if name in self._derivations and depth < _LONGEST_DERIVATION:
                source, index = self._derivations[name]
                operands = [self.value(site, x, default, bounded, depth + 1) for x in source.present]
                results = site.tracer.oracle.values(source.signature, operands)
            self._values[name] = results[index] if results else self._at_source(site, name, default, bounded)
        return self._values[name]

    def given(self, site: Site, name: str) -> bool:
        """Whether a tensor follows from inputs whose values the user's request fixes."""
        if name in self._inputs or site.value(name) is not None:
            return True
        return name in self._derivations and all(x in self._inputs for x in self._derivations[name][0].present)

    def advice(self, name: str) -> str:
        size, flag = self.made[name].size, shlex.quote(f"{name}=N")
        return f"The size '{name}' depends on the data, and was taken to be {size:,}. Set it with --dim {flag}."

    def warnings(self) -> Iterator[tuple[str, str]]:
        for bounded, how in _BY_BOUND.items():
            if sizes := [(name, guess.size) for name, guess in self.made.items() if guess.bounded == bounded]:
                listed = some_of([f"'{name}' is {size:,}" for name, size in sizes], _MOST_LISTED)
                flag = f"--dim {shlex.quote(f'{sizes[0][0]}=N')}"
                yield "data-dependent-size", f"Sizes that depend on the data {how}: {listed}. Set one with {flag}."
        if self.branches:
            listed = some_of([f"the {branch} of '{name}'" for name, branch in self.branches.items()], _MOST_LISTED)
            message = f"Where the data picks a branch, the one that does more work is priced: {listed}."
            yield "data-dependent-branch", message

    def _at_source(self, site: Site, name: str, default: int | None, bounded: bool) -> Value:
        shape, dtype = site.shape(name), site.dtype(name)
        if name in self._inputs:
            return np.full(shape, self._inputs[name], dtype)
        site.draft.read_by_host.append(name)
        if dtype == "bool":
            return np.ones(shape, dtype)
        node = site.draft.producer.get(name)
        if default is None and node and (most := _most_counted(site.draft, node)):
            default, bounded = most, True
        if default is None:
            is_factor = not node and "float" in dtype and site.size(name) == 1
            default = 1 if is_factor else max(1, ASSUMED_LENGTH // prod(self.loops))
        label = node.name if node else name
        labels = [f"{label}[{i}]" for i in range(site.size(name))] if site.size(name) > 1 and not node else [label]
        sizes = [self.size(label, default, bounded=bounded) for label in labels]
        return np.resize(np.array(sizes), shape).astype(dtype)

    def _not_known(self, site: Site, name: str) -> ModelError:
        who = f"The output shape of the node {site.origin}"
        if name in site.draft.unread:
            return ModelError(
                f"{who} depends on the values of '{site.draft.unread[name]}', which are not in the model file."
                " Save the model with small tensors inline (size_threshold=1024 in onnx.save)."
            )
        return limits.LimitError(
            f"{who} depends on '{name}', which cannot be worked out: an operator before it cannot be evaluated, or a"
            " tensor is too large. The limit for a constant is"
            f" {limits.MAX_INTEGERS:,} integers or {limits.MAX_OTHER_VALUES:,} floats, and"
            f" {limits.MAX_FOLDED_BYTES >> 20} MiB for all."
        )


def _most_counted(draft: Draft, node: Node) -> int | None:
    """The bound of a sum that counts what a mask keeps."""
    if node.op != "ReduceSum":
        return None
    summed = source = node.inputs[0]
    while (step := draft.producer.get(source)) and step.op in ("Cast", "Reshape"):
        source = step.inputs[0]
    return draft.tensors[summed].extent(node.attrs["axes"]) if draft.tensors[source].dtype == "bool" else None


def _axis_length(site: Site) -> int | None:
    """The length of the axis that a TopK or a Slice cuts, which bounds the size of its output."""
    if site.op_type == "TopK":
        return site.shape()[site.axis(-1)]
    if site.op_type == "Slice":
        axes = site.value(3)
        return max(site.shape()[axis] for axis in (range(site.size(2)) if axes is None else axes.tolist()))
    return None
