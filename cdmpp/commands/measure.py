"""`cdmpp measure`."""

import contextlib
import statistics
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import cdmpp
from cdmpp.commands import running
from cdmpp.commands.common import format_option, options_of, warn, without_torch
from cdmpp.e2e.case import Case, case_of, check_case, flag_of
from cdmpp.e2e.formats.names import is_module
from cdmpp.e2e.ir.graph import format_shape
from cdmpp.e2e.runtimes import find_runtime, runtime_for
from cdmpp.errors import Error, ModelError, some_of
from cdmpp.output.quantities import time_unit
from cdmpp.output.render import Report, show
from cdmpp.profiler.measuring.backends import find_backend
from cdmpp.result import FORMAT_VERSION, Estimate
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.cpus import THIS_CPU, this_cpu
from cdmpp.zoo.dtypes import DTYPES
from cdmpp.zoo.lookup import find_device

if TYPE_CHECKING:
    from cdmpp.profiler.measuring.backends.backend import Backend
    from cdmpp.profiler.measuring.models import RunnableModel
    from cdmpp.profiler.measuring.whole_model import MeasuredModel

_PYTORCH_SETTINGS = ("autocast", "layout", "attention", "train", "optimizer")
_WEIGHTS = {"stored": "the model's own", "random": "random", "mixed": "the model's own, and random where it has none"}


@click.command(short_help="Really run a model here, beside its estimate.")
@click.argument("model")
@running.run_options("onnxruntime", "all, or 1 with --store")
@options_of(*_PYTORCH_SETTINGS)
@click.option("--device", metavar="D", help="Show the estimate for it.  [default: this machine, if it is known]")
@click.option(
    "--store",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Take tvm's schedules from `cdmpp profile`'s store.",
)
@click.option("--database", metavar="DIR", help="Take tvm's schedules from `cdmpp tune`'s database.")
@click.option(
    "--seconds", type=click.FloatRange(0.01, 3600), default=1, metavar="S", help="The least time to run.  [default: 1]"
)
@click.option("--strict", is_flag=True, help="Fail if a task has no tuned schedule, or the estimate has a fallback.")
@format_option
def measure(model: str, store: Path | None, seconds: float, format_name: str, **flags: Any) -> None:
    """Run MODEL on this machine and print the median time, beside the estimate where the device is known.

    The inputs are random, and so are the weights that the model lacks. A PyTorch module, FILE.py:NAME or hf:ORG/NAME,
    runs as it is, by default under torch-eager. That of a file keeps its example inputs.
    """
    running.require_posix()
    from cdmpp.e2e.loading.sizes import Sizes
    from cdmpp.profiler.calibrating.matching import calibrated_for, is_this_machine
    from cdmpp.profiler.measuring.host import device_of
    from cdmpp.profiler.measuring.model_schedules import model_schedules
    from cdmpp.profiler.measuring.models import read_models
    from cdmpp.profiler.measuring.session import host_of
    from cdmpp.profiler.measuring.whole_model import time_model
    from cdmpp.profiler.store import open_store

    given = find_device(flags["device"]) if flags["device"] else None
    flags = running.as_calibrated(flags, given, _asked_runtime(model, flags))
    case = _checked_case(flags)
    setup = running.setup_on_all_cores(
        flags["runtime"], flags | {"threads": flags["threads"] or (1 if store else None)}, None
    )
    backend_type = find_backend(setup.runtime)
    if (store or flags["database"]) and not backend_type.has_schedules:
        flag = "--store" if store else "--database"
        raise Error(f"{flag} holds TVM's schedules, which {backend_type.title} does not run. Use --runtime tvm.")
    with without_torch():
        sizes = Sizes(flags["batch"], flags["dims"], flags["shapes"])
        (read,) = read_models([model], sizes, "fp32" if case.autocast else case.dtype, setup)
    read = replace(read, case=case)
    host, warnings, schedules = running.run(host_of(setup)), dict(read.warnings), dict[str, str]()
    here = calibrated_for(host, setup) or (device_of(host, setup, None, warn) if host.gpu else None)
    device = this_cpu(setup.threads) if given and given.name == THIS_CPU and not given.folder else given or here
    comparable = is_this_machine(device, here, host, setup)
    if backend_type.has_schedules:
        picker = None if host.gpu else device if device and device.is_cpu else here or this_cpu(setup.threads)
        with open_store(store) if store else contextlib.nullcontext() as opened, without_torch():
            schedules, untuned = model_schedules(read, setup, host, opened, flags["database"], picker)
        if untuned:
            if flags["strict"]:
                raise ModelError(untuned)
            warnings["untuned"] = untuned

    estimate = _estimate(model, device, flags, warnings) if device else None
    backend = backend_type(setup, host)
    measured = running.run(time_model(backend, read, schedules, seconds, warn))
    if measured.rewritten and read.quantised:
        warnings["dequantised"] = "The model is quantised, but its kernels ran in floating point."
    show(_report(backend, read, measured, estimate, comparable, warnings), format_name)
    for message in warnings.values():
        warn(message)


