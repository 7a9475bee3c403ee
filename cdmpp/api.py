"""`cdmpp.estimate` and `cdmpp.rank`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cdmpp.estimating.case import Case
from cdmpp.estimating.model import Subject, target_of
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
) -> Estimate:
    """Estimate how long `model` takes on `device`, or raise a subclass of `cdmpp.Error`.

    `model` is the path of a model file, "zoo:NAME", an `onnx.ModelProto`, a Relax `tvm.IRModule`, or a
    `torch.nn.Module` with `example_inputs`. It is left unchanged. `device` is a name, or the path of a spec or of
    a calibrated device. The other arguments are the flags of `cdmpp estimate`.
    """
    target = target_of(device, runtime, predictor, database)
    sizes = {} if dims is None else dims, {} if shapes is None else shapes
    case = Case(batch, *sizes, dtype, weight_dtype, prompt_tokens, output_tokens, streams)
    return Subject(model, example_inputs).run(target, case, strict=strict).estimate(explain=explain)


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
    max_batch_under_ms: float | None = None,
    prices: str | os.PathLike[str] | Mapping[str, float] | None = None,
    sort: str | None = None,
    jobs: int = 1,
) -> Ranking:
    """Estimate each model on each device, best first, or raise a subclass of `cdmpp.Error`.

    `models` is one model as `estimate` takes it, several, or a mapping from names to them. `devices` is one device
    or several, and by default the current parts. `prices` is a CSV file, or a mapping from devices to the price of an
    hour. The other arguments are the flags of `cdmpp rank`. A case that cannot run gives a row with a `reason`.
    """
    from cdmpp.ranking.survey import survey

    tokens = {"prompt_tokens": prompt_tokens, "output_tokens": output_tokens}
    sweep = {"batch": batch, "dims": dims, "shapes": shapes, "dtype": dtype, "weight_dtype": weight_dtype, **tokens}
    return survey(
        models,
        devices,
        sweep | {"streams": streams},
        runtime=runtime,
        strict=strict,
        predictor=predictor,
        example_inputs=example_inputs,
        max_batch_under_ms=max_batch_under_ms,
        prices=prices,
        sort=sort,
        jobs=jobs,
    ).ranking
