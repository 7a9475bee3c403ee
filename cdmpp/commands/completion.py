"""`cdmpp completion`, and what the shell offers for devices and models."""

import re
from pathlib import Path

import click
from click.shell_completion import CompletionItem, get_completion_class

from cdmpp.zoo.calibrated import calibrated_folders
from cdmpp.zoo.catalogue import by_name
from cdmpp.zoo.cpus import THIS_CPU


@click.command(short_help="Print the script that completes commands in a shell.")
@click.argument("shell", type=click.Choice(("bash", "zsh", "fish"), case_sensitive=False))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the completion script for a shell.

    \b
    bash:  cdmpp completion bash >> ~/.bashrc
    zsh:   cdmpp completion zsh >> ~/.zshrc
    fish:  cdmpp completion fish > ~/.config/fish/completions/cdmpp.fish
    """
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(ctx.find_root().command, {}, "cdmpp", "_CDMPP_COMPLETE").source())


def complete_device(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    """The last name of a list is completed. What starts no name is taken for a path."""
    before, comma, last = typed.rpartition(",")
    titles = {name: device.title for name, device in by_name().items()} | {THIS_CPU: "This machine's CPU"}
    titles |= {folder.name: "Calibrated" for folder in calibrated_folders()}
    names = sorted(name for name in titles if name.startswith(last.lower()))
    return [CompletionItem(before + comma + x, help=titles[x]) for x in names] or [CompletionItem(typed, "file")]


def _functions(path: str) -> list[str]:
    """The public functions of a Python file, which is read and not run."""
    try:
        text = Path(path).expanduser().read_text(errors="replace")
    except (OSError, RuntimeError):
        return []
    return re.findall(r"^def ([^\W_]\w*)", text, re.MULTILINE)


def complete_model(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    path, colon, start = typed.rpartition(":")
    if colon and path.lower().endswith(".py"):
        return [CompletionItem(f"{path}:{name}") for name in _functions(path) if name.startswith(start)]
    if not typed.lower().startswith("zoo:"):
        return [CompletionItem(typed, "file")]
    from cdmpp.zoo.networks.network import NETWORKS

    return [CompletionItem(f"zoo:{name}") for name in NETWORKS if f"zoo:{name}".startswith(typed.lower())]
