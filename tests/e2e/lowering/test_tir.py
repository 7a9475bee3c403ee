"""Tasks are real programs: compiled and run in order, they give ONNX Runtime's outputs."""

import pytest

from cdmpp.e2e.formats.files import read_model
from cdmpp.e2e.ir import ops
from cdmpp.e2e.lowering.tir import LOWERINGS
from cdmpp.zoo.networks import cnns, transformers
from helpers import SHARED, assert_tasks_match_onnxruntime, graph_of, model, needs_shared, with_random_weights

SMALL = transformers.Size(layers=2, width=32, heads=4)


def test_small_cnn():
    proto = cnns.resnet((2, 1), bottleneck=True, width=4, size=32)
    assert_tasks_match_onnxruntime(with_random_weights(proto), batch=2)


@pytest.mark.parametrize("build", [transformers.bert, transformers.gpt2])
def test_small_text_transformer(build):
    assert_tasks_match_onnxruntime(with_random_weights(build(SMALL)), batch=2, dims={"seq": 7})


def test_small_vision_transformer():
    assert_tasks_match_onnxruntime(with_random_weights(transformers.vit(SMALL, image=16, patch=8)), batch=2)


@needs_shared
@pytest.mark.parametrize(("name", "dims"), [("minilm_l6_h384", {"seq": 8}), ("shufflenet_v2_x0_5", {})])
def test_exported_models(name, dims):
    proto = with_random_weights(read_model(SHARED / f"data/models/graphs/{name}.onnx").model)
    assert_tasks_match_onnxruntime(proto, tolerance=1e-3, dims=dims)


def ints(*values):
    return f"Constant<value = int64[{len(values)}] {{{','.join(map(str, values))}}}>()"


