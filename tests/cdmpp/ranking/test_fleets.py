"""A fleet for a load: its queue against a simulation, and what `rank --requests-per-s` makes of it."""

import json
import random
from collections import deque
from itertools import pairwise

import numpy as np
import pytest
import simpy

import cdmpp
from cdmpp.ranking.queueing import MOST_UTILISATION, Fleet, smallest_fleet
from helpers import ROOT

PRICES = {"t4": 0.35, "l4": 0.7, "a100": 1.8}
BERT = {"dims": {"seq": 64}, "dtype": "fp16"}


def simulated_p95_ms(requests_per_s, service_ms, batch, replicas, count=60_000):
    """As docs/ranking.md tells a server to batch. The first tenth of the requests only warm the queue up."""
    clock, draw, waiting, times = simpy.Environment(), random.Random(0), deque(), []
    free = simpy.Resource(clock, replicas)

    def serve(arrivals):
        with free.request() as turn:
            yield turn
            yield clock.timeout(service_ms)
        times.extend(clock.now - arrival for arrival in arrivals)

    def arrive():
        for _ in range(count):
            yield clock.timeout(draw.expovariate(requests_per_s / 1e3))
            if batch == 1:
                clock.process(serve([clock.now]))
            else:
                waiting.append(clock.now)

    def close_batches():
        while True:
            yield clock.timeout(service_ms / replicas)
            if waiting:
                clock.process(serve([waiting.popleft() for _ in range(min(batch, len(waiting)))]))

    if batch > 1:
        clock.process(close_batches())
    clock.run(clock.process(arrive()))
    return np.quantile(times[len(times) // 10 :], 0.95)


@pytest.mark.parametrize("load", [0.1, 0.3, 0.5, 0.7, 0.9])
@pytest.mark.parametrize(("batch", "replicas"), [(1, 1), (1, 6), (2, 1), (8, 3), (64, 2)])
def test_the_95th_percentile_is_that_of_a_simulation(batch, replicas, load):
    fleet = Fleet(load * batch * replicas / 4e-3, 4.0, batch, replicas)
    count = 300_000 if load > 0.8 and batch * replicas < 4 else 20_000  # A short queue near its limit settles slowly.
    assert fleet.utilisation == pytest.approx(load)
    assert fleet.wait_ms + 4 == pytest.approx(simulated_p95_ms(*fleet, count), rel=0.1)


def test_one_replica_at_batch_1_is_erlangs_queue():
    fleet = Fleet(500, 1.0, 1, 1)
    assert [fleet.share_within(ms) for ms in (0, 1)] == pytest.approx([0.5, 0.5 * np.exp(0.5)])


def test_a_fleet_is_the_smallest_and_more_load_never_needs_a_smaller():
    draw = random.Random(0)
    for _ in range(20):
        service_ms, batch, wait_ms = draw.uniform(1, 50), draw.choice([1, 2, 6, 48]), draw.uniform(0.1, 40)
        fleets = [smallest_fleet(rate, service_ms, batch, wait_ms) for rate in np.geomspace(0.01, 1e6, 30)]
        assert all(less.replicas <= more.replicas for less, more in pairwise(fleets))
        for fleet in fleets:
            assert fleet.wait_ms <= wait_ms * 1.0001 and fleet.utilisation <= MOST_UTILISATION
            assert fleet.replicas == 1 or not fleet._replace(replicas=fleet.replicas - 1).holds(wait_ms)


def test_the_cheapest_fleet_carries_the_load_and_not_the_largest_batch():
    ranking = cdmpp.rank(
        "zoo:bert_base", list(PRICES), requests_per_s=200, max_batch_under_ms=20, prices=PRICES, **BERT
    )
    assert [(x.device, x.replicas, x.cost_per_hour) for x in ranking][:2] == [("t4", 1, 0.35), ("l4", 1, 0.7)]
    assert ranking.sort == "cost" and not ranking[0].too_close_to_call
    assert ranking[0].cost_per_million == pytest.approx(0.35 / 3600 / 200 * 1e6)


def test_each_row_holds_in_a_simulation_with_its_copies_and_more_load_needs_no_fewer():
    rows = []
    for rate in (3, 300, 1000, 3000, 10_000, 30_000):
        (row,) = cdmpp.rank("zoo:resnet18", "t4", dtype="fp16", requests_per_s=rate, max_batch_under_ms=8)
        alone = cdmpp.estimate("zoo:resnet18", "t4", dtype="fp16", batch=row.batch)
        simulated = simulated_p95_ms(rate, alone.latency_ms + alone.transfer_ms, row.batch, row.replicas, 30_000)
        assert row.p95_ms <= 8 and row.p95_ms == pytest.approx(simulated, rel=0.1)
        rows.append(row.replicas)
    assert rows == sorted(rows) and rows[0] == 1 and rows[-1] > 5


def test_a_target_can_be_held_at_the_top_of_the_range():
    given = {"models": "zoo:bert_base", "devices": "t4", "max_batch_under_ms": 20, **BERT}
    middle, top = (cdmpp.rank(**given, hold_at=end)[0] for end in ("middle", "top"))
    assert top.batch < middle.batch and top.interval_ms[1] <= 20 < middle.interval_ms[1]
    middle, top = (cdmpp.rank(**given, hold_at=end, requests_per_s=9000)[0] for end in ("middle", "top"))
    assert middle.replicas < top.replicas == middle.replicas_at_top and top.interval_ms[1] < top.p95_ms <= 20


def test_a_target_that_only_the_copies_miss_says_so():
    alone = cdmpp.estimate("zoo:resnet18", "t4")
    limit = alone.latency_ms + alone.transfer_ms / 2
    (row,) = cdmpp.rank("zoo:resnet18", "t4", requests_per_s=1, max_batch_under_ms=limit)
    assert (row.rank, row.replicas) == (None, None) and "copies" in row.reason


def test_a_pipelines_times_and_memory_add():
    models = ["zoo:resnet18", "zoo:bert_base", "zoo:resnet18"]
    (row,) = cdmpp.rank(models, "t4", pipeline=True, items_per_request=[1, 5, 1], batch=2, **BERT)
    parts = [cdmpp.estimate("zoo:bert_base", "t4", batch=10, **BERT)]
    parts += [cdmpp.estimate("zoo:resnet18", "t4", batch=2, dtype="fp16")] * 2
    for name in ("latency_ms", "transfer_ms", "peak_memory_bytes"):
        assert getattr(row, name) == pytest.approx(sum(getattr(part, name) for part in parts))
    assert (row.batch, row.throughput_per_s) == (2, pytest.approx(2e3 / row.latency_ms))


@pytest.fixture
def decoder(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 16}
    (path := tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 1024, **sizes}))
    return path


