"""Each piece of advice is applied as a user would apply it, and must give the gain that it stated."""

import csv
import json

import onnx
import pytest
import torch
from torch import nn

import cdmpp
from cdmpp.advising.advice import LEAST_GAIN


def item_ms(result, *, copies=False):
    return (result.latency_ms + (result.transfer_ms if copies else 0)) / result.batch


def only(advice, kind):
    (suggestion,) = (x for x in advice if x.kind == kind)
    return suggestion


def assert_gains(suggestion, before, after):
    copies = suggestion.kind == "copies"
    assert 1 - item_ms(after, copies=copies) / item_ms(before, copies=copies) == pytest.approx(
        suggestion.gain, rel=0.02
    )


@pytest.fixture
def decoder(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 16}
    (path := tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 1024, **sizes}))
    return path


@pytest.mark.parametrize(
    ("model", "device", "given", "kinds"),
    [
        ("zoo:resnet18", "t4", {}, {"dtype", "batch"}),
        ("zoo:resnet18", "a100", {"runtime": "torch-eager", "batch": 128}, {"dtype", "runtime", "layout"}),
        ("zoo:resnet18", "a100", {"train": True, "batch": 128}, {"dtype", "runtime"}),
        ("zoo:bert_base", "h100", {"runtime": "torch-eager", "attention": "plain", "dtype": "fp16"}, {"attention"}),
        (None, "h100", {"runtime": "llama-cpp"}, {"dtype", "runtime", "batch"}),
    ],
)
def test_settings(model, device, given, kinds, decoder):
    advice, before = (ask(model or decoder, device, **given) for ask in (cdmpp.advise, cdmpp.estimate))
    assert kinds <= {x.kind for x in advice}
    assert [x.gain for x in advice] == sorted((x.gain for x in advice), reverse=True)
    for x in advice:
        assert x.layers and x.gain >= LEAST_GAIN and x.gain_interval[0] < x.gain < x.gain_interval[1] < 1
        if x.settings:
            assert_gains(x, before, after := cdmpp.estimate(model or decoder, device, **given | x.settings))
            assert after.fits and after.latency_ms == x.latency_ms


class Block(nn.Module):
    def __init__(self, outer, inner, hidden):
        super().__init__()
        self.stem, self.expand = nn.Conv2d(3, outer, 3, padding=1), nn.Conv2d(outer, inner, 3, padding=1)
        self.norm, self.depthwise = nn.BatchNorm2d(inner), nn.Conv2d(inner, inner, 3, padding=1, groups=inner)
        self.project, self.hidden, self.out = (
            nn.Conv2d(inner, outer, 1),
            nn.Linear(outer, hidden),
            nn.Linear(hidden, 16),
        )

    def forward(self, x):
        x = self.stem(x)
        x = x + self.project(self.depthwise(self.norm(self.expand(x)).relu()))
        return self.out(self.hidden(x.flatten(2).transpose(1, 2)).relu().mean(1))


@pytest.mark.parametrize(
    ("device", "given"),
    [
        ("a100", {"dtype": "fp16"}),
        ("t4", {"dtype": "int8"}),
        ("a100", {"dtype": "fp16", "runtime": "torch-eager"}),
        ("a100", {"dtype": "bf16", "autocast": True, "train": True}),
        ("cpu", {}),
    ],
)
def test_widths(device, given):
    sizes, given = {"stem": 61, "expand": 250, "hidden": 507}, {"example_inputs": torch.zeros(32, 3, 56, 56), **given}
    suggestion = only(cdmpp.advise(Block(*sizes.values()), device, **given), "width")
    tied = {"stem": ("stem", "project"), "expand": ("expand", "depthwise"), "hidden": ("hidden",)}
    assert {(x.layers, x.old) for x in suggestion.widths} <= {(tied[name], size) for name, size in sizes.items()}
    wider = sizes | {x.layers[0]: x.new for x in suggestion.widths}
    assert_gains(suggestion, *(cdmpp.estimate(Block(*x.values()), device, **given) for x in (sizes, wider)))


def test_a_width_that_an_input_or_a_concatenation_fixes_is_left_alone():
    text = """<ir_version: 10, opset_import: ["" : 21]>
    g (float[4096,250] x) => (float[4096,500] y) <float[250,250] w = {0}, float[250,250] v = {0}>
    { a = MatMul(x, w)  b = Add(a, x)  c = MatMul(b, v)  y = Concat<axis = 1>(b, c) }"""
    assert "width" not in {x.kind for x in cdmpp.advise(onnx.parser.parse_model(text), "a100", dtype="fp16")}


