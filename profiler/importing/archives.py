"""The files in folders, archives and compressed files, as streams. Nothing is extracted to disk."""

import bz2
import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from cdmpp.files.text import decode_lines

_HEAD = 2**16  # bytes that are looked at to tell what a file is
_NESTING = 6  # an archive can hold itself
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
}
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
# zipfile raises RuntimeError for a password and for a method that it lacks, and ValueError for a wrong offset.
_ZIP_ERRORS = (*_READ_ERRORS, RuntimeError, ValueError)


class _Stream(io.RawIOBase):
    """Shows its first bytes in advance, and ends where its source fails, with a note in `damage`."""

    def __init__(self, source: Any, damage: list[str]) -> None:
        self._source, self._damage = source, damage
        self.position, self.failed = 0, False
        self.head = b""
        while len(self.head) < _HEAD and (chunk := self._next(io.DEFAULT_BUFFER_SIZE)):
            self.head += chunk

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self.head[self.position : self.position + len(buffer)] or self._next(len(buffer))
        buffer[: len(chunk)] = chunk
        self.position += len(chunk)
        return len(chunk)

    def _next(self, size: int) -> bytes:
        try:
            return bytes(self._source.read1(size))
        except _READ_ERRORS as error:
            self._damage.append(_reason(error))
            self._source, self.failed = io.BytesIO(), True
            return b""


@dataclass(frozen=True)
class InputFile:
    """A file on disk or in an archive. It can be read once, and only until `unpack` gives the next."""

    path: Path  # on disk: the file itself, or its archive
    members: tuple[PurePosixPath, ...]  # the way through archives to the file
    _stream: _Stream

    def __str__(self) -> str:
        return ":".join(map(str, (self.path, *self.members)))

    @property
    def name(self) -> str:
        return (self.path, *self.members)[-1].name

    @property
    def names(self) -> list[str]:
        """The names of every folder and archive around the file, outermost first, and its own."""
        return [part for path in (self._absolute, *self.members) for part in path.parts]

    @property
    def folders(self) -> list[str]:
        """The folders that would be around the file if each archive were unpacked where it lies."""
        return [part for path in (self._absolute, *self.members) for part in path.parent.parts]

    @property
    def _absolute(self) -> Path:
        return Path(os.path.abspath(self.path))  # noqa: PTH100 (Path.resolve would lose the names of links)

    def read_whole(self) -> bytes | None:
        """The content, or None if the file is damaged."""
        data = self._stream.readall()
        return None if self._stream.failed else data

    def first_lines(self) -> Iterator[str]:
        return _lines(io.BytesIO(self._stream.head))

    def lines(self) -> Iterator[str]:
        """The lines, stripped. A `#` comment gives an empty line, so that the numbering holds."""
        return _lines(self._stream)


def _lines(source: Any) -> Iterator[str]:
    for line in map(str.strip, decode_lines(io.BufferedReader(source))):
        yield "" if line.startswith("#") else line


def files_under(path: Path) -> list[Path]:
    """The files at any depth of a folder, but for hidden ones."""
    return [file for file in sorted(path.rglob("*")) if not file.name.startswith(".") and file.is_file()]


def unpack(path: Path, damage: list[str]) -> Iterator[InputFile]:
    """The file itself, or those in it. `damage` gains the reasons for which some of it could not be read."""
    try:
        file = path.open("rb")
    except OSError as error:
        damage.append(str(error.strerror))
        return
    with file:
        yield from _unpack(file, path, (), damage, 0)


def _unpack(
    source: Any, path: Path, members: tuple[PurePosixPath, ...], damage: list[str], depth: int
) -> Iterator[InputFile]:
    if depth > _NESTING:
        damage.append("archives are nested too deeply")
        return
    stream = _Stream(source, damage)
    for magic, decompress in _COMPRESSIONS.items():
        if re.match(magic, stream.head):
            yield from _unpack(decompress(io.BufferedReader(stream)), path, members, damage, depth + 1)
            return
    if stream.head.startswith(b"PK\x03\x04"):
        contents = _zip_members(source if depth == 0 and source.seekable() else io.BytesIO(stream.readall()), damage)
    elif stream.head[257:263] in (b"ustar\0", b"ustar "):
        contents = _tar_members(stream, damage)
    else:
        yield InputFile(path, members, stream)
        return
    for name, content in contents:
        if not (member := PurePosixPath(name)).name.startswith("."):
            yield from _unpack(content, path, (*members, member), damage, depth + 1)


def _tar_members(stream: _Stream, damage: list[str]) -> Iterator[tuple[str, Any]]:
    try:
        # A block at a time, so that all that follows the last header is still in the stream.
        with tarfile.open(fileobj=stream, mode="r|", bufsize=tarfile.BLOCKSIZE, errors="replace") as archive:
            for member in archive:
                if member.isfile():
                    yield member.name, archive.extractfile(member)
    except _READ_ERRORS as error:
        damage.append(_reason(error))
        return
    # tarfile takes a missing or broken header for the end. The real end is blocks of zeros.
    if any(chunk.strip(b"\0") for chunk in iter(lambda: stream.read(_HEAD), b"")):
        damage.append("a header is broken")
    elif stream.position < archive.offset + tarfile.BLOCKSIZE:
        damage.append(_reason(EOFError()))


def _zip_members(source: Any, damage: list[str]) -> Iterator[tuple[str, Any]]:
    try:
        archive = zipfile.ZipFile(source)
    except _ZIP_ERRORS:
        damage.append("the list of files at the end of the zip archive is missing or broken")
        return
    for member in archive.infolist():
        try:
            content = archive.open(member)
        except _ZIP_ERRORS as error:
            damage.append("it needs a password" if member.flag_bits & 1 else _reason(error))
            continue
        with content:
            yield member.filename.replace("\\", "/"), content


def _reason(error: Exception) -> str:
    return "it is cut off" if isinstance(error, EOFError) or "end of data" in str(error) else str(error)
