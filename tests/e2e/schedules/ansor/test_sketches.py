"""The candidates of `--runtime tvm`: valid on every GPU, repeatable, and replayable."""

import json
import re
import subprocess
import sys
from math import prod
from statistics import median

import numpy as np
import pytest
import tvm

from cdmpp.e2e.programs.candidates import gpu_candidates
from cdmpp.e2e.programs.program import ast_of
from cdmpp.e2e.schedules.ansor import steps
from cdmpp.e2e.schedules.ansor.sketches import candidates, workload_key
from cdmpp.e2e.schedules.ansor.tir import replay_steps
from cdmpp.e2e.schedules.computation import computation, computation_key
from cdmpp.predictor.ast.from_tir import loop_tree
from cdmpp.predictor.ast.gpu_leaves import compact_ast
from cdmpp.predictor.workload import Attention, Conv, MatMul, Pointwise, Pool, Rows, Workload


def key(shape, dtype="fp32", epilogue_ops=0):
    return workload_key(Workload(shape, dtype, epilogue_ops))


def conv(batch, channels, size, out, kernel, stride, filters, **more):
    return Conv(batch, channels, (size, size), (out, out), (kernel, kernel), (stride, stride), filters, **more)


ORDINARY = {
    "conv": key(conv(1, 64, 56, 56, 3, 1, 64)),
    "epilogue": key(conv(8, 3, 224, 112, 7, 2, 64, residuals=2), "fp16", 1),
    "grouped": key(conv(2, 128, 28, 28, 3, 1, 128, groups=32, dilation=(2, 2))),
    "depthwise": key(conv(4, 96, 112, 56, 5, 2, 96, groups=96), epilogue_ops=2),
    "multiplier": key(conv(1, 24, 14, 14, 3, 1, 144, groups=24)),
    "matmul": key(MatMul(1, 128, 3072, 768), "int8"),
    "batched": key(MatMul(12, 197, 64, 197, residuals=1)),
    "pool": key(Pool(1, 64, (112, 112), (56, 56), (3, 3), (2, 2))),
    "mean pool": computation_key("pool", "float32", True, [1, 8, 14, 14], [7, 7], [7, 7], [[0, 0], [0, 0]]),
    "rows": key(Rows(128, 768, 2)),
    "pointwise": key(Pointwise(100_000, 300_000)),
}
EXTREME = {
    "ones": key(MatMul(1, 1, 1, 1)),
    "vocabulary": key(MatMul(1, 1, 50257, 768)),
    "primes": key(MatMul(13, 10007, 1021, 65537)),
    "huge prime": key(MatMul(1, 1, 2**31 - 1, 2**61 - 1)),
    "outer product": key(MatMul(1, 2**20, 2**20, 1)),
    "one pixel": key(conv(1, 1, 1, 1, 1, 1, 1)),
    "wide window": key(conv(1, 3, 4096, 2, 2048, 2048, 8)),
    "long stride": key(conv(1, 1, 2**24, 16, 1, 2**20, 1)),
    "one element": key(Pointwise(1, 0)),
    "many elements": key(Pointwise(2**40, 2**44)),
    "one row": key(Rows(1, 2**40, 1)),
    "many rows": key(Rows(2**34, 64, 1)),
    "one column": key(Rows(50257, 1, 1)),
    "scalar": computation_key("reduce", "float32", [7], [0], False),
}
KEYS = ORDINARY | EXTREME


def splits(text, levels):
    return [step for step in json.loads(text) if step[0] == "SP" and len(step[4]) == levels]


