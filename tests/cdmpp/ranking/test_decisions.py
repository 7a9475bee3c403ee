"""A size that cdmpp chose, a limit of its own or a guessed price decides no batch or place in silence."""

from pathlib import Path

import pytest

import cdmpp
from cdmpp.e2e.loading import network
from cdmpp.errors import ModelError
from cdmpp.ranking.batches import MOST_BATCH
from helpers import model
from networks import mlp, save

DEVICES = ["t4", "a100", "h100"]


def mixing(batch):
    """Its product sums over the batch, so no other batch is the same model."""
    return model(f"g (float[{batch},8] x) => (float[] y) {{ y = Gemm<transA = 1>(x, x) }}")


@pytest.fixture
def refuse_from(monkeypatch):
    def patch(least):
        load = network.load

        def limited(proto, sizes):
            if (sizes.batch or 1) >= least:
                raise ModelError("A constant is too large.")
            return load(proto, sizes)

        monkeypatch.setattr(network, "load", limited)

    return patch


def text_of(result):
    return " ".join(result.stdout.split())


@pytest.mark.parametrize(("own", "choices"), [(1, None), (4, None), (1, [1, 8, 32]), (4, [4, 8])])
def test_a_model_that_takes_no_other_batch_has_no_largest_and_no_place(own, choices):
    for row in cdmpp.rank(mixing(own), DEVICES, batch=choices, max_batch_under_ms=5, prices={"t4": 1}):
        assert (row.rank, row.batch, row.cost_per_million) == (None, own, None)
        assert "largest batch is unknown" in row.reason and "could not be estimated" in row.reason


def test_the_largest_of_the_given_batches_needs_no_other():
    assert [row.rank for row in cdmpp.rank(mixing(4), DEVICES, batch=[1, 4], max_batch_under_ms=5)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("graph", "flags"),
    [
        ("g (float[64] x) => (float[] y) { y = Relu(x) }", {}),
        ("g (float[batch,64] x) => (float[] y) { y = Relu(x) }", {"shapes": {"x": [1, 64]}}),
    ],
)
def test_a_batch_that_is_absent_or_fixed_by_a_flag_is_not_the_largest(graph, flags):
    (row,) = cdmpp.rank(model(graph), "t4", max_batch_under_ms=5, **flags)
    assert row.rank is None and "--batch" in row.reason


def test_a_refusal_beyond_the_target_changes_nothing(refuse_from):
    (free,) = cdmpp.rank(mlp(), "t4", max_batch_under_ms=20)
    refuse_from(free.batch + 2)
    (row,) = cdmpp.rank(mlp(), "t4", max_batch_under_ms=20)
    assert (row.batch, row.rank, row.reason) == (free.batch, 1, None)


def test_a_slow_device_is_not_first_in_silence_when_a_fast_one_meets_a_limit(refuse_from):
    (free,) = cdmpp.rank(mlp(), "t4", max_batch_under_ms=20)
    refuse_from(2 * free.batch)
    ranking = cdmpp.rank(mlp(), ["t4", "h100-sxm"], max_batch_under_ms=20)
    assert [(row.device, row.rank) for row in ranking] == [("t4", 1), ("h100-sxm", None)]
    assert "A constant is too large" in ranking[1].reason
    (notice,) = ranking.warnings
    assert notice.code == "largest-batch-unknown" and "h100-sxm" in notice.message


def test_the_end_of_the_search_is_a_warning(project, cli):
    path = save(model("g (float[batch,4] x) => (float[] y) { y = Relu(x) }"), "m.onnx")
    (row,) = cdmpp.rank(path, "h100", max_batch_under_ms=1000)
    assert (row.batch, [notice.code for notice in row.warnings]) == (MOST_BATCH, ["batch-limit"])
    assert "No batch over" in cli("rank", path, "--device", "h100", "--max-batch-under-ms", 1000).stderr


def test_the_table_says_where_memory_bounds_the_batch(project, cli):
    args = "rank", save(mlp(), "m.onnx"), "--device", "t4", "--max-batch-under-ms"
    assert "bounds the batch on t4" in text_of(cli(*args, 1e9)) and "bounds" not in text_of(cli(*args, 20))


def test_a_size_that_only_one_model_had_chosen_for_it_is_shown(project, cli):
    fixed = save(model("g (float[32,64] x) => (float[] y) { y = Relu(x) }"), "fixed.onnx")
    text = text_of(cli("rank", fixed, save(mlp(), "open.onnx"), "--device", "t4"))
    assert "open.onnx: The batch dimension of 'x' is open, so it is 1" in text
    assert "Model Batch us" in text and "fixed.onnx 32 " in text


def test_a_fallback_is_in_the_table_and_is_not_crowded_out_of_the_report(project, cli):
    unknown = model("g (float[batch,1024,1024] x) => (float[batch,1024,1024] y) { y = acme.Mystery(x) }")
    unknown.opset_import.add(domain="acme", version=1)
    path, big = save(unknown, "unknown.onnx"), save(mlp((8, 2**20), rows=(2**17,)), "big.onnx")
    assert "Places rest in part on fallback prices" in text_of(cli("rank", path, "--device", "t4,l4"))
    cli("rank", big, path, "--device", "all", "--batch", 2**16, "--report", "page.html")
    page = Path("page.html").read_text()
    assert "cannot price" in page and "more warnings" in page
