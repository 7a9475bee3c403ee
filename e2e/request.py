"""What a user asks to be timed: one pass of a model, or a prompt and the tokens that a decoder makes from it."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.kernels.precision import Precision, choose_precision
from cdmpp.e2e.loading.decoder import Decoder, cache_inputs
from cdmpp.e2e.loading.load import Loaded, load, model_inputs
from cdmpp.e2e.loading.rebatch import RebatchError
from cdmpp.e2e.loading.sizes import OpenSizeError, Sizes, bind, check_size
from cdmpp.e2e.passes.convert import converted
from cdmpp.e2e.passes.quantise_weights import pack, weight_only_notes
from cdmpp.e2e.pipeline import Timeline, timeline
from cdmpp.errors import ModelError
from cdmpp.predictor.workload import WIDTH
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.networks.network import Network

Tokens = tuple[int | None, int | None]  # of the prompt and of the output
DEFAULT_TOKENS = (512, 128)
_KEPT_SIZES = 16


@dataclass(frozen=True)
class Generation:
    prompt_tokens: int
    output_tokens: int
    first_token_us: float
    next_token_us: float
    kv_cache_bytes: int


@dataclass(frozen=True)
class Outcome:
    loaded: Loaded  # of the first pass, with the assumptions and warnings of all
    timeline: Timeline
    generation: Generation | None = None


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Nearly all that a pass allocates stays alive, and searching it for cycles would grow faster than the model."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _load(network: Network, sizes: Sizes) -> Loaded:
    """A module whose graph cannot be re-batched is exported again."""
    try:
        return load(network.model, sizes)
    except RebatchError as error:
        if network.export is None:
            raise
        change = error.change
    try:
        model = network.export(*change)
    except ModelError as error:
        message = f"The module cannot be re-batched from {change.old} to {change.new}, nor exported again. {error}"
        raise RebatchError(message, change) from error
    loaded = load(model, sizes)
    note = f"The module was exported again, with its example inputs repeated to a batch of {change.new}."
    return replace(loaded, assumptions=(*loaded.assumptions, note))


class Passes:
    """One network at the sizes that were last asked for. Further devices and dtypes then need no loading."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Loaded, Cutter] | ModelError] = {}

    def at(
        self, network: Network, sizes: Sizes, weight_dtype: str | None, native: Sequence[str] = ()
    ) -> tuple[Loaded, Cutter]:
        """`native` are those of the 8-bit types of a checkpoint's products that the device has."""
        key = repr((sizes, weight_dtype, native))
        if (found := self._kept.pop(key, None)) is None:
            try:
                loaded = _load(network, sizes)
                notes = (*loaded.assumptions, *weight_only_notes(network, weight_dtype, native))
                loaded = replace(loaded, graph=pack(loaded.graph, network, weight_dtype, native), assumptions=notes)
                found = loaded, Cutter(loaded.graph)
            except ModelError as error:
                found = error
        if len(self._kept) >= _KEPT_SIZES:
            del self._kept[next(iter(self._kept))]
        self._kept[key] = found
        if isinstance(found, ModelError):
            raise found
        return found


