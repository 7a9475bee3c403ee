"""A MetaSchedule database as a source of schedules: the fastest record for each kernel of a model."""

import contextlib
import functools
import hashlib
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from cdmpp.e2e.schedules.metaschedule import tuning_records
from cdmpp.e2e.schedules.metaschedule.tuning_records import RECORD_FILE, WORKLOAD_FILE, TuningRecord, read_record
from cdmpp.errors import DataError, some_of
from cdmpp.files.text import decode_lines
from cdmpp.predictor.workload import Conv, MatMul, Pool, Rows, Shape, Workload, canonical

_CPU_KINDS = ("llvm", "c", "hexagon")


class Database:
    """Opening one needs no TVM. The first call of `best` imports it."""

    def __init__(self, folder: Path, *, for_cpu: bool = False) -> None:
        try:
            self.folder = _locate(folder)
            self.fingerprint = _fingerprint(self.folder)
            self._fastest, self.targets = _read(self.folder, for_cpu)
        except OSError as error:
            raise DataError(f"Cannot read {error.filename or folder}: {error.strerror}.") from error

    def best(self, workload: Workload) -> TuningRecord | None:
        """Of the functions with this geometry and dtype, take those with the closest epilogue, and then the fastest."""
        wanted = canonical(workload)
        dtype = "fp32" if wanted.dtype == "tf32" else wanted.dtype  # TIR has no type for tf32.
        shapes = [_geometry(wanted.shape)]
        if isinstance(wanted.shape, MatMul):  # A function does not say which of its operands is the weight.
            shapes.append(_geometry(replace(wanted.shape, m=wanted.shape.n, n=wanted.shape.m)))

        def distance(entry: tuple[Workload, TuningRecord]) -> tuple[int, int, float]:
            found, record = entry
            traffic = abs(_further_traffic(found) - _further_traffic(wanted))
            return traffic, abs(found.epilogue_ops - wanted.epilogue_ops), fmean(record.costs)

        entries = next(filter(None, (self._by_geometry.get((shape, dtype)) for shape in shapes)), None)
        return min(entries, key=distance)[1] if entries else None

    def exact(self, definition: str) -> TuningRecord | None:
        """The fastest record of this very function, as `cdmpp tune` writes them. Only such a one can run in a model."""
        return self._by_structure.get(_structure(definition))

    @functools.cached_property
    def _by_structure(self) -> dict[int, TuningRecord]:
        records = {}
        for record in sorted(self._fastest, key=lambda record: -fmean(record.costs)):
            with contextlib.suppress(DataError):
                records[_structure(record.definition)] = record
        return records

    @functools.cached_property
    def _by_geometry(self) -> dict[tuple[Shape, str], list[tuple[Workload, TuningRecord]]]:
        from cdmpp.e2e.schedules.metaschedule.recognise import workload_of
        from cdmpp.e2e.schedules.metaschedule.traces import load_workload

        entries, errors = defaultdict(list), []
        for record in self._fastest:
            try:
                if workload := workload_of(load_workload(record.definition)):
                    entries[_geometry(workload.shape), workload.dtype].append((workload, record))
            except DataError as error:
                errors.append(error)
        if len(errors) == len(self._fastest):
            raise DataError(f"No workload of the database in {self.folder} can be used. {errors[0]}")
        return entries


def _structure(definition: str) -> int:
    import tvm_ffi

    from cdmpp.e2e.schedules.metaschedule.traces import load_workload

    return int(tvm_ffi.structural_hash(load_workload(definition)))


def _geometry(shape: Shape) -> Shape:
    """A shape without what depends on where a pipeline ends its kernels, or on how it spells them."""
    if isinstance(shape, Pool) and shape.out == (1, 1):
        return Rows(shape.batch * shape.channels, shape.nest.k, passes=1, reduced=True)
    if isinstance(shape, Conv | Pool):
        return replace(shape, size=shape.out)  # The input may have been padded already.
    return replace(shape, inputs=1) if isinstance(shape, Rows) else shape


def _further_traffic(workload: Workload) -> int:
    """Elements of residuals, and of other inputs that the geometry leaves out."""
    shape = workload.shape
    return workload.extra_traffic + (shape.traffic - _geometry(shape).traffic if isinstance(shape, Rows) else 0)


def _locate(folder: Path) -> Path:
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise DataError(f"{folder} {problem}. Give the folder that holds {WORKLOAD_FILE} and {RECORD_FILE}.")
    found = [folder] if (folder / RECORD_FILE).is_file() else sorted(path.parent for path in folder.rglob(RECORD_FILE))
    if not found:
        raise DataError(f"{folder} holds no MetaSchedule database: there is no {RECORD_FILE} in it or below it.")
    if len(found) > 1:
        names = some_of([str(path.relative_to(folder)) for path in found], 3)
        raise DataError(f"{folder} holds {len(found)} MetaSchedule databases: {names}. Give the folder of one.")
    if not (found[0] / WORKLOAD_FILE).is_file():
        raise DataError(f"The database in {found[0]} lacks its {WORKLOAD_FILE}.")
    return found[0]


def _fingerprint(folder: Path) -> str:
    digest = hashlib.sha256()
    for name in (WORKLOAD_FILE, RECORD_FILE):
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _read(folder: Path, for_cpu: bool) -> tuple[list[TuningRecord], tuple[str, ...]]:
    """Of the records for this kind of device: the fastest of each workload, and the architectures of all."""
    fastest: dict[str, TuningRecord] = {}
    architectures: set[str] = set()
    skipped: Counter[str] = Counter()
    for_other = False
    with (folder / WORKLOAD_FILE).open("rb") as workloads, (folder / RECORD_FILE).open("rb") as records:
        definitions = tuning_records.read_definitions(decode_lines(workloads))
        for _, line in tuning_records.numbered_lines(decode_lines(records)):
            record = read_record(definitions, tuning_records.without_trace(line))
            if isinstance(record, str):
                skipped[record] += 1
            elif (record.target.get("kind") in _CPU_KINDS) != for_cpu and record.target.get("kind"):
                for_other = True
            else:
                architectures.add(str(record.target.get("arch") or record.target.get("mcpu") or ""))
                if record.definition not in fastest or fmean(record.costs) < fmean(fastest[record.definition].costs):
                    whole = read_record(definitions, line)
                    if isinstance(whole, str):
                        skipped[whole] += 1
                    else:
                        fastest[record.definition] = whole
    if fastest:
        return list(fastest.values()), tuple(sorted(architectures - {""}))
    if for_other:
        theirs, ours = ("GPU", "CPU") if for_cpu else ("CPU", "GPU")
        raise DataError(f"The database in {folder} was tuned for a {theirs}, so its schedules cannot run on a {ours}.")
    reasons = "; ".join(f"{reason}: {count}" for reason, count in skipped.most_common(3))
    raise DataError(f"The database in {folder} holds no measured record" + (f" ({reasons})." if reasons else "."))
