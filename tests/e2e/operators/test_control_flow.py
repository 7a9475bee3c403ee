"""Branches, loops, functions and sequences, sizes that depend on the data, and the limits on all of them."""

import numpy as np
import onnx
import pytest
from onnx import helper

import cdmpp
from cdmpp.e2e.ir import limits
from helpers import assert_tasks_match_onnxruntime, graph_of, model

PRODUCT = 3 * 8 * 8  # of x and w
TRUE = "Constant<value = bool {1}>()"


def number(value):
    return f"Constant<value = int64 {{{value}}}>()"


def case(body, inputs="", functions=""):
    return model(f"g (float[3,8] x{inputs}) => (float[] y) {{ {body} }} {functions}", w=(8, 8))


def estimate(proto, **options):
    return cdmpp.estimate(proto, "t4", strict=True, **options)


def codes(result):
    return [warning.code for warning in result.warnings]


def branch(condition, then="a = MatMul(x, w) t = MatMul(a, w)", otherwise="e = Relu(x)"):
    return f"[choice] y = If({condition}) <then_branch = g1 () => (float[] t) {{ {then} }}, else_branch = g2 () => (float[] e) {{ {otherwise} }}>"


def loop(trips, go, condition="on = Identity(go)"):
    body = f"b (int64 i, bool go, float[3,8] h) => (bool on, float[3,8] next) {{ m = MatMul(h, w) next = Tanh(m) {condition} }}"
    return f"[again] y = Loop({trips}, {go}, x) <body = {body}>"


UNTIL_SMALL = "top = ReduceMax<keepdims = 0>(next) k = Constant<value = float {0.1}>() on = Greater(top, k)"
UNTIL_EITHER = "small = Not(large) done = Or(small, counter) on = Not(done)"


def counted(comparison, condition):
    return f"{UNTIL_SMALL.replace('on =', 'large =')} most = {number(150)} counter = {comparison}(i, most) {condition}"


SCAN = "b (float[8] h, float[8] row) => (float[8] next, float[8] kept) { s = Add(h, row) next = MatMul(s, w) kept = Relu(next) }"
STATIC = {
    "branch on a shape": (f"n = Size(x) k = {number(24)} c = Equal(n, k) {branch('c')}", 2),
    "other branch": (f"n = Size(x) k = {number(25)} c = Equal(n, k) {branch('c')}", 0),
    "for": (f"n = {number(4)} c = {TRUE} {loop('n', 'c')}", 4),
    "no trips": (f"n = {number(0)} c = {TRUE} {loop('n', 'c')}".replace("] y =", "] z =") + " y = MatMul(z, w)", 1),
    "while on a counter": (
        f"n = {number(2**63 - 1)} c = {TRUE} {loop('n', 'c', f'k = {number(2)} on = Less(i, k)')}",
        3,
    ),
    "nested": (
        f"n = {number(2)} c = {TRUE} y = Loop(n, c, x) <body = o (int64 j, bool g, float[3,8] v) => (bool f, float[3,8] z) {{ f = Identity(g) "
        + loop("n", "c").replace("] y =", "] z =").replace(", x)", ", v)")
        + " }>",
        4,
    ),
    "scan backwards": (
        f"z = ReduceMax<keepdims = 0>(x, zero) last, y = Scan<num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1], body = {SCAN}>(z, x)".replace(
            "z = R", "zero = Constant<value = int64[1] {0}>() z = R"
        ),
        1,
    ),
    "sequences": (
        f"s = SplitToSequence<keepdims = 0>(x) i = {number(-1)} a = SequenceAt(s, i) m = MatMul(a, w) e = SequenceErase(s, i)"
        f" z = {number(0)} t = SequenceInsert(e, m, z) y = ConcatFromSequence<axis = 1, new_axis = 1>(t)",
        1 / 3,
    ),
}


@pytest.mark.parametrize(("body", "products"), STATIC.values(), ids=STATIC)
def test_control_flow_that_shapes_decide_is_followed(body, products):
    result = estimate(case(body))
    assert (result.macs, codes(result)) == (products * PRODUCT, [])
    assert_tasks_match_onnxruntime(case(body))