def shared_elements(text):
    return [step[3] for step in splits(text, 1)] if "shared" in text else []


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_candidates_are_distinct_repeatable_and_valid(key):
    found = candidates(key, 128)
    assert found and len(set(found)) == len(found)
    assert candidates(key, 9) == found[:9]
    width = tvm.DataType(computation(key).dtype).itemsize
    for text in found:
        tiles = splits(text, 4)
        assert all(extent % prod(lengths) == 0 for *_, extent, lengths, _ in tiles + splits(text, 2))
        assert prod(step[4][0] for step in tiles) <= 8 and prod(step[4][1] for step in tiles) <= 1024
        assert prod(step[3] // prod(step[4]) for step in tiles) < 2**31
        assert sum(shared_elements(text)) * width <= 48 * 1024
        assert all(step[4][0] in ((1, 2, 4) if tiles else range(1, 1025)) for step in splits(text, 1))


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_candidates_replay(key):
    for text in candidates(key, 3):
        replay_steps(key, text)


@pytest.mark.parametrize("key", ORDINARY.values(), ids=ORDINARY)
def test_generated_cuda_has_the_shared_tiles_that_were_drawn(key):
    (text,) = candidates(key, 1)
    with tvm.transform.PassContext(config={"tirx.UnrollLoop": {"explicit_unroll": False}}):
        module = tvm.tirx.build(replay_steps(key, text).mod, {"kind": "cuda", "arch": "sm_80"})
    sizes = re.findall(r"_shared\w*\[(\d+)\];", "".join(re.findall("__shared__.*", module.imports[0].inspect_source())))
    assert sorted(map(int, sizes)) == sorted(shared_elements(text))


def test_seed_changes_the_draws():
    assert not set(candidates(ORDINARY["conv"], 20, seed=1)) & set(candidates(ORDINARY["conv"], 20))


def test_small_batch_gets_small_tiles_and_large_batch_large_ones():
    def spread(batch):
        tiles = [splits(text, 4) for text in candidates(key(conv(batch, 128, 28, 28, 3, 1, 128)), 128)]
        blocks = [prod(step[3] // prod(step[4]) for step in steps) for steps in tiles]
        return blocks, median(prod(prod(step[4]) // step[4][1] for step in steps) for steps in tiles)

    (blocks, small), (_, large) = spread(1), spread(128)
    assert sum(count >= 132 for count in blocks) > 32 and sum(count <= 64 for count in blocks) > 16
    assert small <= 8 and large >= 28


@pytest.mark.parametrize(
    ("shape", "pads"),
    [
        (conv(1, 4, 224, 112, 7, 2, 4), [3, 3]),
        (conv(1, 4, 56, 28, 1, 2, 4), [0, 0]),
        (conv(1, 4, 8, 8, 2, 1, 4), [0, 1]),
        (conv(1, 4, 28, 28, 3, 1, 4, dilation=(4, 4)), [4, 4]),
        (conv(1, 4, 64, 10, 3, 2, 4), [0, 0]),
    ],
)
def test_pads_give_the_tasks_output(shape, pads):
    assert json.loads(key(shape))[6] == [pads, pads]
    assert computation(key(shape)).stages[-1].shape == (1, 4, *shape.out)


def test_keys_name_the_builder_dtype_and_epilogue():
    assert json.loads(key(MatMul(1, 2, 3, 4, 1), "bf16", 5)) == ["matmul", "float16", [], 2, 3, 4, ["add", "relu"]]
    assert json.loads(key(Rows(2, 3, 2), "tf32")) == ["reduce", "float32", [2, 3], [1], False]
    assert json.loads(key(Pointwise(8, 3), "fp8")) == ["pointwise", "int8", [8], ["relu"]]
    assert json.loads(key(Pointwise(8, 800)))[-1] == ["add"] * 3
    assert json.loads(ORDINARY["multiplier"])[:4] == ["depthwise", "float32", [1, 24, 14, 14], 6]
    with pytest.raises(ValueError, match="attention"):
        key(Attention(1, 1, 1, 4, 4, 8, 8))


def test_sketches_import_no_tvm():
    script = "import sys, cdmpp.e2e.schedules.ansor.sketches; sys.exit('tvm' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("key", ORDINARY.values(), ids=ORDINARY)
def test_following_the_steps_gives_the_compact_ast_of_the_tir(key):
    for text in candidates(key, 6):
        direct, replayed = compact_ast(steps.loop_tree(key, text)), compact_ast(loop_tree(replay_steps(key, text)))
        assert direct.positions == replayed.positions
        np.testing.assert_allclose(direct.leaves, replayed.leaves, atol=0.05)


@pytest.mark.parametrize("key", (ORDINARY | EXTREME).values(), ids=ORDINARY | EXTREME)
@pytest.mark.parametrize("count", [1, 48])
def test_asts_made_together_have_the_bits_of_those_made_alone(key, count):
    found = gpu_candidates(key, count)
    programs = [found.program(place) for place in range(len(found.asts))]
    assert [program.schedule for program in programs] == candidates(key, count)
    assert [ast.to_bytes() for ast in found.asts] == [ast_of(program).to_bytes() for program in programs]
