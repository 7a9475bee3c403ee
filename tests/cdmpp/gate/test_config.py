import json
import re
from pathlib import Path

import pytest

from networks import mlp, save

CONFIG = """baseline = "ci/base.json"
tolerance = "2.5%"
device = "a100"

[[cases]]
model = "models/a.onnx"
batch = [1, 8]
budget_ms = 40.5

[[cases]]
model = "models/b.onnx"
device = ["t4", "l4"]
dtype = "fp16"
dims = { seq = 64 }
tolerance = "900%"
"""
PYPROJECT = '[project]\nname = "x"\n\n[tool.cdmpp]\n' + CONFIG.replace("[[cases]]", "[[tool.cdmpp.cases]]")
EXPECTED = [
    ("models/a.onnx on a100-sxm4-80gb, batch 1", 0.025, 40.5),
    ("models/a.onnx on a100-sxm4-80gb, batch 8", 0.025, 40.5),
    ("models/b.onnx on t4, seq=64, fp16", 9, None),
    ("models/b.onnx on l4, seq=64, fp16", 9, None),
]


def write_models(width=512):
    Path("models").mkdir(exist_ok=True)
    save(mlp((512, width, 512)), "models/a.onnx"), save(mlp((512, width, 512), rows=("seq",)), "models/b.onnx")


@pytest.fixture
def config(project, cli):
    write_models()
    (path := project / "cdmpp.toml").write_text(CONFIG)
    assert cli("check", "--update").exit_code == 0
    return path


def limits(data):
    return [(case["name"], case["tolerance"], case["budget_ms"]) for case in data["cases"]]


def test_each_case_has_its_own_limits(config, cli, cli_json):
    assert limits(cli_json("check")) == EXPECTED
    write_models(2048)
    result = cli("check", "--format", "json")
    assert result.exit_code == 1
    assert [case["status"] for case in json.loads(result.stdout)["cases"]] == ["failed", "failed", "passed", "passed"]
    assert {case["tolerance"] for case in cli_json("check", "--tolerance", "800 %")["cases"]} == {8}


def test_pyproject_serves_from_a_subfolder(config, project, cli_json, refusal, monkeypatch):
    (project / "pyproject.toml").write_text(PYPROJECT)
    assert "Both cdmpp.toml and pyproject.toml" in refusal("check")
    config.unlink()
    monkeypatch.chdir(project / "ci")
    assert limits(cli_json("check")) == [(f"../{name}", *rest) for name, *rest in EXPECTED]


def test_another_tools_pyproject_is_not_read(config, project, cli_json):
    (project / "pyproject.toml").write_text('[project]\ndependencies = ["cdmpp"]\nbroken = ')
    assert limits(cli_json("check")) == EXPECTED


def test_arguments_pick_among_the_cases(config, cli_json, refusal):
    assert limits(cli_json("check", "models/b.onnx")) == EXPECTED[2:]
    assert limits(cli_json("check", "--device", "l4")) == EXPECTED[3:]
    assert limits(cli_json("check", "models/a.onnx", "--batch", "8")) == EXPECTED[1:2]
    assert "No case of cdmpp.toml is on h100" in refusal("check", "--device", "h100")
    assert "--batch needs a MODEL" in refusal("check", "--batch", "8")
    assert "no case for models/a.onnx on h100" in refusal("check", "models/a.onnx", "--device", "h100")


def test_limits_hold_through_a_link_and_for_a_case_that_is_listed_twice(config, project, cli_json):
    (project / "link").symlink_to("models")
    assert [case[1:] for case in limits(cli_json("check", "link/a.onnx"))] == [(0.025, 40.5)] * 2
    again = '[[cases]]\nmodel = "models/a.onnx"\nbatch = 1\ntolerance = "50%"\n'
    config.write_text(CONFIG.replace('tolerance = "2.5%"', "") + again)
    assert limits(cli_json("check"))[0][1:] == (0.05, 40.5)


def test_a_case_that_the_baseline_lacks_is_an_error_and_one_too_many_a_warning(config, cli, refusal):
    config.write_text(CONFIG.replace("[1, 8]", "[1, 8, 16]"))
    assert "no case for models/a.onnx on a100-sxm4-80gb, batch 16" in refusal("check")
    config.write_text(CONFIG.replace("[1, 8]", "1"))
    assert "batch 8). --update --prune" in cli("check").stderr


@pytest.mark.parametrize("name", ["cdmpp.toml", "pyproject.toml"])
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: re.sub(r"(?m)^[\w\[\].]+|a100|fp16", lambda key: key[0].upper(), text).encode(),
        lambda text: f"# caf\xe9\n{text}".encode("cp1252"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("2.5", "2,5").replace("40.5", '"40,5"').encode(),
        lambda text: text.replace("budget_ms", "budget-ms").replace("cases]", "case]").encode(),
        lambda text: text.replace("models/", "models\\\\").encode(),
    ],
)
def test_a_config_reads_the_same_however_it_was_typed(config, project, cli_json, name, resave):
    config.unlink()
    (project / name).write_bytes(resave(CONFIG if name == "cdmpp.toml" else PYPROJECT))
    assert limits(cli_json("check")) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('tolerance = "900%"', "tolerance = 9", "line 15: tolerance: '9' needs a percent sign"),
        ("budget_ms = 40.5", 'budget_ms = "1,500"', "line 8: budget_ms: the comma of 1,500"),
        ("budget_ms = 40.5", "budget_ms = 40,5", "line 8: it is not valid TOML"),
        ('"900%"', "900%", "line 15: it is not valid TOML"),
        ("models/a", "models\\a", "line 6: it is not valid TOML"),
        ("budget_ms = 40.5", "budget = 4", "line 8: unknown key 'budget'. Did you mean budget_ms?"),
        ("batch = [1, 8]", "batch = 1,8", "line 7: it is not valid TOML"),
        ('baseline = "ci', 'budget_ms: 1\nbaseline = "ci', "line 1: it is not valid TOML"),
        ('baseline = "ci', 'tolerance 1%\nbaseline = "ci', "line 1: it is not valid TOML"),
        ('baseline = "ci', '[cdmpp]\nbaseline = "ci', "cases is outside [cdmpp]"),
        ("batch = [1, 8]", "batch = []", "line 7: batch: the list is empty"),
        ('dtype = "fp16"', 'baseline = "b.json"', "line 13: baseline belongs above the first case"),
        ('"l4"', '"l44"', "line 12: device: Unknown device 'l44'. Did you mean l4"),
        ('model = "models/b.onnx"', "", "line 10: this case names no model"),
        ("batch = [1, 8]", "dims = { seq = 8 }", "models/a.onnx: --dim seq matches no dimension"),
        ("models/a.onnx", "models/gone.onnx", "models/gone.onnx does not exist"),
    ],
)
def test_an_unclear_config_names_its_line(config, refusal, old, new, message):
    config.write_text(CONFIG.replace(old, new))
    assert message in refusal("check")


@pytest.mark.parametrize(
    "text",
    [f"{first}\n{CONFIG}" for first in ("budget: 0.01", "Budget 3 ms", "Our latency gate", "; budget_ms = 1")]
    + [f"{first}\n{PYPROJECT}" for first in ("budget = 0.01", 'baseline = "other.json"')],
    ids=range(6),
)
def test_no_line_of_a_config_is_dropped(project, refusal, text):
    write_models()
    (project / "gate.toml").write_text(text)
    assert "gate.toml, line 1: " in refusal("check", "--config", "gate.toml", "--update")
    assert not (project / "ci").exists()
