"""Turn a store's measurements into training arrays, one set for each head."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from cdmpp.e2e.pricing.gpu_library import reference_queries
from cdmpp.predictor.inputs import Selection, library_inputs, schedule_inputs, taken
from cdmpp.predictor.learning.samples import Samples, make_twins
from cdmpp.predictor.roofline import LAUNCH_CYCLES
from cdmpp.predictor.workload import ConvGradient
from cdmpp.profiler.sources import has_overhead, operand_sets
from cdmpp.profiler.store import Measurement, ScheduleRecord, Trial, open_store
from cdmpp.profiler.training.featurise import Progress, featurise
from cdmpp.profiler.training.identity import Identity, draw, kernel_identity, schedule_identity
from cdmpp.profiler.training.selection import grouped, select_kernels, select_schedules, usable, workload_of
from cdmpp.profiler.training.trial_data import featurised, identity_of, program_of

Numbers = NDArray[np.int64]
Record = TypeVar("Record", Measurement, ScheduleRecord, Trial)

NOT_CHOSEN = "beyond the budget of --rows"
_GRADIENTS = "gradients of convolutions, which are fitted and scored apart from the network (--gradients)"
_MOST_OVERHEAD = 0.2  # of a row's time
_QUICKEST = 0.005  # the quantile of a harness's times that bounds its overhead
_ANCHOR_WEIGHT = 3  # of rows that time NVIDIA's libraries without the launch, which are nearest to an engine


@dataclass(frozen=True)
class Dataset:
    samples: Samples
    rows: NDArray[np.object_]  # the Measurement, ScheduleRecord or Trial behind each sample
    devices: NDArray[np.str_]
    tasks: Numbers  # a workload on one device
    kinds: NDArray[np.str_]
    dtypes: NDArray[np.str_]
    # From 0 to 1, and the same in every store and under every seed. Splits are cuts through these.
    workload_draw: NDArray[np.float64]
    record_draw: NDArray[np.float64]

    @property
    def head(self) -> str:
        return self.samples.inputs.head

    @property
    def chips(self) -> NDArray[np.str_]:
        """Parts with one compiler target count as one chip."""
        return np.array([row.device.target or row.device.name for row in self.rows])

    @property
    def clear_of_overhead(self) -> NDArray[np.bool]:
        """The other rows say little about their kernel unless their harness's overhead is known."""
        return self.samples.overhead_limit_us <= _MOST_OVERHEAD * self.samples.latency_us

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, rows: Selection) -> "Dataset":
        return replace(self, samples=self.samples.take(rows), **taken(self, rows))


def stored_device(store: Path, name: str) -> str | None:
    """A store may hold devices that the catalogue lacks, such as a CPU or one from a spec file."""
    with open_store(store) as opened:
        return next((known for known in opened.devices() if known.lower() == name.strip().lower()), None)


def load_datasets(
    store: Path,
    budget: int,
    seed: int,
    progress: Progress,
    runtime: str | None = None,
    device: str | None = None,
    *,
    with_programs: bool = False,
) -> tuple[list[Dataset], Counter[str]]:
    """Up to `budget` rows for each head that the store has, and a count of the other rows by reason."""

    def wanted(rows: Iterable[Record], theirs: str) -> list[Record]:
        return [row for row in rows if device in (None, row.device.name)] if runtime in (None, theirs) else []

    progress("Choosing measurements", 0, 1)
    with open_store(store) as opened:
        kernels, schedules = wanted(opened.measurements("vendor"), "vendor"), wanted(opened.schedules(), "tvm")
        timed = sorted((x for x in opened.trials() if x.latency_us and x.device.is_cpu), key=lambda trial: trial.id)
    forward = [row for row in kernels if not isinstance(row.shape, ConvGradient)]
    gradients = len(kernels) - len(forward)
    kernels, dropped = usable(forward)
    dropped += Counter({_GRADIENTS: gradients})
    available = len(kernels) + len(schedules)
    kernels, schedules = select_kernels(kernels, budget, seed), select_schedules(schedules, budget, seed)
    dropped += Counter({NOT_CHOSEN: available - len(kernels) - len(schedules)})
    progress("Choosing measurements", 1, 1)
    datasets = [kernel_dataset(kernels, progress, with_programs=with_programs)] if kernels else []
    calls, trials = (wanted((x for x in timed if x.runtime == name), name) for name in ("onnxruntime", "tvm"))
    dropped += Counter({NOT_CHOSEN: len(calls[budget:]) + len(trials[budget:])})
    others = (
        schedule_dataset([row for row in schedules if not row.device.is_cpu], progress, dropped),
        call_dataset(calls[:budget], progress, dropped),
        schedule_dataset([*(row for row in schedules if row.device.is_cpu), *trials[:budget]], progress, dropped),
    )
    return [*datasets, *filter(None, others)], dropped


