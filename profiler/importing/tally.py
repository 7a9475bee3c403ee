"""What an import made of its inputs."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Tally:
    """What became of the rows or records of one file."""

    source: str
    device: str | None = None  # what a log was taken as; the rows of a table name their own
    added: int = 0
    valid: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    first_line: dict[str, int] = field(default_factory=dict)  # for each reason in `skipped`

    def skip(self, reason: str, line: int) -> None:
        self.skipped[reason] += 1
        self.first_line.setdefault(reason, line)
