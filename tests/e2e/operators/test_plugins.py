"""The custom operators of TensorRT, MMDeploy, MMCV and torchvision, and Fourier transforms."""

import numpy as np
import onnx
import pytest
import torch

import cdmpp
from cdmpp.e2e.operators import plugins
from cdmpp.errors import ModelError
from helpers import assert_tasks_match_onnxruntime, graph_of, model, run_model

DOMAINS = ", ".join(f'"{name}" : 1' for name in ("TRT", "trt", "mmdeploy", "mmcv", "torchvision", "custom"))


def plugin_model(inputs, body, outputs="float[] y", stated=""):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21, {DOMAINS}]> g ({inputs}) => ({outputs}) {stated} {{ {body} }}'
    )


def ones(*shape):
    return f"float[{','.join(map(str, shape))}] {{{','.join(['1'] * int(np.prod(shape)))}}}"


def constants(**values):
    kinds = {int: "int64", float: "float"}
    return " ".join(f"{name} = Constant<value = {kinds[type(x)]} {{{x}}}>()" for name, x in values.items())


def weights(**shapes):
    return " ".join(f"{name} = Constant<value = {ones(*shape)}>()" for name, shape in shapes.items())


SCORED = "float[B,50,4] boxes, float[B,50,6] scores"
DETECTED = "Bx1 Bx10x4 Bx10 Bx10"
IMAGE = "float[B,4,8,8] x"
LISTED = f"{IMAGE}, float[B,1,5] r"
FLAT = "n = Constant<value = int64[2] {-1, 5}>() rois = Reshape(r, n) small = MaxPool<kernel_shape = [2,2], strides = [2,2]>(x)"
POOLED = "<output_height = 3, output_width = 2, sampling_ratio = 2>"
DEFORMED = f"{IMAGE}, float[B,36,4,4] offsets, float[B,18,4,4] mask"
FILTERS = weights(w=(6, 2, 3, 3), b=(6,))
SAMPLED = "float[B,20,2,8] v, float[B,7,2,2,3,2] at, float[B,7,2,2,3] p"
LEVELS = "sizes = Constant<value = int32[2,2] {4,4,2,2}>() starts = Constant<value = int32[2] {0,16}>()"
BERT = "float[5,B,12,1,1] x"
TABLES = ", ".join(f"bert_embeddings_{name}_embeddings = {ones(6, 12)}" for name in ("word", "token_type", "position"))
# The inputs, what comes before the plugin, the plugin, and its outputs' shapes. B is the batch.
CASES = [
    (SCORED, "", "TRT.EfficientNMS_TRT<max_output_boxes = 10>(boxes, scores)", DETECTED),
    (
        "float[B,50,6,4] boxes, float[B,50,6,1] scores",
        weights(a=(1, 50, 4)),
        "EfficientNMS_TRT<max_output_boxes = [10]>(boxes, scores, a)",
        DETECTED,
    ),
    (SCORED, "", "EfficientNMS_TRT<max_output_boxes = 500>(boxes, scores)", "Bx1 Bx500x4 Bx500 Bx500"),
    (SCORED, "", "EfficientNMS_Explicit_TF_TRT<max_total_size = 10>(boxes, scores)", DETECTED),
    (SCORED, "", "TRT.EfficientNMSX_TRT<max_output_boxes = 10>(boxes, scores)", f"{DETECTED} Bx10"),
    (SCORED, "", "EfficientNMS_ONNX_TRT<max_output_boxes_per_class = 1>(boxes, scores)", "Bx3"),
    (SCORED.replace("4]", "1,4]"), "", "BatchedNMSDynamic_TRT<topK = 20, keepTopK = 10>(boxes, scores)", DETECTED),
    (SCORED.replace("4]", "6,4]"), "", "custom.BatchedNMS_TRT<topK = 99, keepTopK = 10>(boxes, scores)", DETECTED),
    (SCORED, "", "mmdeploy.TRTBatchedNMS<topk = 20, keep_topk = 10>(boxes, scores)", "Bx10x5 Bx10 Bx10"),
    (
        SCORED.replace("4]", "1,5]"),
        "",
        "mmdeploy.TRTBatchedRotatedNMS<topk = -1, keep_topk = 10>(boxes, scores)",
        "Bx10x6 Bx10",
    ),
    ("float[B,1,5] boxes, float[B,1,1] scores", "", "mmdeploy.NMSRotated(boxes, scores)", "Bx3"),
    (LISTED, FLAT, f'mmcv.MMCVRoiAlign{POOLED[:-1]}, mode = "max">(x, rois)', "Bx4x3x2"),
    (LISTED, FLAT, f"mmdeploy.MMCVMultiLevelRoiAlign{POOLED}(rois, x, small)", "Bx4x3x2"),
    (LISTED, f"{FLAT} {constants(s=0.5, k=3, a=1)}", "torchvision.roi_align(x, rois, s, k, k, k, a)", "Bx4x3x3"),
    (f"{IMAGE}, float[B,6] rois", "", f"mmdeploy.MMCVRoIAlignRotated{POOLED}(x, rois)", "Bx4x3x2"),
    (f"{IMAGE}, float[B,4] rois, int32[B] i", "", f"ROIAlign_TRT{POOLED[:-1]}, mode = 1>(x, rois, i)", "Bx4x3x2"),
    (f"{IMAGE}, float[B,9,4] r", "", "PyramidROIAlign_TRT<pooled_size = 3>(r, x, x, x, x)", "Bx9x4x3x3"),
    (f"{IMAGE}, float[B,9,4,1] r", "", "CropAndResizeDynamic<crop_height = 3, crop_width = 2>(x, r)", "Bx9x4x3x2"),
    (f"{IMAGE}, float[B,3,5,2] grid", "", "mmcv.grid_sampler<interpolation_mode = 1>(x, grid)", "Bx4x3x5"),
    (DEFORMED, FILTERS, "ModulatedDeformConv2d<stride = [2,2], group = 2>(x, offsets, mask, w, b)", "Bx6x4x4"),
    (SAMPLED, LEVELS, "MultiscaleDeformableAttnPlugin_TRT(v, sizes, starts, at, p)", "Bx7x2x8"),
    (SAMPLED, LEVELS, "mmdeploy.MMCVMultiScaleDeformableAttention(v, sizes, starts, at, p)", "Bx7x16"),
    (IMAGE, "", "InstanceNormalization_TRT<scales = [1.,1.,1.,1.], bias = [0.,0.,0.,0.], relu = 1>(x)", "Bx4x8x8"),
    (IMAGE, weights(g=(4,)), "mmdeploy.TRTInstanceNormalization(x, g, g)", "Bx4x8x8"),
    (IMAGE, weights(g=(4,)), "GroupNormalizationPlugin<num_groups = 2, eps = 0.1>(x, g, g)", "Bx4x8x8"),
    (IMAGE, weights(g=(8,)), "LayerNorm(x, g, g)", "Bx4x8x8"),
    (IMAGE, "", "mmdeploy.TRTBicubicInterpolate<scale_factor = [2.0, 1.5]>(x)", "Bx4x16x12"),
    (IMAGE, "", "ResizeNearest_TRT<scale = 2.0>(x)", "Bx4x16x16"),
    (IMAGE, "", "Reorg_TRT<stride = 2>(x)", "Bx16x4x4"),
    (IMAGE, "", "Clip_TRT<clipMin = 0.0, clipMax = 6.0>(x)", "Bx4x8x8"),
    (IMAGE, "", "SplitGeLU(x)", "Bx4x8x4"),
    (f"{IMAGE}, int32[B,3] i", "", "mmdeploy.GatherTopk(x, i)", "Bx3x8x8"),
    (f"{IMAGE}, int64[B,2] i, float[B,8,8] u", "", "trt.ScatterND(x, i, u)", "Bx4x8x8"),
    (
        "float[B,5,8] q, float[B,7,8] k",
        weights(mask=(5, 7)),
        "mmdeploy.ScaledDotProductAttentionTRT(q, k, k, mask)",
        "Bx5x8 Bx5x7",
    ),
    ("float[B,5,2,3,8] x", "", "fMHA_V2(x)", "Bx5x2x8"),
    ("float[B,5,2,8] q, float[B,7,2,2,8] kv", "", "fMHCA(q, kv)", "Bx5x2x8"),
    ("float[B,5,5] s, float[B,5,6] p", "", "DisentangledAttention_TRT<span = 3, factor = 0.1>(s, p, p)", "Bx5x5"),
    (f"{BERT}, int32[B] n", "", "CustomQKVToContextPluginDynamic<num_heads = 2, has_mask = 1>(x, n)", "5xBx4x1x1"),
]


