"""What holds for every graph, tried on seeded random ones. ONNX Runtime decides which nodes are valid."""

import functools
import random
from collections import Counter

import networkx as nx
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import cdmpp
from cdmpp.e2e.runtimes import find_runtime
from helpers import assert_tasks_match_onnxruntime, graph_of, run_onnxruntime

SEEDS = range(60)
ATTEMPTS = 32


class Grower:
    """Proposes nodes at random, and keeps those that run."""

    def __init__(self, seed):
        self.chance, self.opset = random.Random(seed), [11, 13, 17, 19, 21][seed % 5]
        shape = [self.chance.randint(1, 3), 4, *self.ints(self.chance.randint(1, 3), 5, 9)]
        self.feeds, self.shapes = {"x": np.ones(shape, np.float32)}, {"x": tuple(shape)}
        self.nodes, self.weights = [], []
        for _ in range(ATTEMPTS):
            self.try_one()

    def ints(self, count, low, high):
        return [self.chance.randint(low, high) for _ in range(count)]

    def constant(self, value):
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        return self.constant(np.random.default_rng(len(self.weights)).normal(0, 0.3, shape).astype(np.float32))

    def window(self, count, kernel):
        padding = self.chance.choice([{"auto_pad": "SAME_UPPER"}, {"auto_pad": "VALID"}, {}, {}])
        pads = {"pads": [self.chance.randrange(size) for size in kernel * 2]}
        return {"kernel_shape": kernel, "strides": self.ints(count, 1, 3), **(padding or pads)}

    def propose(self, x):
        pick, shape = self.chance.choice, self.shapes[x]
        rank, axis = len(shape), self.chance.randrange(-len(shape), len(shape))
        twin = pick([name for name, other in self.shapes.items() if other == shape])
        count, groups = max(rank - 2, 1), pick([1, 1, 2, shape[1 % rank]])
        kernel, channels = self.ints(count, 1, 3), shape[1 % rank]
        window, spread = self.window(count, kernel), {"dilations": self.ints(count, 1, 2)}
        spread = spread if "pads" in window else {}
        axes = ([self.constant([axis])], {}) if self.opset >= 18 else ([], {"axes": [axis]})
        return pick(
            [
                lambda: (pick(["Relu", "Sigmoid", "Tanh", "Neg", "Identity", "Softsign"]), [], {}),
                lambda: (pick(["Add", "Mul", "Sub", "Max"]), [twin], {}),
                lambda: ("Add", [pick([*self.shapes, self.weight(shape[-1])])], {}),
                lambda: (
                    "Conv",
                    [self.weight(2 * groups, channels // groups, *kernel)],
                    {"group": groups, **window, **spread},
                ),
                lambda: ("ConvTranspose", [self.weight(channels, 2, *kernel)], {"group": groups, **window, **spread}),
                lambda: ("MaxPool", [], {"ceil_mode": pick([0, 1]), **window, **spread}),
                lambda: ("AveragePool", [], {"ceil_mode": pick([0, 1]), **window}),
                lambda: ("MatMul", [self.weight(shape[-1], pick([4, shape[-1]]))], {}),
                lambda: ("MatMul", [pick(list(self.shapes))], {}),
                lambda: ("Softmax", [], {"axis": pick([axis, -1])}),
                lambda: ("LayerNormalization", [self.weight(*shape[axis:])], {"axis": axis}),
                lambda: (pick(["ReduceMean", "ReduceMax"]), axes[0], {"keepdims": pick([0, 1]), **axes[1]}),
                lambda: ("Transpose", [], {"perm": self.chance.sample(range(rank), rank)}),
                lambda: ("Reshape", [self.constant(pick([[0, -1], [-1, shape[-1]], [0, 2, -1]]))], {}),
                lambda: ("Flatten", [], {"axis": axis}),
                lambda: ("Concat", [twin], {"axis": axis}),
                lambda: ("Slice", [self.constant([n]) for n in (*self.ints(2, -9, 9), axis, pick([1, 1, 2, -1]))], {}),
                lambda: ("Gather", [self.constant(pick([0, [-1], [[0, 0]]]))], {"axis": axis}),
                lambda: ("Pad", [self.constant(self.ints(2 * rank, 0, 1))], {}),
                lambda: (
                    "Resize",
                    [
                        self.constant(np.float32(v))
                        for v in ([], [1, 1, *(pick([0.5, 0.7, 1, 2, 2.3]) for _ in shape[2:])])
                    ],
                    {},
                ),
            ]
        )()

    def try_one(self):
        x = self.chance.choice(list(self.shapes)[-4:])
        op, more, attributes = self.propose(x)
        node = helper.make_node(op, [x, *more], [f"t{len(self.nodes)}"], f"n{len(self.nodes)}", **attributes)
        try:
            (value,) = run_onnxruntime(self.model([node]), self.feeds, list(node.output)).values()
        except Exception:  # it raises many kinds
            return
        if value.ndim and 1 < value.size < 20_000:
            self.nodes.append(node)
            self.shapes[node.output[0]] = value.shape

    def model(self, more=(), outputs=()):
        nodes, used = [*self.nodes, *more], {name for node in (*self.nodes, *more) for name in node.input}
        inputs = [helper.make_tensor_value_info("x", 1, self.shapes["x"])]
        results = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
        graph = helper.make_graph(nodes, "g", inputs, results, [w for w in self.weights if w.name in used])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def with_some_outputs(self):
        return self.model(outputs=list(self.shapes)[:0:-3][:4])


grown = functools.cache(Grower)


@pytest.mark.parametrize("seed", SEEDS)
def test_shapes_equal_onnxruntimes(seed):
    names = list(grown(seed).shapes)[1:]
    graph = graph_of(grown(seed).model(outputs=names))
    assert [graph.tensors[name].shape for name in graph.outputs] == [grown(seed).shapes[name] for name in names]


@pytest.mark.parametrize("seed", SEEDS)
def test_fusion_keeps_every_live_node_in_one_task_of_an_acyclic_graph(seed):
    proto = grown(seed).with_some_outputs()
    graph, live = graph_of(proto), {info.name for info in proto.graph.output}
    for node in reversed(proto.graph.node):
        live |= {node.name, *node.input} if node.output[0] in live else set()
    tasks = find_runtime("vendor").fuse(graph)
    assert nx.is_directed_acyclic_graph(nx.DiGraph({task: list(tasks.successors(task)) for task in tasks}))
    assert Counter(node for task in tasks for node in task.nodes) == Counter(graph.nodes)
    owners = Counter(name for task in tasks for name in task.node_names)
    computing = {node.name for node in proto.graph.node if node.op_type != "Transpose"}  # two may cancel
    assert set(owners) <= live and all(owners[name] for name in computing & live)


@pytest.mark.parametrize("seed", SEEDS)
def test_names_and_order_change_nothing(seed):
    proto, chance = grown(seed).with_some_outputs(), random.Random(seed)
    other = onnx.ModelProto.FromString(proto.SerializeToString())
    names = functools.cache(lambda name: f"{chance.random()} /:#")
    for item in (*other.graph.input, *other.graph.output, *other.graph.initializer):
        item.name = names(item.name)
    for node in other.graph.node:
        node.name = chance.choice(["", "same", names(node.name)])
        node.input[:], node.output[:] = map(names, list(node.input)), map(names, list(node.output))
    other.graph.node.sort(key=lambda node: node.output[0])
    before, after = (cdmpp.estimate(each, "t4") for each in (proto, other))
    assert [(k.name, k.start_us, k.latency_us) for k in before.kernels] == [
        (k.name, k.start_us, k.latency_us) for k in after.kernels
    ]
    assert (before.macs, before.peak_memory_bytes) == (after.macs, after.peak_memory_bytes)


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_tasks_give_onnxruntimes_values(seed):
    assert_tasks_match_onnxruntime(grown(seed).with_some_outputs(), tolerance=1e-3)
