"""`cdmpp.estimate` and `cdmpp.rank`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cdmpp.e2e.case import case_of
from cdmpp.e2e.runtimes import runtime_for
from cdmpp.estimating.model import OpenModel, target_of
from cdmpp.result import Estimate, Ranking
from cdmpp.zoo.catalogue import Device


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