@pytest.mark.parametrize(("inputs", "before", "plugin", "shapes"), CASES, ids=[case[2][:32] for case in CASES])
def test_a_plugin_has_its_shapes_and_kernels_at_any_batch(inputs, before, plugin, shapes):
    names = [f"y{i}" for i, _ in enumerate(shapes.split())]

    def export(batch):
        outputs = ", ".join(f"float[] {name}" for name in names)
        return plugin_model(inputs.replace("B", str(batch)), f"{before} {', '.join(names)} = {plugin}", outputs)

    graph = graph_of(export(3))
    found = " ".join("x".join(map(str, graph.tensors[name].shape)) for name in graph.outputs[: len(names)])
    assert found == shapes.replace("B", "3")
    true, rebatched = cdmpp.estimate(export(3), "t4", strict=True), cdmpp.estimate(export(1), "t4", batch=3)
    assert (rebatched.macs, len(rebatched.kernels)) == (true.macs, len(true.kernels))
    assert rebatched.latency_ms == pytest.approx(true.latency_ms, rel=0.01)


def test_a_layer_of_bert_plugins_counts_its_products():
    body = f"""
        x, lengths = CustomEmbLayerNormPluginDynamic<{TABLES}, bert_embeddings_layernorm_gamma = {ones(12)}>(ids, ids, mask)
        q = CustomFCPluginDynamic<out_dims = 36, W = {ones(12, 36)}>(x)
        a = CustomQKVToContextPluginDynamic<num_heads = 2, hidden_size = 12>(q, lengths)
        g = CustomGeluPluginDynamic<bias = {ones(12)}>(a)
        y = CustomSkipLayerNormPluginDynamic<gamma = {ones(12)}, beta = {ones(12)}>(g, x)"""
    result = cdmpp.estimate(plugin_model("int32[5,1] ids, int32[5,1] mask", body), "t4", batch=2, strict=True)
    assert result.macs == 2 * 5 * (12 * 36 + 2 * 5 * 12)
    assert "attention" in [kernel.kind for kernel in result.kernels]


