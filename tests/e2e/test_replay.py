import networkx as nx

from cdmpp.e2e.fuse import fuse
from cdmpp.e2e.memory import peak_memory
from cdmpp.e2e.replay import replay
from helpers import graph_of, model

DIAMOND = nx.DiGraph([("a", "b"), ("a", "c"), ("b", "d"), ("c", "d")])
TIMES = {"a": 1.0, "b": 2.0, "c": 4.0, "d": 8.0}


def test_one_unit_with_no_gap_gives_the_sum():
    assert replay(DIAMOND, TIMES) == {"a": (0, 1), "b": (1, 3), "c": (3, 7), "d": (7, 15)}


def test_a_gap_falls_between_kernels():
    assert replay(DIAMOND, TIMES, gap=0.5)["d"].end == 15 + 3 * 0.5


def test_two_units_give_the_critical_path():
    spans = replay(DIAMOND, TIMES, unit_of=lambda task: task == "c")
    assert (spans["b"].start, spans["c"].start, spans["d"].end) == (1, 1, 13)


def test_the_task_that_was_ready_first_runs_first():
    graph = nx.DiGraph([("a", "b")])
    graph.add_node("c")
    assert list(replay(graph, TIMES)) == ["a", "c", "b"]


def test_a_view_takes_no_time_and_leaves_no_gap():
    assert replay(nx.DiGraph([("a", "view"), ("view", "b")]), TIMES, gap=0.5)["b"] == (1.5, 3.5)


def peak(body):
    graph = graph_of(model(f"g (float[40,40] x) => (float[] y) {{ {body} }}", w=(40, 40)))
    return peak_memory(graph, fuse(graph)) / 6400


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
