"""Which of a graph's inputs are weights, and which are data."""

import io
import warnings

import onnx
import pytest

import cdmpp
from cdmpp.e2e.kernels import describe
from helpers import graph_of, kernels_of, model

UNIT = "n = ReduceL2<axes = [-1]>(docs)  u = Div(docs, n)"
WORK_ON_DOCUMENTS = {
    "normalised": UNIT,
    "norm spelt out": "p = Mul(docs, docs)  m = ReduceMean<axes = [1]>(p)  n = Sqrt(m)  u = Div(docs, n)",
    "layer norm": "g = Constant<value = float[1] {1}>()  u = LayerNormalization(docs, g)",
    "activated": "u = Tanh(docs)",
    "joined": "u = Concat<axis = 0>(docs, docs)",
    "converted": "h = Cast<to = 10>(docs)  a = Abs(h)  u = Cast<to = 1>(a)",
}
# The inputs that each adds, its nodes, and its stored weights.
ENCODERS = {
    "none": ("", "e = Identity(q)", {}),
    "stored": ("", "e = MatMul(q, w)", {"w": (16, 16)}),
    "as inputs": (", float[16,16] w, float[16] b", "f = MatMul(q, w)  e = Add(f, b)", {}),
}


def workloads(proto, **sizes):
    return sorted(repr(describe.workload(task, "fp32")) for task in kernels_of(proto, **sizes))


def retrieval(work=UNIT, encoder="as inputs", inputs="float[1,16] q, float[100,16] docs"):
    more, encode, stored = ENCODERS[encoder]
    body = f"{encode}  {work}  t = Transpose(u)  y = MatMul(e, t)"
    return model(f"g ({inputs}{more}) => (float[] y) {{ {body} }}", 17, **stored)


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("work", WORK_ON_DOCUMENTS)
def test_work_on_documents_is_kept(work, encoder):
    proto = retrieval(WORK_ON_DOCUMENTS[work], encoder)
    assert graph_of(proto).inputs == ("q", "docs")
    assert workloads(proto) == workloads(proto, shapes={"docs": (100, 16)})


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("inputs", ["float[1,16] q, float[100,16] docs", "float[100,16] docs, float[1,16] q"])
def test_the_queries_are_the_batch_and_share_the_documents(inputs, encoder):
    result = cdmpp.estimate(retrieval(encoder=encoder, inputs=inputs), "t4", batch=8)
    assert result.inputs == {"q": (8, 16), "docs": (100, 16)}
    assert result.peak_memory_bytes >= 2 * 100 * 16 * 4  # the documents, and their normalised copy


def test_as_many_rows_as_the_batch_are_a_batch_only_if_they_are_computed_on():
    inputs = "float[4,16] q, float[4,16] docs"
    result = cdmpp.estimate(retrieval("u = Identity(docs)", "stored", inputs), "t4", batch=8)
    assert result.inputs == {"q": (8, 16), "docs": (4, 16)}
    with pytest.raises(cdmpp.Error, match="cannot be re-batched"):
        cdmpp.estimate(retrieval(UNIT, "stored", inputs), "t4", batch=8)


def test_the_queries_may_be_on_the_right():
    proto = model("g (float[2,16] q, float[100,16] docs) => (float[] y) { t = Transpose(q)  y = MatMul(docs, t) }")
    result = cdmpp.estimate(proto, "t4", batch=8)
    assert (result.inputs, result.macs) == ({"q": (8, 16), "docs": (100, 16)}, 8 * 100 * 16)


