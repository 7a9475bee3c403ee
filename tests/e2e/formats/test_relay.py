"""Relay text: its syntax, real dumps, and damaged files."""

import base64
import json
import random
import re
import struct
import time
import tracemalloc

import numpy as np
import pytest

import cdmpp
from cdmpp.e2e.formats.tvm.relay import looks_like_relay, read_relay
from cdmpp.e2e.loading.sizes import Sizes, bind
from cdmpp.e2e.loading.tracer import Tracer, opsets_of
from cdmpp.e2e.loading.wiring import Wiring
from cdmpp.e2e.operators.data_dependent import Guesses
from cdmpp.e2e.operators.onnx_inference import read_type
from cdmpp.e2e.operators.site import Frame
from helpers import SHARED, graph_of, needs_shared

from .test_relay_operators import CASES, program

X, W, Y = "Tensor[(1, 8), float32]", "Tensor[(4, 8), float32]", "Tensor[(1, 4), float32]"
PRELUDE = """type List[A] {
  Cons(A, List[A]),
  Nil,
}
type Storage {

}
def @hd[A](%xs: List[A]) -> A {
  match? (%xs) {
    Cons(%x: A, _) => { %x },
  }
}
"""
DEVICE = "VirtualDevice(device_type=2, virtual_device_id=0, target=Target(id=1f3a, kind='cuda', keys={'cuda', 'gpu'}, attrs={'link-params': (bool)0}, host=Target(kind='llvm')))"


def array(value):
    kind = {"i": 0, "f": 2}[value.dtype.kind]
    header = struct.pack("<QQiiiBBH", 0xDD5E40F096B4A13F, 0, 1, 0, value.ndim, kind, value.itemsize * 8, 1)
    return base64.b64encode(
        header + struct.pack(f"<{value.ndim + 1}q", *value.shape, value.nbytes) + value.tobytes()
    ).decode()


def metadata(*arrays):
    nodes = [{"type_key": ""}, {"type_key": "Map", "keys": ["relay.Constant"], "data": [2]}]
    nodes += [{"type_key": "Array", "data": [3 + i for i in range(len(arrays))]}]
    nodes += [
        {"type_key": "relay.Constant", "attrs": {"_checked_type_": "0", "data": str(i)}} for i in range(len(arrays))
    ]
    return json.dumps({"root": 1, "nodes": nodes, "b64ndarrays": [array(x) for x in arrays], "attrs": {}}, indent=2)


def main(body, params=f"%x: {X}, %w: {W}"):
    return f"def @main({params}) {{\n{body}\n}}\n"


def graph(text, **sizes):
    return graph_of(read_relay(text, "m.relay"), **sizes)