def test_a_language_models_load(decoder, cli_json, tmp_path):
    flags = (
        "--device",
        "l4",
        "--max-ttft-ms",
        300,
        "--max-tpot-ms",
        8,
        "--gpus",
        "1,2",
        "--report",
        tmp_path / "r.html",
    )
    prices = ROOT / "examples/prices.csv"
    few, many = (
        cli_json("rank", decoder, *flags, "--prices", prices, "--requests-per-s", x)["rows"][0] for x in (1, 100)
    )
    assert few["replicas"] * few["gpus"] < many["replicas"] * many["gpus"]
    assert many["ttft_ms"] < many["ttft_p95_ms"] <= 300 and many["tpot_ms"] <= 8
    assert many["cost_per_hour"] == pytest.approx(0.7 * many["replicas"] * many["gpus"])
    assert many["cost_per_million_tokens"] == pytest.approx(many["cost_per_hour"] / 3600 / 100 / 128 * 1e6, 1e-4)


def test_the_models_before_a_language_model_delay_its_first_token(decoder):
    (row,) = cdmpp.rank(["zoo:bert_base", decoder], "l4", pipeline=True, prompt_tokens=64, gpus=1, runtime="vllm")
    embedder, alone = (
        cdmpp.estimate("zoo:bert_base", "l4"),
        cdmpp.estimate(decoder, "l4", prompt_tokens=64, runtime="vllm"),
    )
    assert (row.ttft_ms, row.tpot_ms) == pytest.approx((embedder.latency_ms + alone.ttft_ms, alone.tpot_ms))


def test_no_number_of_replicas_mends_a_token_that_is_too_slow_at_the_top(decoder):
    alone = cdmpp.estimate(decoder, "a100")
    (row,) = cdmpp.rank(decoder, "a100", requests_per_s=0.01, max_tpot_ms=1.01 * alone.tpot_ms)
    assert (row.gpus, row.replicas, row.replicas_at_top) == (1, 1, None)


def test_the_largest_batch_that_fits(cli_json):
    (row,) = cli_json("rank", "zoo:resnet18", "--device", "t4", "--train", "--largest-batch")["rows"]
    assert row["fits"] and not cdmpp.estimate("zoo:resnet18", "t4", train=True, batch=row["batch"] + 1).fits


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--requests-per-s 0", "not above zero"),
        ("--requests-per-s 1,000", "could mark thousands"),
        ("--requests-per-s 1e12", "must be from"),
        ("--requests-per-s 5 --train", "cannot apply with --train"),
        ("--requests-per-s 5 --largest-batch", "choose the batch"),
        ("--hold-at top", "needs a target"),
        ("zoo:gpt2 --items-per-request 1,2", "needs --pipeline"),
        ("zoo:gpt2 --pipeline --items-per-request 2", "a number for each model"),
        ("none.onnx --pipeline", "none.onnx"),
    ],
)
def test_bad_flags_are_named(refusal, flags, message):
    assert message in refusal("rank", "zoo:resnet18", "--device", "t4", *flags.split())
