"""The shapes at which to trace a module, from those of its example inputs and `--batch`, `--dim` and `--shape`."""

from math import ceil
from typing import NamedTuple

from cdmpp.e2e.loading import expressions
from cdmpp.e2e.loading.sizes import Sizes, check_names, check_size, check_sizes
from cdmpp.errors import ModelError
from cdmpp.zoo.networks.network import LiveModule

BATCH, _SEQ, _DECODER_SEQ = "batch", "seq", "decoder_seq"
_DECODER_INPUTS = ("decoder", "tgt")


class ModuleSizes(NamedTuple):
    # The likeliest first. Examples leave in doubt which inputs hold the batch, and where: the module has to tell.
    candidates: list[dict[str, tuple[int, ...]]]
    batch: int
    assumptions: list[str]


def batched_input(module: LiveModule) -> str | None:
    """The input that decides the batch."""
    return next((name for name, shape in module.shapes.items() if len(shape) > 1), None)


def module_sizes(module: LiveModule, sizes: Sizes, batch_axis: int) -> ModuleSizes:
    check_sizes(sizes)
    first, lengths = batched_input(module), _length_axes(module, batch_axis)
    owners = {BATCH: (first, batch_axis)} if first else {}
    for place, dim in lengths.items():
        owners.setdefault(dim, place)
    if sizes.batch is not None and not first:
        raise ModelError("--batch cannot apply: no input has a batch dimension. Use --shape.")
    check_names({name: tuple(owners) for name in module.shapes}, sizes)
    for name, shape in sizes.shapes.items():
        if len(shape) != (rank := len(module.shapes[name])):
            raise ModelError(f"--shape {name} has {len(shape)} dimensions, but the input has {rank}.")

    old = {dim: module.shapes[name][axis] for dim, (name, axis) in owners.items()}
    given = _given_sizes(sizes, owners, old)
    new = old | given
    assumptions = [f"{dim} is {old[dim]}. Set it with --dim {dim}=N." for dim in old if dim not in (BATCH, *given)]
    if old.get(BATCH, 1) > 1 and BATCH not in given:
        which = "second" if batch_axis else "first"
        assumptions.append(f"The batch dimension of '{first}' is taken to be its {which}, of {old[BATCH]}.")

    def shape_of(name: str, preferred_axis: int | None) -> tuple[int, ...]:
        shape = module.shapes[name]
        if name in sizes.shapes:
            return tuple(map(int, sizes.shapes[name]))
        if first and module.has_bags and len(shape) == 1 and name in module.integers and shape[0] != old[BATCH] + 1:
            return (ceil(shape[0] * new[BATCH] / old[BATCH]),)  # the indices of all bags, or their offsets
        dims = {axis: dim for (owner, axis), dim in lengths.items() if owner == name}
        axes = [axis for axis, size in enumerate(shape) if size == old.get(BATCH) and axis not in dims]
        if name == first:
            dims[batch_axis] = BATCH
        elif axes and preferred_axis is not None:
            dims[preferred_axis if preferred_axis in axes else axes[0]] = BATCH
        return tuple(new[dims[axis]] if axis in dims else size for axis, size in enumerate(shape))

    candidates: list[dict[str, tuple[int, ...]]] = []
    # A recurrent layer's state has the batch second even where its input has it first. A mask may have none.
    for axis, state_axis in ((batch_axis, batch_axis), (batch_axis, 1), (None, None)):
        shapes = {name: shape_of(name, state_axis if len(x) == 3 else axis) for name, x in module.shapes.items()}
        if shapes not in candidates:
            candidates.append(shapes)
    return ModuleSizes(candidates, new.get(BATCH, 1), assumptions)


def _given_sizes(sizes: Sizes, owners: dict[str, tuple[str, int]], old: dict[str, int]) -> dict[str, int]:
    flags = [(BATCH, "--batch", int(sizes.batch))] if sizes.batch is not None else []
    flags += [(dim, f"--shape {x}", int(sizes.shapes[x][i])) for dim, (x, i) in owners.items() if x in sizes.shapes]
    flags += [(dim, f"--dim {dim}", int(size)) for dim, size in sizes.dims.items() if not isinstance(size, str)]
    for dim, text in sizes.dims.items():
        if isinstance(text, str):
            if (size := expressions.evaluate(text, old | {name: value for name, _, value in flags})) is None:
                raise ModelError(f"--dim {dim} must be a whole number, or arithmetic on other dimensions: '{text}'.")
            flags.append((dim, f"--dim {dim}", size))
    given: dict[str, tuple[str, int]] = {}
    for dim, flag, size in flags:
        check_size(f"The {dim} of {flag}", size, 1)
        other, earlier = given.setdefault(dim, (flag, size))
        if earlier != size:
            raise ModelError(f"The {dim} size is given twice: {other} makes it {earlier}, but {flag} makes it {size}.")
    return {dim: size for dim, (_, size) in given.items()}


def _length_axes(module: LiveModule, batch_axis: int) -> dict[tuple[str, int], str]:
    """The axes that count tokens or steps, each with its name. The first of each name decides its size."""
    axis, found = 1 - batch_axis, dict[tuple[str, int], str]()
    for dim in (_SEQ, _DECODER_SEQ):
        shapes = {k: v for k, v in module.shapes.items() if k.startswith(_DECODER_INPUTS) == (dim == _DECODER_SEQ)}
        tokens = [name for name, shape in shapes.items() if len(shape) == 2 and name in module.integers]
        steps = [name for name, shape in shapes.items() if len(shape) == 3 and module.reads_sequences]
        if not (owners := [name for name in shapes if name in (*tokens, *steps) and "mask" not in name]):
            continue
        length = shapes[owners[0]][axis]
        found[owners[0], axis] = dim
        for name, shape in shapes.items():
            if "mask" in name:
                is_square = len(shape) > 1 and shape[-2] == length and name not in tokens
                axes = [len(shape) - 2, len(shape) - 1] if is_square else [len(shape) - 1]
            else:
                axes = [axis] if name in owners else []
            found |= {(name, i): dim for i in axes if shape and shape[i] == length}
    return found
