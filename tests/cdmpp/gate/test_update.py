"""Writing a baseline: after an upgrade, for a model that stops fitting, and from several runs at once."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gated import Net
from onnx import numpy_helper

from cdmpp.comparing.structure import Structure
from cdmpp.zoo.networks.network import Network
from helpers import ROOT, model

GATE = ("--device", "a100", "--baseline", "base.json")
RELEASED = ROOT / "tests/stored/0.1/upgrade"


def cases(path="base.json"):
    return {case["model"]: case for case in json.loads(Path(path).read_text())["cases"]}


def make_stale():
    path = Path("base.json")
    path.write_text(re.sub('(?<="estimator_id": ")[0-9a-f]+', "0" * 16, path.read_text(), count=2))


def test_a_refresh_takes_unchanged_models_and_names_the_others(project, cli):
    check = "check", *(Net(unknown=1).save(f"{name}.onnxtxt") for name in "abc"), *GATE
    cli(*check, "--update"), make_stale()
    before = cases()
    Net(unknown=1, prefix="other_").save("a.onnxtxt")
    Net(unknown=1, repeats=2).save("b.onnxtxt"), Net(unknown=1, blocks=3).save("c.onnxtxt")  # c's case is not stale.
    stale = cli(*check)
    assert stale.exit_code == 4 and "b.onnxtxt on a100-sxm4-80gb: The model has changed" in stale.stdout

    refreshed = cli(*shlex.split(stale.stderr.partition("with: cdmpp ")[2]), "--prune", "--format", "json")
    assert refreshed.exit_code == 1
    assert [case["status"] for case in json.loads(refreshed.stdout)["cases"]] == ["updated", "failed", "failed"]
    assert [name for name, case in cases().items() if case != before[name]] == ["a.onnxtxt"]
    assert [cli(*check, *flags).exit_code for flags in ([], ["--update", "--accept-changes"], [])] == [4, 0, 0]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("plain.onnxtxt", "512", "640"),
        ("plain.onnxtxt", "float16", "float"),
        ("plain.onnxtxt", "[64,", "[batch,"),
        ("plain.onnxtxt", "Tanh", "Erf"),
        ("unknown.onnxtxt", "512", "4096"),
        ("llm.json", '"num_hidden_layers": 1', '"num_hidden_layers": 2'),
        ("llm.json", '"quantization_config"', '"unused"'),
    ],
)
def test_a_baseline_without_digests_hides_no_change_either(project, cli, name, old, new):
    shutil.copytree(RELEASED, project, dirs_exist_ok=True)
    before, original = cases(), Path(name).read_text()
    Path(name).write_text(original.replace(old, new))
    update = "check", *before, *GATE, "--update"
    result = cli(*update)
    assert result.exit_code == 1 and f"({name} on" in " ".join(result.stdout.split())
    assert [model for model, case in cases().items() if case == before[model]] == [name]
    Path(name).write_text(original)
    assert cli(*update).exit_code == 0 and all("structure" in case for case in cases().values())


def test_an_update_does_not_take_a_model_that_stops_fitting(project, cli):
    check = "check", Net().save("m.onnxtxt"), "--device", "t4", "--baseline", "base.json"
    cli(*check, "--update")
    before = cases()
    Net(width=2**16, hidden=2**16).save("m.onnxtxt")
    for flags in (["--update"], ["--update", "--prune", "--accept-changes"], ["--tolerance", "99999999%"]):
        result = cli(*check, *flags)
        assert result.exit_code == 1 and "does not fit" in result.stderr and cases() == before


def test_an_update_keeps_the_batch_of_a_model_that_leaves_it_open(project, cli):
    for net in (Net(), Net(batch="batch"), Net(batch="batch")):
        assert cli("check", net.save("m.onnxtxt"), *GATE, "--update").exit_code == 0
        assert cases()["m.onnxtxt"]["batch"] == 64


def test_four_updates_at_once_keep_all_four_cases(project):
    names = [Net(hidden=64 * i).save(f"{i}.onnxtxt") for i in range(1, 5)]
    runs = [subprocess.Popen([sys.executable, "-m", "cdmpp", "check", name, *GATE, "--update"]) for name in names]
    assert [run.wait() for run in runs] == [0] * 4 and list(cases()) == names
    assert {path.name for path in project.iterdir()} == {".git", "base.json", *names}


def digest_of(text, **weights):
    return Structure(Network(model(text, **weights))).digest


def test_a_digest_is_the_one_that_baselines_hold():
    net = Net(trips=3, loop="early", unknown=1, blocks=2)
    texts = [replace(net, prefix=prefix).text().replace("@", prefix).partition("\n")[2] for prefix in ("", "other_")]
    assert [digest_of(text) for text in texts] == ["227c1bb756fd800a"] * 2


def test_a_digest_ignores_learned_values_and_heeds_those_that_steer():
    proto = model("g (float[1,4] x) => (float[1,2] y) { m = MatMul(x, w)  y = Add(m, b) }", w=(4, 2), b=(2,))
    before = Structure(Network(proto)).digest
    for tensor in proto.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(np.ones(tensor.dims, np.float32), tensor.name))
    assert Structure(Network(proto)).digest == before
    resize = 'g (float[1,1,8,8] x) => (float[1,1,?,?] y) <float[4] s = {1, 1, 2, N}> { y = Resize(x, "", s) }'
    assert digest_of(resize.replace("N", "2")) != digest_of(resize.replace("N", "4"))


def test_a_factor_on_a_shape_is_part_of_the_structure_and_a_learned_scale_is_not():
    def digest(zoom, scale):
        constants = (
            f"k = Constant<value = float[4] {{1,1,{zoom},{zoom}}}>()  g = Constant<value = float[1] {{{scale}}}>()"
        )
        sizes = "s = Shape(x)  c = Cast<to = 1>(s)  m = Mul(c, k)  z = Cast<to = 7>(m)"
        text = f"g (float[1,8,8,8] x) => (float[] y) {{ {constants}  {sizes}  u = Resize(x, , , z)  y = Mul(u, g) }}"
        return Structure(Network(model(text))).digest

    assert digest(2, 0.5) == digest(2, 0.7) != digest(8, 0.5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_result_of_a_check_is_never_updated_as_a_baseline(project, cli, refusal, encoding):
    name = Net().save("m.onnxtxt")
    result = cli("check", name, "--device", "a100", "--budget-ms", 99, "--format", "json").stdout
    Path("base.json").write_text(result, encoding)
    Path("cdmpp.toml").write_text(f'baseline = "base.json"\n[[cases]]\nmodel = "{name}"\ndevice = "a100"')
    assert "the result of a check" in refusal("check", "--update")
    assert Path("base.json").read_text(encoding) == result
