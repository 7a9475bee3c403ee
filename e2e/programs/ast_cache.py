"""Compact ASTs of programs, kept on disk so that each is made once. docs/formats.md says how the cache behaves."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import platformdirs

from cdmpp.e2e.programs.disk_cache import DiskCache
from cdmpp.e2e.programs.program import Program, ast_of
from cdmpp.errors import Error
from cdmpp.predictor.ast.compact import PROGRAM_VERSION, CompactAst

DEFAULT_MB = 500
_FILE_VERSION = 2  # Raise it when the columns of a compact AST change.
_MOST_IN_MEMORY = 10_000


def cache_folder() -> Path:
    home = os.environ.get("CDMPP_HOME")
    return Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("cdmpp")


def compact_asts(programs: Iterable[Program]) -> dict[Program, CompactAst]:
    """The latest stay in memory too, for the next device or the next variant of a model."""
    recent, keys = _in_memory(_disk()), {program: program.key for program in programs}
    found = {program: ast for program, key in keys.items() if (ast := recent.get(key))}
    if missing := [program for program in keys if program not in found]:
        found |= read_cached(missing)
        fresh = {program: ast_of(program) for program in missing if program not in found}
        write_cached(fresh)
        found |= fresh
        if len(recent) > _MOST_IN_MEMORY:
            recent.clear()
        recent |= {keys[program]: found[program] for program in missing[:_MOST_IN_MEMORY]}
    return found


def read_cached(programs: Iterable[Program]) -> dict[Program, CompactAst]:
    keys, found = {program: program.key for program in programs}, {}
    stored = _disk().read(list(keys.values()))
    for program, key in keys.items():
        with contextlib.suppress(KeyError, ValueError):
            found[program] = CompactAst.from_bytes(stored[key])
    return found


def write_cached(asts: Mapping[Program, CompactAst]) -> None:
    if asts:
        _disk().write({program.key: ast.to_bytes() for program, ast in asts.items()})


def _disk() -> DiskCache:
    megabytes = os.environ.get("CDMPP_CACHE_MB", "").strip() or str(DEFAULT_MB)
    if not re.fullmatch("[0-9]{1,12}", megabytes):
        raise Error(f"CDMPP_CACHE_MB must be a whole number of megabytes, not '{megabytes}'.")
    return _opened(cache_folder(), int(megabytes))


@functools.lru_cache(1)
def _opened(folder: Path, megabytes: int) -> DiskCache:
    return DiskCache(folder / f"asts-{PROGRAM_VERSION}.{_FILE_VERSION}.db", megabytes * 10**6)


@functools.lru_cache(1)
def _in_memory(disk: DiskCache) -> dict[str, CompactAst]:
    """It lasts for as long as the settings name the same file."""
    return {}
