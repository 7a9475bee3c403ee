"""Small models whose layers a test can name, widen and rearrange."""

import onnx
from onnx import TensorProto, helper

HOSTILE = [
    '</script><img src=x onerror="window.hacked=1">',
    "**bold** | [link](http://example.invalid) `code` @team",
    "=1+1",
    "]]><b>&amp;{{ 7 * 7 }}\x1b[31m[red]",
]


def _weight(name, shape):
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=shape, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="absent.bin")
    return tensor


def _model(nodes, weights, shape, last):
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, dims)] for name, dims in (("x", shape), (last, None))
    )
    return helper.make_model(
        helper.make_graph(nodes, "net", inputs, outputs, weights), opset_imports=[helper.make_opsetid("", 20)]
    )


def mlp(widths=(1024,) * 5, names=None, rows=(256,)):
    """A product and a ReLU from each width to the next. The products are fc0, fc1 and so on."""
    names = names or [f"fc{i}" for i in range(len(widths) - 1)]
    nodes, weights, last = [], [], "x"
    for i, name in enumerate(names):
        weights.append(_weight(f"w{i}", widths[i : i + 2]))
        nodes.append(helper.make_node("MatMul", [last, f"w{i}"], [f"m{i}"], name))
        nodes.append(helper.make_node("Relu", [f"m{i}"], [last := f"r{i}"], f"{name}.relu"))
    return _model(nodes, weights, ["batch", *rows, widths[0]], last)


def branches(channels=32, size=14, kernels=(3, 5, 7)):
    """Convolutions and a pooling of one input, side by side."""
    nodes = [helper.make_node("Conv", ["x", f"w{k}"], [f"c{k}"], f"conv{k}", pads=[k // 2] * 4) for k in kernels]
    nodes.append(helper.make_node("MaxPool", ["x"], ["p"], "pool", kernel_shape=[3, 3], pads=[1] * 4))
    nodes.append(helper.make_node("Concat", [node.output[0] for node in nodes], ["y"], "join", axis=1))
    weights = [_weight(f"w{k}", (channels, channels, k, k)) for k in kernels]
    return _model(nodes, weights, ["batch", channels, size, size], "y")


def renamed(model):
    """Every node and inner tensor has another name, and the nodes are stored backwards."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    inner = {name: f"t{i}" for i, node in enumerate(copy.graph.node) for name in node.output}
    nodes = list(copy.graph.node)[::-1]
    for i, node in enumerate(nodes):
        node.name = f"node_{i}"
        node.input[:], node.output[:] = (
            [inner.get(name, name) for name in names] for names in (node.input, node.output)
        )
    for info in copy.graph.output:
        info.name = inner[info.name]
    del copy.graph.value_info[:]
    del copy.graph.node[:]
    copy.graph.node.extend(nodes)
    return copy


def save(model, path):
    with open(path, "wb") as file:  # noqa: PTH123
        file.write(model.SerializeToString())
    return path
