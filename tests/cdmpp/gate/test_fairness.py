"""Checks that must not pass, and the ordinary ones that must."""

import json
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from gated import Net

import cdmpp
from helpers import SHARED, model, needs_shared
from networks import save

GATES = SHARED / "models/gates"
ROWS = re.findall(r"^\| `(.+?)` \|.*\| (\d)", (GATES / "README.md").read_text(), re.MULTILINE) if GATES.is_dir() else []
LLM = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
LLM |= {"num_hidden_layers": 1, "vocab_size": 500}


@needs_shared
@pytest.mark.parametrize(("command", "code"), ROWS)
def test_each_shared_sample_gives_its_exit_code(project, cli, command, code):
    shutil.copytree(GATES, project, dirs_exist_ok=True, copy_function=shutil.copyfile)
    project.chmod(0o700), (project / "old_llm").chmod(0o700)
    result = cli("check", *command.split())
    assert result.exit_code == int(code), result.output
    assert "mistyped" not in command or "line 1" in result.stderr
    assert all(path.read_bytes() == (project / path.name).read_bytes() for path in GATES.glob("*.*"))


@needs_shared
def test_the_shared_samples_are_all_read_and_a_product_in_double_is_not_the_quicker():
    single, double = (cdmpp.estimate(GATES / f"product_{x}.onnxtxt", "rtx-4090") for x in ("float", "double"))
    assert len(ROWS) >= 10 and double.latency_ms >= single.latency_ms


@pytest.fixture(params=["against", "baseline"])
def gate(request, project, cli):
    """Check a new model against an old one, or against the baseline that the old one wrote."""

    def run(old, new, *flags, device="a100"):
        common, source = ("check", "m.onnxtxt", "--device", device), ("--against", old.save("old.onnxtxt"))
        if request.param == "baseline":
            source = "--baseline", "base.json"
            old.save("m.onnxtxt"), Path("base.json").unlink(missing_ok=True)
            assert cli(*common, *source, "--update").exit_code == 0
        new.save("m.onnxtxt")
        result = cli(*common, *source, *flags, "--format", "json")
        assert result.exit_code in (0, 1), result.output
        (case,) = json.loads(result.stdout)["cases"]
        assert result.exit_code == (case["status"] == "failed")
        return case

    return run


UNSURE = [Net(batch="batch"), Net(unknown=1), Net(trips=3, loop="while"), Net(selects="range"), Net(selects="mask")]


@pytest.mark.parametrize("net", UNSURE)
def test_a_renamed_model_passes_whatever_cdmpp_chose_for_it(gate, net):
    case = gate(net, replace(net, prefix="other_"), "--tolerance", "0%", "--budget-ms", "100")
    assert (case["status"], case["change"]) == ("passed", 0) and case["warnings"]


@pytest.mark.parametrize(("old", "new"), [(64, "batch"), ("batch", 64), (64, 1), (1, "N")])
def test_the_same_model_at_another_batch_is_no_change(gate, old, new):
    case = gate(Net(batch=old), Net(batch=new), "--tolerance", "0%")
    assert (case["status"], case["change"]) == ("passed", 0)


@pytest.mark.parametrize("batch", ["batch", 1])
def test_a_wider_model_is_timed_at_the_old_batch(gate, batch):
    case = gate(Net(), Net(batch=batch, hidden=2048))
    assert case["status"] == "failed" and case["latency_ms"] == gate(Net(), Net(hidden=2048))["latency_ms"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (Net(), Net(unknown=1, hidden=1024), "work in Block has only a fallback price"),
        (Net(unknown=1), Net(unknown=1, repeats=9), "work in Block has only a fallback price"),
        (Net(unknown=1, blocks=2), Net(unknown=2, blocks=2), "work in Block has only a fallback price"),
        (Net(trips=300, loop="early"), Net(trips=300, loop="while"), "is taken to be 100. Give --dim Loop:y=N"),
        (Net(trips=1, loop="while"), Net(trips=50), "old model's time rests on a guess"),
        (Net(batch="b", rows=1, hidden=32), Net(batch="b", rows=1, hidden=36), "Give --batch"),
    ],
)
def test_what_cdmpp_chose_or_guessed_gives_no_pass_and_no_gain(gate, cli_json, cli, old, new, reason):
    case = gate(old, new)
    assert case["status"] == "failed" and reason in " ".join(case["reasons"])
    assert case["change"] is None or case["change"] > 0
    diff = "diff", "old.onnxtxt", "m.onnxtxt", "--device", "a100"
    data = cli_json(*diff)
    assert data["delta_ms"] > 0 or (data["change"] is None and data["doubts"] and "not comparable" in cli(*diff).stdout)


@pytest.mark.parametrize("net", [Net(blocks=3), Net(blocks=3, unknown=1), Net(blocks=3, batch="batch")])
def test_a_real_gain_is_reported(gate, net):
    case = gate(net, replace(net, blocks=2), "--tolerance", "0%")
    assert case["status"] == "passed" and case["change"] < 0


def test_normalisations_that_fuse_into_one_kernel_are_not_free(gate):
    assert gate(Net(trips=5), Net(trips=100))["status"] == "failed"


def test_a_size_that_is_given_is_no_guess(project, cli):
    files = Net(trips=9, loop="while").save("m.onnxtxt"), "--against", Net(trips=9, loop="early").save("old.onnxtxt")
    assert [cli("check", *files, "--device", "t4", *x).exit_code for x in ([], ["--dim", "Loop:y=9"])] == [1, 0]


