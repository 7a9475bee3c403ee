"""`cdmpp farm`."""

import contextlib
import ipaddress
import socket
import sys
from collections.abc import Iterable

import click

from cdmpp.commands.common import warn, without_torch
from cdmpp.commands.running import TRACKER_PORT, parse_address, parse_key, require_posix
from cdmpp.errors import Error

_WORKER_PORTS = range(9091, 9190)

_host_option = click.option(
    "--host", default="127.0.0.1", show_default=True, help="The address to listen on. Traffic is not encrypted."
)


@click.group(short_help="Start the parts of a device farm.")
def farm() -> None:
    """Start the parts of a device farm, for `cdmpp profile --tracker`.

    A worker serves only runs that have its secret. Nothing is encrypted, so both parts listen on loopback, and other
    machines reach them through SSH tunnels.
    """
    require_posix()


@farm.command()
@_host_option
@click.option("--port", type=click.IntRange(0, 65535), default=TRACKER_PORT, show_default=True, help="0 takes any.")
def tracker(host: str, port: int) -> None:
    """Match runs with workers, until Ctrl-C."""
    from cdmpp.profiler.measuring.farm.tracker import run_tracker

    with without_torch(), _listening("tracker", host, [port]) as listener, contextlib.suppress(KeyboardInterrupt):
        run_tracker(listener)


@farm.command()
@click.option(
    "--tracker",
    "address",
    default=f"127.0.0.1:{TRACKER_PORT}",
    show_default=True,
    callback=parse_address,
    metavar="HOST:PORT",
    help="Where to register.",
)
@click.option("--key", required=True, callback=parse_key, help="The name that runs ask for. Equal machines share one.")
@_host_option
@click.option("--port", type=click.IntRange(0, 65535), help="0 takes any.  [default: the first free from 9091]")
def worker(address: tuple[str, int], key: str, host: str, port: int | None) -> None:
    """Lend this machine to one run at a time, until Ctrl-C."""
    from cdmpp.profiler.measuring.farm.client import Farm
    from cdmpp.profiler.measuring.farm.secret import read_secret
    from cdmpp.profiler.measuring.farm.server import run_worker

    secret = read_secret()
    ports = _WORKER_PORTS if port is None else [port]
    with without_torch(), _listening("worker", host, ports) as listener, contextlib.suppress(KeyboardInterrupt):
        run_worker(listener, Farm(address, key), secret, warn)


@farm.command("secret")
@click.option("--set", "from_stdin", is_flag=True, help="Replace this machine's secret with the one on stdin.")
def pass_secret(from_stdin: bool) -> None:
    """Pass the secret on to another machine.

    A run and its workers need the same secret. It is made on first use, so one user on one machine has nothing to do.
    Give it to any other machine before a worker starts there:

    \b
        cdmpp farm secret | ssh DEVICE cdmpp farm secret --set
    """
    from cdmpp.profiler.measuring.farm.secret import read_secret, set_secret

    if (sys.stdin if from_stdin else sys.stdout).isatty():
        raise Error("The secret goes through a pipe only: cdmpp farm secret | ssh DEVICE cdmpp farm secret --set")
    if from_stdin:
        set_secret(sys.stdin.buffer.read())
    else:
        click.echo(read_secret())


def _listening(part: str, host: str, ports: Iterable[int]) -> socket.socket:
    from cdmpp.profiler.measuring.farm.server import listen
    from cdmpp.profiler.measuring.farm.tracker import address_text

    listener = listen(host, ports)
    address, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(address).is_loopback:
        warn(
            f"Other machines can reach {address} port {port}. Traffic is not encrypted, and the tracker is open to all."
        )
    click.echo(f"The {part} listens on {address_text(address, port)}")
    return listener
