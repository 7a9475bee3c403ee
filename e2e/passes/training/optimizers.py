"""An optimiser's step, as PyTorch runs it on a GPU by default: a few `foreach` kernels, each over all the weights."""

from collections.abc import Sequence
from typing import NamedTuple

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Operator, Tensor
from cdmpp.e2e.passes.pytorch.calls import Writer
from cdmpp.predictor.workload import Pointwise

OPTIMIZER = "optimizer"


class Recipe(NamedTuple):
    states: int  # tensors of each weight's size that last from step to step
    reads: dict[str, int]  # for each kernel, how many such tensors it reads. It writes one.
    allocates: str = ""  # the kernel whose result is a further tensor. The others write in place.


RECIPES = {
    "sgd": Recipe(0, {"add": 2}),
    "adam": Recipe(2, {"lerp": 2, "mul": 1, "addcmul": 2, "sqrt": 1, "div": 1, "add": 1, "addcdiv": 3}, "sqrt"),
}


def step(writer: Writer, optimizer: str, trained: Sequence[tuple[str, str]]) -> list[str]:
    """`trained` has each weight with its gradient. Return the outputs that keep the kernels in the graph."""
    if not (recipe := RECIPES.get(optimizer)) or not trained:
        return []
    weights = [writer.tensors[name] for name, _ in trained]
    every = Tensor((sum(weight.size for weight in weights),), max(weights, key=lambda weight: weight.size).dtype)
    states = [writer.tensor(OPTIMIZER, every.shape, every.dtype, constant=True) for _ in range(recipe.states)]
    inputs = [*states, *(gradient for _, gradient in trained)]
    for name, reads in recipe.reads.items():
        attrs = {"kind": "pointwise", "shape": Pointwise(every.size, reads * every.size), "tensors": len(trained)}
        operator = Operator(f"_foreach_{name}", OPTIMIZER)
        inputs = [
            writer.node(OPTIMIZER, operator, ops.STATED, inputs, every, in_place=name != recipe.allocates, **attrs)
        ]
    return inputs
