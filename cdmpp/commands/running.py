"""What the commands that really run programs share."""

import os
import re
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from cdmpp.commands.common import Command, T, size_options, together, warn
from cdmpp.errors import Error, ModelError, counted, some_of
from cdmpp.interrupts import python_interrupts
from cdmpp.profiler.measuring.backends import backend_names, find_backend
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import DTYPES

if TYPE_CHECKING:
    from cdmpp.profiler.measuring.farm.client import Farm
    from cdmpp.profiler.measuring.host import Host, Setup
    from cdmpp.profiler.measuring.runnable_tasks import RunnableTask

TRACKER_PORT = 9190

provider_option = click.option(
    "--provider", default="cpu", metavar="P", show_default=True, help="cpu, cuda, or another of ONNX Runtime's."
)
gpu_option = click.option(
    "--device", metavar="D", help="What the GPU is, if the catalogue does not tell: a name or a spec file."
)
timeout_option = click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    default=30,
    show_default=True,
    metavar="S",
    help="Seconds for a candidate to build, and to run.",
)


def run_options(runtime: str, threads: str) -> Callable[[Command], Command]:
    return together(
        click.option(
            "--runtime",
            type=click.Choice(backend_names(), case_sensitive=False),
            default=runtime,
            show_default=True,
            help="What runs it.",
        ),
        provider_option,
        click.option("--threads", type=click.IntRange(1), metavar="N", help=f"Cores to run on.  [default: {threads}]"),
        size_options,
        click.option("--dtype", type=click.Choice(DTYPES, case_sensitive=False), help="Convert the model to it."),
    )


def run(main: Coroutine[Any, Any, T]) -> T:
    """Run work that has worker processes. Ctrl-C cancels it, and so ends them too."""
    from cdmpp.profiler.measuring.workers import process

    with python_interrupts():
        return process.run(main)


def setup_of(runtime: str, provider: str, threads: int, dtype: str | None) -> "Setup":
    from cdmpp.profiler.measuring.host import Setup, provider_name

    setup = Setup(runtime, provider_name(provider), threads)
    if not setup.on_nvidia or not (backend := find_backend(runtime)).runs_tf32(dtype):
        return setup
    return setup._replace(tf32=True, tf32_convolutions_only=backend.default_tf32_is_for_convolutions and not dtype)


def setup_on_all_cores(runtime: str, flags: Mapping[str, Any], farm: "Farm | None") -> "Setup":
    """A setup with a thread for each core, unless --threads says otherwise. A GPU needs only one."""
    from cdmpp.profiler.measuring.session import host_of
    from cdmpp.zoo.cpus import usable_cores

    setup = setup_of(runtime, flags["provider"], flags["threads"] or 1, flags["dtype"])
    if flags["threads"] or setup.on_nvidia:
        return setup
    return setup._replace(threads=run(host_of(setup, farm, warn)).cores if farm else len(usable_cores()))


def is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def as_calibrated(flags: Mapping[str, Any], device: Device | None, runtime: str | None) -> dict[str, Any]:
    """Flags that were left out are as they were when the device was calibrated."""
    from cdmpp.profiler.calibrating.matching import calibration_of

    calibration = calibration_of(device, runtime) or calibration_of(device, None)
    setup = {**(calibration.setup or {} if calibration else {}), **({"runtime": runtime} if runtime else {})}
    names = (name for name in ("runtime", "provider", "threads") if name in setup and not is_given(name))
    return {**flags, **{name: setup[name] for name in names}}


def lowerable(
    runnables: Sequence["RunnableTask"], strict: bool
) -> tuple[list["RunnableTask"], dict["RunnableTask", str]]:
    """The tasks that can run, and why the others cannot."""
    unknown = {runnable: "cdmpp cannot lower it" for runnable in runnables if runnable.task.kind == "opaque"}
    if len(unknown) == len(runnables) or (strict and unknown):
        names = some_of([runnable.description for runnable in unknown], 3)
        raise ModelError(f"cdmpp cannot lower {names}." if unknown else "The models launch no kernel at these sizes.")
    return [runnable for runnable in runnables if runnable not in unknown], unknown


def farm_of(flags: Mapping[str, Any]) -> "Farm | None":
    from cdmpp.profiler.measuring.farm.client import Farm

    if (flags["tracker"] is None) != (flags["key"] is None):
        raise Error("--tracker and --key go together: the farm's tracker, and which of its workers to use.")
    return Farm(flags["tracker"], flags["key"]) if flags["key"] else None


def require_posix() -> None:
    if os.name != "posix":
        raise Error("Running programs needs Linux or macOS. On Windows, use WSL.")


def parse_address(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([^\s:/\[\]]+))(?::([0-9]{1,5}))?", text.strip())
    if not match or not 0 < (port := int(match[3] or TRACKER_PORT)) < 2**16:
        raise click.BadParameter(f"'{text}' is not of the form HOST:PORT, such as localhost:{TRACKER_PORT}.")
    return match[1] or match[2], port


def parse_key(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    if text is not None and not re.fullmatch(r"[\w.-]+", text, re.ASCII):
        raise click.BadParameter(f"'{text}' may hold only letters, digits, dots, hyphens and underscores.")
    return text


farm_options = together(
    click.option("--tracker", callback=parse_address, metavar="HOST:PORT", help="Measure on a farm's workers."),
    click.option("--key", callback=parse_key, help="Which of the farm's workers."),
)


def setup_fields(setup: "Setup", host: "Host") -> Mapping[str, object]:
    return setup._asdict() | {"host": host._asdict()}


def setup_facts(setup: "Setup", host: "Host") -> list[tuple[str, str]]:
    runtime = f"{host.library} on {setup.provider}"
    if not host.gpu:
        runtime += f", {counted(setup.threads, 'thread')}"
    elif setup.tf32:
        runtime += ", fp32 convolutions as tf32" if setup.tf32_convolutions_only else ", fp32 as tf32"
    return [("Runtime", runtime), ("Host", host.title)]