WINDOW = "stride = [2,2], dilation = [1,1], groups = 2, deform_groups = 2"


@pytest.mark.parametrize(
    ("plugin", "optional"),
    [
        (f"y = mmcv.MMCVModulatedDeformConv2d<{WINDOW}, padding = [1,2]>(x, offsets, mask, w, b)", ", b, mask"),
        (f"y = mmdeploy.MMCVDeformConv2d<{WINDOW}, padding = [1,1,2,2]>(x, offsets, w)", ""),
        (
            f"{constants(i=1, j=2)} y = torchvision.deform_conv2d(x, w, offsets, mask, b, j, j, i, j, i, i, j, j, i)",
            ", b, mask",
        ),
    ],
)
def test_a_deformable_convolution_is_the_standards(plugin, optional):
    def graph(body):
        found = graph_of(plugin_model(DEFORMED.replace("B", "2").replace("4,4]", "4,5]"), f"{FILTERS} {body}"))
        return [(node.op, node.attrs, found.tensors[node.output]) for node in found.nodes]

    window = "strides = [2,2], pads = [1,2,1,2], group = 2, offset_group = 2"
    assert graph(plugin) == graph(f"y = DeformConv<{window}>(x, w, offsets{optional})")


def test_deformable_attention_is_a_weighted_sum_of_samples():
    random = np.random.default_rng(0)
    shapes = {"v": (1, 20, 2, 8), "at": (1, 7, 2, 2, 3, 2), "p": (1, 7, 2, 2, 3)}
    feeds = {name: random.uniform(-0.1, 1.1, shape).astype("float32") for name, shape in shapes.items()}
    body = f"{LEVELS} y = MultiscaleDeformableAttnPlugin_TRT(v, sizes, starts, at, p)"
    (found,) = run_model(plugin_model(SAMPLED.replace("B", "1"), body), feeds)
    v, at, p = (torch.tensor(x[0]) for x in feeds.values())
    expected = 0
    for level, (pixels, side) in enumerate(zip(v.split([16, 4]), (4, 2), strict=True)):
        image, grid = pixels.permute(1, 2, 0).reshape(2, 8, side, side), 2 * at[:, :, level].transpose(0, 1) - 1
        samples = torch.nn.functional.grid_sample(image, grid, align_corners=False)
        expected += torch.einsum("hcqp,qhp->qhc", samples, p[:, :, level])
    np.testing.assert_allclose(found[0], expected, atol=1e-5)


def product(weight, activation="d = Identity(x)"):
    body = f"""{constants(s=0.5)} n = Constant<value = int64[2] {{2048, 1024}}>() f = ConstantOfShape(n)
        m = Constant<value = int64[2] {{2048, 8}}>() blocks = ConstantOfShape(m)
        {weight} {activation} t = Transpose(w) y = MatMul(d, t)"""
    return cdmpp.estimate(plugin_model("float[16,1024] x", body), "h100", strict=True)