def test_work_does_not_hide_in_a_branch_that_is_not_priced(project, cli):
    head = "g (float[512,512] x, bool c) => (float[512,512] y)"
    hidden = "then_branch = t () => (float[512,512] a) { a = custom.Block(x) }"
    priced = "else_branch = e () => (float[512,512] b) { r = Relu(x)  b = Neg(r) }"
    old = save(model(f"{head} {{ y = MatMul(x, x) }}"), "old.onnx")
    new = save(model(f"{head} {{ y = If(c) <{hidden}, {priced}> }}"), "m.onnx")
    result = cli("check", new, "--against", old, "--device", "t4")
    assert result.exit_code == 1 and "picks a branch, and" in " ".join(result.stdout.split())


def test_a_flag_that_sizes_one_side_has_to_agree_with_the_other(project, cli):
    files = Net(rows="seq").save("m.onnxtxt"), "--against", Net(rows=128).save("old.onnxtxt")
    shorter, same = (cli("check", *files, "--device", "t4", "--dim", f"seq={size}") for size in (8, 128))
    assert (shorter.exit_code, same.exit_code) == (1, 0) and "64x8x256" in shorter.stdout


@pytest.mark.parametrize(("net", "code"), list(zip(UNSURE, [0, 1, 1, 1, 0], strict=True)))
def test_a_budget_is_not_met_by_a_guess_and_every_file_has_the_warning(project, cli, net, code):
    files = "--markdown", "pr.md", "--junit", "junit.xml"
    result = cli("check", net.save("m.onnxtxt"), "--device", "t4", "--budget-ms", "999", *files)
    warning = result.stderr.partition("m.onnxtxt: ")[2][:30]
    assert result.exit_code == code and warning
    assert warning in Path("pr.md").read_text() and warning in ElementTree.parse("junit.xml").findtext(".//system-err")


def test_an_old_model_must_be_one(project, cli, refusal):
    for folder in ("llm", "old_llm"):
        Path(folder).mkdir(), Path(folder, "config.json").write_text(json.dumps(LLM))
    Path("link.onnxtxt").symlink_to(Net().save("m.onnxtxt"))
    for new, old in [("m.onnxtxt", "./m.onnxtxt"), ("m.onnxtxt", "link.onnxtxt"), ("zoo:resnet18", "zoo:ResNet-18")]:
        assert "itself" in refusal("check", new, "--against", old, "--device", "t4")
    for new, old in [("m.onnxtxt", "llm"), ("llm/config.json", "llm"), ("llm", "llm"), ("zoo:resnet18", "llm")]:
        assert "no old version" in refusal("check", new, "--against", old, "--device", "t4")
    assert cli("check", "llm", "--against", "old_llm", "--device", "t4").exit_code == 0
    assert "token by token" in cli("check", "m.onnxtxt", "--against", "llm/config.json", "--device", "t4").stdout


MORE_WORK = [
    lambda net, draw: replace(net, hidden=net.hidden + draw.choice([1, 8, 64, net.hidden])),
    lambda net, draw: replace(net, width=net.width + draw.choice([1, 8, 64, net.width])),
    lambda net, draw: replace(net, blocks=net.blocks + draw.randint(1, 2)),
    lambda net, draw: replace(net, activations=net.activations + draw.randint(1, 30)),
    lambda net, draw: replace(net, rows=net.rows * 2),
    lambda net, draw: replace(net, trips=net.trips + draw.randint(1, 120)),
    lambda net, draw: replace(net, trips=net.trips + 1, loop=draw.choice([net.loop, "while"])),
    lambda net, draw: replace(net, dtype={"float16": "float"}.get(net.dtype, "double")),
    lambda net, draw: replace(net, selects=net.selects or draw.choice(["mask", "range"])),
    lambda net, draw: replace(net, unknown=net.unknown + 1, repeats=net.repeats + 1),
]
DISGUISES = [{}, {"batch": "batch"}, {"batch": 1}, {"unknown": 9}, {"prefix": "other_"}]


@pytest.mark.parametrize("seed", range(3))
def test_more_work_is_never_a_gain(gate, seed):
    draw = random.Random(seed)
    for mutate in MORE_WORK:
        old = Net(
            batch=draw.choice([4, 64, "batch"]),
            width=draw.choice([64, 256, 1024]),
            hidden=draw.choice([128, 512, 2048]),
            dtype=draw.choice(["float16", "float"]),
            trips=draw.choice([0, 0, 5, 110]),
            loop=draw.choice(["for", "early"]),
            unknown=draw.choice([0, 0, 0, 1]),
        )
        new = replace(mutate(old, draw), **draw.choice(DISGUISES))
        case = gate(old, new, "--tolerance", "0%", device=draw.choice(["a100", "t4", "rtx-4090", "h200"]))
        assert case["status"] == "failed" if case["change"] is None else case["change"] >= 0, (old, new)


def test_a_smaller_batch_in_a_later_input_is_no_gain(project, cli):
    for name, rows, width in (("old", 256, 1024), ("new", 1, 2048)):
        text = f"g (float[1,4] meta, float[{rows},1024] x) => (float[] z, float[] y) {{ z = Relu(meta)  y = MatMul(x, w) }}"
        save(model(text, w=(1024, width)), project / f"{name}.onnx")
    result = cli("check", "new.onnx", "--against", "old.onnx", "--device", "a100")
    assert result.exit_code == 1 and "is 1x1024 and was 256x1024" in " ".join(result.stdout.split())
