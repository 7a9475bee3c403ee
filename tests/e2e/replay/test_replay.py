import random
from itertools import combinations, pairwise

import pytest

from cdmpp.e2e.ir.dag import Dag
from cdmpp.e2e.replay.memory import peak_memory
from cdmpp.e2e.replay.queues import Job, critical_path, replay, replay_in_turn
from cdmpp.e2e.runtimes import find_runtime
from helpers import graph_of, model


def dag(edges, items=()):
    graph = Dag()
    for item in items:
        graph.add(item)
    for source, reader in edges:
        graph.add(source)
        graph.add(reader, [source])
    return graph


DIAMOND = dag([("a", "b"), ("a", "c"), ("b", "d"), ("c", "d")])
TIMES = {"a": 1.0, "b": 2.0, "c": 4.0, "d": 8.0}


def jobs(**demands):
    return {task: Job(time, **demands) for task, time in TIMES.items()}


def times(spans):
    return {task: (span.start, span.end) for task, span in spans.items()}


def test_one_unit_with_no_gap_gives_the_sum():
    assert times(replay(DIAMOND, jobs())) == {"a": (0, 1), "b": (1, 3), "c": (3, 7), "d": (7, 15)}


def test_a_gap_falls_between_kernels():
    assert replay(DIAMOND, jobs(), gap=0.5)["d"].end == 15 + 3 * 0.5


def test_small_kernels_on_two_streams_give_the_critical_path():
    spans = replay(DIAMOND, jobs(compute=0.5), units={"stream": 2})
    assert spans == {"a": (0, 1, 0), "b": (1, 3, 0), "c": (1, 5, 1), "d": (5, 13, 0)}
    assert critical_path(DIAMOND, spans) == (["a", "c", "d"], 13)


@pytest.mark.parametrize("demands", [{"compute": 1.0}, {"compute": 0.1, "bandwidth": 1.0}])
def test_kernels_that_fill_the_device_gain_nothing_from_streams(demands):
    assert times(replay(DIAMOND, jobs(**demands), units={"stream": 2})) == {
        "a": (0, 1),
        "b": (1, 5),
        "c": (1, 7),
        "d": (7, 15),
    }


@pytest.mark.parametrize(("bandwidth", "end"), [(0.0, 13), (1.0, 15)])
def test_engines_share_bandwidth_but_not_compute(bandwidth, end):
    split = {task: Job(time, "matrix" if task == "c" else "vector", 1.0, bandwidth) for task, time in TIMES.items()}
    assert replay(DIAMOND, split, units={"matrix": 1, "vector": 1})["d"].end == end


def test_a_chain_cannot_dodge_its_gaps_on_another_stream():
    chain = dag(pairwise("abcd"))
    spans = replay(chain, jobs(compute=0.1), gap=0.5, units={"stream": 4})
    assert spans == replay(chain, jobs(), gap=0.5)
    assert critical_path(chain, spans, 0.5) == (list("abcd"), 16.5)


def test_the_task_that_was_ready_first_runs_first():
    graph = dag([("a", "b")])
    graph.add("c")
    assert list(replay(graph, jobs())) == ["a", "c", "b"]


def test_a_view_takes_no_time_and_leaves_no_gap():
    assert times(replay(dag([("a", "view"), ("view", "b")]), jobs(), gap=0.5))["b"] == (1.5, 3.5)


@pytest.mark.parametrize("gap", [0.0, 0.25, -0.25])
@pytest.mark.parametrize("seed", range(10))
def test_the_replay_in_turn_is_that_on_one_unit(seed, gap):
    draw = random.Random(seed)
    graph = dag([(a, b) for b in range(30) for a in range(b) if draw.random() < 0.1], range(30))
    durations = {task: draw.uniform(1, 9) for task in graph if draw.random() < 0.7}
    general = replay(graph, {task: Job(time) for task, time in durations.items()}, gap)
    assert list(replay_in_turn(graph, durations, gap).items()) == list(general.items())


@pytest.mark.parametrize("seed", range(20))
def test_any_replay_keeps_to_its_dependencies_and_resources(seed):
    draw = random.Random(seed)
    graph = dag(edges := [(a, b) for b in range(30) for a in range(b) if draw.random() < 0.1], range(30))
    work = {task: Job(draw.uniform(1, 9), "stream", draw.random(), draw.random()) for task in graph}
    spans = replay(graph, work, 0.25, {"stream": 3})
    latency = max(span.end for span in spans.values())
    assert all(spans[b].start >= spans[a].end + 0.25 for a, b in edges)
    assert all(x.end <= y.start or y.end <= x.start for x, y in combinations(spans.values(), 2) if x.unit == y.unit)
    for resource in ("compute", "bandwidth"):
        assert latency >= sum(job.duration * getattr(job, resource) for job in work.values())
    assert critical_path(graph, spans, 0.25)[1] <= latency + 1e-9 <= sum(job.duration + 0.25 for job in work.values())


def peak(body):
    graph = graph_of(model(f"g (float[40,40] x) => (float[] y) {{ {body} }}", w=(40, 40)))
    return peak_memory(graph, find_runtime("vendor").fuse(graph)) / 6400


def test_memory_is_reused_once_a_tensor_is_dead():
    # The weight, the input, the output, and the two intermediates that are alive at once.
    assert peak("a = MatMul(x, w) b = MatMul(a, w) c = MatMul(b, w) d = MatMul(c, w) y = MatMul(d, w)") == 5


def test_a_residual_keeps_its_tensor_alive():
    assert peak("a = MatMul(x, w) b = MatMul(a, w) c = MatMul(b, w) d = MatMul(c, w) y = Add(d, a)") == 6


def test_a_view_keeps_its_sources_alive_and_takes_no_memory():
    body = "a = MatMul(x, w) b = MatMul(a, w) v = Concat<axis = 0>(a, b) c = MatMul(v, w) y = Gemm<transA = 1>(c, c)"
    assert peak(body) == 3 + 2 + 2


def test_independent_branches_run_one_at_a_time():
    branches = " ".join(f"a{i} = MatMul(x, w) b{i} = MatMul(a{i}, w) s{i + 1} = Add(s{i}, b{i})" for i in range(8))
    assert peak(f"s0 = Relu(x) {branches} y = Relu(s8)") == 6


def test_a_tied_weight_counts_once():
    assert peak("a = MatMul(x, w) t = Transpose(w) y = MatMul(a, t)") == 4
