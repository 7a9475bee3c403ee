"""Estimate models on devices, in several processes if asked, and gather the ranking."""

import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from cdmpp.e2e.case import check_case, every_case, listed
from cdmpp.e2e.loading.shared_flags import refuse_strays
from cdmpp.e2e.loading.sizes import check_size
from cdmpp.e2e.runtimes import runtime_for
from cdmpp.errors import DeviceError, Error, some_of
from cdmpp.estimating.model import OpenModel, PathLike, Study, Target, device_of
from cdmpp.interrupts import python_interrupts, sparing_new_processes
from cdmpp.ranking.order import SORTS, ranked, score, too_close_margin
from cdmpp.ranking.pipeline import Pipeline, Stage
from cdmpp.ranking.prices import Prices, read_prices
from cdmpp.ranking.screen import Screen, Screened
from cdmpp.ranking.targets import Targets
from cdmpp.result import FORMAT_VERSION, Notice, Ranking, Row
from cdmpp.zoo.calibrated import calibrated_folders
from cdmpp.zoo.catalogue import CURRENT, Device, by_name, catalogue

_MODEL_SUFFIXES = (".onnx", ".onnxtxt", ".relay")
_MODELS_PER_CHUNK = 8
_CHUNKS_PER_WORKER = 4  # at least, so that the workers end together


class Survey(NamedTuple):
    ranking: Ranking
    studies: dict[int, Study]  # of the best rows, by their place in the ranking


