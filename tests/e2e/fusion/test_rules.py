from collections import Counter

import networkx as nx
import pytest

from cdmpp.e2e.formats.files import read_model
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.predictor.workload import Attention, MatMul, Pointwise, Rows
from cdmpp.zoo.networks import transformers
from cdmpp.zoo.networks.network import NETWORKS
from helpers import SHARED, assert_tasks_match_onnxruntime, graph_of, kernels_of, model, needs_shared


def kinds(proto, **sizes):
    return Counter(task.kind for task in kernels_of(proto, **sizes))


def test_resnet50_is_53_convolutions_and_three_others():
    assert kinds(NETWORKS["resnet50"]().model) == {"conv": 53, "pool": 1, "rows": 1, "matmul": 1}


def test_a_bert_layer_is_seven_kernels():
    one, two = (kinds(transformers.bert(transformers.Size(layers=n)), dims={"seq": 128}) for n in (1, 2))
    assert two - one == {"matmul": 4, "attention": 1, "rows": 2}


@needs_shared
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet50", {"conv": 53, "pool": 1, "rows": 1, "matmul": 1}),
        ("bert_base", {"matmul": 48, "attention": 12, "rows": 25, "pointwise": 1}),
        ("gpt2", {"matmul": 48, "attention": 12, "rows": 25, "pointwise": 2}),
        ("vit_b_16", {"conv": 1, "matmul": 49, "attention": 12, "rows": 25, "pointwise": 1}),
        ("inception_v3", {"conv": 94, "pool": 13, "rows": 1, "matmul": 1}),
    ],
)
def test_exported_models(name, expected):
    dims = {"seq": 128} if name in ("bert_base", "gpt2") else {}
    assert kinds(read_model(SHARED / f"data/models/graphs/{name}.onnx").model, dims=dims) == expected


@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
def test_every_node_is_in_one_task_of_an_acyclic_graph(network):
    graph = graph_of(network().model, defaults=network().default_dims)
    tasks = find_runtime("vendor").fuse(graph)
    assert nx.is_directed_acyclic_graph(nx.DiGraph({task: list(tasks.successors(task)) for task in tasks}))
    assert Counter(node for task in tasks for node in task.nodes) == Counter(graph.nodes)


def test_a_convolution_takes_its_batch_norm_residual_and_activation():
    proto = model(
        """g (float[1,4,8,8] x) => (float[] y) {
        c = Conv(x, w)  b = BatchNormalization(c, s, s, s, s)  a = Add(b, x)  g = Sigmoid(a)  y = Mul(a, g) }""",
        w=(4, 4, 1, 1),
        s=(4,),
    )
    (task,) = kernels_of(proto)
    assert task.ops == ("Conv", "BatchNormalization", "Add", "Sigmoid", "Mul")
    assert describe.shape_of(task).residuals == 1


def test_a_tensor_with_a_reader_outside_is_not_fused_away():
    proto = model(
        "g (float[4,8] x) => (float[] y, float[] z) { m = MatMul(x, w)  z = Relu(m)  n = MatMul(m, w)  y = Add(n, z) }",
        w=(8, 8),
    )
    assert sorted(task.ops for task in kernels_of(proto)) == [("MatMul",), ("MatMul", "Add"), ("Relu",)]
    assert_tasks_match_onnxruntime(proto)


@pytest.mark.parametrize(
    ("body", "passes"),
    [
        ("y = LayerNormalization(x, s, s)", 2),
        (
            "m = ReduceMean<axes = [-1]>(x) d = Sub(x, m) q = Mul(d, d) v = ReduceMean<axes = [-1]>(q) r = Sqrt(v)"
            " n = Div(d, r) t = Mul(n, s) y = Add(t, s)",
            2,
        ),
        ("q = Mul(x, x) v = ReduceMean<axes = [2]>(q) r = Sqrt(v) i = Reciprocal(r) n = Mul(x, i) y = Mul(n, s)", 1),
    ],
)
def test_a_normalisation_is_one_kernel_however_it_is_spelt(body, passes):
    proto = model(f"g (float[2,5,64] x) => (float[] y) {{ {body} }}", 17, s=(64,))
    assert [describe.shape_of(task) for task in kernels_of(proto)] == [Rows(10, 64, passes)]
    assert_tasks_match_onnxruntime(proto)


