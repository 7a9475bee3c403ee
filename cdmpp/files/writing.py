"""Write a file so that it is whole, or else as it was."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from cdmpp.errors import DataError

_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}


def _descriptor(path: Path) -> int | None:
    numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", str(path))
    return int(numbered[1]) if numbered else _STANDARD_STREAMS.get(str(path))


def is_stream(path: Path) -> bool:
    """Whether writing adds to it, and replaces nothing: a device, a pipe, an open descriptor or a CI step's summary."""
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if _descriptor(path) is not None or (summary and os.path.realpath(summary) == os.path.realpath(path)):
        return True
    # Unlike pathlib's, these tests do not raise on overlong names.
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))  # noqa: PTH110, PTH112, PTH113


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A link stays a link, and the file keeps its permissions. A stream is added to."""
    try:
        if is_stream(path):
            # Opening /dev/stdout anew would lose its place in a file that it is redirected to.
            descriptor = _descriptor(path)
            with path.open("ab") if descriptor is None else os.fdopen(os.dup(descriptor), "wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".cdmpp-{os.urandom(6).hex()}.partial")
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        why = "a part of that path is a file" if isinstance(error, FileExistsError) else error.strerror
        raise DataError(f"Cannot write {path}: {why}.") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