PLAIN = "%0 = nn.dense(%x, %w, units=4);\nnn.relu(%0)"
STORED = main("%0 = nn.dense(%x, meta[relay.Constant][0], units=None);\nnn.relu(%0)", f"%x: {X}")
# Each is a dense layer and a ReLU.
SPELLINGS = {
    "no version": main(PLAIN),
    "0.0.4": "v0.0.4\n" + main(PLAIN),
    "prelude": '#[version = "0.0.5"]\n' + PRELUDE + main(PLAIN) + PRELUDE.replace("@hd", "@tl"),
    "one line": f'#[version = "0.0.5"]def @main(%x:{X},%w:{W})->{Y}{{nn.relu(nn.dense(%x,%w))}}',
    "other name": main(PLAIN).replace("@main", "@net"),
    "bare function": f"v0.0.4\nfn (%x: {X}, %w: {W}) -> {Y} {{\n{PLAIN}\n}} /* ty=fn ({X}, {W}) -> {Y} */\n// meta data omitted.",
    "free variables": f"free_var %x: {X} /* ty={X} */;\nfree_var %w: {W};\n{PLAIN}",
    "old free variables": f"v0.0.4\nfree_var %x: {X}\nfree_var %w: {W}\n{PLAIN}",
    "comments": main(f"// def @f(\n%0 = nn.dense(%x /* a */, %w) /* ty={Y} span=aten::linear_0:0:0 */ /* ty={Y} */; // b\n/*\ntype A */ nn.relu(%0) /* span=a/b;c:0:0 */", f"%x: {X} /* ty={X} span=x:0:0 */, %w: {W}"),
    "odd names": main("%0 = nn.dense(%input.1, %onnx::a/b-c:0);\nnn.relu(%0)", f"%input.1: {X}, %onnx::a/b-c:0: {W}"),
    "wide sizes": main(PLAIN).replace("(1, 8)", "(1i64, 8i64)"),
    "open batch": main(PLAIN).replace("(1, 8)", "(?, 8)"),
    "symbolic batch": main(PLAIN).replace("(1, 8)", "(meta[tir.SizeVar][0], 8)"),
    "devices": main(f"%0 = nn.dense(%x, %w);\n%1 = on_device(%0, virtual_device={DEVICE}, constrain_result=True);\nnn.relu(%1)", f'%x {{virtual_device={DEVICE}}}: {X}, %w: {W}, hash="ab", executor=meta[Executor][0], virtual_device={DEVICE}'),
    "tuples": main("%0 = (%x, (%w,), ());\n%1 = nn.dense(%0.0, %0.1.0);\n%2 = nn.dropout(%1, rate=0.5f).0;\n%3 = nn.relu(%2);\n(%3,)"),
    "tuple parameter": main("nn.relu(nn.dense(%p.0, %p.1))", f"%p: ({X}, {W})"),
    "let": main(f"let %a: {Y} /* ty={Y} */ = nn.dense(%x, %w);\n%0 = (\nlet %a = nn.relu(%a);\n%a\n);\n%0"),
    "global call": f"def @layer(%a: {X}, %b) {{ nn.dense(%a, %b) }}\n" + main("%0 = @layer(%x, %w);\nnn.relu(%0)"),
    "fused": main(f"%1 = fn (%p0: {X}, %p1: {W}, Primitive=1) -> {Y} {{\n%0 = nn.dense(%p0, %p1);\nnn.relu(%0)\n}} /* ty=fn ({X}, {W}) -> {Y} */;\n%1(%x, %w) /* ty={Y} */"),
    "closure": main("let %f = fn (%a) { nn.dense(%a, %w) };\nnn.relu(%f(%x))"),
    "if": main("%0 = nn.dense(%x, %w);\n%1 = less(1, 2);\nif (%1) {\nnn.relu(%0)\n} else {\nexp(%0)\n}"),
    "typed constant": STORED.replace("[0]", f"[0] /* ty={W} span=w:0:0 */ /* ty={W} */") + "/* For debugging purposes the metadata section has been omitted.\n */",
    "metadata": f"{STORED}\n#[metadata]\n{metadata(np.ones((4, 8), 'float32'))}",
    "old metadata": f"v0.0.4\n{STORED}\nMETADATA:\n{metadata(np.ones((4, 8), 'float32'))}",
}  # fmt: skip
LOOP = main(
    f"""%4 = (
  let %while_loop: fn (int32, {X}) -> (int32, {X}) = fn (%i: int32, %h: {X}) -> (int32, {X}) {{
    %0 = less(%i, 3);
    if (%0) {{
      %1 = add(%i, 1);
      %2 = nn.dense(%h, %w);
      %while_loop(%1, %2)
    }} else {{
      (%i, %h)
    }}
  }};
  %while_loop
);
%5 = %4(0, %x);
%5.1""",
    f"%x: {X}, %w: Tensor[(8, 8), float32]",
)


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_graph(name):
    found = graph(SPELLINGS[name])
    assert looks_like_relay(SPELLINGS[name])
    assert [node.op for node in found.nodes] == ["MatMul", "Relu"]
    assert [found.tensors[x].shape for x in found.outputs] == [(1, 4)]


def test_other_text_does_not_look_like_relay():
    assert not any(map(looks_like_relay, ["", "def main():\n  pass", "<ir_version: 8>\ng (float[1] x) => ()"]))


def test_nodes_are_named_as_in_the_file():
    assert [node.name for node in graph(SPELLINGS["comments"]).nodes] == [
        "%0 (aten::linear_0)",
        "nn.relu at line 5 (a/b;c)",
    ]


