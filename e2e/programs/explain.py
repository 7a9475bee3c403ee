"""Show a program as the predictor sees it: its loop nest, and its compact AST."""

from collections.abc import Iterator, Sequence

import numpy as np

from cdmpp.predictor.ast.compact import CPU_NAMES, NAMES, CompactAst
from cdmpp.predictor.ast.loops import Access, Leaf, Loop, common_loops


def loop_nest(tree: Sequence[Leaf]) -> Iterator[str]:
    """A line for each loop and each store. Loops of one trip are left out, as lowering removes them."""
    before: Sequence[Loop] = ()
    for number, leaf in enumerate(tree, 1):
        loops = [loop for loop in leaf.loops if loop.extent > 1]
        for depth in range(len(common_loops([before, loops])), len(loops)):
            loop = loops[depth]
            kind = "" if loop.kind == "serial" else f" ({loop.kind})"
            yield f"{'  ' * depth}for {loop.extent}{kind}"
        reads = ", ".join(map(_tensor, leaf.reads)) or "itself"
        yield f"{'  ' * len(loops)}leaf {number}: {_tensor(leaf.write)} from {reads}"
        before = loops


def leaf_figures(ast: CompactAst, *, on_cpu: bool = False) -> list[dict[str, float]]:
    """Each leaf's columns by name, with the logarithm undone."""
    figures, names = np.exp2(ast.leaves, dtype=np.float64) - 1, CPU_NAMES if on_cpu else NAMES
    return [{name: float(f"{value:.5g}") for name, value in zip(names, leaf, strict=False)} for leaf in figures]


def _tensor(access: Access) -> str:
    return f"{access.buffer.name}[{'x'.join(map(str, access.buffer.shape))}]"
