"""Compact ASTs of reference programs, kept on disk so that a shape seen before needs no TVM."""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import platformdirs

from cdmpp.predictor.compact_ast import PROGRAM_VERSION, CompactAst
from cdmpp.predictor.workload import Shape, Tiling, shape_key

Program = tuple[Shape, Tiling]


def cache_folder() -> Path:
    home = os.environ.get("CDMPP_HOME")
    return Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("cdmpp")


def compact_asts(programs: Iterable[Program]) -> dict[Program, CompactAst]:
    wanted = list(dict.fromkeys(programs))
    found = read_cached(wanted)
    fresh = {program: featurise(program) for program in wanted if program not in found}
    write_cached(fresh)
    return found | fresh


def featurise(program: Program) -> CompactAst:
    from cdmpp.e2e.reference import reference_program
    from cdmpp.predictor.extract import compact_ast

    return compact_ast(reference_program(*program))


def read_cached(programs: Iterable[Program]) -> dict[Program, CompactAst]:
    found = {}
    with contextlib.suppress(sqlite3.Error, OSError), _database() as database:
        for program in programs:
            row = database.execute("SELECT ast FROM asts WHERE key = ?", (_key(program),)).fetchone()
            with contextlib.suppress(ValueError, TypeError):
                found[program] = CompactAst.from_bytes(row[0])
    return found


def write_cached(asts: Mapping[Program, CompactAst]) -> None:
    """A cache that cannot be written only costs time."""
    if asts:
        with contextlib.suppress(sqlite3.Error, OSError), _database() as database:
            rows = ((_key(program), ast.to_bytes()) for program, ast in asts.items())
            database.executemany("INSERT OR REPLACE INTO asts VALUES (?, ?)", rows)


def _key(program: Program) -> str:
    shape, tiling = program
    return f"{shape_key(shape)} {tiling.m}x{tiling.n}"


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
