"""`cdmpp calibrate`."""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cdmpp.commands import kinds, running
from cdmpp.commands.common import format_option, progress_bars, size_options, warn, without_torch
from cdmpp.commands.outputs import Output
from cdmpp.commands.training_flags import require_extra
from cdmpp.e2e.runtimes import runtime_names
from cdmpp.errors import Error
from cdmpp.output.quantities import format_duration, format_number
from cdmpp.output.render import Column, Report, Section, show
from cdmpp.predictor.settings import DEFAULT_METHOD, METHODS
from cdmpp.profiler.measuring.backends import backend_names
from cdmpp.result import FORMAT_VERSION
from cdmpp.zoo.calibrated import Calibration, devices_folder
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import DTYPES
from cdmpp.zoo.lookup import find_device

if TYPE_CHECKING:
    from cdmpp.profiler.calibrating.from_timings import Row

_WITH_TIMINGS = ("name", "timings", "base", "runtime", "out", "format_name")
_WORSE = 0.02  # of MAPE: a calibration that adds more is worth a warning
_FAR_OFF = 5  # times the base device's estimate, or that share of it
_STOPS = {"time": "the time was spent", "steady": "more measuring no longer moved the predictions"}


@click.command(short_help="Adapt the predictor to your own device.")
@click.argument("name")
@click.argument("more", nargs=-1, metavar="")
@click.option(
    "--runtime",
    type=click.Choice(runtime_names(), case_sensitive=False),
    help="What runs the models.  [default: onnxruntime; with --from, the table's or the base's]",
)
@click.option("--minutes", type=click.FloatRange(0.1, 1440), default=10, metavar="M", help="The budget.  [default: 10]")
@click.option("--threads", type=click.IntRange(1), metavar="N", help="Cores to run on.  [default: all]")
@running.provider_option
@click.option("--dtype", type=click.Choice(DTYPES, case_sensitive=False), help="Measure in it.  [default: fp32]")
@click.option("--for", "models", multiple=True, metavar="MODEL...", help="Measure these models' tasks first.")
@size_options
@click.option(
    "--method",
    type=click.Choice(METHODS, case_sensitive=False),
    default=DEFAULT_METHOD,
    show_default=True,
    help="How to adapt.",
)
@running.gpu_option
@running.farm_options
@click.option(
    "--from",
    "timings",
    type=click.Path(path_type=Path),
    multiple=True,
    metavar="FILE...",
    help="Measure nothing: use the times of these tables or trtexec logs.",
)
@click.option("--base", metavar="D", help="With --from: the device to start from.")
@click.option("--out", type=Output(kinds.DEVICE), metavar="DIR", help="Save it here, not among the named devices.")
@format_option
def calibrate(name: str, out: Path | None, format_name: str, **flags: Any) -> None:
    """Measure this machine for some minutes, adapt the predictor to it, and save it as the device NAME.

    Where cdmpp cannot be installed, give --base and --from, with a few whole-model times that you took there.
    """
    started = time.monotonic()
    from cdmpp.profiler.calibrating.saving import place_of

    _check_flags(name, flags)
    name, folder = place_of(name, out)
    rows: list[Row] = []
    if flags["timings"]:
        device, runtime, calibration, rows = _from_timings(name, folder, flags)
    else:
        runtime = flags["runtime"] or "onnxruntime"
        device, calibration = _on_device(name, folder, runtime, started, flags)
    show(_report(device, folder, runtime, calibration, rows, time.monotonic() - started), format_name)


def _check_flags(name: str, flags: dict[str, Any]) -> None:
    context = click.get_current_context()
    if flags["more"] and not (flags["models"] or flags["timings"]):
        raise Error(f"Got an unexpected extra argument ({flags['more'][0]}). Models go after --for.")
    if bool(flags["timings"]) != (flags["base"] is not None):
        raise Error("--base and --from go together: the device to start from, and the times that you took.")
    if flags["timings"] and Path(name).is_file():
        raise Error(f"{name} is a file, and would be the device's name. Give a NAME ahead of --from.")
    if math.isnan(flags["minutes"]):
        raise Error("--minutes must be a number from 0.1 to 1440.")
    if not flags["timings"] and flags["runtime"] not in (None, *backend_names()):
        raise Error("cdmpp cannot run a vendor's engine. Time some models with it, and give --base and --from.")
    if flags["dtype"] in ("int8", "fp8"):
        raise Error(
            f"--dtype {flags['dtype']} cannot apply: quantised kernels are not measured. --from takes their times."
        )
    for parameter in context.command.params:
        given = running.is_given(str(parameter.name))
        if given and flags["timings"] and parameter.name not in (*_WITH_TIMINGS, "more"):
            raise Error(f"{parameter.opts[0]} applies to measuring, and --from measures nothing.")
        if given and not flags["models"] and parameter.name in ("batch", "dims", "shapes"):
            raise Error(f"{parameter.opts[0]} applies to the models of --for.")


def _on_device(
    name: str, folder: Path, runtime: str, started: float, flags: dict[str, Any]
) -> tuple[Device, Calibration]:
    running.require_posix()
    require_extra("train", "Calibrating")
    from cdmpp.e2e.loading.sizes import Sizes
    from cdmpp.profiler.calibrating.on_device import Calibrator
    from cdmpp.profiler.measuring.models import read_models

    farm, spec = running.farm_of(flags), find_device(flags["device"]) if flags["device"] else None
    setup = running.setup_on_all_cores(runtime, running.as_calibrated(flags, spec, runtime), farm)
    sizes = Sizes(flags["batch"], flags["dims"], flags["shapes"])
    models = read_models([*flags["models"], *flags["more"]], sizes, flags["dtype"], setup)
    with progress_bars() as progress:
        calibrator = Calibrator(
            name, folder, setup, flags["dtype"], flags["method"], models, progress, warn, spec, farm
        )
        return running.run(calibrator.run(started, 60 * flags["minutes"]))


