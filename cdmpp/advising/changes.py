"""The changes that `cdmpp advise` tries. Each function yields those of one kind that apply to the model."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cdmpp.advising import rewrites
from cdmpp.advising.advice import WiderLayers
from cdmpp.advising.trial import edited
from cdmpp.advising.widths import widened, widths_of
from cdmpp.e2e.case import flag_of
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.runtimes import find_runtime, runtime_names
from cdmpp.e2e.transfer import copied_tensors
from cdmpp.errors import Error, some_of
from cdmpp.estimating.model import OpenModel, PathLike, Run, Target, target_of
from cdmpp.output.quantities import format_time
from cdmpp.output.repeats import grouped
from cdmpp.result import Estimate, transfer_matters
from cdmpp.zoo.dtypes import DTYPES, is_quantised

_BATCH_FACTORS = (2, 4, 8, 16, 32, 64)
_NEAR_THE_BEST = 1.1  # A batch whose items take this much longer than the best's is large enough.
_ALIGNMENTS = (8, 16, 32, 64)
_MOST_GROWTH = 1.25  # of a width, beyond its next multiple of 8
_LEAST_WIDTH_GAIN = 0.003
_MOST_SIZES = 12  # of widths that are tried, since each takes up to four estimates
_MOST_IMAGE_CHANNELS = 4


class Change(NamedTuple):
    kind: str
    text: str
    run: Run
    settings: Mapping[str, Any] = {}
    widths: tuple[WiderLayers, ...] = ()
    layers: tuple[str, ...] = ()  # that it is made in, if it is not made everywhere


@dataclass(frozen=True)
class Subject:
    """The model as it is."""

    opened: OpenModel
    target: Target
    predictor: PathLike | None
    run: Run
    estimate: Estimate

    def setting(self, kind: str, text: str, **settings: Any) -> Iterator[Change]:
        """Nothing, if the model, the device or the runtime refuses the settings."""
        own = {name: value for name, value in settings.items() if name != "runtime"}
        try:
            target = self.target
            if "runtime" in settings:
                target = target_of(target.device, settings["runtime"], self.predictor)
            run = self.opened.run(target, replace(self.run.case, **own))
        except Error:
            return
        flags = (flag_of(name) if value is True else f"{flag_of(name)} {value}" for name, value in settings.items())
        yield Change(kind, f"{text} ({' '.join(flags)}).", run, settings)


def dtypes(subject: Subject) -> Iterator[Change]:
    case, now, device = subject.run.case, subject.estimate, subject.target.device
    bits, runs_pytorch = DTYPES[now.dtype].bits, subject.target.estimator.runtime.is_pytorch
    if device.is_cpu:  # Its narrow kernels were never timed.
        return
    if bits == 32 and runs_pytorch and "tf32" in device.dtypes and case.dtype != "tf32":
        yield from subject.setting("dtype", "Allow tf32 in matrix products", dtype="tf32")
    elif now.dtype == "fp32" and "tf32" in device.dtypes:
        yield from subject.setting("dtype", "Allow tf32", dtype="tf32")
    if bits == 32 and case.train:
        half = "bf16" if "bf16" in device.dtypes else "fp16"
        yield from subject.setting("dtype", f"Train in mixed precision, with {half}", dtype=half, autocast=True)
    elif bits == 32:
        yield from subject.setting("dtype", "Convert it to fp16", dtype="fp16")
    if runs_pytorch:
        return
    for dtype in (x for x in ("int8", "fp8", "fp4") if x in device.dtypes and DTYPES[x].bits < bits):
        yield from subject.setting("dtype", f"Quantise it to {dtype}", dtype=dtype)
    if now.ttft_ms is not None:
        if not now.weight_dtype and not is_quantised(now.dtype):
            yield from subject.setting("dtype", "Quantise its weights alone to int4", weight_dtype="int4")
        if "fp8" in device.dtypes:
            yield from subject.setting("dtype", "Keep its KV cache in fp8", kv_dtype="fp8")


def runtimes(subject: Subject) -> Iterator[Change]:
    """Only those whose estimates were fitted to whole models' times compare with each other."""
    now, device = subject.estimate, subject.target.device
    for runtime in (find_runtime(name) for name in runtime_names() if name != now.runtime):
        if runtime.terms_on(device) or device.folder:
            for change in subject.setting("runtime", f"Run it with {runtime.title}", runtime=runtime.name):
                if (change.run.request.estimator.calibration is not None) == (now.evidence == "calibrated"):
                    yield change


def batches(subject: Subject) -> Iterator[Change]:
    """The smallest batch that gains nearly all that any does."""
    tried: dict[float, Change] = {}
    for batch in (subject.estimate.batch * factor for factor in _BATCH_FACTORS):
        change = next(subject.setting("batch", f"Run {batch:,} at a time, if they can wait", batch=batch), None)
        if not change or not (estimate := change.run.estimate(kernels=False)).fits:
            break
        tried.setdefault(estimate.latency_ms / batch, change)
    yield from [change for item_ms, change in tried.items() if item_ms <= _NEAR_THE_BEST * min(tried)][:1]