@pytest.mark.parametrize(
    ("text", "dtype", "value"),
    [
        ("1f", "float32", 1), ("2e-05f", "float32", 2e-5), ("-3.40282e+38f", "float32", -3.40282e38), ("-inff", "float32", -np.inf),
        ("1f16", "float16", 1), ("0.5f64", "float64", 0.5), ("-7", "int32", -7), ("9223372036854775807i64", "int64", 2**63 - 1),
        ("3 /* ty=int64 */", "int64", 3), ("3u8", "uint8", 3), ("True", "bool", 1),
    ],
)  # fmt: skip
def test_literals(text, dtype, value):
    (tensor,) = read_relay(main(text), "m.relay").graph.initializer
    assert tensor.raw_data == np.array(value, dtype).tobytes()


def test_a_loop_is_unrolled():
    assert [node.op for node in graph(LOOP).nodes] == ["MatMul"] * 3


def test_a_shape_in_the_metadata_keeps_its_values():
    text = main("dyn.reshape(%w, meta[relay.Constant][0], newshape=[])") + "#[metadata]\n" + metadata(np.array([2, -1]))
    found = graph(text)
    assert found.tensors[found.outputs[0]].shape == (2, 16)


def test_weights_in_the_metadata_are_not_decoded():
    text = STORED + "#[metadata]\n" + metadata(np.ones((1 << 18, 8), "float32"))
    graph(SPELLINGS["metadata"])
    tracemalloc.start()
    proto = read_relay(text, "m.relay")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (list(proto.graph.initializer[0].dims), peak < 500_000) == ([1 << 18, 8], True)


POOL = main("nn.max_pool2d(%x, meta[relay.attrs.MaxPool2DAttrs][0])", "%x: Tensor[(1, 8, 8, 3), float32]")
POOL_NODES = [
    {"type_key": ""},
    {"type_key": "Map", "keys": ["relay.attrs.MaxPool2DAttrs"], "data": [2]},
    {"type_key": "Array", "data": [3]},
    {
        "type_key": "relay.attrs.MaxPool2DAttrs",
        "attrs": {"pool_size": "4", "strides": "4", "layout": "6", "ceil_mode": "1"},
    },
    {"type_key": "Array", "data": [5, 5]},
    {"type_key": "IntImm", "attrs": {"dtype": "int32", "value": "3"}},
    {"type_key": "runtime.String", "repr_str": "NHWC"},
]
POOL_WITH_METADATA = POOL + "#[metadata]\n" + json.dumps({"root": 1, "nodes": POOL_NODES, "b64ndarrays": []})


def test_attributes_come_from_the_metadata():
    found = graph(POOL_WITH_METADATA)
    assert found.tensors[found.outputs[0]].shape == (1, 3, 3, 3)


