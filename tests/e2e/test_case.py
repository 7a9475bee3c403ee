"""A setting of an estimate is declared once."""

import inspect
import json

import pytest
from edited import edited_copy

import cdmpp
from cdmpp.e2e.case import DEFAULTS

NEW_SETTINGS = """
    switch: bool = _setting("A switch.", "switched on", default=False)
    pick: str | None = _setting("A choice.", "pick {}", lambda: ("left", "right"))
    word: str | None = _setting("Any word.", "word {}")
    streams: """


@pytest.mark.parametrize("function", [cdmpp.estimate, cdmpp.rank])
def test_the_public_functions_have_a_keyword_for_each_setting(function):
    parameters = inspect.signature(function).parameters
    unset = {"dims": None, "shapes": None} | ({"gpus": None} if function is cdmpp.rank else {})
    assert {name: parameters[name].default for name in DEFAULTS} == DEFAULTS | unset


def test_new_settings_reach_flags_config_and_baseline_and_old_cases_still_match(project, cli_json):
    check = "check zoo:resnet18 --device t4 --baseline base.json"
    cli_json(*check.split(), "--update")
    run = edited_copy(project, ("e2e/case.py", "\n    streams: ", NEW_SETTINGS))
    run(f"{check} --switch --pick LEFT --word Any --update")
    (project / "cdmpp.toml").write_text(
        'baseline = "base.json"\nmodel = "zoo:resnet18"\ndevice = "t4"\n'
        '[[cases]]\nswitch = false\n[[cases]]\nswitch = true\npick = "left"\nword = "any"'
    )
    old, new = json.loads(run("check --format json"))["cases"]
    assert (old["status"], old["settings"]) == ("passed", {})
    assert (new["status"], new["settings"]) == ("passed", {"switch": True, "pick": "left", "word": "any"})
    assert new["name"] == "zoo:resnet18 on t4, switched on, pick left, word any"
