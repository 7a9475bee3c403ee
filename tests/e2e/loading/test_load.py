import onnx
import pytest

import cdmpp
from cdmpp.e2e.loading.load import load
from cdmpp.e2e.loading.network import load_several
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.errors import ModelError
from cdmpp.zoo.networks import cnns, transformers
from cdmpp.zoo.networks.network import NETWORKS
from helpers import graph_of, model, with_random_weights


def relu(*inputs):
    declared = ", ".join(f"float[{shape}] x{i}" for i, shape in enumerate(inputs))
    return model(f"g ({declared}) => (float[] y) {{ y = Relu(x0) }}")


@pytest.mark.parametrize(
    ("inputs", "sizes", "shapes", "batch"),
    [
        (["batch,3"], {}, [(1, 3)], 1),
        (["N,3"], {"batch": 4}, [(4, 3)], 4),
        (["?,3", "unk__7,2"], {"batch": 4}, [(4, 3), (4, 2)], 4),
        (["seq,batch_size,3"], {"batch": 4, "dims": {"seq": 9}}, [(9, 4, 3)], 4),
        (["batch,seq"], {"dims": {"batch": 2, "seq": 9}}, [(2, 9)], 2),
        (["batch,seq", "batch,seq"], {"shapes": {"x0": [2, 9]}}, [(2, 9), (2, 9)], 2),
        (["batch,3", "N,3"], {"dims": {"N": 50}}, [(1, 3), (50, 3)], 1),
        (["s0,3", "s1,3"], {"shapes": {"x0": [4, 3], "x1": [50, 3]}}, [(4, 3), (50, 3)], 4),
        (["1,3", "1,3"], {"shapes": {"x1": [50, 3]}}, [(1, 3), (50, 3)], 1),
        (["8,3"], {}, [(8, 3)], 8),
        (["1,3", "1,2"], {"batch": 8}, [(8, 3), (8, 2)], 8),
        (["1,3"], {"shapes": {"x0": [8, 5]}}, [(8, 5)], 8),
    ],
)
def test_sizes(inputs, sizes, shapes, batch):
    loaded = load(relu(*inputs), Sizes(**sizes))
    assert ([loaded.graph.tensors[name].shape for name in loaded.graph.inputs], loaded.batch) == (shapes, batch)


@pytest.mark.parametrize(
    ("inputs", "sizes", "message"),
    [
        (["batch,seq"], {}, "Add --dim seq=N."),
        (["seq,8"], {}, "Add --dim seq=N."),
        (["batch,3,?,?"], {}, "Add --shape x0:1x3xNxN."),
        (["batch,3"], {"dims": {"sq": 1}}, "--dim sq matches no dimension"),
        (["batch,3"], {"shapes": {"x": [1, 3]}}, "--shape x matches no input of the model. Did you mean x0?"),
        (["batch,3"], {"shapes": {"x0": [1]}}, "has 1 dimensions, but the input has 2"),
        (["batch,3"], {"batch": 2, "dims": {"batch": 3}}, "--batch makes it 2, but --dim batch makes it 3"),
        (["batch,seq"], {"dims": {"seq": 3}, "shapes": {"x0": [1, 4]}}, "also given as 3"),
        (["batch,3"], {"batch": 0}, "--batch must be a whole number from 1"),
        (["batch,3"], {"batch": 2.5}, "--batch must be a whole number"),
        (["batch,3"], {"dims": {"batch": 0}}, "makes the batch empty"),
        (["1,3", "1,3"], {"batch": 2, "shapes": {"x1": [1, 3]}}, "gives a batch of 1, but the batch is 2"),
        (["batch,3"], {"dims": [1]}, "must be mappings"),
        (["3"], {"batch": 2}, "--batch cannot apply"),
    ],
)
def test_bad_sizes(inputs, sizes, message):
    with pytest.raises(ModelError) as error:
        graph_of(relu(*inputs), **sizes)
    assert message in str(error.value)