def layouts(subject: Subject) -> Iterator[Change]:
    if subject.target.estimator.runtime.is_pytorch and subject.run.case.layout == "nchw":
        yield from subject.setting("layout", "Keep images and weights in channels_last", layout="nhwc")
    elif subject.target.estimator.runtime.is_pytorch:
        yield from subject.setting("layout", "Keep images and weights in PyTorch's usual layout", layout="nchw")


def widths(subject: Subject) -> Iterator[Change]:
    """Widths of one size are rounded together. Each size is tried on top of those that gained before it."""
    found = [width for width in widths_of(subject.run.outcome.loaded.graph) if _rounded(width.size)]
    layer_us = {name: kernel.total_us for kernel in subject.estimate.kernels for name in kernel.nodes}
    groups = grouped(found, lambda width: (width.size, width.is_output))
    groups.sort(key=lambda group: -sum(layer_us.get(name, 0) for width in group for name in width.layers))
    best, sizes, made = subject.run, dict[tuple[str, ...], int](), list[WiderLayers]()
    for group in groups[:_MOST_SIZES]:
        chosen, old = None, group[0].size
        for new in _rounded(old):
            trial = sizes | {width.layers: new for width in group}
            run = edited(subject.run, functools.partial(widened, sizes=trial))
            if run.outcome.timeline.latency_us < (1 - _LEAST_WIDTH_GAIN) * best.outcome.timeline.latency_us:
                best, sizes, chosen = run, trial, new
        if chosen:
            made.append(WiderLayers(tuple(name for width in group for name in width.layers), old, chosen))
    if made:
        steps = "; ".join(f"{some_of(x.layers, 3)} from {x.old:,} to {x.new:,}" for x in made)
        text, layers = f"Round up the outputs of {steps}.", tuple(name for x in made for name in x.layers)
        if any(width.is_output for width in found if width.layers in sizes):
            text += " The model's own output grows too, so ignore its new part."
        yield Change("width", text, best, widths=tuple(made), layers=layers)


def _rounded(size: int) -> list[int]:
    sizes = sorted({size + -size % multiple for multiple in _ALIGNMENTS})
    return [x for x in sizes if x > size and (x <= _MOST_GROWTH * size or x - size < _ALIGNMENTS[0])]


def attention(subject: Subject) -> Iterator[Change]:
    graph, runs_pytorch = subject.run.outcome.loaded.graph, subject.target.estimator.runtime.is_pytorch
    if runs_pytorch and subject.run.case.attention == "plain":
        yield from subject.setting("attention", "Call scaled_dot_product_attention", attention="fused")
    steps, rest = [], graph
    if rewrites.attention_weights(graph):
        steps.append("Stop returning the attention weights, so that attention fuses.")
        rest = rewrites.without_attention_weights(graph)
    if written := rewrites.written_attentions(rest) if runs_pytorch else []:
        steps.append("Call scaled_dot_product_attention, which nn.MultiheadAttention does with need_weights=False.")
        if any(node.op in ("Add", "Where") for core in written for node in core):
            steps.append("This passes the mask as attn_mask. If it is causal, is_causal=True saves more.")

    def fused(graph: Graph) -> Graph:
        graph = rewrites.without_attention_weights(graph)
        return rewrites.with_fused_attention(graph) if written else graph

    if steps:
        yield Change("attention", " ".join(steps), edited(subject.run, fused))


def copies(subject: Subject) -> Iterator[Change]:
    now, run = subject.estimate, subject.run
    if not transfer_matters(now) or now.ttft_ms is not None or run.case.train:
        return
    graph = run.outcome.loaded.graph
    copied = {id(tensor) for tensor in copied_tensors(run.request.written.model, graph)}
    narrow = {}
    for name in (*graph.inputs, *graph.outputs):
        tensor, is_used = graph.tensors[name], name in graph.producer or bool(graph.consumers.get(name))
        if id(tensor) in copied and is_used and tensor.dtype == "float32" and not tensor.constant:
            is_image = name in graph.inputs and len(tensor.shape) == 4 and tensor.shape[1] <= _MOST_IMAGE_CHANNELS
            narrow[name] = "uint8" if is_image else "float16"
    if narrow and not set(graph.inputs) & set(graph.outputs):
        names = {name: f"output {number}" for number, name in enumerate(graph.outputs, 1)}
        names = dict.fromkeys(names, "the output") if len(names) == 1 else names
        what = some_of([f"{names.get(name, name)} as {dtype}" for name, dtype in narrow.items()], 4)
        text = f"Copy {what}, and convert on the device. Copies take {format_time(now.transfer_ms)}, and count here."
        change = edited(run, functools.partial(rewrites.with_narrow_ends, dtypes=narrow))
        ends = (graph.consumers[x][0] if x in graph.inputs else graph.producer[x] for x in narrow)
        yield Change("copies", text, change, layers=tuple(dict.fromkeys(node.name for node in ends)))


KINDS = (dtypes, runtimes, batches, layouts, widths, attention, copies)
