"""What the commands that really run programs share."""

import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import click

from cdmpp.commands.common import Command, size_options, together
from cdmpp.errors import Error
from cdmpp.zoo.catalogue import DTYPES

if TYPE_CHECKING:
    from cdmpp.profiler.measuring.host import Host, Setup

TRACKER_PORT = 9190


def run_options(runtime: str, threads: str) -> Callable[[Command], Command]:
    return together(
        click.option(
            "--runtime",
            type=click.Choice(["onnxruntime", "tvm"], case_sensitive=False),
            default=runtime,
            show_default=True,
            help="What runs it.",
        ),
        click.option(
            "--provider", default="cpu", metavar="P", show_default=True, help="cpu, cuda, or another of ONNX Runtime's."
        ),
        click.option("--threads", type=click.IntRange(1), metavar="N", help=f"Cores to run on.  [default: {threads}]"),
        size_options,
        click.option("--dtype", type=click.Choice(DTYPES, case_sensitive=False), help="Convert the model to it."),
    )


def setup_of(runtime: str, provider: str, threads: int, dtype: str | None) -> "Setup":
    from cdmpp.profiler.measuring.host import Setup, provider_name

    setup = Setup(runtime, provider_name(provider), threads)
    return setup._replace(tf32=runtime == "onnxruntime" and setup.on_nvidia and dtype != "fp32")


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


def setup_fields(setup: "Setup", host: "Host") -> Mapping[str, object]:
    return setup._asdict() | {"host": host._asdict()}


def setup_facts(setup: "Setup", host: "Host") -> list[tuple[str, str]]:
    how = ", fp32 as tf32" * setup.tf32 if host.gpu else f", {setup.threads} thread{'s' * (setup.threads > 1)}"
    return [("Runtime", f"{host.library} on {setup.provider}{how}"), ("Host", host.title)]