UNARY = "Abs Ceil Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Tanh"
UNARY += " Asinh Atan Cosh Sinh Tan Hardmax LpNormalization LRN<size=3> Celu Trilu Trilu<upper=0>"
REDUCE = "ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
# Each takes x, of 2x4x6x6. w is 6x2x3x3, t is 4x3x2x2, c is 4 long, r is 6 long and m is 6x5.
CASES = [
    *(f"y = {op}(x)" for op in UNARY.split()),
    *(f"y = {op}(x, r)" for op in ["Add", "Sub", "Mul", "Div", "PRelu", "Mod<fmod = 1>"]),
    *(f"y = {op}(x, r, x)" for op in ["Max", "Min", "Sum", "Mean"]),
    *(f"b = {op}(x, r) y = Where(b, x, r)" for op in ["Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"]),
    *(f"a = Less(x, r) n = IsNaN(x) o = Not(n) b = {op}(a, o) y = Cast<to = 1>(b)" for op in ["And", "Or", "Xor"]),
    *(f"a = {ints(1, -1)} y = {op}<keepdims = 0>(x, a)" for op in REDUCE.split()),
    *(f"i = {op}<axis = 1, keepdims = 0>(x) y = Cast<to = 1>(i)" for op in ["ArgMax", "ArgMin"]),
    *(
        f'p = {ints(0, 0, 1, 2, 0, 0, 2, 1)} y = Pad<mode = "{m}">(x, p)'
        for m in ["constant", "reflect", "edge", "wrap"]
    ),
    *(f's = {ints(2, 4, 12, 9)} y = Resize<mode = "{m}">(x, , , s)' for m in ["nearest", "linear", "cubic"]),
    f's = {ints(2, 8, 12, 6)} y = Resize<mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , , s)',
    *(
        f's = Constant<value = float[4] {{1, 1, 0.7, 2.3}}>() y = Resize<mode = "{m}", coordinate_transformation_mode = "{c}", {more}>(x, , s)'
        for m, c, more in [
            ("cubic", "half_pixel_symmetric", "exclude_outside = 1"),
            ("linear", "align_corners", "antialias = 0"),
            ("nearest", "pytorch_half_pixel", 'nearest_mode = "round_prefer_ceil"'),
        ]
    ),
    'y = Gelu<approximate = "tanh">(x)',
    "a = Abs(x) s = Sqrt(a) l = Log(s) y = Pow(a, l)",
    "k = Constant<value = float {0.5}>() y = Clip(x, , k)",
    "i = Cast<to = 7>(x) k = Constant<value = int64 {-2}>() d = Div(i, k) o = Mod(d, k) y = Cast<to = 1>(o)",
    "v = Abs(c) y = BatchNormalization(x, c, c, c, v)",
    "y = InstanceNormalization(x, c, c)",
    "y = LayerNormalization<axis = 2>(x, r)",
    "y = RMSNormalization(x, r)",
    "y = Softmax<axis = 1>(x)",
    "y = LogSoftmax(x)",
    "y = GlobalMaxPool(x)",
    "y = GlobalLpPool(x)",
    "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)",
    "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)",
    'y = AveragePool<kernel_shape = [3, 2], strides = [2, 1], auto_pad = "SAME_UPPER", count_include_pad = 1>(x)',
    "y = Conv<group = 2, dilations = [2, 1], strides = [1, 2], pads = [0, 1, 2, 0]>(x, w, r)",
    'y = Conv<group = 2, strides = [2, 2], auto_pad = "SAME_LOWER">(x, w)',
    f"s = {ints(2, 4, 36)} a = Reshape(x, s) k = {ints(6, 2, 9)} b = Reshape(w, k) y = Conv<group = 2, pads = [1, 3]>(a, b)",
    f"s = {ints(2, 4, 4, 3, 3)} a = Reshape(x, s) k = {ints(2, 4, 2, 3, 1)} b = Reshape(t, k) y = Conv<pads = [0, 1, 0, 1, 1, 0]>(a, b)",
    "y = ConvTranspose<group = 2, strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 0]>(x, t, r)",
    "y = MatMul(x, m)",
    "y = MatMul(x, r)",
    "y = MatMul(r, x)",
    "f = Flatten<axis = 3>(x) y = Gemm<transA = 1, alpha = 0.5, beta = 2.0>(f, f, r)",
    f"a = {ints(-1, 1)} b = {ints(-100, 100)} d = {ints(3, 1)} s = {ints(-2, 2)} y = Slice(x, a, b, d, s)",
    f"s = {ints(1, 3)} a, b = Split<axis = 1>(x, s) y = Concat<axis = -3>(b, a, b)",
    f"i = {ints(-1, 0, 2)} y = Gather<axis = 2>(x, i)",
    "i = ArgMax<axis = 2>(x) y = GatherElements<axis = 2>(x, i)",
    f"s = {ints(3, 1, 1, 1, 1)} y = Expand(x, s)",
    f"s = {ints(1, 2, 1, 3)} y = Tile(x, s)",
    'y = DepthToSpace<blocksize = 2, mode = "CRD">(x)',
    "y = SpaceToDepth<blocksize = 2>(x)",
    "y = Transpose(x)",
    "t1 = Transpose<perm = [0, 2, 3, 1]>(x) e = Exp(t1) t2 = Transpose<perm = [0, 3, 1, 2]>(t1) a = ReduceMax(e) y = Add(t2, a)",
    *(f"a = Softsign(x) y = {op}(a)" for op in ["Acos", "Asin", "Atanh"]),
    "a = Cosh(x) b = Add(a, a) y = Acosh(b)",
    "z = Floor(x) a = Reciprocal(z) b = IsInf<detect_negative = 0>(a) y = Cast<to = 1>(b)",
    *(
        f"a = Abs(x) i = Cast<to = 12>(a) n = BitwiseNot(i) b = {op}(n, i) y = Cast<to = 1>(b)"
        for op in ["BitwiseAnd", "BitwiseOr", "BitwiseXor", 'BitShift<direction = "RIGHT">']
    ),
    "y = GroupNormalization<num_groups = 2>(x, c, c)",
    "y = LpPool<kernel_shape = [2, 3], p = 3>(x)",
    "p, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(p, i)",
    f"s = {ints(8, 36)} a = Reshape(x, s) k = {ints(8, 72)} y = Resize(a, , , k)",
    f"k = {ints(3)} v, i = TopK<axis = 2, largest = 0>(x, k) f = Cast<to = 1>(i) y = Add(v, f)",
    *(
        f"a = Constant<value = int64 {{2}}>() y = {op}<exclusive = 1, reverse = 1>(x, a)"
        for op in ["CumSum", "CumProd"]
    ),
    "i = ArgMax<axis = 2>(x) u = ReduceMax(x) s = Shape(i) e = Expand(u, s) y = ScatterElements<axis = 2>(x, i, e)",
    "i = Constant<value = int64[2,2] {1, -1, 0, 2}>() g = GatherND(x, i) n = Neg(g) y = ScatterND(x, i, n)",
    "i = ArgMax<axis = 1, keepdims = 0>(x) d = Constant<value = int64 {4}>() v = Constant<value = float[2] {-1, 3}>() y = OneHot<axis = 1>(i, d, v)",
    f"n = {ints(3, 4)} y = ReverseSequence<time_axis = 1, batch_axis = 0>(x, n)",
    "a = Relu(x) i = NonZero(a) y = Cast<to = 1>(i)",
    "e = ReduceMean<keepdims = 0>(x) a = Less(r, e) y = Compress<axis = 3>(x, a)",
    f"s = {ints(2, 12, 6, 2)} g = Reshape(x, s) y = GridSample(x, g)",
    f"s = {ints(24, 6, 2)} z = Reshape(x, s) y = DFT(z)",
    f"s = {ints(2, 144, 1)} z = Reshape(x, s) hop = Constant<value = int64 {{4}}>() y = STFT(z, hop, r)",
    f"s = {ints(-1, 4)} a = Abs(t) b = Reshape(a, s) n = Shape<end = 1>(b) i = ConstantOfShape<value = int64[1] {{1}}>(n) y = RoiAlign<output_height = 2, sampling_ratio = 2, spatial_scale = 4.0>(x, b, i)",
    "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    f"s = {ints(8, 6, 6)} a = Reshape(x, s) k = {ints(1, 8, 6)} f = Flatten<axis = 0>(t) u = Reshape(f, k) j = {ints(1, 8, 2)} e = {ints(16)} o = {ints(0)} l = {ints(1)} p = Slice(f, o, e, l) v = Reshape(p, j) y = LSTM<hidden_size = 2>(a, u, v)",
    f"s = {ints(2, 36, 4)} b = Reshape(x, s) k = {ints(2, 4, 36)} p = Reshape(x, k) n = {ints(3)} o = Constant<value = float[1] {{0.1}}>() i = NonMaxSuppression(b, p, n, o) y = Cast<to = 1>(i)",
]


