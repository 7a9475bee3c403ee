"""TVM schedules: Ansor steps, MetaSchedule traces, and the candidates that an estimate picks from."""

import contextlib
from collections.abc import Iterator

from cdmpp.errors import DataError


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Bad input reaches us as any kind of error that TVM has.
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".: ") or type(error).__name__
        raise DataError(f"{what}: {cause}.") from error
