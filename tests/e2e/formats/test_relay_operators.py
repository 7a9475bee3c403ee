"""The rule for each of Relay's operators."""

import re

import numpy as np
import pytest

from cdmpp.e2e.formats.tvm.relay import read_relay
from cdmpp.e2e.loading.load import trace
from cdmpp.e2e.loading.sizes import Sizes, bind
from cdmpp.e2e.loading.wiring import Wiring
from helpers import graph_of

DTYPES = {"f": "float32", "h": "float16", "i": "int32", "l": "int64", "s": "int8", "u": "uint8", "b": "bool"}
OPERAND = re.compile(r"\b([fhilsub])<([\d,]*)>")


def program(call):
    """`f<2,3>` stands for a new float32 parameter of that shape."""
    params = []

    def param(found):
        params.append(f"%p{len(params)}: Tensor[({found[2]}), {DTYPES[found[1]]}]")
        return f"%p{len(params) - 1}"

    body = OPERAND.sub(param, call)
    return f"def @main({', '.join(params)}) {{\n{body}\n}}"


Q = "0.5f, 3"
UNARY = "abs acos acosh asin asinh atan atanh ceil copy cos cosh erf exp fast_exp floor log log10 log2 negative nn.fast_softmax nn.leaky_relu nn.log_softmax nn.relu nn.softmax ones_like round rsqrt sigmoid sign sin sinh sort sqrt tan tanh trunc zeros_like annotation.stop_fusion"
BINARY = "add divide floor_divide floor_mod maximum minimum mod multiply power subtract trunc_divide trunc_mod"
CASES = {
    **{f"{name}(f<2,3>)": "f<2,3>" for name in UNARY.split()},
    **{f"{name}(f<2,3>)": "b<2,3>" for name in ("isfinite", "isinf", "isnan")},
    **{f"{name}({t}<2,1>, {t}<3>)": f"{t}<2,3>" for name in BINARY.split() for t in "fi"},
    **{f"{name}(l<2,3>, 1)": "b<2,3>" for name in ["equal", "greater", "greater_equal", "less", "less_equal", "not_equal"]},
    **{f"{name}(i<2,3>, 1)": "i<2,3>" for name in ["bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"]},
    **{f"{name}(f<2,3,4>, axis=[1])": "f<2,4>" for name in ["max", "mean", "min", "prod", "sum", "std"]},
    "logical_not(logical_and(b<2>, b<3,1>))": "b<3,2>",
    "where(b<2,1>, f<3>, -inff)": "f<2,3>",
    "clip(u<2>, a_min=0f, a_max=255f)": "u<2>",
    "clip(h<2>, a_min=0f, a_max=inff)": "h<2>",
    'cast(f<2>, dtype="float16")': "h<2>",
    "cast_like(f<2>, i<3>)": "i<2>",
    "fixed_point_multiply(i<2>, multiplier=1395864320, shift=-1)": "i<2>",
    "sum(f<2,3,4>, axis=[1], keepdims=True, exclude=True)": "f<1,3,1>",
    "mean(f<2,3>)": "f<>",
    "any(b<2,3>, axis=[-1])": "b<2>",
    "variance(f<2,3>, f<2,1>, axis=[1], unbiased=True)": "f<2>",
    "argmax(f<2,3,4>, axis=[0, 2], keepdims=True)": "i<1,3,1>",
    'cumsum(i<2,3>, axis=1, dtype="int64", exclusive=None)': "l<2,3>",
    "nn.conv1d(f<1,4,9>, f<6,4,3>, padding=[1])": "f<1,6,9>",
    "nn.conv1d(f<1,4,9>, f<6,4,3>, padding=[1, 0])": "f<1,6,8>",
    'nn.conv1d(f<1,9,4>, f<3,4,6>, data_layout="NWC", kernel_layout="WIO")': "f<1,7,6>",
    "nn.conv2d(f<1,4,9,9>, f<6,2,3,3>, padding=[1, 2], groups=2)": "f<1,6,9,11>",
    "nn.conv2d(f<1,4,9,9>, f<6,4,3,3>, padding=[0, 1, 2, 3], dilation=[2, 2])": "f<1,6,7,9>",
    'nn.conv2d(f<1,9,9,4>, f<3,3,4,6>, strides=[2, 2], data_layout="NHWC", kernel_layout="HWIO")': "f<1,4,4,6>",
    'nn.conv2d(f<1,9,9,4>, f<3,3,4,2>, groups=4, channels=8, data_layout="NHWC", kernel_layout="HWOI")': "f<1,7,7,8>",
    'nn.conv2d(s<1,9,9,4>, s<6,3,3,4>, data_layout="NHWC", kernel_layout="OHWI", out_dtype="int32")': "i<1,7,7,6>",
    'nn.contrib_conv2d_NCHWc(f<1,2,9,9,4>, f<3,2,3,3,4,2>, data_layout="NCHW4c", kernel_layout="OIHW4i2o", out_layout="NCHW2c")': "f<1,3,7,7,2>",
    "nn.conv3d(f<1,2,5,5,5>, f<3,2,3,3,3>, padding=[1, 0, 1])": "f<1,3,5,3,5>",
    "nn.conv1d_transpose(f<1,4,5>, f<4,6,3>, strides=[2])": "f<1,6,11>",
    'nn.conv2d_transpose(f<1,4,5,5>, f<4,6,3,3>, strides=[2, 2], padding=[1, 1], output_padding=[1, 1], kernel_layout="IOHW")': "f<1,6,10,10>",
    'nn.conv2d_transpose(f<1,4,5,5>, f<4,6,3,3>, kernel_layout="OIHW")': "f<1,6,7,7>",
    'nn.conv2d_transpose(f<1,5,5,4>, f<3,3,6,4>, data_layout="NHWC", kernel_layout="HWOI")': "f<1,7,7,6>",
    'nn.dense(h<2,3,8>, h<4,8>, units=4, out_dtype="float32")': "f<2,3,4>",
    'nn.contrib_dense_pack(f<2,8>, f<3,8,4>, units=None, weight_layout="NC4n")': "f<2,12>",
    "nn.matmul(f<8,2>, f<8,4>, transpose_a=True)": "f<2,4>",
    "nn.batch_matmul(f<2,3,8>, f<1,4,8>)": "f<2,3,4>",
    "nn.batch_matmul(f<2,3,8>, f<2,8,4>, transpose_b=False)": "f<2,3,4>",
    "nn.batch_matmul(f<2,3,8>, f<2,4,8>, meta[relay.attrs.BatchMatmulAttrs][0])": "f<2,3,4>",
    'einsum((f<2,3>, f<3,4>), equation="ij,jk->ik")': "f<2,4>",
    "nn.bias_add(f<2,3,4>, f<3>)": "f<2,3,4>",
    "nn.prelu(f<2,3,4>, f<4>, axis=2)": "f<2,3,4>",
    "nn.max_pool1d(f<1,2,9>, pool_size=[3], strides=[3])": "f<1,2,3>",
    'nn.max_pool2d(u<1,9,9,4>, pool_size=[2, 2], strides=[2, 2], layout="NHWC", ceil_mode=True)': "u<1,5,5,4>",
    "nn.avg_pool2d(i<1,4,9,9>, pool_size=[3, 3], padding=[1, 1], count_include_pad=True)": "i<1,4,9,9>",
    "nn.avg_pool3d(f<1,2,4,4,4>, pool_size=[2, 2, 2])": "f<1,2,3,3,3>",
    'nn.global_max_pool2d(f<1,9,9,4>, layout="NHWC")': "f<1,1,1,4>",
    "nn.adaptive_avg_pool2d(f<1,4,9,9>, output_size=[4, 3])": "f<1,4,4,3>",
    "nn.adaptive_avg_pool2d(f<1,4,2,2>, output_size=[7, 7])": "f<1,4,7,7>",
    "contrib.adaptive_max_pool2d(f<1,4,9,9>, output_size=[1])": "f<1,4,1,1>",
    "nn.batch_norm(f<1,9,9,4>, f<4>, f<4>, f<4>, f<4>, axis=3, epsilon=0.001f).0": "f<1,9,9,4>",
    "nn.layer_norm(f<2,3,4>, f<3>, f<3>, axis=1)": "f<2,3,4>",
    "nn.instance_norm(f<2,3,4>, f<3>, f<3>)": "f<2,3,4>",
    "nn.group_norm(f<2,6,4>, f<6>, f<6>, num_groups=2)": "f<2,6,4>",
    "nn.lrn(f<1,5,5,8>, size=3, axis=3, bias=1f)": "f<1,5,5,8>",
    "nn.l2_normalize(f<2,3>, eps=1e-12f, axis=[1])": "f<2,3>",
    "nn.dropout(f<2,3>).1": "f<2,3>",
    'image.resize(f<1,4,4,2>, size=[8, 6], layout="NHWC", method="BILINEAR", align_corners=True)': "f<1,8,6,2>",
    'image.resize2d(f<1,2,4,4>, size=[8, 6], roi=[0f, 0f, 0f, 0f], method="nearest_neighbor", rounding_method="")': "f<1,2,8,6>",
    "dyn.image.resize2d(f<1,2,4,4>, shape_of(f<8,6>), size=[])": "f<1,2,8,6>",
    "nn.upsampling(f<1,2,4,4>, scale_h=2f, scale_w=1.5f)": "f<1,2,8,6>",
    "nn.upsampling(f<1,2,4,4>, scale=2)": "f<1,2,8,8>",
    "dyn.nn.upsampling3d(f<1,2,4,4,4>, 1f, 2f, 3f)": "f<1,2,4,8,12>",
    "image.grid_sample(f<1,3,4,4>, f<1,2,5,6>)": "f<1,3,5,6>",
    "vision.roi_align(f<1,3,8,8>, f<7,5>, pooled_size=[2, 2], spatial_scale=0.5f, sample_ratio=-1)": "f<7,3,2,2>",
    "nn.depth_to_space(f<1,8,3,3>, block_size=2)": "f<1,2,6,6>",
    'nn.space_to_depth(f<1,4,4,3>, block_size=2, layout="NHWC")': "f<1,2,2,12>",
    "nn.space_to_batch_nd(f<1,5,4,3>, block_shape=[2, 2], paddings=[[1, 0], [0, 0]])": "f<4,3,2,3>",
    "nn.batch_to_space_nd(f<4,3,2,3>, block_shape=[2, 2], crops=[[1, 0], [0, 0]])": "f<1,5,4,3>",
    "reshape(f<2,3,4>, newshape=[4, 0, 2])": "f<4,3,2>",
    "reshape(f<2,3,4>, newshape=[6, 1, -1])": "f<6,1,4>",
    "reshape(f<2,3,4>, newshape=[-2, 1, 1])": "f<2,3,4,1,1>",
    "reshape(f<2,3,4,5>, newshape=[-3, -3])": "f<6,20>",
    "reshape(f<2,3,4>, newshape=[2, -4, -1, 3, -2])": "f<2,1,3,4>",
    "reshape(f<1>, newshape=[])": "f<>",
    "contrib_reverse_reshape(f<10,5,4>, newshape=[-1, 0])": "f<50,4>",
    "reshape_like(f<2,3,4>, f<6,2,2>, lhs_begin=2, lhs_end=None, rhs_begin=1, rhs_end=None)": "f<2,3,2,2>",
    'dyn.reshape(f<2,6>, concatenate((strided_slice(shape_of(f<3,9>, dtype="int64"), begin=[0], end=[1]), full(-1, shape=[1], dtype="int64"))), newshape=[])': "f<3,4>",
    "dyn.reshape(f<2,6>, meta[relay.Constant][0] /* ty=Tensor[(2), int64] */, newshape=[]) /* ty=Tensor[(3, 4), float32] */": "f<3,4>",
    "nn.batch_flatten(f<2,3,4>)": "f<2,12>",
    "expand_dims(f<2,3>, axis=-1, num_newaxis=2)": "f<2,3,1,1>",
    "squeeze(f<1,3,1>)": "f<3>",
    "squeeze(f<1,3,1>, axis=[-1])": "f<1,3>",
    "transpose(f<2,3,4>, axes=None)": "f<4,3,2>",
    'layout_transform(f<1,8,3,5>, src_layout="NCHW", dst_layout="NCHW4c")': "f<1,2,3,5,4>",
    'layout_transform(f<1,8,3,5>, src_layout="NCHW", dst_layout="NHWC")': "f<1,3,5,8>",
    "concatenate(split(f<2,6>, indices_or_sections=3, axis=1))": "f<6,2>",
    "split(f<2,6>, indices_or_sections=[1i64, 3i64], axis=-1).2": "f<2,3>",
    "split(f<5>, indices_or_sections=[meta[tir.IntImm][0]]) /* ty=(Tensor[(2), float32], Tensor[(3), float32]) */.1": "f<3>",
    "stack((f<2,3>, f<2,3>), axis=-1)": "f<2,3,2>",
    "strided_slice(f<4,6,8>, begin=[1, 5], end=[9223372036854775807i64, 0], strides=[1, -2], axes=None)": "f<3,3,8>",
    "strided_slice(f<4,6,8>, begin=[2], end=[-1], strides=[1], axes=[2])": "f<4,6,5>",
    'strided_slice(f<4,6>, begin=[1, 2], end=[2, -1], strides=[1], slice_mode="size")': "f<2,4>",
    "dyn.strided_slice(f<4,6>, shape_of(f<1,2>), shape_of(f<3,6>), shape_of(f<1,2>), begin=None, end=None, strides=None)": "f<2,2>",
    "slice_like(f<4,6>, f<2,3>, axes=[1])": "f<4,3>",
    "reverse(f<4,6>, axis=1)": "f<4,6>",
    "reverse_sequence(f<4,6>, i<4>)": "f<4,6>",
    'take(f<9,4>, i<2,3>, axis=0, mode="fast")': "f<2,3,4>",
    "take(f<9,4>, 3)": "f<>",
    "gather(f<3,4>, l<3,2>, axis=1)": "f<3,2>",
    "gather_nd(f<3,4,5>, i<2,7>, index_rank=2)": "f<7,5>",
    "adv_index((f<3,4,5>, l<2,1>, l<6>))": "f<2,6,5>",
    "scatter_add(f<3,4>, l<3,2>, f<3,2>, axis=1)": "f<3,4>",
    'scatter_nd(f<3,4>, l<1,2>, f<2,4>, mode="update")': "f<3,4>",
    "nn.pad(f<2,3>, 0f, pad_width=[[0, 1], [2, 3]])": "f<3,8>",
    'nn.pad(f<2,3>, pad_value=1f, pad_width=[[0, 0], [1, 1]], pad_mode="reflect")': "f<2,5>",
    'nn.mirror_pad(f<2,3>, mode="SYMMETRIC", pad_width=[[0, 0], [1, 1]])': "f<2,5>",
    "dyn.nn.pad(f<2,3>, reshape(shape_of(f<1,1,2,3>), newshape=[2, 2]), 0, pad_width=[])": "f<4,8>",
    "tile(f<2,3>, reps=[2, 1, 2])": "f<2,2,6>",
    "repeat(f<2,3>, repeats=2, axis=0)": "f<4,3>",
    "broadcast_to(f<3>, shape=[2, 3], dtype=\"\")": "f<2,3>",
    "broadcast_to_like(f<3>, f<2,3>)": "f<2,3>",
    'meshgrid((f<2>, f<3>), indexing="xy").1': "f<3,2>",
    'zeros(shape=[2, 3], dtype="int32")': "i<2,3>",
    'dyn.ones(shape_of(f<2,3>), shape=None, dtype="float32")': "f<2,3>",
    "full_like(f<2,3>, 1)": "f<2,3>",
    'arange(0, ndarray_size(f<2,3>), 2, start=meta[relay.Constant][0], stop=meta[relay.Call][0], dtype="int32")': "i<3>",
    'one_hot(i<2>, 1f, 0f, depth=5, dtype="float32")': "f<2,5>",
    "trilu(f<3,3>, 0, upper=False)": "f<3,3>",
    'topk(f<2,9>, k=3, dtype="int64").1': "l<2,3>",
    'topk(f<2,9>, k=3, ret_type="values")': "f<2,3>",
    "argsort(f<2,9>, is_ascend=False)": "i<2,9>",
    "argwhere(b<2,3>)": "l<6,2>",
    f'qnn.quantize(f<2,3>, {Q}, out_dtype="uint8", axis=1)': "u<2,3>",
    'qnn.quantize(f<2,3>, output_scale=0.5f, output_zero_point=3, out_dtype="uint8")': "u<2,3>",
    "qnn.dequantize(s<2,3,4>, f<3>, 0, axis=1)": "f<2,3,4>",
    f'qnn.requantize(qnn.dense(u<2,8>, s<4,8>, 3, 0, 0.5f, f<4>, units=4, out_dtype="int32"), f<4>, 0, {Q}, out_dtype="uint8")': "u<2,4>",
    f"qnn.requantize(qnn.batch_matmul(s<2,3,8>, s<2,4,8>, 0, 0, 1f, 1f), {Q}, {Q})": "s<2,3,4>",
    **{f"qnn.{name}(u<2,3>, u<3>, {Q}, {Q}, {Q})": "u<2,3>" for name in ("add", "mul", "subtract")},
    **{f"qnn.{name}(s<2,3>, {Q}, {Q})": "s<2,3>" for name in ("hardswish", "leaky_relu", "rsqrt", "sigmoid", "softmax")},
    f'qnn.avg_pool2d(u<1,4,4,3>, {Q}, {Q}, pool_size=[2, 2], layout="NHWC")': "u<1,3,3,3>",
    f"qnn.concatenate((u<2,3>, u<2,4>), (1f, 2f), (0, 1), {Q}, axis=1)": "u<2,7>",
}  # fmt: skip


