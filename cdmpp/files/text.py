"""Text files as editors and spreadsheets save them."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

# Latin-1 takes the five bytes that Windows-1252 lacks, so a comment in another code page does not spoil its file.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_LONGEST_MARK = 4  # bytes of a byte order mark


def decode(data: bytes) -> str:
    """The text of a user's file, without byte order marks or NULs, and with Unix line ends."""
    return re.sub("\r\n?", "\n", _visible(str(_match(data.removeprefix(codecs.BOM_UTF8)))))


def decode_lines(file: "io.BufferedReader[Any]") -> Iterator[str]:
    """Of a log, which may not fit in memory. Its records are ASCII, so its first bytes settle the encoding."""
    encoding = _match(file.peek()[:_LONGEST_MARK]).encoding
    with io.TextIOWrapper(file, encoding, errors="replace") as lines:
        yield from map(_visible, lines)


def _match(data: bytes) -> "CharsetMatch":
    from charset_normalizer import from_bytes  # A binary model on a shipped device does not pay for this import.

    # With no sample to score, the first encoding that fits all the bytes wins: that of a byte order mark, then UTF-8.
    # Scores go by the look of prose, and misread short tables.
    return from_bytes(data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False)[0]


def _visible(text: str) -> str:
    """Joined files have several marks. NULs pad a file, or each Western letter of UTF-16 that has no mark."""
    return text.replace("\ufeff", "").replace("\0", "")


def file_name(text: str) -> str:
    """A path from a text file, as this system spells it. In an ASCII locale, names are taken as UTF-8."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode())
    return text


def plain(text: str) -> str:
    """One line, with nothing in it that a terminal would obey."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
