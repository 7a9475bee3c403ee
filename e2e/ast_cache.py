"""Compact ASTs of programs, kept on disk so that one seen before needs no TVM."""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import platformdirs

from cdmpp.e2e.programs import Program, ast_of
from cdmpp.predictor.compact_ast import PROGRAM_VERSION, CompactAst


def cache_folder() -> Path:
    home = os.environ.get("CDMPP_HOME")
    return Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("cdmpp")


def compact_asts(programs: Iterable[Program]) -> dict[Program, CompactAst]:
    wanted = list(dict.fromkeys(programs))
    found = read_cached(wanted)
    fresh = {program: ast_of(program) for program in wanted if program not in found}
    write_cached(fresh)
    return found | fresh


def read_cached(programs: Iterable[Program]) -> dict[Program, CompactAst]:
    found = {}
    with contextlib.suppress(sqlite3.Error, OSError), _database() as database:
        for program in programs:
            row = database.execute("SELECT ast FROM asts WHERE key = ?", (program.key,)).fetchone()
            with contextlib.suppress(ValueError, TypeError):
                found[program] = CompactAst.from_bytes(row[0])
    return found


def write_cached(asts: Mapping[Program, CompactAst]) -> None:
    """A cache that cannot be written only costs time."""
    if asts:
        with contextlib.suppress(sqlite3.Error, OSError), _database() as database:
            rows = ((program.key, ast.to_bytes()) for program, ast in asts.items())
            database.executemany("INSERT OR REPLACE INTO asts VALUES (?, ?)", rows)


@contextlib.contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    path = cache_folder() / f"asts-{PROGRAM_VERSION}.db"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS asts (key TEXT PRIMARY KEY, ast BLOB NOT NULL)")
            yield database
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            path.unlink(missing_ok=True)
        raise
