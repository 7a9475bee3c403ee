"""What the benchmarks print: tables, and whether their targets are met."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def quiet(stage: str, done: int, total: int) -> None:
    pass


def percent(scores: Mapping[str, Any], *names: str) -> list[str]:
    return [f"{scores[name]:.1%}" for name in names]


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> None:
    """Markdown, a row at a time. The columns after the first `labels` are numbers."""
    print(f"| {' | '.join(header)} |\n|{'---|' * labels}{'--:|' * (len(header) - labels)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def verdict(targets: Mapping[str, bool]) -> int:
    """The exit code: 1 if a target is missed."""
    for target, met in targets.items():
        print(f"{'Met' if met else 'Missed'}: {target}.")
    return int(not all(targets.values()))