@pytest.mark.parametrize(
    "call", ["nn.max_pool2d(%x, meta[relay.attrs.MaxPool2DAttrs][0])", "vision.yolo_reorg(%x, stride=2)"]
)
def test_what_no_rule_can_read_falls_back_by_its_type(call):
    found = graph(main(f"{call} /* ty={Y} */"))
    assert [(node.op, found.tensors[node.output].shape) for node in found.nodes] == [("Opaque", (1, 4))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "stops in the middle"),
        (main(PLAIN)[:-10], "line 3.*cut short"),
        (main("%0 = nn.relu(%x)\nnn.relu(%0)"), "line 3.*'nn.relu"),
        (main("nn.relu(%y)"), "line 2: the variable %y is not defined"),
        (main("@f(%x)"), "line 2: the function @f is not defined"),
        (main("%0 = (%x,);\n%0.1"), "line 3: a value has no field 1"),
        (main("%x(%w)"), "not a function"),
        (main(PLAIN, f"%x: {X}, %w"), "line 1: the input %w has no tensor type"),
        (main("nn.dense(%x, %x, 1)").replace("nn.dense", "nn.conv2d"), "cannot take inputs"),
        (STORED, r"line 2: the shape of meta\[relay.Constant\]\[0\] is unknown.*show_meta_data"),
        (SPELLINGS["metadata"][:-60], "metadata is damaged"),
        (POOL, "line 2.*show_meta_data"),
        (PRELUDE + PRELUDE.replace("@hd", "@tl"), "no function @main"),
        (PRELUDE + main("@hd(%x)"), "line 9.*lists"),
        (main("@main(%x, %w)"), "calls itself"),
        (main("nn.relu(" * 3000 + "%x" + ")" * 3000), "too deeply"),
        (main("%x", "%x: " + "(" * 3000 + ")" * 3000), "too deeply"),
        (main("split(%x, indices_or_sections=999999999)"), "limit"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_refusal_names_the_cause(text, message):
    with pytest.raises(cdmpp.Error, match=message):
        graph(text)


def test_an_exponential_call_tree_is_refused_quickly():
    text = "".join(f"def @f{i}(%x) {{ @f{i + 1}(@f{i + 1}(%x)) }}\n" for i in range(28))
    start = time.process_time()
    with pytest.raises(cdmpp.Error, match="limit"):
        graph(text + "def @f28(%x) { exp(%x) }\n" + main("@f0(%x)"))
    assert time.process_time() - start < 1


SAMPLES = {"mobilenet": 568_740_352, "resnet": 4_477_026_304, "efficientnet-lite4-11": 1_347_665_152, "resmlp": 330_752, "transformer": 8_373_534_720}  # fmt: skip


@needs_shared
@pytest.mark.parametrize("name", SAMPLES)
def test_real_dumps(name):
    estimate = cdmpp.estimate(SHARED / "models" / "relay" / f"{name}.relay", "a100")
    assert (estimate.macs, estimate.fallback_share) == (SAMPLES[name], 0)


@needs_shared
@pytest.mark.parametrize("name", ["mobilenet", "resnet", "efficientnet-lite4-11", "resmlp"])
def test_shapes_equal_those_in_the_comments(name):
    proto = read_relay((SHARED / "models" / "relay" / f"{name}.relay").read_text(), name)
    stated = [read_type(info.type) for info in proto.graph.value_info]
    proto.graph.ClearField("output")
    for info in proto.graph.value_info:
        proto.graph.output.add(name=info.name)
    proto.graph.ClearField("value_info")
    tracer = Tracer(Wiring(proto), Sizes(), bind({}, Sizes()), Guesses({}, {}, {}))
    inputs = {
        info.name: tracer.draft.add(info.name, read_type(info.type).shape, "float32") for info in proto.graph.input
    }
    found = [tracer.draft.tensors[x] for x in tracer.run(proto.graph, Frame(opsets_of(proto)), inputs)]
    assert [(tensor.dtype, tensor.shape) for tensor in found] == stated


ODD = ["", "0", "-1", "-4", "7", "99999999999", "1e999f", "nanf", "None", '"NHWC"', '"int8"', "[]", "[[1]]", "()", "%x", "%0", "@main", "/*", "é", "\x00"]  # fmt: skip


def damaged(text, chance):
    tokens = re.findall(r'[%@]?[\w.]+|"[^"]*"|\s+|.', text)
    for _ in range(chance.randint(1, 2)):
        at, kind = chance.randrange(len(tokens)), chance.random()
        if kind < 0.7:  # One word for another often still parses, and so reaches the rules.
            at = chance.choice([i for i, token in enumerate(tokens) if re.match(r'[\w%"]', token)] or [at])
            similar = [
                x for x in tokens + ODD if x[:1].isalpha() == tokens[at][:1].isalpha() and re.match(r'[\w%"\[-]', x)
            ]
            tokens[at] = chance.choice(similar or ODD)
        elif kind < 0.95:
            tokens[at : at + chance.randint(0, 3)] = [chance.choice(tokens + ODD)]
        else:
            del tokens[at + 1 :]
    return "".join(tokens)


def test_damaged_text_is_refused_cleanly():
    chance, trials, refused = random.Random(0), 3000, 0
    texts = [*SPELLINGS.values(), POOL_WITH_METADATA] * 3 + [LOOP] + [program(call) for call in CASES]
    for _ in range(trials):
        try:
            graph(damaged(chance.choice(texts), chance))
        except cdmpp.Error:
            refused += 1
    assert 0.5 * trials < refused < 0.95 * trials