def _asked_runtime(model: str, flags: dict[str, Any]) -> str | None:
    """The one that the flags or the model name or imply. None leaves it to the device's calibration."""
    if running.is_given("runtime"):
        return str(flags["runtime"])
    if flags["database"]:
        return "tvm"
    return "torch-eager" if is_module(model) else runtime_for(flags | {"runtime": None})


def _checked_case(flags: dict[str, Any]) -> Case:
    check_case(case := case_of(flags))
    runtime = find_runtime(flags["runtime"])
    if not runtime.is_pytorch and (name := next((x for x in _PYTORCH_SETTINGS if x in case.settings()), None)):
        raise Error(
            f"{flag_of(name)} applies to PyTorch, and not to {runtime.title}."
            " Use --runtime torch-eager or torch-compile."
        )
    if case.autocast and (not case.dtype or DTYPES[case.dtype].bits != 16):
        raise Error("--autocast needs a 16-bit --dtype: fp16 or bf16.")
    return case


def _estimate(model: str, device: Device, flags: dict[str, Any], warnings: dict[str, str]) -> Estimate | None:
    from cdmpp.profiler.calibrating.matching import calibration_of

    options = {name: flags[name] for name in ("batch", "dims", "shapes", "dtype", "strict", "database")}
    options |= {name: flags[name] for name in _PYTORCH_SETTINGS if flags[name]}
    has_basis = find_runtime(flags["runtime"]).has_basis(device) or calibration_of(device, flags["runtime"])
    try:
        with without_torch():
            return cdmpp.estimate(model, device, runtime=flags["runtime"] if has_basis else None, **options)
    except Error as error:
        if flags["device"] or flags["strict"]:
            raise
        warnings["no-estimate"] = f"There is no estimate. {error}"
        return None


def _report(
    backend: "Backend",
    model: "RunnableModel",
    measured: "MeasuredModel",
    estimate: Estimate | None,
    comparable: bool,
    warnings: dict[str, str],
) -> Report:
    repeats, median = measured.timing.repeats_us, measured.timing.latency_us / 1e3
    deciles = statistics.quantiles(repeats, n=10, method="inclusive") if len(repeats) > 1 else repeats
    low, high = deciles[0] / 1e3, deciles[-1] / 1e3
    inputs = {name: model.graph.tensors[name] for name in model.graph.inputs}
    shapes = {name: tensor.shape for name, tensor in inputs.items() if not tensor.constant}
    stated = model.case.settings()
    settings = {name: stated[name] for name in ("dtype", *_PYTORCH_SETTINGS) if name in stated}
    error = estimate.latency_ms / median - 1 if estimate and comparable else None
    data = {
        "format_version": FORMAT_VERSION,
        "model": model.label,
        "measured_ms": round(median, 6),
        "p10_ms": round(low, 6),
        "p90_ms": round(high, 6),
        "repeats": len(repeats),
        "batch": model.batch,
        "inputs": shapes,
        "settings": settings,
        "weights": measured.weights,
        "rewritten": measured.rewritten,
        **running.setup_fields(backend.setup, backend.host),
        "device": estimate and estimate.device,
        "estimated_ms": estimate and estimate.latency_ms,
        "estimate_error": error,
        "warnings": [{"code": code, "message": message} for code, message in warnings.items()],
    }
    unit = time_unit(median)
    spread = f"80% of {len(repeats):,} repeats from {unit.number(low)} to {unit.text(high)}"
    facts = [("Measured", f"{unit.text(median)} ({spread})")]
    if estimate:
        verdict = "which is not this machine" if error is None else f"{error:+.0%}"
        on = f"{estimate.device} under {estimate.runtime}"
        facts.append(("Estimated", f"{unit.text(estimate.latency_ms)} on {on}, {verdict}"))
    facts += [
        *running.setup_facts(backend.setup, backend.host),
        ("Inputs", some_of([f"{name} {format_shape(shape)}" for name, shape in shapes.items()], 4)),
        ("Weights", _WEIGHTS[measured.weights]),
    ]
    if settings.keys() - {"dtype"}:
        facts.append(("Settings", ", ".join(Case(**settings).words())))
    notes = list(model.assumptions)
    if measured.rewritten and backend.rewriting_note:
        notes.append(backend.rewriting_note)
    flat = {
        name: value for name, value in data.items() if name not in ("format_version", "inputs", "settings", "warnings")
    }
    record = flat | {"host": backend.host.title}
    return Report(data=data, records=[record], title=f"{model.label} on this machine", facts=facts, notes=notes)
