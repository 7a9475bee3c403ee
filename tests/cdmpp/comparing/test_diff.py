import pytest

from cdmpp.comparing import changes
from cdmpp.estimating.costs import Cost
from networks import branches, mlp, renamed, save


@pytest.fixture
def diff(project, cli_json):
    return lambda old, new, *flags: cli_json(
        "diff", save(old, "old.onnx"), save(new, "new.onnx"), "--device", "t4", *flags
    )


def listed(data):
    return [(kernel["status"], kernel["layer"]) for kernel in data["kernels"]]


def test_renamed_nodes_and_swapped_branches_are_no_change(diff):
    for old, new in ((mlp(), renamed(mlp())), (branches(), renamed(branches(kernels=(7, 5, 3))))):
        data = diff(old, new)
        assert (data["kernels"], data["delta_ms"], data["unchanged"]) == ([], 0, 4)


def test_among_equal_layers_the_name_tells_which_one_went(diff):
    shorter = mlp((1024,) * 4, ["fc0", "fc2", "fc3"])
    assert listed(diff(mlp(), shorter)) == [("removed", "fc1")]
    assert listed(diff(shorter, mlp())) == [("added", "fc1")]


def test_names_that_moved_on_by_one_do_not_mislead(diff):
    assert listed(diff(mlp((64, 128, 256, 512)), mlp((64, 64, 128, 256, 512)))) == [("added", "fc0")]


def test_changes_come_by_cost_and_add_up(diff):
    data = diff(mlp((512, 512, 512, 2048)), renamed(mlp((512, 4096, 512, 256, 64))))
    deltas = [kernel["delta_us"] for kernel in data["kernels"]]
    assert (data["added"], data["removed"], data["changed"]) == (1, 0, 3)
    assert [abs(delta) for delta in deltas] == sorted(map(abs, deltas), reverse=True)
    assert data["between_kernels_us"] == pytest.approx(1.5, abs=0.01)  # the launch gap of the added kernel
    assert sum(deltas) + 1.5 == pytest.approx(data["delta_ms"] * 1e3, abs=0.01)


def test_a_flag_has_to_match_one_of_the_two(diff, refusal):
    assert diff(mlp(), mlp(rows=("seq",)), "--dim", "seq=256")["kernels"] == []
    assert "--dim sq matches no" in refusal("diff", "old.onnx", "old.onnx", "--device", "t4", "--dim", "sq=1")
    assert "new.onnx: The model has an open dimension" in refusal("diff", "old.onnx", "new.onnx", "--device", "t4")


def test_long_names_stay_whole_within_80_columns(project, cli):
    name = "/model/decoder/layers.11/self_attention/output_projection/dense/MatMul_12"
    files = save(mlp((64, 64), [name]), "old.onnx"), save(mlp((64, 4096), [name]), "new.onnx")
    output = cli("diff", *files, "--device", "t4").stdout
    assert name in output and max(map(len, output.splitlines())) <= 80


def test_models_too_large_to_align_at_once(monkeypatch):
    monkeypatch.setattr(changes, "_MOST_CELLS", 400)
    old = [Cost(f"n{i}", "Conv", f"conv {i}", "fp16", 5.0) for i in range(100)]
    new = [cost._replace(layer=f"other{i}") for i, cost in enumerate(old) if i != 7]
    assert changes.changes(old, new) == [(old[7], None)]


def test_a_size_that_was_chosen_for_only_one_model_is_shown(project, cli):
    fixed = mlp()
    fixed.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    table = cli("diff", save(fixed, "old.onnx"), save(mlp(), "new.onnx"), "--device", "t4").stdout
    assert "New: The batch dimension of 'x' is open, so it is 1" in table
