import random

import networkx as nx
import pytest

from cdmpp.e2e.ir.dag import Dag


@pytest.mark.parametrize("seed", range(20))
def test_its_orders_are_those_of_networkx(seed):
    draw, ours, theirs = random.Random(seed), Dag(), nx.DiGraph()
    for item in range(30):
        sources = [source for source in range(item) if draw.random() < 0.1]
        ours.add(item, sources)
        theirs.add_node(item)
        theirs.add_edges_from((source, item) for source in sources)
    keys = [draw.randrange(10) for _ in ours]
    ordered = ours.sorted(keys.__getitem__)
    assert list(ordered) == list(nx.lexicographical_topological_sort(theirs, keys.__getitem__))
    assert all(list(ordered.predecessors(item)) == list(theirs.predecessors(item)) for item in ours)

    backwards = nx.DiGraph()
    backwards.add_nodes_from(reversed(list(ordered)))
    backwards.add_edges_from([(reader, source) for source in backwards for reader in theirs.successors(source)])
    assert ordered.depth_first() == list(nx.dfs_postorder_nodes(backwards))


def test_a_cycle_cannot_be_sorted():
    graph = Dag()
    graph.add(1, [2])
    graph.add(2, [1])
    with pytest.raises(RuntimeError, match="cycle"):
        graph.sorted(int)