def standard(x, y, code, scale="s", more=""):
    return f"{x}q = QuantizeLinear<output_dtype = {code}{more}>({x}, {scale}) {y} = DequantizeLinear<axis = 1{more}>({x}q, {scale})"


def custom(x, y, kind, scale="s", more=""):
    return f"{x}q = trt.TRT_{kind}QuantizeLinear{more}({x}, {scale}) {y} = trt.TRT_{kind}DequantizeLinear{more}({x}q, {scale})"


FP8 = standard("f", "w", 17), standard("x", "d", 17)
INT4 = (standard("f", "w", 22, "blocks", ", block_size = 128"),)


@pytest.mark.parametrize(
    ("plugin", "twin"),
    [
        ((custom("f", "w", "FP8"), custom("x", "d", "FP8")), FP8),
        (("u = Cast<to = 2>(f) w = trt.TRT_FP8DequantizeLinear(u, s)", custom("x", "d", "FP8")), FP8),
        ((custom("f", "w", "INT8"), custom("x", "d", "INT8")), (standard("f", "w", 3), standard("x", "d", 3))),
        ((custom("f", "w", "INT4", "blocks", "<axis = 1, block_size = 128>"),), INT4),
        (("w = trt.DequantizeLinear<axis = -1, block_size = 128>(f, blocks)",), INT4),
    ],
)
def test_tensorrts_quantisation_costs_what_the_standards_does(plugin, twin):
    found, expected = product(*plugin), product(*twin)
    assert (found.latency_ms, found.peak_memory_bytes) == (expected.latency_ms, expected.peak_memory_bytes)


def test_fp8_in_blocks_keeps_a_byte_for_each_weight_and_block():
    activation = "q, qs = trt.TRT_MXFP8DynamicQuantize<axis = -1>(x) d = trt.TRT_MXFP8DequantizeLinear(q, qs)"
    found = product("w = trt.TRT_MXFP8DequantizeLinear<axis = -1, block_size = 32>(f, s)", activation)
    assert found.peak_memory_bytes - product(*FP8).peak_memory_bytes == pytest.approx(2048 * 1024 / 32, rel=0.1)


def test_a_plugin_of_another_form_falls_back_on_its_stated_shape():
    inputs, body = SCORED.replace("B", "1"), "y = EfficientNMS_TRT(boxes, scores)"
    assert cdmpp.estimate(plugin_model(inputs, body, "float[1,1] y"), "t4").fallback_share == 1
    with pytest.raises(ModelError, match="lacks the attribute max_output_boxes"):
        graph_of(plugin_model(inputs, body))


def test_a_shape_that_is_given_for_a_plugin_is_still_accepted():
    proto = plugin_model(SCORED.replace("B", "2"), "y = EfficientNMS_TRT<max_output_boxes = 10>(boxes, scores)")
    graph = graph_of(proto, shapes={"y": [2]})
    assert graph.tensors[graph.outputs[0]].shape == (2,)


def test_a_plain_name_is_a_plugin_only_in_the_known_domains():
    assert plugins.rule("mmdeploy", "LayerNorm") and not plugins.rule("custom", "LayerNorm")


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ("2,12,1", "y = DFT<onesided = 1>(x)"),
        ("2,6,3,2", f"{constants(n=8, a=1)} y = DFT<inverse = 1>(x, n, a)"),
        ("2,40,1", f"{constants(hop=4, n=8)} w = HannWindow(n) y = STFT(x, hop, w, n)"),
        ("2,40", f"{constants(hop=5, n=10)} y = STFT<onesided = 0>(x, hop, , n)"),
    ],
)
def test_fourier_transforms_match_onnxruntime(shape, body):
    assert_tasks_match_onnxruntime(model(f"g (float[{shape}] x) => (float[] y) {{ {body} }}"), tolerance=1e-3)


@pytest.mark.parametrize("window", ["BlackmanWindow", "HammingWindow", "HannWindow"])
def test_a_mel_spectrogram_has_no_fallback(window):
    body = f"""{constants(hop=512, n=2048, mels=80, rate=16000, low=0.0, high=8000.0)}
        w = {window}(n) z = STFT(x, hop, w, n) a = Constant<value = int64[1] {{3}}>()
        p = ReduceSumSquare<keepdims = 0>(z, a) m = MelWeightMatrix(mels, n, rate, low, high) y = MatMul(p, m)"""
    result = cdmpp.estimate(model(f"g (float[1,16384,1] x) => (float[] y) {{ {body} }}"), "t4", batch=2, strict=True)
    assert result.macs == 2 * 29 * 1025 * 80
