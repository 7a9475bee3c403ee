"""What `train` and `evaluate` share."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from cdmpp.e2e.runtimes import runtime_names
from cdmpp.errors import Error
from cdmpp.predictor.settings import LABELS, Settings

_EXTRAS = {"train": ("torch", "onnxscript", "sklearn"), "plot": ("matplotlib",)}
_OPTIONS = (
    click.option(
        "--runtime",
        type=click.Choice(runtime_names(), case_sensitive=False),
        help="Use only its measurements.  [default: all]",
    ),
    click.option("--rows", type=click.IntRange(1), default=Settings.rows, help="The most measurements of a runtime."),
    click.option("--seed", type=click.IntRange(0, 2**31), default=Settings.seed),
    click.option("--epochs", type=click.IntRange(1), default=Settings.epochs),
    click.option("--members", type=click.IntRange(1, 100), default=Settings.members, help="Networks to average."),
    click.option(
        "--label", type=click.Choice(LABELS, case_sensitive=False), default=Settings.label, help="The label transform."
    ),
)


def training_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def has_only_model_times(path: Path, runtime: str | None) -> bool:
    """Of that runtime, or of all."""
    from cdmpp.profiler.store import open_store

    with open_store(path) as store:
        kernels, models = store.runtimes()
    return runtime in models - kernels if runtime else bool(models and not kernels)


def require_extra(extra: str, purpose: str) -> None:
    if missing := [module for module in _EXTRAS[extra] if not find_spec(module)]:
        raise Error(f'{purpose} needs {", ".join(missing)}. In a clone of cdmpp, run: pip install ".[{extra}]"')
