"""The kinds of file that commands write, and how each is told by its content from a file that must be kept.

Whatever a released version wrote has to go on matching, or its command could not be run again.
"""

import codecs
import hashlib
import lzma
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cdmpp.zoo.calibrated import DEVICE_FILE

Recogniser = Callable[[Path], bool]

_HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class FileKind:
    name: str  # as it reads after "is not"
    is_own: Recogniser = lambda path: False
    members: Mapping[str, Recogniser] = field(default_factory=dict)  # of a folder: the files that are written in it


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8)


def _starts(*patterns: bytes) -> Recogniser:
    return lambda path: any(re.match(pattern, _head(path), re.DOTALL) for pattern in patterns)


def _is_export(path: Path) -> bool:
    if path.name == "measurements.csv.xz" and (path.parent.parent / DEVICE_FILE).exists():
        return False  # It has the form of one, but is part of a calibrated device.
    try:
        head = lzma.LZMADecompressor(lzma.FORMAT_XZ).decompress(_head(path), _HEAD_BYTES)
    except lzma.LZMAError:
        head = _head(path)
    return bool(re.match(rb"record,device,runtime,[\w,]+,format_version\r?\n", head))


def _is_trained_network(path: Path) -> bool:
    """A card has its digest. After a run that stopped between the two, that card is still among the checkpoints."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest().encode()
    cards = [*path.parent.glob("card.json"), *path.parent.glob("unfinished-*/card.json")]
    return any(digest in _head(card) for card in cards)


REPORT = FileKind("a report of cdmpp's", _starts(rb"(?i)<!doctype html>.*Every time here is an estimate by cdmpp"))
TRACE = FileKind("a trace of cdmpp's", _starts(rb'\{\s*"traceEvents":\s*\[[^}]*"process_name".*? \(estimated\)"'))
# A check writes one heading. A page with more is someone's own, with a check pasted in.
MARKDOWN = FileKind("the Markdown of a check", _starts(rb"### Latency check(?!.*\n#)"))
JUNIT = FileKind("the JUnit XML of a check", _starts(rb'<\?xml[^>]*>\s*<testsuites name="cdmpp check"'))
BENCHMARK = FileKind(
    "the benchmark JSON of a check", _starts(rb'\[\s*\{\s*"name":.*?"extra":\s*"Estimated, not measured')
)
# Its reader comes before any write, and names the line at fault.
BASELINE = FileKind("a baseline", lambda path: True)
EXPORT = FileKind("an exported store", _is_export)
# By Matplotlib's mark and the size of the figure: 7 inches square, which is 1,050 pixels or 504 points.
PLOT = FileKind(
    "a plot of cdmpp's",
    _starts(
        rb"\x89PNG.{8}IHDR(\x00\x00\x04\x1a){2}.*Matplotlib",
        rb'<\?xml.*?<svg [^>]*width="504pt" height="504pt".*Matplotlib',
        rb"%PDF-[\d.]+\n%\xac\xdc \xab\xba.*/MediaBox \[ 0 0 504 504 \]",
    ),
)
# SQLite's header has the application's id at byte 68. At byte 40 it counts changes of the schema: none in a blank file.
STORE = FileKind("a cdmpp store", _starts(rb"SQLite format 3\x00(.{52}cdmp|.{24}\x00{4})"))
PREDICTOR = FileKind(
    "part of a trained predictor",
    members={
        "card.json": _starts(rb'\{.*"network_sha256".*"command":\s*"cdmpp train'),
        "CARD.md": _starts(rb"# Predictor card"),
        "network.onnx": _is_trained_network,
    },
)
DEVICE = FileKind("a calibrated device", members={DEVICE_FILE: _starts(rb'\s*\{(?=.*"spec":\s*\{)(?=.*"runtimes")')})
# Each line is a list, and a run that was killed may have left the first one unfinished.
DATABASE = FileKind(
    "part of a MetaSchedule database",
    members={
        "database_workload.json": _starts(rb"\s*(\[\s*)?\Z", rb'\s*\[\s*"'),
        "database_tuning_record.json": _starts(rb"\s*(\[\s*)?\Z", rb"\s*\[\s*\d"),
    },
)