def test_a_loop_from_a_constant_state_runs_its_first_trip_too():
    body = f"n = {number(4)} c = {TRUE} s = Shape(x) zeros = ConstantOfShape(s) {loop('n', 'c')}"
    proto = case(body.replace(", x)", ", zeros)").replace("Tanh(m)", "Add(m, x)"))
    assert (estimate(proto).macs, estimate(proto, batch=6).macs) == (4 * PRODUCT, 8 * PRODUCT)


def test_local_functions_nest_and_take_attributes():
    header = '<domain: "custom", opset_import: ["" : 20, "custom" : 1]>'
    functions = f"""{header} Inner <alpha: float = 0.5> (a, b) => (c) {{ m = MatMul(a, b) c = LeakyRelu<alpha: float = @alpha>(m) }}
        {header} Outer <slope> (a, b) => (c) {{ m = custom.Inner(a, b) c = custom.Inner<alpha: float = @slope>(m, b) }}"""
    proto = case("[block] y = custom.Outer<slope = 0.25>(x, w)", functions=functions)
    assert [kernel.nodes[0] for kernel in estimate(proto).kernels] == [
        "block/Inner:m/MatMul:m",
        "block/Inner:c/MatMul:m",
    ]
    assert_tasks_match_onnxruntime(proto)


@pytest.mark.parametrize("swapped", [False, True])
def test_a_branch_on_data_is_the_costlier_one_and_its_condition_still_runs(swapped):
    sides = {"then": "t = Relu(x)", "otherwise": "a = MatMul(x, w) e = MatMul(a, w)"} if swapped else {}
    result = estimate(
        case(f"p = MatMul(x, w) s = ReduceSum<keepdims = 0>(p) c = Cast<to = 9>(s) {branch('c', **sides)}")
    )
    assert (result.macs, codes(result)) == (3 * PRODUCT, ["data-dependent-branch"])
    assert f"the {'else' if swapped else 'then'}_branch of 'choice'" in result.warnings[0].message


def test_what_either_branch_reads_from_outside_has_run():
    body = f"outer = MatMul(x, w) {branch('c', 't = Identity(outer)', 'a = MatMul(x, w) e = MatMul(a, w)')}"
    assert estimate(case(body, ", bool c")).macs == 3 * PRODUCT


def test_a_branch_that_cannot_run_at_these_sizes_is_not_taken():
    assert estimate(case(branch("c", "t = MatMul(w, x)", "e = MatMul(x, w)"), ", bool c")).macs == PRODUCT


@pytest.mark.parametrize(
    ("body", "name", "trips", "words"),
    [
        (f"n = {number(7)} c = {TRUE} {loop('n', 'c', UNTIL_SMALL)}", "again", 7, "upper bounds"),
        (f"c = {TRUE} {loop('', 'c', UNTIL_SMALL)}", "again", 100, "only guesses"),
        (f"c = {TRUE} {loop('', 'c', counted('Less', 'on = And(counter, large)'))}", "again", 151, "upper bounds"),
        (f"c = {TRUE} {loop('', 'c', counted('Greater', UNTIL_EITHER))}", "again", 152, "upper bounds"),
        (
            f"n = {number(10**9)} c = {TRUE} {loop('n', 'c', counted('LessOrEqual', 'on = And(large, counter)'))}",
            "again",
            152,
            "upper bounds",
        ),
        (f"c = {TRUE} {loop('steps', 'c')}", "steps", 100, "only guesses"),
    ],
)
def test_a_loop_that_the_data_ends_has_stated_trips(body, name, trips, words):
    proto = case(body, ", int64 steps")
    assumed, given = estimate(proto), estimate(proto, dims={name: 3})
    assert (assumed.macs, given.macs, codes(given)) == (trips * PRODUCT, 3 * PRODUCT, [])
    assert words in assumed.warnings[0].message and f"--dim {name}=N" in assumed.warnings[0].message


def test_a_count_of_what_a_mask_keeps_has_its_size_as_a_bound():
    size = "c = Cast<to = 7>(mask) n = ReduceSum(c) k = Constant<value = int64[2] {3, 8}>() s = Concat<axis = 0>(n, k)"
    result = estimate(case(f"{size} e = Expand(x, s) y = MatMul(e, w)", ", bool[5000] mask"))
    assert result.macs == 5000 * PRODUCT and "upper bounds" in result.warnings[0].message