def case_model(body, opset=26):
    opset = 21 if "RoiAlign" in body or "GlobalLpPool" in body else opset  # the newest that ONNX Runtime has
    weights = {"w": (6, 2, 3, 3), "t": (4, 3, 2, 2), "c": (4,), "r": (6,), "m": (6, 5)}
    return model(f"g (float[2,4,6,6] x) => (float[] y) {{ {body} }}", opset, **weights)


@pytest.mark.parametrize("body", CASES)
def test_operator(body):
    assert_tasks_match_onnxruntime(case_model(body))


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis = 2>(x)",
        "y = Clip<min = -0.5, max = 0.25>(x)",
        "y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 1.5>(x)",
        "y = Slice<starts = [1], ends = [3], axes = [2]>(x)",
        "y = ReduceMean<axes = [2]>(x)",
        "s = Constant<value = float[4] {1, 1, 2, 2}>() y = Upsample(x, s)",
    ],
)
def test_operator_with_attributes_of_opset_9(body):
    assert_tasks_match_onnxruntime(case_model(body, opset=9))


def test_every_operator_said_to_lower_is_run_above():
    covered = {node.op for body in CASES for node in graph_of(case_model(body)).nodes}
    covered.add("DeformableAttention")  # ONNX Runtime lacks it, so test_plugins.py holds it to PyTorch.
    assert covered == set(LOWERINGS) == ops.LOWERED
