"""The answer to `--explain`: the programs that were scored for one kernel."""

from collections import Counter
from collections.abc import Iterator, Mapping

from cdmpp.e2e.pricing.pricer import Scored
from cdmpp.e2e.programs.explain import leaf_figures, loop_nest
from cdmpp.e2e.programs.program import ast_of
from cdmpp.e2e.replay.timeline import TimedKernel
from cdmpp.errors import Error, some_of, suggestion
from cdmpp.result import AstLeaf, ExplainedProgram


def explained(wanted: str, steps: Mapping[str, TimedKernel]) -> Iterator[ExplainedProgram]:
    """`wanted` names a kernel, or a node, which stands for every kernel that it is in."""
    names = [wanted] if wanted in steps else [name for name, timed in steps.items() if wanted in timed.task.node_names]
    if not names:
        known = [*steps, *dict.fromkeys(node for timed in steps.values() for node in timed.task.node_names)]
        hint = suggestion(str(wanted), known) or f" The kernels are {some_of(list(steps), 3)}."
        raise Error(f"--explain: no kernel is called '{wanted}', or holds a node of that name.{hint}")
    if not any(steps[name].price.programs for name in names):
        raise Error(f"--explain: {names[0]} has a fallback price, so no program was scored for it.")
    for name in names:
        counts = Counter[Scored]()
        for scored, count in steps[name].price.programs:
            counts[scored] += count * steps[name].runs
        for scored, runs in counts.items():
            if (program := scored.program) is None:
                raise Error(f"--explain: {name} is a library's kernel, whose loops are not known.")
            tree, ast = program.tree(), ast_of(program)
            leaves = tuple(map(AstLeaf, ast.positions, leaf_figures(ast, on_cpu=program.on_cpu)))
            latency = round(scored.latency_us, 4)
            yield ExplainedProgram(name, scored.origin, latency, runs, tuple(loop_nest(tree)), leaves)
