"""`cdmpp.diff` and `cdmpp.check`, and every result in a notebook."""

import json
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import torch

import cdmpp
from cdmpp.zoo.networks import cnns
from helpers import ROOT

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture
def files(project):
    for name, depths in (("old", (1, 1, 1, 1)), ("new", (1, 1, 3, 1))):
        onnx.save(cnns.resnet(depths, bottleneck=False), f"{name}.onnx")
    return "old.onnx", "new.onnx"


def test_diff_is_the_command(files, cli_json):
    found = cdmpp.diff(*files, "t4", batch=4)
    assert found.to_dict() == cli_json("diff", *files, "--device", "t4", "--batch", 4)
    assert found.added == 4 and found.kernels[0].layer.startswith("layer3")
    assert found.change == pytest.approx(found.new.latency_ms / found.old.latency_ms - 1, abs=1e-6)


def test_check_is_the_command_and_is_false_if_it_fails(files, cli):
    old, new = files
    failed = cdmpp.check(new, "t4", against=old, batch=np.array([1, 4]))
    command = cli("check", new, "--device", "t4", "--against", old, "--batch", "1,4", "--format", "json")
    assert not failed and failed.status == "failed" and failed.to_dict() == json.loads(command.stdout)
    assert "past the tolerance of 5%" in failed.cases[0].reasons[0] and failed.cases[0].kernels[0].status == "added"
    assert cdmpp.check(new, "t4", against=old, tolerance="100%") and cdmpp.check(old, "t4", against=new)
    assert not cdmpp.check(old, "t4", budget_ms=0.01)


def test_modules_are_compared_and_kept_in_a_baseline(project):
    narrow, wide = (torch.nn.Sequential(torch.nn.Linear(1024, x), torch.nn.Linear(x, 8)) for x in (1024, 4096))
    given = {"example_inputs": torch.zeros(512, 1024), "runtime": "torch-eager"}
    assert cdmpp.diff(narrow, wide, "t4", **given).change > 1
    assert not cdmpp.check(wide, "t4", against=narrow, **given)
    assert cdmpp.check({"net": narrow}, "t4", baseline="b.json", update=True, **given).status == "updated"
    assert [bool(cdmpp.check({"net": x}, "t4", baseline="b.json", **given)) for x in (narrow, wide)] == [True, False]
    with pytest.raises(cdmpp.Error, match="the model itself"):
        cdmpp.check(wide, "t4", against=wide, **given)


def test_a_baseline_of_another_kind_is_not_overwritten(files, project):
    before = (project / "old.onnx").read_bytes()
    with pytest.raises(cdmpp.Error):
        cdmpp.check("new.onnx", "t4", baseline="old.onnx", update=True)
    assert (project / "old.onnx").read_bytes() == before


def test_bad_arguments_are_named(files):
    with pytest.raises(cdmpp.Error, match="percent sign"):
        cdmpp.check(files[1], "t4", against=files[0], tolerance=5)
    with pytest.raises(cdmpp.Error, match="nothing to compare with"):
        cdmpp.check(files[1], "t4")
    with pytest.raises(TypeError, match="bacth"):
        cdmpp.diff(*files, "t4", bacth=8)


def test_a_check_explains_a_cause_once(files, cli):
    text = cli("check", files[1], "--against", files[0], "--device", "t4,a100", "--batch", "1,8").stdout
    assert (text.count("FAILED"), " ".join(text.split()).count("past the tolerance")) == (4, 1)


def test_a_notebook_shows_tables_in_which_names_stay_text():
    old, new = (cnns.resnet(depths, bottleneck=False) for depths in ((1, 1, 1, 1), (2, 1, 1, 1)))
    old.graph.name = new.graph.name = HOSTILE
    for node in new.graph.node:
        node.name = HOSTILE + node.name
    results = cdmpp.estimate(new, "t4"), cdmpp.rank([old, new], ["t4", "l4"]), cdmpp.advise(new, "t4")
    for result in (*results, cdmpp.diff(old, new, "t4"), cdmpp.check(new, "t4", against=old)):
        page = ElementTree.fromstring(result._repr_html_())
        assert page.findall(".//tbody/tr") and not page.findall(".//img") and HOSTILE in "".join(page.itertext())


def test_the_tree_of_modules_tells_a_backbone_from_a_head(cli, project):
    command = "estimate", f"{ROOT}/examples/models.py:classifier", "--device", "t4", "--batch", 32

    def tree(*flags):
        lines = cli(*command, *flags).stdout.partition("Time by module\n")[2].partition("\n\n")[0].splitlines()[2:]
        return {line[: line.index(line.split()[0])] + line.split()[0]: float(line.split()[-1][:-1]) for line in lines}

    top = tree("--depth", 1)
    assert list(top) == ["backbone", "head"] and sum(top.values()) == pytest.approx(100, abs=0.2)
    assert {"backbone", "head", "  1.0"} <= tree().keys() and not tree("--depth", 0)
