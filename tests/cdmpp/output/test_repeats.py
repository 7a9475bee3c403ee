import json
from pathlib import Path

import pytest

from cdmpp.output.repeats import wildcard


def llama(name, layers=12, width=4096):
    sizes = {"hidden_size": 1024, "intermediate_size": width, "num_attention_heads": 8, "num_hidden_layers": layers}
    Path(name).write_text(json.dumps({"model_type": "llama", "vocab_size": 99, **sizes}))
    return name


def test_a_wildcard_stands_only_for_the_numbers_that_differ():
    assert wildcard(["layers.9.fc1", "layers.10.fc1"]) == "layers.*.fc1"


def test_the_costliest_kernels_show_a_repeated_one_once(project, cli, cli_json):
    args = "estimate", llama("a.json"), "--device", "t4"
    data = cli_json(*args)
    repeats = [x for x in data["kernels"] if x["phase"] == "decode" and "gate_up_proj" in x["nodes"][0]]
    rows = [line.split(" | ") for line in cli(*args, "--format", "markdown").stdout.splitlines()]
    ((_, count, _, share, *_),) = (row for row in rows if "gate_up_proj" in row[-1] and " x " in row[2])
    assert int(count) == len(repeats) == 12
    total_ms = sum(x["latency_us"] * x["runs"] for x in repeats) / 1e3
    assert float(share.rstrip("%")) == pytest.approx(100 * total_ms / data["latency_ms"], abs=0.1)


@pytest.mark.parametrize("command", [("diff", "a.json", "b.json"), ("check", "b.json", "--against", "a.json")])
def test_a_change_in_every_layer_is_shown_once(project, cli, command):
    llama("a.json"), llama("b.json", width=8192)
    text = cli(*command, "--device", "t4").stdout
    assert "layers.0.mlp.gate_up_proj (12 times)" in text and "layers.5." not in text


def test_a_page_does_not_grow_with_the_layers(project, cli):
    for layers in (12, 24):
        assert not cli("estimate", llama("a.json", layers), "--device", "t4", "--report", f"{layers}.html").exit_code
    assert Path("24.html").stat().st_size < 1.05 * Path("12.html").stat().st_size
