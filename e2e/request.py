"""Carry out a request: make its plan, time each phase, and put the phases in turn."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from cdmpp.e2e.case import Case, check_case
from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.ir.graph import Graph, Tensor, bits_of
from cdmpp.e2e.kernels.precision import Precision, for_language_model
from cdmpp.e2e.loading.decoder import Decoder, cache_inputs
from cdmpp.e2e.loading.load import Loaded, model_inputs
from cdmpp.e2e.loading.network import load_network
from cdmpp.e2e.loading.sizes import OpenSizeError, Sizes, bind
from cdmpp.e2e.passes.convert import converted
from cdmpp.e2e.passes.narrow_types import NarrowTypes, narrow_types
from cdmpp.e2e.pipeline import timeline
from cdmpp.e2e.plan import Phase, Plan, decoding_plan, inference_plan, training_plan
from cdmpp.e2e.pricing.interval import Interval
from cdmpp.e2e.replay.timeline import Timeline, in_turn
from cdmpp.errors import Error, ModelError
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import DTYPES
from cdmpp.zoo.networks.network import Network
from cdmpp.zoo.networks.repeats import Repeats, all_inputs, with_ends_written

_KEPT_SIZES = 16
_KEPT_NETWORKS = 4


@dataclass(frozen=True)
class Generation:
    prompt_tokens: int
    output_tokens: int
    first_token_us: float
    next_token_us: float
    kv_cache_bytes: int  # on each GPU
    kv_dtype: str | None
    first_token_shares: tuple[float, ...]  # by the classes of an interval
    next_token_shares: tuple[float, ...]


@dataclass(frozen=True)
class Outcome:
    loaded: Loaded  # of the first phase, with the assumptions and warnings of all
    timeline: Timeline
    generation: Generation | None = None
    shard: Graph | None = None  # of one GPU, in the outcome of a single phase

    def interval(self, metric: str | None = None) -> Interval:
        """Of the latency, or of a language model's ttft_ms or tpot_ms."""
        if not self.generation or metric not in ("ttft_ms", "tpot_ms"):
            return self.timeline.interval
        shares = self.generation.first_token_shares if metric == "ttft_ms" else self.generation.next_token_shares
        return self.timeline.interval._replace(shares=shares)


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """Nearly all that a phase allocates stays alive, and searching it for cycles would grow faster than the model."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Graphs:
    """One network at the sizes that were last asked for. Further devices and dtypes then need no loading.

    Only the networks that were used last keep theirs, since a ranking holds all of its models to the end.
    """

    _recent: ClassVar[dict["weakref.ref[Graphs]", None]] = {}

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Loaded, Cutter] | ModelError] = {}

    def _note_use(self) -> None:
        self._recent.pop(own := weakref.ref(self), None)
        self._recent[own] = None
        for old in list(self._recent)[:-_KEPT_NETWORKS]:
            self._recent.pop(old, None)
            if graphs := old():
                graphs._kept = {}

    def at(self, network: Network, sizes: Sizes, types: NarrowTypes, *, train: bool) -> tuple[Loaded, Cutter]:
        self._note_use()
        key = repr((sizes, types, train, list(network.repeats)))
        if (found := self._kept.pop(key, None)) is None:
            try:
                loaded = types.apply(load_network(network, sizes, train=train), network)
                found = loaded, Cutter(loaded.graph, Repeats(network.repeats))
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
    case: Case
    device: Device
    estimator: Estimator
    graphs: Graphs = field(default_factory=Graphs)

    def __post_init__(self) -> None:
        if self.network.decodes or self.case.prompt_tokens or self.case.output_tokens:
            object.__setattr__(self, "estimator", self.estimator.for_decoding())

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.case.batch, self.case.dims, self.case.shapes, self.network.default_dims)

    @functools.cached_property
    def types(self) -> NarrowTypes:
        types = narrow_types(self.network, self.case, self.precision)
        return replace(types, file_bits=self.estimator.runtime.int4_bits) if self.case.weight_dtype == "int4" else types

    @property
    def weight_dtype(self) -> str | None:
        return self.types.weight_dtype

    @functools.cached_property
    def written(self) -> Network:
        """The network as it is loaded. Where layers fuse or overlap with their neighbours, the outer two differ."""
        ends_differ = self.estimator.runtime.fuses_across_layers or self.case.streams > 1
        return with_ends_written(self.network) if ends_differ else self.network

    @functools.cached_property
    def precision(self) -> Precision:
        network = self.network
        precision = self.estimator.runtime.precision(self.case, self.device, network.dtype)
        if precision.quantises_all_products and cache_inputs(model_inputs(network.model)):
            precision = for_language_model(precision)
        if not self.device.sums_slower_in_fp32:
            return precision
        return replace(precision, has_cache=network.decodes or bool(cache_inputs(model_inputs(network.model))))

    def run(self) -> Outcome:
        check_case(self.case)
        tokens = self.case.prompt_tokens, self.case.output_tokens
        runtime = self.estimator.runtime
        if not runtime.is_pytorch and (flag := "--train" if self.case.train else self.case.autocast and "--autocast"):
            raise Error(
                f"{flag} applies to PyTorch, and not to {runtime.title}. Use --runtime torch-eager or torch-compile."
            )
        if runtime.only_decodes and not self.network.decodes and tokens == (None, None):
            raise Error(f"{runtime.title} runs language models. Give a config.json, hf:ORG/NAME, or --prompt-tokens.")
        if self.case.gpus > 1:
            self._check_gpus()
        if self.case.train:
            return self._follow(training_plan(self.network, self.sizes, tokens))
        sized = self.sizes.shapes or self.sizes.dims.keys() - {"batch"}
        if tokens != (None, None) or (self.network.decodes and not sized):
            return self._follow(decoding_plan(self.written, self.sizes, tokens))
        try:
            return self._follow(inference_plan(self.sizes))
        except OpenSizeError as error:
            if not cache_inputs(model_inputs(self.network.model)):
                raise
            raise ModelError(f"{error} Or time its decoding, with --prompt-tokens and --output-tokens.") from None

    def _check_gpus(self) -> None:
        flag, runtime = f"--gpus {self.case.gpus}", self.estimator.runtime
        if self.device.is_cpu:
            raise Error(f"{flag} cannot apply: {self.device.name} is a CPU.")
        if not runtime.takes_gpus:
            raise Error(f"{flag} cannot apply under {runtime.name}, which runs a model on one. Use --runtime vendor.")
        if self.case.train:
            raise Error(f"{flag} cannot apply with --train: only inference is split over several.")

    def _follow(self, plan: Plan) -> Outcome:
        outcomes = [self._time(phase) for phase in plan.phases]
        whole = in_turn([(x.name, own.timeline, x.runs) for x, own in zip(plan.phases, outcomes, strict=True)])
        if plan.tokens or self.network.decodes:  # Decoding was timed whole only under the engines that serve.
            far_share = whole.fallback_share if self.estimator.runtime.prompt_piece else 1.0
            whole = replace(whole, interval=whole.interval._replace(far_share=far_share))
        # The first phase of each name speaks for the others, which differ only in their sizes.
        names = [phase.name for phase in plan.phases]
        loads = [outcomes[names.index(name)].loaded for name in dict.fromkeys(names)]
        loaded = replace(
            loads[0],
            assumptions=tuple(dict.fromkeys([*plan.assumptions, *(note for x in loads for note in x.assumptions)])),
            warnings=_merged_warnings(loads),
        )
        if not plan.tokens:
            return Outcome(loaded, whole)
        generation = self._generation(plan, *outcomes)
        if piece := self.estimator.runtime.prompt_piece:
            whole = replace(whole, peak_memory_bytes=_peak_in_pieces(outcomes[0], outcomes[-1], generation, piece))
        return Outcome(loaded, whole, generation)

    @without_collector()
    def _time(self, phase: Phase) -> Outcome:
        loaded, cutter = self.graphs.at(self.written, phase.sizes, self.types, train=phase.trains)
        training = None
        if phase.trains:
            from cdmpp.e2e.passes.training.backward import TrainingStep

            training = TrainingStep(self.case.optimizer, loaded.frozen)
        passes = self.estimator.runtime.passes(self.case, training)
        if loaded.folded_calls and self.estimator.runtime.is_pytorch:
            from cdmpp.e2e.passes.pytorch.folded_calls import IssueFoldedCalls

            passes = IssueFoldedCalls(loaded.folded_calls), *passes
        timed = timeline(cutter, self.precision, self.estimator, self.case.streams, passes, self.case.gpus)
        return Outcome(loaded, timed, shard=cutter.sharded(self.case.gpus).graph)

    def _generation(self, plan: Plan, prefill: Outcome, middle: Outcome, last: Outcome) -> Generation:
        assert plan.tokens and last.shard
        inputs = model_inputs(self.written.model)
        decoder, declared = Decoder(inputs), {name: typed.shape for name, typed in inputs.items()}
        full = bind(declared, decoder.step(self.sizes, sum(plan.tokens), 1), inputs.keys() - last.loaded.graph.inputs)
        tensors = converted(last.loaded.graph, self.precision.storage).tensors
        rebatched = prefill.loaded.batch / (full.exported_batch or prefill.loaded.batch)
        names = [name for name in all_inputs(self.written, decoder.caches).values() if name in full.shapes]
        caches = [replace(tensors[name], shape=full.shapes[name]) for name in names]
        shares = [last.shard.tensors[x].size / tensors[x].size if tensors[x].size else 1 for x in names]
        cache_bytes = round(sum(cache.bytes * share for cache, share in zip(caches, shares, strict=True)) * rebatched)
        first_token_us = prefill.timeline.latency_us * plan.phases[0].runs
        times_us, by_class = (
            (first_token_us, middle.timeline.latency_us),
            (x.timeline.interval.shares for x in (prefill, middle)),
        )
        return Generation(*plan.tokens, *times_us, cache_bytes, _cache_dtype(caches), *by_class)


def _peak_in_pieces(prefill: Outcome, last: Outcome, generation: Generation, piece: int) -> int:
    """An engine reads prompts a piece at a time, and keeps room for one piece's activations beside the full cache."""
    tokens, at_once = prefill.loaded.batch * generation.prompt_tokens, prefill.timeline.peak_memory_bytes
    full = last.timeline.peak_memory_bytes
    if tokens <= piece:
        return max(at_once, full)
    later_share = generation.output_tokens / (generation.prompt_tokens + generation.output_tokens)
    activations = max(0, at_once - (full - later_share * generation.kv_cache_bytes))
    return min(max(at_once, full), round(full + activations * piece / tokens))


def _cache_dtype(caches: Sequence[Tensor]) -> str | None:
    """The narrowest of their types, since a recurrent layer's state may be wider than the keys and values."""
    stored = min((cache.packed or cache.dtype for cache in caches), key=bits_of, default=None)
    return next((name for name, dtype in DTYPES.items() if dtype.storage == stored), stored)


def _merged_warnings(loads: Sequence[Loaded]) -> tuple[tuple[str, str], ...]:
    """A later phase's warning replaces an earlier phase's with the same code."""
    if len(loads) == 1:
        return loads[0].warnings
    return tuple(dict(warning for loaded in loads for warning in loaded.warnings).items())