def kernel_dataset(rows: Sequence[Measurement], progress: Progress, *, with_programs: bool = False) -> Dataset:
    """Only some predictors read the reference programs, which take long to make."""
    workloads = list(map(workload_of, rows))
    cases = [(workload, row.device) for workload, row in zip(workloads, rows, strict=True)]
    queries = reference_queries(cases, (lambda x: featurise(x, progress)[0]) if with_programs else None)
    inputs = library_inputs([x._replace(crowding=operand_sets(row)) for x, row in zip(queries, rows, strict=True)])
    limits = {key: _overhead_limit(members) for key, members in grouped(rows, _harness).items()}
    anchors = np.array([row.device.vendor == "nvidia" and not has_overhead(row) for row in rows])
    samples = Samples(
        inputs,
        latency_us=np.array([row.latency_us for row in rows]),
        weight=_balancing_weights(_numbered((_harness(row), row.dtype) for row in rows))
        * np.where(anchors, _ANCHOR_WEIGHT, 1),
        harness=_numbered(map(_harness, rows)),
        overhead_limit_us=np.array([limits[_harness(row)] for row in rows]),
        twins=inputs,  # The head's form already keeps a better device from looking slower.
        speedup=np.ones(len(rows)),
        harnesses=len(limits),
    )
    identities = [kernel_identity(row.shape, row.dtype) for row in rows]
    return _dataset(samples, rows, workloads, identities, [str(row.id) for row in rows])


def schedule_dataset(
    records: Sequence[ScheduleRecord | Trial], progress: Progress, dropped: Counter[str]
) -> Dataset | None:
    """They are all of GPUs, or all of CPUs. Records that do not replay are counted in `dropped`."""
    found, failures = featurise(map(program_of, records), progress)
    dropped.update(f"no replay: {failures[program]}" for program in map(program_of, records) if program in failures)
    rows = [row for row in records if program_of(row) in found]
    if not rows:
        return None
    asts, devices = [found[program_of(row)] for row in rows], [row.device for row in rows]
    samples = Samples.of(schedule_inputs(asts, devices), np.array([row.latency_us for row in rows]))
    if not devices[0].is_cpu:  # A CPU's figures are nominal, so a twin with others would mean nothing.
        twins, speedup = make_twins(devices, lambda others: schedule_inputs(asts, others))
        weight = _balancing_weights(_numbered((row.workload, row.device.name) for row in rows))
        samples = replace(samples, weight=weight, twins=twins, speedup=speedup)
    identities = [_identity(x) if isinstance(x, Trial) else schedule_identity(x.format, x.workload) for x in rows]
    return _dataset(samples, rows, [row.workload for row in rows], identities, [program_of(row).key for row in rows])


def call_dataset(trials: Sequence[Trial], progress: Progress, dropped: Counter[str]) -> Dataset | None:
    """Of ONNX Runtime's kernels on CPUs."""
    data = featurised(trials, progress, dropped)
    if not data.trials:
        return None
    tasks = [trial.task for trial in data.trials]
    return _dataset(data.samples(), data.trials, tasks, list(map(_identity, data.trials)), tasks)


def _identity(trial: Trial) -> Identity:
    return Identity(*identity_of(trial), draw(f"split {trial.task}"))


def _dataset(
    samples: Samples,
    rows: Sequence[Measurement | ScheduleRecord | Trial],
    workloads: Sequence[Hashable],
    identities: Sequence[Identity],
    records: Sequence[str],
) -> Dataset:
    """Rows with equal `records`, as when a schedule was timed twice, fall on one side of a split by record."""
    devices = [row.device.name for row in rows]
    kinds, dtypes, draws = map(np.array, zip(*identities, strict=True))
    tasks, record_draws = _numbered(zip(workloads, devices, strict=True)), np.array(list(map(draw, records)))
    return Dataset(samples, np.fromiter(rows, object), np.array(devices), tasks, kinds, dtypes, draws, record_draws)


def _numbered(keys: Iterable[Hashable]) -> Numbers:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _balancing_weights(cases: Numbers) -> NDArray[np.float64]:
    """A group with a hundredth of the rows gets a tenth of the weight."""
    return np.asarray(np.bincount(cases)[cases] ** -0.5, np.float64)


def _harness(row: Measurement) -> tuple[str, str, str, bool]:
    return row.source, row.device.name, row.shape.kind, has_overhead(row)


def _overhead_limit(rows: Sequence[Measurement]) -> float:
    """A harness can have added no more than its quickest rows took, less the shortest possible kernel."""
    if not has_overhead(rows[0]):
        return 0.0
    quickest = float(np.quantile([row.latency_us for row in rows], _QUICKEST))
    return max(0.0, quickest - LAUNCH_CYCLES / rows[0].device.boost_mhz)