def test_shape_arithmetic_weight_arithmetic_and_dead_branches_leave_no_node():
    proto = model(
        """g (float[batch,4,6] x) => (float[] y) {
        s = Shape<end = 1>(x)  rest = Constant<value = int64[1] {-1}>()  t = Concat<axis = 0>(s, rest)
        flat = Reshape(x, t)  wt = Transpose(w)  y = MatMul(flat, wt)  dead = Relu(y) }""",
        w=(500, 24),
    )
    graph = graph_of(proto, batch=3)
    assert [node.op for node in graph.nodes] == ["Reshape", "MatMul"]
    assert graph.tensors["y"].shape == (3, 500)


def test_nodes_may_come_in_any_order():
    proto = model("g (float[4] x) => (float[] y) { y = Exp(a)  a = Relu(x) }")
    assert [node.op for node in graph_of(proto).nodes] == ["Relu", "Exp"]


def test_weights_inside_beside_or_missing_give_one_answer(tmp_path):
    proto = with_random_weights(cnns.resnet((1, 1), bottleneck=False, width=16, size=32))
    onnx.save(proto, tmp_path / "inside.onnx")
    onnx.save(proto, tmp_path / "beside.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    inside, beside = (cdmpp.estimate(tmp_path / name, "t4") for name in ("inside.onnx", "beside.onnx"))
    (tmp_path / "weights.bin").unlink()
    missing = cdmpp.estimate(tmp_path / "beside.onnx", "t4")
    assert inside.kernels == beside.kernels == missing.kernels
    assert inside.peak_memory_bytes == missing.peak_memory_bytes


def test_a_shape_among_the_external_weights_is_named():
    proto = model("g (float[2,6] x) => (float[] y) <int64[2] target = {3, 4}> { y = Reshape(x, target) }")
    proto.graph.initializer[0].ClearField("int64_data")
    proto.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    with pytest.raises(ModelError, match="values of 'target', which are not in the model file"):
        graph_of(proto)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(nothing)", "nothing produces its tensor 'nothing'"),
        ("y = Relu(a)  a = Relu(y)", "form a cycle"),
        ("y = custom.Magic(x)", "no rule for this operator"),
        ("[first] y = Conv(x, w)", r"'first' \(Conv\) cannot take inputs of 1x3x4x4, 8x2x1x1: it takes 2 channels"),
        ("y = MaxPool<kernel_shape = [5, 5]>(x)", "smaller than the window"),
        ("y = Add(x, w)", r"\(Add\) cannot take inputs"),
        ("s = Constant<value = int64[2] {1, 50}>()  y = Reshape(x, s)", "cannot take inputs"),
    ],
)
def test_broken_graphs(body, message):
    with pytest.raises(ModelError, match=message):
        graph_of(model(f"g (float[1,3,4,4] x) => (float[] y) {{ {body} }}", w=(8, 2, 1, 1)))


def frozen(proto, batch):
    """The model as a static export writes it: a fixed batch, and literal shapes."""
    graph = graph_of(proto, batch=batch, defaults={"seq": 6})
    for info in proto.graph.input:
        for dim, size in zip(info.type.tensor_type.shape.dim, graph.tensors[info.name].shape, strict=True):
            dim.dim_value = size
    for node in proto.graph.node:
        if node.op_type == "Reshape":
            shape = graph.tensors[node.output[0]].shape
            node.input[1] = f"{node.name}.literal"
            proto.graph.initializer.append(onnx.helper.make_tensor(node.input[1], 7, [len(shape)], shape))
    return proto


@pytest.mark.parametrize("exported", [1, 2])
@pytest.mark.parametrize(
    "build",
    [
        lambda: cnns.resnet((1, 1), bottleneck=True),
        lambda: transformers.vit(transformers.Size(1)),
        lambda: transformers.bert(transformers.Size(1)),
    ],
)
def test_a_re_batched_static_export_equals_the_open_one(build, exported):
    dims = {"seq": 6} if build().graph.name == "bert" else {}
    static = cdmpp.estimate(frozen(build(), exported), "a100", batch=8)
    dynamic = cdmpp.estimate(build(), "a100", batch=8, dims=dims)
    assert (static.macs, static.kernels) == (dynamic.macs, dynamic.kernels)
    assert any("re-batched" in line for line in static.assumptions)


