import itertools
from types import SimpleNamespace

import pytest

from cdmpp.errors import ModelError
from cdmpp.ranking.deployments import (
    BATCH_LADDER,
    GPU_COUNTS,
    Deployment,
    DeploymentSearch,
    fewest_gpus,
    search_together,
)


def served(batch, gpus, memory=80, slowness=1.0, weights=140):
    """About a 70B model, in GB. A step reads the weights until arithmetic takes longer, and more GPUs talk more."""
    talk = 0.4 * (gpus - 1) * (1 + batch / 64)
    ttft = slowness * (20 + 130 * batch) / gpus + talk
    tpot = slowness * (max(50, 0.3 * batch) + 0.07 * batch) / gpus + talk
    peak = (weights + 0.25 * batch) / gpus + 0.01 * batch
    return SimpleNamespace(
        batch=batch,
        ttft_ms=ttft,
        tpot_ms=tpot,
        latency_ms=ttft + 127 * tpot,
        peak_memory_bytes=peak,
        usable_memory_bytes=memory,
        fits=peak <= memory,
    )


def searched(limits, estimate=served, **choices):
    search = DeploymentSearch(limits, GPU_COUNTS, **choices)
    search_together([search], lambda _, deployment: estimate(*deployment))
    return search


def only_up_to(most_gpus, **device):
    def estimate(batch, gpus):
        if gpus > most_gpus:
            raise ModelError(f"No split over {gpus}.")
        return served(batch, gpus, **device)

    return estimate


@pytest.mark.parametrize("memory", [24, 48, 80, 192])
@pytest.mark.parametrize("slowness", [0.4, 1, 2])
@pytest.mark.parametrize(
    "limits", [{"ttft_ms": 500}, {"tpot_ms": 30}, {"ttft_ms": 3000, "tpot_ms": 50}, {"tpot_ms": 1e6}]
)
def test_a_few_estimates_find_what_trying_everything_finds(memory, slowness, limits):
    def rate(batch, gpus):
        x = served(batch, gpus, memory, slowness)
        meets = x.fits and all(getattr(x, name) <= ms for name, ms in limits.items())
        return batch / x.latency_ms / gpus if meets else 0

    search = searched(limits, lambda *deployment: served(*deployment, memory, slowness))
    assert rate(*search.best()) >= 0.98 * max(itertools.starmap(rate, itertools.product(BATCH_LADDER, GPU_COUNTS)))
    assert len(search.tried) <= 16


def test_only_the_given_batches_are_tried():
    search = searched({"ttft_ms": 500}, batches=[3, 10, 100])
    assert {x.batch for x in search.tried} <= {3, 10, 100} and search.best() == Deployment(10, 4)


def test_a_refused_split_is_passed_over():
    assert searched({"ttft_ms": 500}, only_up_to(2)).best().gpus == 2
    with pytest.raises(ModelError, match="over 1"):
        searched({"ttft_ms": 500}, only_up_to(0)).best()


def test_the_nearest_miss_is_shown_where_nothing_will_do():
    assert searched({"ttft_ms": 1}).best() == Deployment(1, 8)
    assert searched({"ttft_ms": 500}, only_up_to(8, memory=8)).best() == Deployment(1, 8)


def test_devices_take_the_same_sizes_in_a_row():
    order = []
    searches = [DeploymentSearch({"tpot_ms": 40}, GPU_COUNTS) for _ in range(3)]
    search_together(searches, lambda _, deployment: order.append(deployment) or served(*deployment))
    assert len(list(itertools.groupby(order))) == len(set(order)) == len(order) / 3


@pytest.mark.parametrize(
    ("memory", "most", "fewest", "estimated"),
    [(192, 8, 1, [1]), (80, 8, 2, [1, 2]), (24, 8, 8, [1, 8]), (8, 8, 8, [1, 8]), (80, 1, 1, [1, 2, 4, 8])],
)
def test_the_fewest_gpus_that_fit(memory, most, fewest, estimated):
    asked, estimate = [], only_up_to(most, memory=memory)
    assert fewest_gpus(lambda gpus: asked.append(gpus) or estimate(1, gpus), GPU_COUNTS) == fewest
    assert asked == estimated
