import copy

import pytest
import torch
import transformers as tf
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import cdmpp
from cdmpp.e2e.formats.pytorch.examples import tensors_inside
from cdmpp.e2e.formats.sources import open_model
from cdmpp.e2e.loading.network import load_network
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.profiler.packing import pack_network, unpack_network


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(x) if not self._modules else self.function(self, x)


def loaded(module, inputs, train=False, **sizes):
    return load_network(open_model(module, inputs)[1], Sizes(**sizes), train=train)


def operators(graph):
    views = ("view", "_unsafe_view", "t", "transpose", "permute", "expand", "slice", "select")
    return [x.name for x in dict.fromkeys(node.operator for node in graph.nodes) if x.name not in views]


def check(module, inputs, train=False):
    """It is traced, has no fallback, and gives the shapes and dtypes that PyTorch does."""
    network = open_model(module, inputs)[1]
    assert network.model.producer_name == "cdmpp"
    graph = load_network(network, Sizes(), train=train).graph
    assert [node.source_op for node in graph.nodes if node.op == "Opaque"] == []
    if not train:
        results = module.eval()(**inputs) if isinstance(inputs, dict) else module.eval()(*inputs)
        wanted = [(tuple(x.shape), str(x.dtype).removeprefix("torch.")) for x in tensors_inside(results)]
        assert [(graph.tensors[x].shape, graph.tensors[x].dtype) for x in graph.outputs][: len(wanted)] == wanted
        return cdmpp.estimate(module, "a100", example_inputs=inputs, strict=True)


def written(x):
    y = x.clone()
    y[:, 1] = x[:, 0].exp()
    y[..., ::2] *= 2
    y.transpose(1, 2).add_(1)
    y[y > 0] = 0
    y[:, torch.tensor([0, 2])] = x[:, :2]
    return y.unsqueeze_(0)