@dataclass(frozen=True)
class Request:
    network: Network
    sizes: Sizes
    weight_dtype: str | None
    precision: Precision
    estimator: Estimator
    streams: int = 1
    passes: Passes = field(default_factory=Passes)

    def run(self, tokens: Tokens) -> Outcome:
        check_size("--streams", self.streams, 1)
        sized = self.sizes.shapes or self.sizes.dims.keys() - {"batch"}
        if tokens == (None, None) and (sized or not self.network.decodes):
            try:
                outcome = self._pass(self.sizes)
                return _unchecked(outcome) if self.network.decodes else outcome
            except OpenSizeError as error:
                if not cache_inputs(model_inputs(self.network.model)):
                    raise
                raise ModelError(f"{error} Or time its decoding, with --prompt-tokens and --output-tokens.") from None
        counts, notes = [], []
        for flag, count, default in zip(("--prompt-tokens", "--output-tokens"), tokens, DEFAULT_TOKENS, strict=True):
            check_size(flag, default if count is None else count, 1)
            counts.append(int(count or default))
            if count is None:
                notes.append(f"{flag} is not given, so it is {default}.")
        return _unchecked(self._generate(*counts, notes=notes))

    @_without_collector()
    def _pass(self, sizes: Sizes) -> Outcome:
        wanted = sorted({form.activations for form in self.network.packed.values() if form.activations})
        native = [dtype for dtype in wanted if WIDTH[self.precision.dtype_of("matmul", dtype)] == 1]
        loaded, cutter = self.passes.at(self.network, sizes, self.weight_dtype, native)
        return Outcome(loaded, timeline(cutter, self.precision, self.estimator, self.streams))

    def _generate(self, prompt: int, output: int, *, notes: list[str]) -> Outcome:
        """A step's time grows about evenly with the cache, so the step in the middle stands for all."""
        inputs = model_inputs(self.network.model)
        decoder, length = Decoder(inputs), prompt + output
        if decoder.capacity is not None and length > decoder.capacity:
            raise ModelError(
                f"The model's cache holds at most {decoder.capacity:,} tokens, and {length:,} are asked for."
            )
        if decoder.fixed_tokens not in (None, 1):
            raise ModelError(
                f"The model takes exactly {decoder.fixed_tokens} tokens, so it cannot decode one at a time."
            )
        if self.network.most_tokens and length > self.network.most_tokens:
            notes.append(f"The model was made for {self.network.most_tokens:,} tokens, fewer than these {length:,}.")

        def step(past: int, new: int) -> Outcome:
            return self._pass(decoder.step(self.sizes, past, new))

        if decoder.fixed_tokens:
            notes.append("The model takes one token at a time, so that is how it reads the prompt.")
        first, first_runs = (step(prompt // 2, 1), prompt) if decoder.fixed_tokens else (step(0, prompt), 1)
        middle, last = step(prompt + (output - 1) // 2, 1), step(length - 1, 1)
        phases = [("prefill", first.timeline, first_runs), ("decode", middle.timeline, output - 1)]
        memory = max(first.timeline.peak_memory_bytes, last.timeline.peak_memory_bytes)

        declared = {name: typed.shape for name, typed in inputs.items()}
        full = bind(declared, decoder.step(self.sizes, length, 1), inputs.keys() - last.loaded.graph.inputs)
        tensors = converted(last.loaded.graph, self.precision.storage).tensors
        rebatched = first.loaded.batch / (full.exported_batch or first.loaded.batch)
        caches = [replace(tensors[name], shape=full.shapes[name]) for name in decoder.caches if name in full.shapes]
        cache_bytes = round(sum(cache.bytes for cache in caches) * rebatched)

        loaded = replace(
            first.loaded,
            assumptions=tuple(dict.fromkeys([*notes, *first.loaded.assumptions, *middle.loaded.assumptions])),
            warnings=tuple((dict(first.loaded.warnings) | dict(middle.loaded.warnings)).items()),
        )
        times = first.timeline.latency_us * first_runs, middle.timeline.latency_us
        return Outcome(loaded, _in_turn(phases, memory), Generation(prompt, output, *times, cache_bytes))


def _unchecked(outcome: Outcome) -> Outcome:
    """No decoding is among the whole models that were timed, so all of it counts as far from them."""
    run = outcome.timeline
    return replace(outcome, timeline=replace(run, interval=run.interval._replace(far_share=1.0)))


def _in_turn(phases: Sequence[tuple[str, Timeline, int]], memory: int) -> Timeline:
    """Each phase runs a number of times. Its kernels are listed once, where they first start."""
    steps, latency, fallback, unmeasured = [], 0.0, 0.0, 0.0
    for phase, part, runs in phases:
        steps += [replace(x, start_us=latency + x.start_us, phase=phase, runs=runs) for x in part.steps if runs]
        latency += part.latency_us * runs
        fallback += part.latency_us * runs * part.fallback_share
        unmeasured += part.latency_us * runs * part.unmeasured_share
    first = phases[0][1]
    return replace(
        first,
        steps=tuple(steps),
        latency_us=latency,
        critical_path_us=sum(part.critical_path_us * runs for _, part, runs in phases),
        macs=sum(part.macs * runs for _, part, runs in phases),
        peak_memory_bytes=memory,
        fallback_share=fallback / latency,
        unmeasured_share=unmeasured / latency,
    )


def precision_for(network: Network, dtype: str | None, device: Device, runtime: str) -> Precision:
    precision = choose_precision(dtype, device, runtime, network.dtype)
    if not device.sums_slower_in_fp32:
        return precision
    return replace(precision, has_cache=network.decodes or bool(cache_inputs(model_inputs(network.model))))