class Attention(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.qkv, self.out = form, nn.Linear(512, 1536), nn.Linear(512, 512)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 8, 64)).permute(2, 0, 3, 1, 4)
        if self.form == "fused":
            mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        elif self.form == "einsum":
            weights = (torch.einsum("bhid,bhjd->bhij", q, k) / 8).softmax(-1)
            mixed = torch.einsum("bhij,bhjd->bhid", weights, v)
        elif self.form == "bmm":
            weights = torch.bmm(q.flatten(0, 1) * 0.125, k.flatten(0, 1).transpose(1, 2)).softmax(-1)
            mixed = torch.bmm(weights, v.flatten(0, 1)).view(q.shape)
        else:
            weights = (q @ k.transpose(-1, -2) * 0.125).softmax(-1)
            mixed = weights @ v
        y = self.out(mixed.transpose(1, 2).flatten(2))
        return (y, weights) if self.form == "returned" else y


@pytest.mark.parametrize(
    ("form", "runtime", "train"),
    [
        ("written", "torch-eager", False),
        ("written", "torch-eager", True),
        ("written", "torch-compile", False),
        ("einsum", "torch-eager", False),
        ("bmm", "torch-eager", False),
        ("returned", "torch-eager", False),
        ("returned", "vendor", False),
    ],
)
def test_attention_that_does_not_fuse(form, runtime, train):
    given = {"example_inputs": torch.zeros(32, 1024, 512), "dtype": "fp16", "runtime": runtime, "train": train}
    suggestion = only(cdmpp.advise(Attention(form), "a100", **given), "attention")
    assert_gains(suggestion, *(cdmpp.estimate(Attention(x), "a100", **given) for x in (form, "fused")))
    assert "attention" not in {x.kind for x in cdmpp.advise(Attention("fused"), "a100", **given)}


class Layer(nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        self.need_weights, self.attention = need_weights, nn.MultiheadAttention(512, 8, batch_first=True)

    def forward(self, x):
        y, weights = self.attention(x, x, x, need_weights=self.need_weights)
        return (y, weights) if self.need_weights else y


def test_the_weights_that_pytorchs_own_layer_returns_by_default():
    given = {"example_inputs": torch.zeros(8, 1024, 512), "dtype": "fp16", "runtime": "torch-eager"}
    suggestion = only(cdmpp.advise(Layer(True), "a100", **given), "attention")
    assert "need_weights=False" in suggestion.change
    assert_gains(suggestion, *(cdmpp.estimate(Layer(x), "a100", **given) for x in (True, False)))


class Filter(nn.Module):
    def __init__(self, narrow):
        super().__init__()
        self.narrow, self.first, self.last = narrow, nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 8, 3, padding=1)

    def forward(self, image):
        y = self.last(self.first(image.float()).relu())
        return y.half() if self.narrow else y


@pytest.mark.parametrize("given", [{}, {"dtype": "fp16"}, {"runtime": "torch-eager"}])
def test_copies_that_outweigh_the_work(given):
    image = torch.zeros(8, 3, 512, 512)
    suggestion = only(cdmpp.advise(Filter(False), "a100", example_inputs=image, **given), "copies")
    before = cdmpp.estimate(Filter(False), "a100", example_inputs=image, **given)
    assert before.transfer_ms > before.latency_ms and "image as uint8" in suggestion.change
    assert_gains(suggestion, before, cdmpp.estimate(Filter(True), "a100", example_inputs=image.byte(), **given))


def test_the_command_in_each_format(cli, cli_json):
    command = "advise", "zoo:resnet18", "--device", "t4"
    data, text = cli_json(*command), " ".join(cli(*command).stdout.split())
    assert data == cdmpp.advise("zoo:resnet18", "t4").to_dict()
    assert "quality is not checked" in text and all(x["change"] in text for x in data["suggestions"])
    rows = list(csv.DictReader(cli(*command, "--format", "csv").stdout.splitlines()))
    assert [float(row["gain"]) for row in rows] == [x["gain"] for x in data["suggestions"]]
    assert "--dtype int8" in cli(*command, "--format", "markdown").stdout


def test_with_nothing_to_gain_it_says_so(cli):
    result = cli("advise", "zoo:bert_base", "--device", "p100", "--dtype", "fp16", "--batch", 512)
    assert result.exit_code == 0 and "No change that was tried saves 2%" in result.stdout