FUNCTIONS = [
    written,
    lambda x: (F.gelu(x), F.silu(x), F.hardswish(x), F.hardsigmoid(x), F.relu6(x), F.elu(x), F.mish(x), F.glu(x, 1)),
    lambda x: (F.leaky_relu(x), F.softplus(x), F.logsigmoid(x), x.rsqrt(), x.log1p(), x**2, 2**x, 1 - x, x // 2, x % 2),
    lambda x: (x.clamp(min=0), x.clamp(x * 2, x * 3), x.long() / 2, (x > 0) & (x != 1), ~(x > 0), x.half() + x),
    lambda x: (x.sum(), x.mean((1, 2)), *x.max(1), x.amin(1, True), x.argmax(), (x > 0).any(1), x.var(1), x.norm(dim=1)),
    lambda x: (x.logsumexp(1), x.cumsum(1), *x.topk(2), *x.sort(), x.triu(), x.softmax(1), x.log_softmax(1)),
    lambda x: (torch.where(x > 0, x, 0), x.masked_fill(x > 0, -torch.inf), torch.max(x, -x), F.normalize(x)),
    lambda x: (*x.chunk(2, 1), *x.unbind(), torch.stack([x, x], -1), x.repeat(2, 1, 1, 1, 1), x.roll((1, -2), (2, 3))),
    lambda x: (x.flip(1), F.pad(x, (1, 2)), F.pad(x, (1, 1, 1, 1), "reflect"), F.pad(x, (1, 1, 1, 1), "circular")),
    lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.unfold(x, 3, padding=1), x.unfold(2, 3, 2)),
    lambda x: (x[:, [0, 2]], x[[0, 1], :, [1, 2]], x[x > 0], x.gather(1, x.argsort(1)), (x > 0).nonzero()),
    lambda x: (x.scatter(1, x.argsort(1), x), x.index_select(1, torch.tensor([1])), x.repeat_interleave(2, 1)),
    lambda x: (F.max_pool2d(x, 3, 2, ceil_mode=True), F.avg_pool2d(x, 2), F.max_pool1d(x[0], 2), F.max_pool2d(x[0], 2)),
    lambda x: (F.adaptive_avg_pool2d(x, 3), F.adaptive_avg_pool2d(x, 1), F.adaptive_max_pool2d(x, 2)),
    lambda x: [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear", "bicubic")],
    lambda x: (F.group_norm(x, 2), F.instance_norm(x), F.layer_norm(x, [8]), F.rms_norm(x, [8])),
    lambda x: (torch.einsum("bcij,bcjk->bik", x, x), x[0].baddbmm(x[0], x[1]), F.grid_sample(x, x[..., :2])),
    lambda x: (F.scaled_dot_product_attention(x[0], x[0], x[1]), F.conv_transpose2d(x, x.new_ones(4, 2, 3, 3), stride=2)),
    lambda x: x + torch.randn_like(x) + torch.linspace(0, 1, 8) + torch.eye(8) + torch.arange(0, 4, 0.5),
    lambda x: (F.one_hot(x.argmax(1), 4), x.nan_to_num(), x.lerp(-x, 0.5), x.addcmul(x, x), x.isfinite()),
]  # fmt: skip


@pytest.mark.parametrize("function", FUNCTIONS, ids=range(len(FUNCTIONS)))
def test_operators(function):
    check(Function(function), (torch.randn(2, 4, 8, 8),))


IDS, IMAGE = torch.ones(2, 12, dtype=torch.long), torch.zeros(2, 3, 32, 32)
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64, "vocab_size": 99}
WHISPER = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 10, "use_cache": False}
MODELS = {
    "bert": lambda: (tf.BertForMaskedLM(tf.BertConfig(**SMALL)), {"input_ids": IDS, "attention_mask": IDS.tril()}),
    "gpt2": lambda: (tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=32, n_layer=2, n_head=4)), {"input_ids": IDS}),
    "llama": lambda: (tf.LlamaForCausalLM(tf.LlamaConfig(**SMALL, num_key_value_heads=2, use_cache=False)), (IDS,)),
    "t5": lambda: (tf.T5ForConditionalGeneration(tf.T5Config(d_model=32, d_ff=64, num_layers=1, use_cache=False)), {"input_ids": IDS, "decoder_input_ids": IDS[:, :5]}),
    "whisper": lambda: (tf.WhisperForConditionalGeneration(tf.WhisperConfig(**WHISPER)), {"input_features": torch.zeros(2, 80, 20), "decoder_input_ids": IDS}),
    "vit": lambda: (tf.ViTForImageClassification(tf.ViTConfig(**SMALL, image_size=32)), (IMAGE,)),
    "swin": lambda: (tf.SwinForImageClassification(tf.SwinConfig(image_size=32, embed_dim=12, depths=[2, 2], num_heads=[3, 3], window_size=2)), (IMAGE,)),
    "convnext": lambda: (tf.ConvNextForImageClassification(tf.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4, drop_path_rate=0.1)), (IMAGE,)),
    "transformer": lambda: (nn.Transformer(32, 4, 1, 1, 64, batch_first=True), {"src": torch.zeros(2, 9, 32), "tgt": torch.zeros(2, 5, 32), "tgt_mask": nn.Transformer.generate_square_subsequent_mask(5), "src_key_padding_mask": torch.zeros(2, 9).bool()}),
    "attention": lambda: (nn.MultiheadAttention(32, 4), (torch.zeros(9, 2, 32),) * 3),
    "lstm": lambda: (nn.LSTM(8, 16, 2, batch_first=True, bidirectional=True), (torch.zeros(2, 5, 8),)),
    "gru": lambda: (nn.GRU(8, 16, bias=False), (torch.zeros(5, 2, 8), torch.zeros(1, 2, 16))),
    "bags": lambda: (nn.EmbeddingBag(99, 8), (IDS,)),
    "uneven_bags": lambda: (nn.EmbeddingBag(99, 8, mode="sum"), (IDS[0, :7], torch.tensor([0, 3]), torch.ones(7))),
}  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_models_need_no_fallback(name):
    module, inputs = MODELS[name]()
    one = check(module, inputs)
    check(module, inputs, train=True)
    if name != "uneven_bags":
        six = cdmpp.estimate(module.to("meta"), "a100", example_inputs=inputs, batch=6, strict=True)
        assert (one.batch, six.batch, six.macs) == (2, 6, 3 * one.macs)


def test_products_match_pytorchs_count():
    module, (image,) = MODELS["convnext"]()
    with FlopCounterMode(display=False) as counter:
        module.eval()(image)
    assert 2 * cdmpp.estimate(module, "t4", example_inputs=image).macs == counter.get_total_flops()


def block():
    stage = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout(), nn.Dropout(0.0))
    return Function(lambda m, x: m.head(m.stage(x).flatten(2).mT), stage=stage, head=nn.Linear(8, 4))


def test_nodes_have_their_layers_and_operators_also_after_the_store():
    network = open_model(block(), IMAGE)[1]
    for one in (network, unpack_network(pack_network(network))):
        graph = load_network(one, Sizes()).graph
        assert operators(graph) == ["convolution", "batch_norm", "relu", "clone", "mm", "add"]
        assert [node.name for node in graph.nodes[:3]] == ["stage.0", "stage.1", "stage.2"]


def test_attention_is_one_operator_whose_heads_merge_without_a_copy():
    names = operators(loaded(*MODELS["vit"]()).graph)
    assert names.count("scaled_dot_product_attention") == 2 and not {"bmm", "softmax", "clone"} & {*names}


def test_training_mode_and_frozen_weights():
    module = block().eval()
    module.stage[0].requires_grad_(False)
    found = loaded(module, IMAGE, train=True)
    assert operators(found.graph)[:4] == ["convolution", "batch_norm", "relu", "dropout"]
    assert [node.op for node in found.graph.nodes[:4]] == ["Conv", "BatchNormalization", "Relu", "Reshape"]
    constants = {name for name in found.graph.leaves if found.graph.tensors[name].constant}
    assert constants & found.frozen == {"stage.0.weight", "stage.0.bias", "stage.1.running_mean", "stage.1.running_var"}
    assert not module.training and module.stage[1].num_batches_tracked == 0