def test_a_long_loop_that_the_data_ends_runs_to_its_bound():
    proto = case(f"n = {number(21_000)} c = {TRUE} {loop('n', 'c', 'on = Identity(flag)')}", ", bool flag")
    assert sum(node.op == "MatMul" for node in graph_of(proto).nodes) == 21_000


INDEX = "zero = Constant<value = int64[1] {0}>() s = ReduceMax<keepdims = 0>(x, one)".replace(
    "zero", "one = Constant<value = int64[1] {1}>() zero"
)


@pytest.mark.parametrize(
    ("selection", "name"),
    [
        ("hits = NonZero(s) i = Squeeze(hits, zero) k = Gather(x, i)", "hits"),
        ("c = Cast<to = 9>(s) k = Compress<axis = 0>(x, c)", "k"),
        ("v, i = TopK(s, n) k = Gather(x, i)", "n"),
        ("k = Slice(x, zero, n, zero)", "n"),
    ],
)
def test_a_selection_keeps_all_unless_the_user_says(selection, name):
    proto = case(f"{INDEX} {selection} y = MatMul(k, w)", ", int64[1] n")
    assumed = estimate(proto)
    assert (assumed.macs, codes(assumed)) == (PRODUCT, ["data-dependent-size"])
    assert f"upper bounds: '{name}' is 3" in assumed.warnings[0].message
    assert estimate(proto, dims={name: 1}).macs == PRODUCT // 3
    with pytest.raises(cdmpp.Error, match="gives at most 3"):
        estimate(proto, dims={name: 4})


def test_a_slice_of_fixed_width_at_an_unknown_place_keeps_its_width():
    proto = case(f"{INDEX} end = Add(n, one) k = Slice(x, n, end, zero) y = MatMul(k, w)", ", int64[1] n")
    assert estimate(proto).macs == PRODUCT // 3


FRAMES = f"zero = {number(0)} one = {number(1)} p = MatMul(x, w) [total] s = ReduceSum<keepdims = 0>(p) n = Cast<to = 7>(s) r = Range(zero, n, one)"


def test_a_length_without_a_bound_is_guessed_and_what_computes_it_still_counts():
    proto = case(f"{FRAMES} f = Gather(x, r) y = MatMul(f, w)")
    assert estimate(proto).macs == PRODUCT + 1000 * 64
    assert estimate(proto, dims={"total": 40}).macs == PRODUCT + 40 * 64


def test_a_guessed_length_that_must_equal_another_is_corrected():
    result = estimate(case(f"{FRAMES} f = Cast<to = 1>(r) y = Mul(x, f)"))
    assert "'total' is 8" in result.warnings[0].message


def test_an_unknown_operators_shape_can_be_given():
    proto = case("m = custom.Magic(x) y = MatMul(m, w)")
    with pytest.raises(cdmpp.Error, match="--shape m:NxN"):
        cdmpp.estimate(proto, "t4")
    assert cdmpp.estimate(proto, "t4", shapes={"m": [6, 8]}).macs == 2 * PRODUCT
    proto.graph.value_info.append(helper.make_tensor_value_info("m", 1, ["found", 8]))
    with pytest.raises(cdmpp.Error, match="--dim found=N"):
        cdmpp.estimate(proto, "t4")
    assert cdmpp.estimate(proto, "t4", dims={"found": 6}).macs == 2 * PRODUCT


def doubling(depth, last):
    header = '<domain: "custom", opset_import: ["" : 20, "custom" : 1]>'
    calls = (f"{header} F{i} (a) => (c) {{ b = custom.F{i + 1}(a) c = custom.F{i + 1}(b) }}" for i in range(depth))
    return case("y = custom.F0(x)", functions=f"{' '.join(calls)} {header} F{depth} (a) => (c) {{ c = {last}(a) }}")


def nested_branches(depth):
    proto = case(f"c = {TRUE}")
    graph = proto.graph
    for _ in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=["y"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name="y")
    return proto