@pytest.mark.parametrize(
    ("inputs", "body", "data"),
    [
        ("float16[100,16] docs", "u = Cast<to = 1>(docs)  t = Transpose(u)  y = MatMul(h, t)", ["docs"]),
        ("float[16] probe", "n = ReduceL2(probe)  u = Div(probe, n)  y = MatMul(h, u)", ["probe"]),
        ("float[9,16] nodes, int64[5] edges", "r = Relu(nodes)  m = Gather(r, edges)  y = Add(h, m)", ["nodes", "edges"]),
        ("float[4,9,16] tokens, int64[4,5,1] i", "m = GatherND<batch_dims = 1>(tokens, i)  y = Add(h, m)", ["tokens", "i"]),
        ("float[1,16] mask", "n = Neg(mask)  e = Exp(n)  y = Add(h, e)", ["mask"]),
        ("float[4,1,16] gate", "y = Mul(h, gate)", ["gate"]),
        ("float[1,16] style, float[8,16] \"head.weight\"", "m = Mul(\"head.weight\", style)  t = Transpose(m)  y = MatMul(h, t)", ["style"]),
        ("float[16,4] z, float[4,8] maker", "made = MatMul(z, maker)  y = MatMul(h, made)", ["z"]),
    ],
    ids=["cast", "vector", "graph features", "picked tokens", "mask", "gate", "modulation", "hypernetwork"],
)  # fmt: skip
def test_data_beside_weights_that_are_inputs(inputs, body, data):
    proto = model(f"g (float[4,5,16] x, float[16,16] w, {inputs}) => (float[] y) {{ h = MatMul(x, w)  {body} }}", 17)
    assert sorted(graph_of(proto).inputs) == sorted(["x", *data])


@pytest.mark.parametrize("work", ["Identity", "Sigmoid"])
def test_a_template_is_data_where_the_weights_are_stored(work):
    proto = model(
        f"""g (float[1,8,3,3] template, float[1,3,16,16] search) => (float[] y) <int64[4] s = {{8, 1, 3, 3}}> {{
        f = Conv(search, w)  t = {work}(template)  k = Reshape(t, s)  y = Conv<group = 8>(f, k) }}""",
        w=(8, 3, 1, 1),
    )
    assert cdmpp.estimate(proto, "t4", batch=4).inputs == {"search": (4, 3, 16, 16), "template": (1, 8, 3, 3)}


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[8,16] v", "t = Transpose(v)  y = MatMul(h, t)"),
        ("float[16] var, float[16] g", "r = Sqrt(var)  s = Div(g, r)  y = Mul(h, s)"),
        ("float[16,8] \"fc.weight\"", "u = LpNormalization<axis = 0>(\"fc.weight\")  y = MatMul(h, u)"),
        ("float16[16,16] a, float16[16,8] b", "c = Cast<to = 1>(a)  d = Cast<to = 1>(b)  m = MatMul(h, c)  y = MatMul(m, d)"),
        ("float[16,8] v, float s", "i = QuantizeLinear(v, s)  d = DequantizeLinear(i, s)  y = MatMul(h, d)"),
    ],
    ids=["transposed", "batch norm", "weight norm", "mixed precision", "fake quantisation"],
)  # fmt: skip
def test_work_on_evident_weights_is_done_ahead(inputs, body):
    proto = model(f"g (float[4,5,16] x, float[16,16] w, {inputs}) => (float[] y) {{ h = MatMul(x, w)  {body} }}", 17)
    assert graph_of(proto).inputs == ("x",)
    assert {task.kind for task in kernels_of(proto)} == {"matmul"}


def test_an_export_without_parameters_is_the_same_work():
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Reranker(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 6, 3, padding=1))
            self.norm, self.rnn = nn.BatchNorm1d(6), nn.LSTM(16, 16, batch_first=True)
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, query, docs):
            encoded = self.rnn(self.norm(self.conv(query)))[0][:, -1]
            return self.scale.exp() * encoded @ nn.functional.normalize(docs).T

    def exported(with_parameters):
        file, example = io.BytesIO(), (torch.ones(2, 6, 16), torch.ones(50, 16))
        options = {"export_params": with_parameters, "do_constant_folding": False, "input_names": ["query", "docs"]}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(Reranker().eval(), example, file, dynamo=False, **options)
        return onnx.load_from_string(file.getvalue())

    bare = exported(False)
    assert graph_of(bare).inputs == ("query", "docs")
    assert workloads(bare) == workloads(exported(True))
