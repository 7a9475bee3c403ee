"""A small file that stands for too large a model is refused before that model is written out."""

import json

import onnx
import pytest

import cdmpp
from cdmpp.e2e.formats.tvm import writer
from cdmpp.e2e.loading.wiring import Wiring
from cdmpp.zoo.language_models import decoder

DEPTH = 25
TWICE = {
    "nested": "NEXT(NEXT(%a))",
    "in a tuple": "concatenate((NEXT(%a), NEXT(%a)))",
    "through a field": "(NEXT(NEXT(%a)), %a).0",
    "in a condition": "if (NEXT(NEXT(%a))) { %a } else { %a }",
    "in branches": "if (%a) { NEXT(%a) } else { NEXT(%a) }",
    "under another name": "let %g = NEXT; %g(%g(%a))",
}
MAIN = "def @main(%x: Tensor[(8, 8), float32])"


def global_functions(body):
    chain = "".join(f"def @f{i + 1}(%a) {{ {body.replace('NEXT', f'@f{i}')} }}\n" for i in range(DEPTH))
    return f"def @f0(%a) {{ exp(%a) }}\n{chain}{MAIN} {{ @f{DEPTH}(%x) }}"


def local_functions(body):
    chain = "".join(f"let %f{i + 1} = fn (%a) {{ {body.replace('NEXT', f'%f{i}')} }};\n" for i in range(DEPTH))
    return f"{MAIN} {{ let %f0 = fn (%a) {{ exp(%a) }};\n{chain} %f{DEPTH}(%x) }}"


@pytest.mark.parametrize("body", TWICE.values(), ids=TWICE)
@pytest.mark.parametrize("module", [global_functions, local_functions])
def test_relay_functions_that_each_call_the_next_twice(module, body, tmp_path, monkeypatch):
    monkeypatch.setattr(writer._Writer, "_node", lambda *_: pytest.fail("a node was written"))
    (path := tmp_path / "model.relay").write_text(module(body))
    with pytest.raises(cdmpp.Error, match="over 500,000 nodes"):
        cdmpp.estimate(path, "t4")


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: {"model_type": "llava", "text_config": x}])
def test_a_config_of_too_many_layers(nest, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "_model", lambda *_: pytest.fail("a graph was built"))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 100}
    config = nest({"model_type": "llama", "num_hidden_layers": 10_000, **sizes})
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(cdmpp.Error, match="num_hidden_layers must be a whole number from 1 to 1,000"):
        cdmpp.estimate(path, "t4")


def test_unlike_functions_round_a_long_loop(monkeypatch):
    header = '<domain: "my", opset_import: ["" : 17, "my" : 1]>'
    body = "b (int64 i, bool go, float[8] v) => (bool on, float[8] p) { on = Identity(go)  p = Relu(v) }"
    bodies = [f'n = Constant<value = int64 {{1000}}>()  y = Loop(n, "", x) <body = {body}>']
    bodies += [f"a = my.f{i}(x)  y = my.h{i}(a)" for i in range(10)]
    functions = " ".join(f"{header} {f}{i} (x) => (y) {{ {text} }}" for i, text in enumerate(bodies) for f in "fh")
    main = '<ir_version: 8, opset_import: ["" : 17, "my" : 1]> g (float[8] x) => (float[] y) { y = my.f10(x) }'
    monkeypatch.setattr(Wiring, "live", lambda *_: pytest.fail("the model was walked"))
    with pytest.raises(cdmpp.Error, match="500,000 nodes"):
        cdmpp.estimate(onnx.parser.parse_model(f"{main} {functions}"), "t4")