def nested_loops(depth, trips):
    body = "y0 = Relu(x0)"
    for i in range(depth):
        graph = f"b (int64 i{i}, bool c{i}, float[3,8] x{i}) => (bool d{i}, float[3,8] y{i}) {{ d{i} = Identity(c{i}) {body} }}"
        body = f"y{i + 1} = Loop(n, , x{i + 1}) <body = {graph}>"
    return case(f"n = {number(trips)} x{depth} = Relu(x) {body} y = Relu(y{depth})")


def loop_in_functions(depth, trips):
    proto = doubling(depth, "Relu")
    last = proto.functions[-1]
    last.CopyFrom(helper.make_function("custom", last.name, ["x"], ["y"], nested_loops(1, trips).graph.node, last.opset_import))  # fmt: skip
    return proto


def functions_in_loop(depth, trips):
    proto = nested_loops(1, trips)
    (call,) = (node for outer in proto.graph.node for x in outer.attribute for node in x.g.node if node.op_type == "Relu")  # fmt: skip
    call.domain, call.op_type = "custom", "F0"
    proto.functions.extend(doubling(depth, "Relu").functions)
    return proto


PAST_A_LIMIT = {
    "short loops nested deep": (lambda: nested_loops(25, 2), "over 500,000 nodes"),
    "long loops nested": (lambda: nested_loops(2, 50_000), "over 500,000 nodes"),
    "a loop in functions": (lambda: loop_in_functions(4, 50_000), "over 500,000 nodes"),
    "functions in a loop": (lambda: functions_in_loop(15, 10), "over 500,000 nodes"),
    "trips": (lambda: case(f"n = {number(10**9)} c = {TRUE} {loop('n', 'c')}"), "runs over 100,000 times"),
    "endless": (lambda: case(f"c = {TRUE} {loop('', 'c')}"), "runs over 100,000 times"),
    "bound": (
        lambda: case(f"n = {number(10**6)} c = {TRUE} {loop('n', 'c', UNTIL_SMALL)}"),
        "runs over 100,000 times.*taken to be 1,000,000. Set it with --dim again=N",
    ),
    "nested loops": (lambda: case(STATIC["nested"][0].replace(number(2), number(1000))), "over 500,000 nodes"),
    "doubling functions": (lambda: doubling(25, "Relu"), "over 500,000 nodes"),
    "recursion": (lambda: doubling(1, "custom.F0"), "calls itself"),
    "nesting": (lambda: nested_branches(2000), "over 32 levels"),
    "constant": (
        lambda: case(
            f"z = {number(0)} n = {number(10**12)} o = {number(1)} r = Range(z, n, o) m = ReduceMax(r) y = Reshape(x, m)"
        ),
        "limit for a constant is 65,536 integers",
    ),
    "elements": (
        lambda: case(f"s = Constant<value = int64[3] {{{2**60}, 3, 8}}>() y = Expand(x, s)"),
        "impossible shape",
    ),
}


@pytest.mark.parametrize(("build", "message"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_past_a_limit_comes_a_refusal_after_little_work(build, message, monkeypatch):
    counts, check = [0], limits.check_nodes
    monkeypatch.setattr(limits, "check_nodes", lambda count: (counts.append(count), check(count)))
    with pytest.raises(cdmpp.Error, match=message):
        graph_of(build())
    assert len(counts) < 10_000


def test_a_long_call_does_not_stand_for_calls_with_other_constants(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 1000)
    function = f'<domain: "custom", opset_import: ["" : 20]> F (x, w, n) => (y) {{ {loop("n", "")} }}'
    short = " ".join(f"h{i + 1} = custom.F(h{i}, w, few)" for i in range(9))
    body = f"many = {number(50)} few = {number(1)} h0 = custom.F(x, w, many) {short} y = Relu(h9)"
    assert estimate(case(body, functions=function)).macs == 59 * PRODUCT


def test_a_huge_constant_is_not_worked_out():
    body = "s = Constant<value = int64[2] {8, 2000000000}>() k = ConstantOfShape(s) y = MatMul(x, k)"
    assert not estimate(case(body)).fits


def test_an_output_that_is_an_input_costs_a_copy():
    (kernel,) = estimate(case("y = Identity(x)")).kernels
    assert kernel.kind == "pointwise" and np.isfinite(kernel.latency_us)
