"""What `cdmpp estimate --explain` prints."""

from collections.abc import Iterator

from cdmpp.errors import some_of
from cdmpp.output.quantities import format_count, format_number
from cdmpp.output.render import Column, Report, Section
from cdmpp.result import Estimate, ExplainedProgram

_SCHEDULES = {
    "reference": "the reference tiling, which stands for a library's kernel",
    "candidate": "the predictor's pick among seeded schedules",
    "database": "the database's fastest record",
}
_NODES_SHOWN = 6
_LEAVES_ABREAST = 6
_WRITTEN_OUT = 10_000  # larger figures get a suffix, so that many leaves fit side by side


def explanation_report(result: Estimate) -> Report:
    names = list(dict.fromkeys(program.kernel for program in result.explanation))
    kernels = [kernel for kernel in result.kernels if kernel.name in names]
    latency_us = sum(kernel.total_us for kernel in kernels)
    return Report(
        data=result.to_dict(),
        records=[
            {"kernel": program.kernel, "program": number, "leaf": i, "position": leaf.position, **leaf.features}
            for number, program in enumerate(result.explanation, 1)
            for i, leaf in enumerate(program.compact_ast, 1)
        ],
        title=f"{', '.join(names)} of {result.model} on {result.device_title} ({result.device})",
        facts=[
            ("Latency", f"{format_number(latency_us)} us of the model's {format_number(result.latency_ms)} ms"),
            ("Runtime", result.runtime),
            ("Dtype", kernels[0].dtype),
            ("Nodes", some_of(list(dict.fromkeys(node for kernel in kernels for node in kernel.nodes)), _NODES_SHOWN)),
        ],
        sections=[section for program in result.explanation for section in _sections(program)],
        notes=["The network reads each figure as log2(1 + x). Rows of zeros are not listed.", *result.assumptions],
    )


def _sections(program: ExplainedProgram) -> Iterator[Section]:
    time = f"{format_number(program.latency_us)} us alone" + (f" x {program.runs}" if program.runs > 1 else "")
    yield Section(f"Loop nest of {program.kernel} ({time}): {_SCHEDULES[program.schedule]}", lines=program.loop_nest)
    for first in range(0, len(program.compact_ast), _LEAVES_ABREAST):
        leaves = [{"position": x.position, **x.features} for x in program.compact_ast[first : first + _LEAVES_ABREAST]]
        yield Section(
            "Compact AST",
            [Column("Figure"), *(Column(f"Leaf {first + i + 1}", True) for i in range(len(leaves)))],
            [[name, *(_figure(leaf[name]) for leaf in leaves)] for name in leaves[0] if any(x[name] for x in leaves)],
        )


def _figure(value: float) -> str:
    return f"{value:.4g}" if value < _WRITTEN_OUT else format_count(round(value))