@pytest.mark.parametrize(
    "softmax",
    [
        "p = Softmax(s)",
        "u = Softmax(s) n = IsNaN(u) z = Constant<value = float {0}>() p = Where(n, z, u)",
        "a = Constant<value = int64[1] {-1}>() t = ReduceMax(s, a) d = Sub(s, t) e = Exp(d) n = ReduceSum(e, a) p = Div(e, n)",
    ],
)
def test_attention_is_one_kernel_however_it_is_spelt(softmax):
    proto = model(f"""g (float[2,3,5,8] q, float[2,3,7,8] k, float[2,3,7,4] v) => (float[] y) {{
        kt = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, kt)  {softmax}  y = MatMul(p, v) }}""")
    assert [describe.shape_of(task) for task in kernels_of(proto)] == [Attention(6, 1, 1, 5, 7, 8, 4)]
    assert_tasks_match_onnxruntime(proto)


def test_attention_whose_weights_are_an_output_is_three_kernels():
    proto = model("""g (float[2,5,8] q, float[2,8,7] k, float[2,7,4] v) => (float[] y, float[] p) {
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }""")
    assert [task.kind for task in kernels_of(proto)] == ["matmul", "rows", "matmul"]


def test_shared_key_heads_are_read_once():
    proto = model("""g (float[1,8,5,4] q, float[1,2,1,4,7] k, float[1,8,7,4] v) => (float[] y) {
        e = Constant<value = int64[5] {1, 2, 4, 4, 7}>()  r = Constant<value = int64[4] {1, 8, 4, 7}>()
        wide = Expand(k, e)  keys = Reshape(wide, r)  s = MatMul(q, keys)  p = Softmax(s)  y = MatMul(p, v) }""")
    assert [describe.shape_of(task) for task in kernels_of(proto)] == [Attention(2, 4, 1, 5, 7, 4, 4)]


def test_products_of_one_input_merge():
    proto = model(
        "g (float[2,5,8] x) => (float[] q, float[] k) { q = MatMul(x, a)  k = MatMul(x, b) }", a=(8, 6), b=(8, 2)
    )
    assert [describe.shape_of(task) for task in kernels_of(proto)] == [MatMul(1, 10, 8, 8)]


def test_concatenating_kernels_outputs_is_free_and_concatenating_inputs_is_a_copy():
    written = "g (float[1,4,8,8] x) => (float[] y) { a = Conv(x, w)  b = Conv(x, w)  y = Concat<axis = 1>(a, b) }"
    assert kinds(model(written, w=(4, 4, 1, 1))) == {"conv": 2}
    assert kinds(model("g (float[4] a, float[4] b) => (float[] y) { y = Concat<axis = 0>(a, b) }")) == {"pointwise": 1}


def test_a_gather_reads_only_the_rows_that_it_picks():
    (task,) = kernels_of(model("g (int64[10] i) => (float[] y) { y = Gather(w, i) }", w=(1000, 16)))
    assert describe.shape_of(task) == Pointwise(160, 160 + 20)


def test_keys_ignore_names_and_see_attributes():
    def key(body):
        return kernels_of(model(f"g (float[4] x) => (float[] y) {{ {body} }}"))[0].key

    assert key("a = Relu(x) y = Elu(a)") == key("[other] b = Relu(x) y = Elu<alpha = 1.0>(b)")
    assert key("a = Relu(x) y = Elu(a)") != key("a = Relu(x) y = Elu<alpha = 2.0>(a)")


def test_unpacking_q_k_and_v_by_index_is_part_of_attention():
    proto = model("""g (float[5,3,5] x) => (float[] y) <int64 a = {0}, int64 b = {1}, int64 c = {-1}> {
        t = Transpose<perm = [1, 0, 2]>(x)  q = Gather(t, a)  k = Gather(t, b)  v = Gather(t, c)
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }""")
    assert kinds(proto) == {"attention": 1}
    assert_tasks_match_onnxruntime(proto)


def test_a_softmax_over_the_queries_is_not_attention():
    proto = model("g (float[5,5] x) => (float[] y) { s = MatMul(x, x)  p = Softmax<axis = 0>(s)  y = MatMul(p, x) }")
    assert kinds(proto) == {"matmul": 2, "rows": 1}


@pytest.mark.parametrize(
    ("inputs", "body", "elements"),
    [
        (
            "float[1,8,4] q, float[1,4,8] k, float[1,8,4] v, float[1,8,8] bias",
            "s = MatMul(q, k) b = Add(s, bias) p = Softmax(b) y = MatMul(p, v)",
            4 * 32 + 64,
        ),
        ("float[9,1,16] a, float[1,9,16] b", "d = Sub(a, b) y = ReduceSumSquare<axes = [2]>(d)", 2 * 144 + 81),
        (
            "float[1,2,8,8] x, float[2,3,4,4] w",
            "y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)",
            128 + 96 + 3 * 256,
        ),
    ],
)
def test_traffic_is_the_boundary_tensors(inputs, body, elements):
    (task,) = kernels_of(model(f"g ({inputs}) => (float[] y) {{ {body} }}", 17))
    assert describe.workload(task, "fp32").bytes == 4 * elements
