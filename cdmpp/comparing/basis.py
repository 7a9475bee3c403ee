"""What an estimate rests on: the model's structure, its sizes, and whatever cdmpp chose or guessed for it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from cdmpp.comparing.structure import Structure, digest
from cdmpp.e2e.loading.load import model_inputs
from cdmpp.estimating.model import Run
from cdmpp.result import Notice
from cdmpp.zoo.networks.repeats import unrolled

BATCH = "batch"


@dataclass(frozen=True)
class Basis:
    structure: str  # a digest
    macs: int
    batch: int
    inputs: Mapping[str, Sequence[int]]
    decodes: bool = False  # it is timed token by token
    defaulted: Mapping[str, int] = field(default_factory=dict)  # the open sizes that nothing set
    guessed: Mapping[str, int] = field(default_factory=dict)  # sizes that depend on the data, and have no bound
    branches: Sequence[str] = ()  # that were priced, where the data picks one
    fallbacks: Mapping[str, float] = field(default_factory=dict)  # microseconds, by the operator and a digest
    open_axes: Mapping[tuple[str, int], str] = field(default_factory=dict)  # their names; not kept in a baseline

    def warnings(self) -> Iterator[Notice]:
        if self.defaulted:
            sizes = " and ".join(f"{name} {size:,}" for name, size in self.defaulted.items())
            yield Notice("defaulted-size", f"The result holds only for {sizes}, which cdmpp chose. {self.advice}")

    @property
    def advice(self) -> str:
        flags = ("--batch" if name == BATCH else f"--dim {name}=N" for name in self.defaulted)
        return f"Give {' and '.join(flags)}."


def basis_of(run: Run) -> Basis:
    network, loaded, generation = unrolled(run.request.network), run.outcome.loaded, run.outcome.generation
    structure, guesses, case = Structure(network), loaded.traced.guesses, run.case
    declared = model_inputs(network.model)
    inputs = {name: list(shape) for name, shape in run.inputs.items()}
    open_axes = {
        (name, axis): str(dim)
        for name, shape in inputs.items()
        for axis, dim in enumerate(declared[name].shape or [""] * len(shape))
        if isinstance(dim, str) or (name in case.shapes and dim != shape[axis])
    }
    given = {*case.dims, *(dim for (name, _), dim in open_axes.items() if dim and name in case.shapes)}
    unset = {axis: dim for axis, dim in open_axes.items() if axis[0] not in case.shapes and dim not in given}
    defaulted = {dim: size for dim, size in network.default_dims.items() if dim in unset.values() and not generation}
    if case.batch is None and loaded.batch == 1 and any(inputs[name][axis] == 1 for name, axis in unset):
        defaulted = {BATCH: 1, **defaulted}
    return Basis(
        structure.digest,
        run.outcome.timeline.macs,
        loaded.batch,
        inputs,
        generation is not None,
        defaulted,
        {name: guess.size for name, guess in guesses.made.items() if not guess.bounded},
        list(guesses.branches.values()),
        _fallbacks(run, structure),
        open_axes,
    )


def _fallbacks(run: Run, structure: Structure) -> dict[str, float]:
    """An unknown operator's work may lie in any of its operands or attributes, so all of them tell it from another."""
    times = defaultdict[str, float](float)
    for step in run.outcome.timeline.kernels:
        if step.price.source == "fallback":
            task = step.task
            tensors = [(task.tensors[name].shape, task.tensors[name].dtype) for name in (*task.inputs, *task.outputs)]
            settings = [sorted(structure.settings[op]) for op in task.ops]
            times[f"{task.ops[0]} {digest(tensors, settings)}"] += step.price.latency_us * step.runs * step.layers
    return {name: round(time, 4) for name, time in sorted(times.items())}
