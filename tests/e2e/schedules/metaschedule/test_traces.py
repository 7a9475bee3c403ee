import json

import pytest
import tvm
import tvm_ffi
from tvm import s_tir, te, topi

from cdmpp.e2e.schedules.metaschedule.traces import load_workload, replay_trace
from cdmpp.e2e.schedules.metaschedule.tuning_records import RECORD_FILE, WORKLOAD_FILE, read_records
from cdmpp.errors import DataError
from tuning import dense, encode, gpu_schedule, module_of, old_graph, old_trace, write_database, write_old_database

MODULE = module_of(dense())
OLD = encode(old_graph(MODULE))


def assert_same_program(actual, expected):
    actual, expected = (tvm.tirx.PrimFunc(module["main"].params, module["main"].body) for module in (actual, expected))
    assert tvm_ffi.get_first_structural_mismatch(actual, expected) is None


def programs():
    x, w, v = te.placeholder((1, 8, 8, 4)), te.placeholder((3, 3, 4, 4)), te.placeholder((4,))
    yield [x, w, topi.cast(topi.sigmoid(topi.nn.conv2d_nhwc(x, w, 2, 1, 1)), "float16")]
    yield [x, topi.nn.softmax(x)]
    yield [x, topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "avg", count_include_pad=False)]
    yield [x, v, topi.nn.layer_norm(x, v, v, [3])]
    yield [x, topi.nn.leaky_relu(x, 0.25)]


@pytest.mark.parametrize("write", [write_database, write_old_database])
def test_records_replay_to_the_programs_that_were_written(tmp_path, write):
    folder = write(tmp_path, list(programs()), costs=(1e-5, 2e-5))
    records = read_records(*((folder / name).read_text().splitlines() for name in (WORKLOAD_FILE, RECORD_FILE)))
    expected = [gpu_schedule(module_of(program), trial) for program in programs() for trial in range(2)]
    for (_, record), schedule in zip(records, expected, strict=True):
        assert_same_program(replay_trace(record.definition, record.trace).mod, schedule.mod)


def test_replay_leaves_the_shared_workload_unscheduled():
    replay_trace(OLD, json.dumps(old_trace(gpu_schedule(MODULE))))
    assert load_workload(OLD) is load_workload(OLD)
    assert_same_program(load_workload(OLD), MODULE)


@pytest.mark.parametrize("as_attribute", [False, True])
def test_old_index_maps_and_shorter_instructions(as_attribute):
    schedule, transpose = s_tir.Schedule(MODULE), tvm.tirx.IndexMap.from_func(lambda i, j: (j, i), index_dtype="int32")
    product = schedule.get_sblock("T_matmul_NT")
    cache = schedule.cache_read(product, 0, "shared")
    schedule.transform_layout(product, ("read", 0), transpose)
    schedule.transform_block_layout(cache, transpose)
    old_map = json.dumps(old_graph(transpose))
    arguments = (["b0"], [0, 0, old_map]) if as_attribute else (["b0", old_map], [0, 0, None, 0])
    instructions = [
        ["GetBlock", [], ["T_matmul_NT", "main"], ["b0"]],
        ["CacheRead", ["b0"], [0, "shared"], ["b1"]],
        ["TransformLayout", *arguments, []],
        ["TransformBlockLayout", ["b1"], [old_map], []],
    ]
    assert_same_program(replay_trace(OLD, json.dumps([instructions, []])).mod, schedule.mod)


def with_node(kind, **changes):
    graph = old_graph(MODULE)
    next(node for node in graph["nodes"] if node["type_key"] == kind).update(changes)
    return encode(graph)


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ("not base64", "cannot be read"),
        (OLD[: len(OLD) // 8 * 4], "cannot be read"),
        (encode([]), "cannot be read"),
        (encode({"root": 0, "nodes": [{"type_key": ""}]}), "not one TIR function"),
        (encode({"root": 1, "nodes": [{}, {"type_key": "Array", "data": [1]}]}), "recursion"),
        (
            encode({"root_index": 0, "nodes": [{"type": "ffi.Module", "data": ""}]}),
            "ffi.Module, which is not supported",
        ),
        (with_node("tir.For", type_key="tir.AllocateConst"), "tir.AllocateConst, which is not supported"),
        (with_node("tir.Mul", attrs={"a": "0", "b": "0"}), "tir.Mul in its TIR has no a"),
    ],
    ids=range(8),
)
def test_a_workload_that_cannot_be_read_names_the_cause(definition, cause):
    with pytest.raises(DataError, match=cause):
        load_workload(definition)


LOOPS = [["GetBlock", [], ["T_matmul_NT", "main"], ["b0"]], ["GetLoops", ["b0"], [], ["l1", "l2", "l3"]]]


@pytest.mark.parametrize(
    "trace",
    [
        [[["Teleport", [], [], []]], []],
        [[["GetBlock", [], ["absent", "main"], ["b0"]]], []],
        [[["GetLoops", ["b9"], [], ["l1"]]], []],
        [[*LOOPS, ["Split", ["l1", "None", 0], [1], ["l4", "l5"]]], []],
        [[*LOOPS, ["Split", ["b0", "None", 2], [1], ["l4", "l5"]]], []],
        [[*LOOPS, ["Bind", ["None"], ["threadIdx.x"], []]], []],
        [[*LOOPS, ["SamplePerfectTile", ["l1"], [2, 64], ["v4", "v5"]]], [[2, [4, 0]]]],
        [[*LOOPS, ["SamplePerfectTile", ["l1"], [2, 64], ["v4", "v5"]]], []],
        [[*LOOPS, ["SampleCategorical", [], [[1, 2], [0.5, 0.5]], ["v4"]]], [[2, 7]]],
        [[*LOOPS, ["Bind", ["l1"], [None], []]], []],
        [[*LOOPS, ["Annotate", ["None", 1], ["key"], []]], []],
        [LOOPS, [[1000, 0]]],
        [[["GetLoops"]], []],
        None,
    ],
)
def test_a_trace_that_cannot_be_replayed_is_one_short_error(trace):
    with pytest.raises(DataError, match=r"^The trace cannot be replayed: .{5,200}\.$"):
        replay_trace(OLD, json.dumps(trace))