@pytest.mark.parametrize("call", CASES)
def test_an_operator_has_relays_type(call):
    graph = graph_of(read_relay(program(call), "m.relay"))
    kind, sizes = OPERAND.fullmatch(CASES[call]).groups()
    result = graph.tensors[graph.outputs[0]]
    assert (result.dtype, result.shape) == (DTYPES[kind], tuple(map(int, re.findall(r"\d+", sizes))))
    assert "Opaque" not in {node.op for node in graph.nodes}


COUNTING = 'reshape(arange(0, 16, 1, dtype="int64"), newshape=[1, 4, 2, 2])'
COUNTED = np.arange(16).reshape(1, 4, 2, 2)
VALUES = {
    "floor_divide(-7, 2)": -4,
    "floor_mod(-7, 2)": 1,
    "mod(-7, 2)": -1,
    "left_shift(3, 2)": 12,
    "trunc(-1.5f)": -1,
    f"repeat({COUNTING}, repeats=2, axis=1)": COUNTED.repeat(2, 1),
    f"reverse({COUNTING}, axis=1)": COUNTED[:, ::-1],
    f'layout_transform({COUNTING}, src_layout="NCHW", dst_layout="NHWC2c")': COUNTED.reshape(1, 2, 2, 2, 2).transpose(0, 3, 4, 1, 2),
    f'add(layout_transform({COUNTING}, src_layout="NCHW", dst_layout="NHWC"), arange(0, 4, 1))': COUNTED.transpose(0, 2, 3, 1) + np.arange(4),
    f"nn.batch_to_space_nd(nn.space_to_batch_nd({COUNTING}, block_shape=[2, 2], paddings=[[2, 0], [1, 1]]), block_shape=[2, 2], crops=[[2, 0], [1, 1]])": COUNTED,
}  # fmt: skip


@pytest.mark.parametrize("call", VALUES)
def test_arithmetic_on_constants_has_relays_values(call):
    traced = trace(Wiring(read_relay(program(call), "m.relay")), {}, bind({}, Sizes()), Sizes())
    np.testing.assert_array_equal(traced.values[traced.graph.outputs[0]], VALUES[call])