def survey(
    models: Any,
    devices: Any,
    *,
    runtime: str | None = None,
    strict: bool = False,
    predictor: PathLike | None = None,
    example_inputs: Any = None,
    max_batch_under_ms: float | None = None,
    max_ttft_ms: float | None = None,
    max_tpot_ms: float | None = None,
    requests_per_s: float | None = None,
    largest_batch: bool = False,
    hold_at: str | None = None,
    pipeline: bool = False,
    items_per_request: Any = None,
    gpus: Any = None,
    prices: Any = None,
    sort: str | None = None,
    jobs: int = 1,
    studies: int = 0,
    progress: Callable[[int, int], object] = lambda done, total: None,
    **sweep: Any,
) -> Survey:
    """`sweep` has the sizes and settings, as `every_case` takes them."""
    wanted = Targets(max_batch_under_ms, max_ttft_ms, max_tpot_ms, requests_per_s, largest_batch, hold_at or "middle")
    cases = every_case(sweep)
    for case in cases:
        check_case(case)
    if requests_per_s and cases[0].train:
        raise Error("--requests-per-s sizes a fleet that serves a model, and so cannot apply with --train.")
    sort = _sort_of(sort, wanted, is_priced=prices is not None)
    check_size("--jobs", jobs, 1)
    counts = _gpu_counts(gpus)
    batches = sorted({case.batch or 0 for case in cases if wanted.choose_batch} - {0})
    cases = listed(replace(case, batch=None) for case in cases) if wanted.choose_batch else cases
    price_list = Prices() if prices is None else read_prices(prices)
    specs, named = _devices(devices, price_list), _models(models, example_inputs, repeats=pipeline)
    if pipeline or items_per_request is not None:
        named = _pipeline(named, items_per_request, is_asked_for=pipeline)
    each = studies and max(1, studies // len(named))
    runtime = runtime_for({"runtime": runtime, **sweep})
    screen = Screen(specs, cases, runtime, predictor, strict, wanted, batches, each, counts)
    targets = screen.targets()
    if all(isinstance(target, Error) for target in targets):
        for error in targets:  # Only what is about one device may stay in its row.
            if isinstance(error, Error) and not isinstance(error, DeviceError):
                raise error

    rows, kept, strays, errors = list[Row](), dict[int, Study](), [], []
    for done, part in enumerate(_screened(screen, named, targets, int(jobs)), 1):
        kept |= {len(rows) + i: study for i, study in part.studies.items()}
        rows += part.rows
        kept = {
            i: kept[i]
            for i in sorted(kept, key=lambda i: (bool(rows[i].reason), score(rows[i], "throughput")))[:studies]
        }
        strays += [] if part.strays is None or (part.error and not part.strays) else [part.strays]
        errors += [part.error] if part.error else []
        progress(done, len(named))
    refuse_strays(strays)
    if len(errors) == len(named):
        raise errors[0]

    per_hour = {device.name: price_list.per_hour.get(device) for device in specs}
    costed = [_costed(row, per_hour[row.device], requests_per_s) for row in rows]
    ordered = ranked(costed, sort, per_gpu=wanted.for_tokens and not requests_per_s)
    placed, notes = tuple(ordered.values()), list(price_list.warnings)
    if prices is not None and (unpriced := [name for name, price in per_hour.items() if price is None]):
        notes.append(f"There is no price for {some_of(unpriced, 4)}.")
    warnings = (*(Notice("prices", note) for note in notes), *_open_contests(placed, wanted))
    intervals = [row.interval_ms for row in placed if row.interval_ms]
    margin = round(too_close_margin(*intervals), 3) if intervals else 0.0
    shared = {"too_close_margin": margin, "currency": price_list.currency, "warnings": warnings, "rows": placed}
    ranking = Ranking(FORMAT_VERSION, sort, **vars(wanted), **shared)  # type: ignore[arg-type]
    return Survey(ranking, {place: kept[i] for place, i in enumerate(ordered) if i in kept})


def _sort_of(given: str | None, wanted: Targets, *, is_priced: bool) -> str:
    if is_priced and (wanted.for_tokens or wanted.requests_per_s):
        given = given or "cost"
    sort = given or ("throughput" if wanted.choose_batch else "latency")
    if sort not in SORTS:
        raise Error(f"Unknown sort '{sort}'. Choose from {', '.join(SORTS)}.")
    if sort == "cost" and not is_priced:
        raise Error("--sort cost needs --prices.")
    return sort


def _pipeline(named: Mapping[str, Any], given_items: Any, *, is_asked_for: bool) -> dict[str, Any]:
    """The models as one. A single model is a pipeline too, if a request takes several items of its batch."""
    if len(named) > 1 and not is_asked_for:
        raise Error("With several models, --items-per-request needs --pipeline.")
    items = [1] * len(named) if given_items is None else given_items
    items = list(items) if isinstance(items, list | tuple) else [items]
    if len(items) != len(named):
        raise Error(f"--items-per-request needs a number for each model: {some_of(list(named), 4)}.")
    for count in items:
        check_size("--items-per-request", count, 1)
    opened = (x if isinstance(x, OpenModel) else OpenModel(x, label=label) for label, x in named.items())
    whole = Pipeline(list(map(Stage, opened, map(int, items))))
    return {whole.label: whole}


def _gpu_counts(given: Any) -> list[int]:
    if given is None:
        return []
    if not (counts := listed(given)):
        raise Error("The list for gpus is empty.")
    for count in counts:
        check_size("--gpus", count, 1)
    return sorted(map(int, counts))


def _open_contests(rows: Sequence[Row], wanted: Targets) -> Iterator[Notice]:
    """A device that meets the target and whose largest batch is unknown may be better than those with places."""
    if wanted.for_tokens or wanted.requests_per_s or not wanted.choose_batch:
        return
    placed = {(row.model, row.case) for row in rows if row.rank}
    rivals: dict[str, dict[str, None]] = {}
    for row in rows:
        held_ms = row.interval_ms[1] if row.interval_ms and wanted.hold_at == "top" else row.latency_ms
        meets = row.fits and held_ms and held_ms <= (wanted.max_batch_under_ms or math.inf)
        if meets and row.reason and (row.model, row.case) in placed:
            rivals.setdefault(row.model, {})[row.device] = None
    for model, devices in rivals.items():
        yield Notice(
            "largest-batch-unknown",
            f"{model}: the first place may not be the best, as the largest batch on {some_of(list(devices), 4)} is"
            " unknown. Give --batch a list that every device can take.",
        )


def _devices(given: Any, prices: Prices) -> list[Device]:
    found: list[Device] = []
    for name in [*(by_name()[name] for name in CURRENT), *prices.per_hour] if given is None else listed(given):
        every = isinstance(name, str) and name.strip().lower() == "all"
        found += [*catalogue(), *map(device_of, calibrated_folders())] if every else [device_of(name)]
    if not (found := list({(device, device.folder): device for device in found}.values())):
        raise DeviceError("The list of devices is empty.")
    for name, count in Counter(device.name for device in found).items():
        if count > 1:
            raise DeviceError(f"Two different devices are called {name}. Give each spec file a `name` of its own.")
    return found


def _models(given: Any, example_inputs: Any, *, repeats: bool) -> dict[str, Any]:
    """By their labels. A file is only named here. An object is opened, since it might not travel to a worker.

    A file that is named again counts only with `repeats`.
    """
    several = isinstance(given, list | tuple | set | Iterator) or hasattr(given, "__array__")
    pairs = given.items() if isinstance(given, Mapping) else [(None, x) for x in (given if several else [given])]
    named: dict[str, Any] = {}
    for number, (label, model) in enumerate(pairs, 1):
        if isinstance(model, str | os.PathLike):
            files = {str(label): model} if label is not None else {path: path for path in _files(os.fspath(model))}
            named |= {f"{name} #{number}" if repeats and name in named else name: x for name, x in files.items()}
            continue
        opened = OpenModel(model, example_inputs, None if label is None else str(label))
        if opened.label in named:
            opened.label += f" #{number}"
        named[opened.label] = opened
    if not named:
        raise Error("There is no model to rank.")
    if example_inputs is not None and not any(isinstance(model, OpenModel) for model in named.values()):
        raise Error("example_inputs applies only to a torch.nn.Module. Use batch, dims or shapes.")
    return named


def _files(name: str) -> list[str]:
    """A folder stands for the models in it. If it has none, it may be a language model's."""
    if not os.path.isdir(name):  # noqa: PTH112
        return [name]
    return sorted(str(path) for path in Path(name).rglob("*") if path.suffix.lower() in _MODEL_SUFFIXES) or [name]


def _screened(
    screen: Screen, models: Mapping[str, Any], targets: Sequence[Target | Error], jobs: int
) -> Iterator[Screened]:
    if (workers := min(jobs, len(models))) == 1:
        yield from (screen.rows_of(label, model, targets) for label, model in models.items())
        return
    from loky import ProcessPoolExecutor  # Unlike the standard one, it does not run the caller's script again.

    pairs, size = list(models.items()), max(1, min(_MODELS_PER_CHUNK, len(models) // (_CHUNKS_PER_WORKER * workers)))
    chunks = [pairs[start : start + size] for start in range(0, len(pairs), size)]
    pool = ProcessPoolExecutor(workers, initializer=_keep_torch_out)
    try:
        with python_interrupts():
            with sparing_new_processes():
                parts = pool.map(_screen_chunk, [screen] * len(chunks), chunks)
            for part in parts:
                yield from part
    finally:
        pool.shutdown(kill_workers=True)


def _keep_torch_out() -> None:
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def _screen_chunk(screen: Screen, models: Sequence[tuple[str, Any]]) -> list[Screened]:
    targets = screen.targets()
    return [screen.rows_of(label, model, targets) for label, model in models]


def _costed(row: Row, price: float | None, requests_per_s: float | None) -> Row:
    if price is None or row.reason or not row.throughput_per_s:
        return replace(row, price_per_hour=price)
    hourly = float(f"{price * (row.gpus or 1) * (row.replicas or 1):.12g}")
    load = (requests_per_s or row.throughput_per_s) / row.throughput_per_s  # A fleet is paid for while it is idle too.

    def per_million(per_s: float) -> float:
        return float(f"{hourly / 3600 / (per_s * load) * 1e6:.7g}")

    return replace(
        row,
        price_per_hour=price,
        cost_per_hour=hourly,
        cost_per_million=per_million(row.throughput_per_s),
        cost_per_million_tokens=per_million(row.tokens_per_s) if row.tokens_per_s else None,
    )