def test_no_gradient_reaches_a_layer_under_no_grad():
    def forward(m, x):
        with torch.no_grad():
            x = m.body(x)
        return m.head(x)

    found = loaded(Function(forward, body=nn.Linear(4, 4), head=nn.Linear(4, 4)), torch.zeros(2, 4), train=True)
    assert operators(found.graph) == ["addmm", "detach", "addmm"]
    body, head = (node for node in found.graph.nodes if node.op == "Gemm")
    assert [name in found.frozen for name in (body.inputs[1], head.inputs[1])] == [True, False]


def test_a_write_into_a_view_reaches_the_other_views():
    def forward(x):
        y = x * 2
        flat = y.flatten()
        y[0].sin_()
        return flat

    assert "sin" in operators(loaded(Function(forward), torch.zeros(2, 4)).graph)


def test_the_module_and_its_inputs_are_left_as_they_were():
    def forward(m, x):
        m.table, m.seen["x"] = torch.ones(3), x
        m.norm.running_mean.add_(1)
        return m.norm(x.add_(1)) * (x.sum() + m.norm.running_mean.sum()).item()

    module, x = Function(forward, norm=nn.BatchNorm1d(4), seen={}), torch.zeros(2, 4)
    before, weight = copy.deepcopy(module.state_dict()), module.norm.weight
    loaded(module, x, train=True)
    torch.testing.assert_close(module.state_dict(), before)
    assert (hasattr(module, "table"), module.seen, x.sum(), "forward" in vars(module)) == (False, {}, 0, False)
    assert module.norm.weight is weight


@pytest.mark.parametrize(("value", "taken"), [(1.0, "sin"), (-1.0, "cos")])
def test_control_flow_follows_the_examples(value, taken):
    module = Function(lambda x: x.sin() if x.sum() > 0 and x[0].tolist() == [1, 1] else x.cos())
    assert operators(loaded(module, torch.full((2, 2), value), batch=4).graph)[0] == taken


def test_code_that_needs_missing_values_is_refused():
    with pytest.raises(cdmpp.Error, match="depends on the values of 'x'"):
        loaded(Function(lambda x: x.sin() if x.sum() > 0 else x), torch.zeros(2, 2, device="meta"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap", [torch.jit.script, lambda module: torch.jit.trace(module.eval(), IMAGE), torch.compile]
)
def test_scripted_and_compiled_modules(wrap):
    module = wrap(block().stage)
    training = module.training
    graph = loaded(module, IMAGE, batch=3).graph
    assert (operators(graph), graph.nodes[0].name) == (["convolution", "batch_norm", "relu"], "0")
    assert module.training == training


def test_what_cannot_be_traced_is_exported():
    module = Function(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    result = cdmpp.estimate(module, "t4", example_inputs=torch.ones(2, 4), batch=3)
    assert result.batch == 3 and any("exported" in line for line in result.assumptions)


def test_an_operator_without_a_translation_falls_back():
    result = cdmpp.estimate(Function(torch.lgamma), "t4", example_inputs=IMAGE)
    assert (result.fallback_share > 0, result.kernels[0].ops) == (True, ("lgamma",))


def test_sizes():
    def shapes(name, **sizes):
        graph = loaded(*MODELS[name](), **sizes).graph
        return [graph.tensors[x].shape for x in graph.inputs]

    assert shapes("bert", dims={"seq": 20}) == shapes("bert", shapes={"input_ids": [2, 20]}) == [(2, 20)] * 2
    assert shapes("t5", batch=3, dims={"decoder_seq": 7}) == [(3, 12), (3, 7)]
    assert shapes("gru", batch=4, dims={"seq": 9}) == [(9, 4, 8), (1, 4, 16)]
    assert shapes("convnext", shapes={"pixel_values": [5, 3, 64, 64]}) == [(5, 3, 64, 64)]
    state = loaded(nn.GRU(8, 16, batch_first=True), (torch.zeros(1, 5, 8), torch.zeros(1, 1, 16)), batch=4)
    assert state.graph.tensors["hx"].shape == (1, 4, 16)
    with pytest.raises(cdmpp.Error, match="--dim seq matches no dimension"):
        shapes("vit", dims={"seq": 4})
    with pytest.raises(cdmpp.Error, match="given twice"):
        shapes("bert", batch=3, shapes={"input_ids": [2, 20]})


def test_a_dynamo_export_has_layers_and_operators():
    module = block().eval()
    graph = load_network(open_model(torch.onnx.export(module, (IMAGE,), verbose=False).model_proto)[1], Sizes()).graph
    assert [node.name for node in graph.nodes if node.op in ("Conv", "Relu", "MatMul")] == [
        "stage.0",
        "stage.2",
        "head",
    ]
    product, bias = graph.nodes[-2:]
    assert product.operator is bias.operator and bias.operator.name == "linear"
