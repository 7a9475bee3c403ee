"""`measure` runs the module of FILE.py:NAME or hf:ORG/NAME itself."""

import json

import pytest
from huggingface_hub import constants

BRIEF = ("--seconds", 0.02, "--threads", 1)
NET = """
import pathlib, torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm = torch.nn.Conv2d(2, 2, 1), torch.nn.LSTM(4, 4, batch_first=True)

    def forward(self, x, same):
        import sibling

        y = self.conv(x)
        if y.device.type == "cpu":
            seen = [*x.shape, x.stride(1), str(x.dtype), str(y.dtype), self.training, x is same]
            pathlib.Path("seen.txt").write_text(repr(seen))
        return self.lstm(y.flatten(1, 2).to(x.dtype))[0] if sibling.RECURRENT else y

def build():
    return Net(), (x := torch.ones(1, 2, 4, 4), x)

def hollow():
    return Net().to("meta"), (x := torch.ones(1, 2, 4, 4), x)

"""


@pytest.fixture
def net(project):
    (project / "net.py").write_text(NET)
    (project / "sibling.py").write_text("RECURRENT = True")
    return project


def test_a_recurrent_module_runs_as_it_is_and_under_pytorch_by_default(net, cli_json):
    result = cli_json("measure", "net.py:build", "--batch", 3, *BRIEF)
    assert (result["runtime"], result["rewritten"], result["weights"]) == ("torch-eager", False, "stored")
    assert (net / "seen.txt").read_text() == repr([3, 2, 4, 4, 16, "torch.float32", "torch.float32", False, True])


def test_the_settings_reach_the_module(net, cli_json):
    (net / "sibling.py").write_text("RECURRENT = False")
    cli_json("measure", "net.py:build", "--train", "--autocast", "--dtype", "bf16", "--layout", "nhwc", *BRIEF)
    assert (net / "seen.txt").read_text() == repr([1, 2, 4, 4, 1, "torch.float32", "torch.bfloat16", True, True])


def test_another_runtime_says_that_it_ran_a_rewriting(net, cli):
    (net / "sibling.py").write_text("RECURRENT = False")
    assert "ran cdmpp's rewriting" in cli("measure", "net.py:build", "--runtime", "onnxruntime", *BRIEF).stdout


def test_what_has_no_values_to_run_is_refused(net, refusal):
    assert "on the meta device" in refusal("measure", "net.py:hollow", *BRIEF)


def test_a_hub_model_runs_with_random_weights(tmp_path, monkeypatch, cli_json):
    config = {"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config |= {"intermediate_size": 64, "vocab_size": 99}
    folder, commit = tmp_path / "models--org--name", "0" * 40
    for name, text in (("refs/main", commit), (f"snapshots/{commit}/config.json", json.dumps(config))):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
    for name, value in (("HF_HUB_CACHE", str(tmp_path)), ("HF_HUB_OFFLINE", True)):
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))  # for the worker
    result = cli_json("measure", "hf:org/name", "--batch", 2, "--dim", "seq=8", "--dtype", "bf16", *BRIEF)
    assert (result["inputs"], result["rewritten"], result["weights"]) == ({"input_ids": [2, 8]}, False, "random")
