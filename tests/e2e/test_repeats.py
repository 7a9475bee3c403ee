"""A layer that is written once costs what all of its copies would."""

from dataclasses import replace

import pytest

from cdmpp.comparing.basis import basis_of
from cdmpp.e2e.case import Case
from cdmpp.e2e.request import Request
from cdmpp.estimating.model import Run, target_of
from cdmpp.profiler.packing import pack_network, unpack_network
from cdmpp.profiler.whole_models.problem import PricedModel
from cdmpp.zoo.language_models.decoder import from_config
from cdmpp.zoo.networks.repeats import Repeats, unrolled

LLAMA = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_hidden_layers": 5,
    "vocab_size": 32001,
}
ALTERNATING = LLAMA | {"model_type": "gemma2", "head_dim": 64, "sliding_window": 64}


def run(network, runtime="vendor", **settings):
    case, target = Case(prompt_tokens=128, output_tokens=4, **settings), target_of("a100", runtime)
    request = Request(network, case, target.device, target.estimator)
    return Run("model", case, request, request.run())


@pytest.mark.parametrize(
    ("config", "runtime"),
    [(LLAMA, "vendor"), (LLAMA, "torch-eager"), (LLAMA, "torch-compile"), (ALTERNATING, "vendor")],
)
def test_a_repeated_layer_estimates_as_its_copies(config, runtime):
    network = from_config(config, "config")
    once, whole = run(network, runtime), run(unrolled(network), runtime)
    assert len(once.outcome.timeline.kernels) < len(whole.outcome.timeline.kernels)
    got, wanted = once.estimate(), whole.estimate()
    for name in ("macs", "kv_cache_bytes", "transfer_ms", "inputs"):
        assert getattr(got, name) == getattr(wanted, name), name
    # Gemma's last layer ends in a norm, which fuses with the final one only where that layer is written out.
    tolerance = 1e-4 if config is LLAMA else 0.02
    for name in ("latency_ms", "ttft_ms", "tpot_ms", "critical_path_ms", "peak_memory_bytes"):
        assert getattr(got, name) == pytest.approx(getattr(wanted, name), rel=tolerance), name
    assert replace(basis_of(once), fallbacks={}) == replace(basis_of(whole), fallbacks={})


def test_every_layer_is_listed_with_its_own_names_and_start():
    network = from_config(LLAMA, "config")
    got, wanted = (run(x).study("layers.3.mlp.down_proj") for x in (network, unrolled(network)))
    costs = [[(x.kernel, x.layer.removeprefix("last, "), x.total_us) for x in own.costs] for own in (got, wanted)]
    assert costs[0] == costs[1]
    assert got.estimate.explanation == wanted.estimate.explanation
    for own, other in zip(got.estimate.kernels, wanted.estimate.kernels, strict=True):
        assert (own.name, own.start_us) == (other.name, pytest.approx(other.start_us))
        assert set(own.nodes) - {"last"} == set(other.nodes) - {"last"}


@pytest.mark.parametrize("runtime", ["vendor", "torch-eager"])
def test_a_fit_counts_every_layer(runtime):
    found = run(from_config(LLAMA, "config"), runtime, batch=64)  # where host and device each wait at times
    estimator, device, timeline = found.request.estimator, found.request.device, found.outcome.timeline
    model = PricedModel.of(timeline, estimator.runtime.terms_on(device), 1.0, with_traits=False)
    assert model.total_us(estimator.constants(device)) == pytest.approx(timeline.latency_us, rel=1e-6)


def test_copies_take_their_places_among_the_written_layers():
    repeats = Repeats({"l.0.": ("l.0.", "l.2.", "l.10."), "l.1.": ("l.1.", "l.3.")})
    order = repeats.order([repeats.layer_of(name) for name in ("in", "l.0.a", "l.1.a", "l.4.a", "out")])
    assert order == [(0, ""), (1, "l.0."), (2, "l.1."), (1, "l.2."), (2, "l.3."), (3, "l.4."), (1, "l.10."), (4, "")]


def test_the_store_keeps_repeats():
    network = from_config(LLAMA, "config")
    assert unpack_network(pack_network(network)).repeats == network.repeats != {}