@pytest.mark.parametrize(
    "body", ["y = Softmax<axis = 0>(x)", "y = Gemm<transA = 1>(x, x)", "y = Concat<axis = 0>(x, x)"]
)
def test_a_model_that_mixes_its_batch_is_not_re_batched(body):
    with pytest.raises(ModelError, match="cannot be re-batched"):
        graph_of(model(f"g (float[2,4] x) => (float[] y) {{ {body} }}"), batch=8)


@pytest.mark.parametrize("word", [b"Relu", b"batch"])
def test_a_name_that_is_not_text_is_damage(word):
    data = relu("batch,3").SerializeToString().replace(word, b"\xff" + word[1:])
    with pytest.raises(ModelError, match="not UTF-8"):
        graph_of(onnx.ModelProto.FromString(data))


def test_re_batching_follows_a_batch_of_one_through_merged_axes():
    # As in torch's MultiheadAttention: the batch joins the heads on the way in, and the tokens on the way out.
    proto = model(
        """g (float[1,5,8] x) => (float[] y) <int64[3] heads = {5, 2, 4}, int64[2] flat = {5, 8}> {
        t = Transpose<perm = [1, 0, 2]>(x)  h = Reshape(t, heads)
        q = Transpose<perm = [1, 0, 2]>(h)  k = Transpose<perm = [1, 2, 0]>(h)  s = MatMul(q, k)  o = MatMul(s, q)
        b = Transpose<perm = [1, 0, 2]>(o)  f = Reshape(b, flat)  y = Gemm(f, w) }""",
        w=(8, 8),
    )
    tensors = graph_of(proto, batch=3).tensors
    assert (tensors["s"].shape, tensors["y"].shape) == ((6, 5, 5), (15, 8))


def test_a_transpose_of_the_batch_becomes_a_copy_when_re_batched():
    proto = model(
        "g (float[1,5,8] x) => (float[] y) { a = MatMul(x, w)  y = Transpose<perm = [1, 0, 2]>(a) }", w=(8, 8)
    )
    assert [len(cdmpp.estimate(proto, "t4", batch=batch).kernels) for batch in (1, 4)] == [1, 2]


def test_sizes_fixed_at_export_do_not_hide_behind_a_new_shape():
    header, larger = "g (float[1,1,4,4] x) => (float[1,1,4,4] y)", {"x0": [1, 9]}
    assert "was exported as 1x3" in load(relu("1,3"), Sizes(shapes=larger)).assumptions[0]
    with pytest.raises(ModelError, match="resizes to a size that was fixed"):
        graph_of(model(header + "<int64[4] s = {1, 1, 4, 4}> { y = Resize(x, , , s) }"), shapes={"x": [1, 1, 9, 9]})
    with pytest.raises(ModelError, match="no rule for this operator"):
        graph_of(model(header + "{ y = custom.Magic(x) }"), shapes={"x": [1, 1, 9, 9]})


def test_several_models_each_take_the_sizes_that_they_have():
    networks = [NETWORKS["resnet18"](), NETWORKS["bert_base"]()]
    cnn, bert = load_several(networks, Sizes(dims={"seq": 8}, shapes={"image": [1, 3, 64, 64]}))
    assert cnn.graph.tensors["image"].shape == (1, 3, 64, 64)
    assert bert.graph.tensors[bert.graph.inputs[0]].shape == (1, 8)
    with pytest.raises(cdmpp.Error, match=r"--dim sq matches no dimension.* No other model has it either"):
        load_several(networks, Sizes(dims={"seq": 8, "sq": 8}))
