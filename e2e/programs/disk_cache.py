"""Bytes by key, in an SQLite file of bounded size. Whatever is wrong with the file only costs time."""

import contextlib
import math
import sqlite3
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_WAIT_SECONDS = 5.0  # for another process's lock
# A row's time of use is only this exact, so that most reads write nothing.
_USE_SECONDS = 3600
_LEFT_BY_EVICTION = 0.8  # of the bound
_KEYS_PER_QUERY = 500  # Writers get their turn between queries.
_DAMAGED = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR)  # The last: not our table.
_TABLE = "CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, used INTEGER NOT NULL, value BLOB NOT NULL)"


class DiskCache:
    def __init__(self, path: Path, most_bytes: float) -> None:
        self.path, self._most_bytes = path, most_bytes
        self._stuck = False  # A lock outlasted the wait, so there is no more waiting until a write succeeds.

    def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        found, aged, now = {}, [], int(time.time())
        with self._ignoring_errors(), self._database() as database:
            for start in range(0, len(keys), _KEYS_PER_QUERY):
                wanted = {key.encode(): key for key in keys[start : start + _KEYS_PER_QUERY]}
                marks = ", ".join("?" * len(wanted))
                query = f"SELECT key, used BETWEEN ? AND ?, value FROM entries WHERE key IN ({marks})"
                for key, recent, packed in database.execute(query, (now - _USE_SECONDS, now, *wanted)):
                    if key in wanted and (value := _unpacked(key, packed)) is not None:
                        found[wanted[key]] = value
                        if not recent:
                            aged.append((now, key))
            if aged:
                database.executemany("UPDATE entries SET used = ? WHERE key = ?", aged)
        return found

    def write(self, values: Mapping[str, bytes]) -> None:
        now = int(time.time())
        rows = [(key.encode(), now, _packed(key.encode(), value)) for key, value in values.items()]
        with self._ignoring_errors(), self._database() as database:
            database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)
            if _bytes_used(database) > self._most_bytes:
                _evict(database, self._most_bytes * _LEFT_BY_EVICTION)
            database.commit()
            self._stuck = False

    @contextlib.contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(self.path, 0 if self._stuck else _WAIT_SECONDS)) as database, database:
            database.execute("PRAGMA synchronous = OFF")  # What a power cut tears is found like any other damage.
            if database.execute("PRAGMA page_count").fetchone() == (0,):
                database.execute("PRAGMA auto_vacuum = FULL")  # so that eviction shrinks the file
            database.execute(_TABLE)
            yield database

    @contextlib.contextmanager
    def _ignoring_errors(self) -> Iterator[None]:
        """An error ends the block, and no more. A damaged file is removed, so that the next write starts afresh."""
        try:
            yield
        except OSError:
            pass
        except (sqlite3.Error, UnicodeDecodeError, MemoryError) as error:  # Python's own errors come of garbled data.
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            self._stuck |= code == sqlite3.SQLITE_BUSY
            if code in _DAMAGED:
                with contextlib.suppress(OSError):
                    self.path.unlink()


def _packed(key: bytes, value: bytes) -> bytes:
    """SQLite checks no contents. zlib does, and the key inside shows that this is the right row."""
    return zlib.compress(key + b"\0" + value, 1)


def _unpacked(key: bytes, packed: bytes) -> bytes | None:
    try:
        own, _, value = zlib.decompress(packed).partition(b"\0")
    except (zlib.error, TypeError):
        return None
    return value if own == key else None


def _bytes_used(database: sqlite3.Connection) -> int:
    pragmas = "page_count", "freelist_count", "page_size"
    pages, free, size = (int(database.execute(f"PRAGMA {name}").fetchone()[0]) for name in pragmas)
    return (pages - free) * size


def _evict(database: sqlite3.Connection, target: float) -> None:
    """The least recently used rows go. Rows share pages, so it may take a few rounds."""
    oldest = "DELETE FROM entries WHERE rowid IN (SELECT rowid FROM entries ORDER BY used, rowid LIMIT ?)"
    while (size := _bytes_used(database)) > target:
        (rows,) = database.execute("SELECT count(*) FROM entries").fetchone()
        if not database.execute(oldest, [math.ceil(rows * (1 - target / size))]).rowcount:
            return
