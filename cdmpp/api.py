"""The functions of the Python API."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cdmpp.e2e.case import DEFAULTS, Case, case_of, listed
from cdmpp.e2e.request import without_collector
from cdmpp.e2e.runtimes import runtime_for
from cdmpp.errors import Error
from cdmpp.estimating.model import OpenModel, Target, target_of
from cdmpp.result import Estimate, Ranking
from cdmpp.zoo.catalogue import Device

if TYPE_CHECKING:
    from cdmpp.advising.advice import Advice
    from cdmpp.comparing.diff import Diff
    from cdmpp.gate.check import Check


@without_collector()
def estimate(
    model: Any,
    device: str | os.PathLike[str] | Device,
    *,
    batch: int | None = None,
    dims: Mapping[str, int | str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dtype: str | None = None,
    runtime: str | None = None,
    strict: bool = False,
    predictor: str | os.PathLike[str] | None = None,
    weight_dtype: str | None = None,
    prompt_tokens: int | None = None,
    output_tokens: int | None = None,
    example_inputs: Any = None,
    database: str | os.PathLike[str] | None = None,
    explain: str | None = None,
    streams: int = 1,
    kv_dtype: str | None = None,
    gpus: int = 1,
    autocast: bool = False,
    layout: str = "nchw",
    attention: str = "fused",
    train: bool = False,
    optimizer: str = "adam",
) -> Estimate:
    """Estimate how long `model` takes on `device`, or raise a subclass of `cdmpp.Error`.

    `model` is the path of a model file, "zoo:NAME", an `onnx.ModelProto`, a Relax `tvm.IRModule`, or a
    `torch.nn.Module` with `example_inputs`. It is left unchanged. `device` is a name, or the path of a spec or of
    a calibrated device. The other arguments are the flags of `cdmpp estimate`.
    """
    case = case_of(locals())
    target = target_of(device, runtime_for(locals()), predictor, database)
    return OpenModel(model, example_inputs).run(target, case, strict=strict).estimate(explain=explain)


def rank(
    models: Any,
    devices: Any = None,
    *,
    batch: int | Iterable[int] | None = None,
    dims: Mapping[str, int | str | Iterable[int | str]] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dtype: str | Iterable[str] | None = None,
    runtime: str | None = None,
    strict: bool = False,
    predictor: str | os.PathLike[str] | None = None,
    weight_dtype: str | None = None,
    prompt_tokens: int | None = None,
    output_tokens: int | None = None,
    example_inputs: Any = None,
    streams: int = 1,
    kv_dtype: str | None = None,
    gpus: int | Iterable[int] | None = None,
    autocast: bool = False,
    layout: str = "nchw",
    attention: str = "fused",
    train: bool = False,
    optimizer: str = "adam",
    max_batch_under_ms: float | None = None,
    max_ttft_ms: float | None = None,
    max_tpot_ms: float | None = None,
    requests_per_s: float | None = None,
    largest_batch: bool = False,
    hold_at: str = "middle",
    pipeline: bool = False,
    items_per_request: int | Sequence[int] | None = None,
    prices: str | os.PathLike[str] | Mapping[str, float] | None = None,
    sort: str | None = None,
    jobs: int = 1,
) -> Ranking:
    """Estimate each model on each device, best first, or raise a subclass of `cdmpp.Error`.

    `models` is one model as `estimate` takes it, several, or a mapping from names to them. `devices` is one device
    or several, and by default the current parts. `prices` is a CSV file, or a mapping from devices to the price of an
    hour. The other arguments are the flags of `cdmpp rank`. A case that cannot run gives a row with a `reason`.
    """
    arguments = dict(locals())
    from cdmpp.ranking.survey import survey

    return survey(**arguments).ranking


def advise(
    model: Any,
    device: str | os.PathLike[str] | Device,
    *,
    example_inputs: Any = None,
    **flags: Any,
) -> "Advice":
    """The changes that would make `model` quicker on `device`, the largest gain first.

    `flags` are the keywords of `estimate`, but for `database` and `explain`.
    """
    from cdmpp.advising.advise import advise as advice_on

    target, case = _target_and_case("advise", device, flags)
    opened = OpenModel(model, example_inputs)
    return advice_on(opened, target, case, strict=flags.get("strict", False), predictor=flags.get("predictor"))


def diff(
    old: Any, new: Any, device: str | os.PathLike[str] | Device, *, example_inputs: Any = None, **flags: Any
) -> "Diff":
    """The kernels that differ between two models, the largest difference first.

    `flags` are the keywords of `estimate`, but for `database` and `explain`. `example_inputs` go to each module.
    """
    from cdmpp.comparing.diff import compare
    from cdmpp.comparing.objects import open_each

    target, case = _target_and_case("diff", device, flags)
    before, after = open_each([old, new], example_inputs)
    return compare(before, after, target, case, strict=flags.get("strict", False)).diff


def check(
    models: Any = None,
    devices: Any = None,
    *,
    baseline: str | os.PathLike[str] | None = None,
    against: Any = None,
    update: bool = False,
    accept_changes: bool = False,
    prune: bool = False,
    tolerance: str | None = None,
    budget_ms: float | None = None,
    config: str | os.PathLike[str] | None = None,
    example_inputs: Any = None,
    **flags: Any,
) -> "Check":
    """Compare each model's estimate with a baseline or an old model, and with a budget, as `cdmpp check` does.

    A case that fails raises nothing: the result is then false. `tolerance` is written as in "5%". `models` and `flags`
    are as `rank` takes them, and a baseline knows a model that is no file by its key in a mapping, or else its name.
    """
    from cdmpp.comparing.objects import name_each
    from cdmpp.gate.check import Check, Checker
    from cdmpp.gate.config import find_config
    from cdmpp.gate.limits import budget_of, tolerance_of

    _refuse_unknown("check", flags)
    several = [] if models is None else models if isinstance(models, list | tuple | set) else [models]
    pairs = list(models.items()) if isinstance(models, Mapping) else [(None, model) for model in several]
    names, objects = name_each(pairs, against, example_inputs)
    flags |= {name: listed(flags[name]) for name in ("batch", "dtype") if flags.get(name) is not None}
    options = {name: value for name, value in flags.items() if value != DEFAULTS.get(name)}
    options["devices"] = [] if devices is None else listed(devices)
    for name, value, read in (("tolerance", tolerance, tolerance_of), ("budget_ms", budget_ms, budget_of)):
        try:
            options[name] = None if value is None else read(value)
        except ValueError as error:
            raise Error(f"{name}: {error}.") from None
    old = None if against is None else names.pop()
    checker = Checker.of(
        names,
        options,
        find_config(None if config is None else Path(config)),
        baseline=None if baseline is None else Path(baseline),
        against=old,
        update=update,
        accept_changes=accept_changes,
        prune=prune,
    )
    return Check.of(*checker.run(objects)[:2])


def _refuse_unknown(function: str, flags: Mapping[str, Any]) -> None:
    if unknown := sorted(flags.keys() - {*DEFAULTS, "runtime", "strict", "predictor"}):
        raise TypeError(f"{function}() got an unexpected keyword argument '{unknown[0]}'")


def _target_and_case(function: str, device: object, flags: Mapping[str, Any]) -> tuple[Target, Case]:
    _refuse_unknown(function, flags)
    return target_of(device, runtime_for(flags), flags.get("predictor")), case_of(flags)