def _from_timings(name: str, folder: Path, flags: dict[str, Any]) -> tuple[Device, str, Calibration, list["Row"]]:
    from dataclasses import replace

    from cdmpp.e2e.estimator import choose_estimator
    from cdmpp.predictor.metrics import error_summary
    from cdmpp.profiler.calibrating import saving
    from cdmpp.profiler.calibrating.from_timings import calibrate_from
    from cdmpp.profiler.calibrating.timings import read_entries, runtime_of

    base = find_device(flags["base"])
    device = replace(base, name=name, aliases=())
    with without_torch():
        entries = read_entries([*flags["timings"], *map(Path, flags["more"])], warn)
        estimator = choose_estimator(base, runtime_of(entries, flags["runtime"]))
        calibration, rows = calibrate_from(entries, base, estimator, warn)
    own = estimator.calibration and estimator.calibration.predictor
    files = saving.files_in(base.folder / own) if base.folder and own else {}
    saved = saving.save(folder, device, estimator.runtime.name, calibration, files)
    for (path, timing, _), before_us, _ in rows:
        if not 1 / _FAR_OFF < (ratio := timing.latency_us / before_us) < _FAR_OFF:
            times = f"{format_number(ratio)} times the estimate for {base.name}"
            warn(f"Line {timing.line} is {times}. Check its unit and its batch in {path}.")
    before = error_summary([row.before_us for row in rows], [row.entry.timing.latency_us for row in rows])["mape"]
    if len(rows) > 1 and calibration.error["mape"] > before + _WORSE:
        warn(f"These times predict each other worse than {base.name} does. Add more of them, or keep to {base.name}.")
    return device, estimator.runtime.name, saved, rows


def _report(
    device: Device, folder: Path, runtime: str, calibration: Calibration, rows: list["Row"], seconds: float
) -> Report:
    from cdmpp.predictor.metrics import error_summary

    about, times = calibration.about, [row.entry.timing.latency_us for row in rows]
    timings = [
        {"model": timing.written, "line": timing.line, "measured_ms": round(timing.latency_us / 1e3, 6)}
        | {"before_ms": round(before / 1e3, 6), "left_out_ms": round(left_out / 1e3, 6)}
        | {"file": str(path), "dtype": timing.dtype, "settings": dict(timing.settings)}
        for (path, timing, _), before, left_out in rows
    ]
    before = error_summary([row.before_us for row in rows], times) if rows else about["error_before"]
    data = {
        "format_version": FORMAT_VERSION,
        "device": device.name,
        "folder": str(folder),
        "runtime": runtime,
        **{key: (calibration.setup or {}).get(key) for key in ("provider", "threads")},
        "host": calibration.host,
        **{key: about.get(key) for key in ("base", "method", "dtype", "failed", "stopped", "network_error")},
        "measured": about.get("measured", len(rows)),
        "seconds": round(seconds, 3),
        "error": calibration.error,
        "error_before": before,
        "interval": calibration.interval,
        "constants": calibration.correction,
        "timings": timings,
    }
    scored = "each time left out in turn" if rows else f"{calibration.error['records']:,.0f} held-back measurements"
    facts = [("Error", f"{calibration.error['mape']:.1%} MAPE on {scored} ({before['mape']:.1%} before)")]
    if networks := about.get("network_error"):
        facts.append(
            ("Networks", f"{networks['mape']:.1%} MAPE on {networks['records']} random ones, each left out in turn")
        )
    facts += _measuring_facts(calibration) if calibration.setup else [("Base", f"{about['base']} under {runtime}")]
    columns = [Column("Model", wraps=True), *(Column(title, True) for title in ("Measured ms", "Before", "Left out"))]
    table = [
        [timing.written, format_number(timing.latency_us / 1e3), *(f"{x / timing.latency_us - 1:+.0%}" for x in others)]
        for (_, timing, _), *others in rows
    ]
    handle = device.name if folder == devices_folder() / device.name else folder
    flat = {key: value for key, value in data.items() if not isinstance(value, dict | list | tuple) and key != "host"}
    return Report(
        data=data,
        records=[{key: flat.get(key) for key in flat if key != "network_error"} | {"mape": calibration.error["mape"]}],
        title=f"Calibrated {device.name} in {format_duration(seconds)}",
        facts=[*facts, ("Folder", str(folder))],
        sections=[Section("", columns, table)],
        notes=[f"Use it with: cdmpp estimate MODEL --device {handle} --runtime {runtime}"],
    )


def _measuring_facts(calibration: Calibration) -> list[tuple[str, str]]:
    from cdmpp.e2e.pricing.in_model import GAP, HOST
    from cdmpp.profiler.measuring.host import Host, Setup

    about, gap, host = calibration.about, calibration.correction.get(GAP), calibration.correction.get(HOST)
    return [
        (
            "Measured",
            f"{about['measured']:,} kernels ({about['failed']:,} more failed), until {_STOPS[about['stopped']]}",
        ),
        *([("Overhead", f"{format_number(gap)} us for each kernel")] if gap else []),
        *([("Host's time", f"{math.exp(host):.2f} times the usual for each operator")] if host else []),
        ("Method", about["method"]),
        *running.setup_facts(Setup(**calibration.setup or {}), Host(**calibration.host or {})),
    ]
