"""Count a model's kernels by class: as the fusion rules expect them, and as ONNX Runtime writes them out."""

import copy
from collections import Counter

from cdmpp.e2e.fusion.channel_blocks import with_reorders
from cdmpp.e2e.ir import ops
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.profiler.measuring.backends.onnxruntime import optimised_graph
from cdmpp.profiler.measuring.models import RunnableModel
from cdmpp.profiler.measuring.ort.channel_blocks import NCHWC
from cdmpp.profiler.measuring.weights import read_stored

_VIEWS = ops.names("Flatten Identity Reshape Squeeze Unsqueeze")
_CLASSES = {
    "ReorderInput": "to-blocks",
    "ReorderOutput": "from-blocks",
    **dict.fromkeys([*ops.CONVOLUTIONS, "FusedConv"], "conv"),
    **dict.fromkeys([*ops.PRODUCTS, "FusedGemm", "FusedMatMul"], "matmul"),
    **dict.fromkeys(ops.POOLS, "pool"),
    **dict.fromkeys([*ops.ROWWISE, "GlobalAveragePool", "GlobalMaxPool"], "rows"),
    **dict.fromkeys(["SimplifiedLayerNormalization", "SkipLayerNormalization"], "rows"),
}


def expected_kernels(model: RunnableModel, block: int) -> Counter[str]:
    counts = Counter[str]()
    for task in with_reorders(find_runtime("onnxruntime").fuse(model.graph, block), model.graph.outputs, block):
        if task.layout == "blocked" and task.having(ops.names("BatchNormalization Conv")):
            counts["blocked conv"] += 1
        elif task.kind != "view":
            counts[task.layout if task.layout in ("to-blocks", "from-blocks") else task.kind] += 1
    return counts


def written_kernels(model: RunnableModel) -> Counter[str]:
    """A Split counts once for each part, as the rules see it."""
    stored, counts = read_stored(model), Counter[str]()
    graph = optimised_graph(copy.deepcopy(stored.model), stored.outside).graph
    data = {info.name for info in graph.input} - {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type != "Shape" and not data.isdisjoint(node.input):
            data.update(node.output)
            kind = "blocked conv" if (node.domain, node.op_type) == (NCHWC, "Conv") else _CLASSES.get(node.op_type)
            if node.op_type not in _VIEWS:
                counts[kind or "pointwise"] += len(node.output) if node.op_type == "Split" else 1
    return counts
