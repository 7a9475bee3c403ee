"""`--against git:REV`."""

import json
from pathlib import Path

import onnx
import pytest
from gated import Net
from repositories import commit, git, move_to_lfs

from helpers import model

WIDE = Net(hidden=2048)


@pytest.fixture
def check(project, cli):
    return lambda name, revision="HEAD", *flags: cli("check", name, "--device=t4", f"--against=git:{revision}", *flags)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_old_model_comes_from_the_revision_and_nothing_is_touched(project, check, monkeypatch):
    Path("my models").mkdir()
    name = Net().save("my models/caf\xe9.onnxtxt")
    commit()
    assert check(name).exit_code == 0
    WIDE.save(name), commit(), Path("unsaved").write_text("mine")
    before = snapshot(project)
    monkeypatch.chdir("my models")
    assert [check("caf\xe9.onnxtxt", revision).exit_code for revision in ("HEAD~1", "HEAD")] == [1, 0]
    assert snapshot(project) == before


@pytest.mark.parametrize("store", ["lfs", "elsewhere"])
def test_a_model_in_git_lfs_with_external_data(project, check, store):
    def save(width):
        proto = model("g (float[4096,256] x) => (float[4096,?] y) { y = MatMul(x, w) }", w=(256, width))
        Path("m.data").unlink(missing_ok=True)
        onnx.save(proto, "m.onnx", save_as_external_data=True, location="m.data")

    save(256)
    stored, _ = (move_to_lfs(name, f".git/{store}") for name in ("m.onnx", "m.data"))
    commit()
    if store != "lfs":
        git("config", "lfs.storage", store)
    assert [(save(width), check("m.onnx").exit_code)[1] for width in (256, 1024)] == [0, 1]
    stored.unlink()
    missing = check("m.onnx")
    assert missing.exit_code == 2 and "git lfs fetch origin" in missing.stderr


def test_a_checkpoint_comes_with_its_side_files(project, check):
    config = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    Path("llm").mkdir(), Path("llm/config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    Path("llm/quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    commit()
    assert check("llm", "HEAD", "--tolerance=0%").exit_code == 0
    Path("llm/quantize_config.json").unlink()
    assert check("llm").exit_code == 1


def test_links_and_renames_lead_to_the_old_model(project, check):
    for folder, net in (("v1", Net()), ("v2", WIDE)):
        Path(folder).mkdir(), net.save(f"{folder}/m.onnxtxt")
    Path("current").symlink_to("v1"), commit()
    Path("current").unlink(), Path("current").symlink_to("v2")
    assert check("current/m.onnxtxt").exit_code == 1
    git("mv", "v1/m.onnxtxt", "moved.onnxtxt")
    assert check("moved.onnxtxt").exit_code == 0
    assert check(WIDE.save("moved.onnxtxt")).exit_code == 1


def test_a_submodule_is_taken_as_the_revision_pins_it(project, check):
    Path("sub").mkdir(), Net().save("sub/m.onnxtxt"), commit("sub"), commit()
    WIDE.save("sub/m.onnxtxt"), commit("sub")
    assert check("sub/m.onnxtxt").exit_code == 1


def test_what_git_lacks_is_named(project, check):
    Net().save("m.onnxtxt")
    assert "not a git repository" in check("m.onnxtxt").stderr
    Path("empty.onnx").touch(), commit(), Net().save("new.onnxtxt"), Net().save("empty.onnx")
    for name, revision, message in [
        ("m.onnxtxt", "nowhere", "no revision 'nowhere'"),
        ("m.onnxtxt", "--output=x", "no revision"),
        ("m.onnxtxt", "", "no revision"),
        ("new.onnxtxt", "HEAD", "no old version of new.onnxtxt"),
        ("empty.onnx", "HEAD", "empty.onnx at git:HEAD is empty"),
    ]:
        result = check(name, revision)
        assert result.exit_code == 2 and message in result.stderr
    held = check("new.onnxtxt", "HEAD", "--budget-ms=99")
    assert held.exit_code == 0 and "only its budget holds" in held.stderr
