"""No output flag replaces an input, or a file of another kind than it writes."""

import lzma
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import click
import onnx
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure

from cdmpp.cli import main
from cdmpp.commands import kinds
from cdmpp.commands.outputs import Output
from helpers import ROOT, SHARED, model, needs_shared

CHECK = "check model.onnxtxt --device t4 --budget-ms 5"
# For each output flag: the rest of a command, and the samples that it may write over.
FLAGS = {
    "estimate --report": ("estimate model.onnxtxt --device t4", "page.html"),
    "estimate --trace": ("estimate model.onnxtxt --device t4", "trace.json"),
    "rank --report": ("rank model.onnxtxt --device t4", "page.html"),
    "diff --report": ("diff model.onnxtxt model.onnxtxt --device t4", "page.html"),
    "check --markdown": (CHECK, "check.md"),
    "check --junit": (CHECK, "junit.xml"),
    "check --benchmark-json": (CHECK, "benchmark.json"),
    "check --baseline": (f"{CHECK} --update", "latency.json"),
    "export --out": ("export --store store.sqlite", "store.csv store.csv.xz"),
    "evaluate --plot": ("evaluate --store store.sqlite --runtime vendor", "plot.png plot.svg plot.pdf"),
    "import --store": ("import store.csv", "store.sqlite"),
    "profile --store": ("profile model.onnxtxt", "store.sqlite"),
    "train --out": ("train --store store.sqlite", "my-predictor/card.json my-predictor/CARD.md"),
    "calibrate --out": ("calibrate board --base t4 --from times.csv", "my-jetson/device.json my-cpu/device.json"),
    "tune --database": ("tune model.onnxtxt", "tuned/database_workload.json tuned/database_tuning_record.json"),
}
ONLY_READ = {
    *("check --config", "rank --prices", "calibrate --from", "import paths", "train --keep-tvm"),
    *(f"{command} --store" for command in ("measure", "export", "train", "evaluate")),
    *(f"{command} --predictor" for command in ("estimate", "rank", "advise", "check", "diff", "evaluate")),
    *(f"{command} --database" for command in ("estimate", "measure")),
}
TYPED = {
    "README.md": "# Our models\n",
    "notes.md": "### Latency check: 1 passed\n\nPasted from CI.\n\n## What we make of it\n",
    "prices.csv": "device,price_per_hour\nt4,0.35\n",
    "times.csv": "model,latency_ms\nmodel.onnxtxt,0.02\n",
    "config.json": '{"model_type": "llama", "hidden_size": 64}',
    "model.relay": "def @main(%x: Tensor[(8), float32]) { exp(%x) }",
    "index.html": "<!doctype html>\n<title>cdmpp</title>",
    "pytest.xml": '<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests"/>',
    "profiler-trace.json": '{"traceEvents": [{"ph": "M", "name": "process_name", "args": {"name": "python"}}]}',
    "other-benchmark.json": '[{"name": "build", "unit": "s", "value": 3}]',
    "one-byte": "x",  # SQLite takes such a file for an empty one.
    "tuned/database_workload.json": '["123", "AAAA"]\n',
    "tuned/database_tuning_record.json": "[0, [[], [0.1]",
}


def parameters(command=main, words=()):
    yield from ((" ".join([*words, x.opts[0]]), x) for x in command.params)
    for name, inner in getattr(command, "commands", {}).items():
        yield from parameters(inner, (*words, name))


OUTPUTS = {name: x.type.kind for name, x in parameters() if isinstance(x.type, Output)}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """A file of every kind: what the released version stored, what commands write, and what users have."""
    folder = tmp_path_factory.mktemp("samples")
    shutil.copytree(ROOT / "tests/stored/0.1", folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("upgrade"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        Path("tuned").mkdir()
        Path("cdmpp.toml").rename("gate.toml")
        for name, text in TYPED.items():
            Path(name).write_text(text)
        proto = model("g (float[8,64] x) => (float[] y) { y = MatMul(x, w) }", w=(64, 64))
        onnx.save(proto, "model.onnx", save_as_external_data=True, location="model.data")
        Path("prices.csv.xz").write_bytes(lzma.compress(TYPED["prices.csv"].encode()))
        with sqlite3.connect("other.db") as database:
            database.execute("CREATE TABLE customers (name)")
        for suffix in ("png", "svg", "pdf"):
            Figure().savefig(f"figure.{suffix}")
        for command in (
            "estimate model.onnxtxt --device t4 --report page.html --trace trace.json",
            f"{CHECK} --markdown check.md --junit junit.xml --benchmark-json benchmark.json",
            "export --store store.sqlite --out store.csv.xz",
            *(f"{FLAGS['evaluate --plot'][0]} --plot plot.{suffix}" for suffix in ("png", "svg", "pdf")),
        ):
            assert (result := CliRunner().invoke(main, command)).exit_code == 0, result.stderr
        Path("result.json").write_text(CliRunner().invoke(main, f"{CHECK} --format json").stdout)
    return folder


@pytest.fixture(autouse=True)
def _among_the_samples(samples, project):
    shutil.copytree(samples, project, dirs_exist_ok=True)


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def command_of(name, target):
    return [*FLAGS[name][0].split(), name.split()[-1], target]


def test_every_path_is_a_guarded_output_or_known_to_be_only_read():
    paths = {
        name
        for name, x in parameters()
        if isinstance(x.type, click.Path | click.File) or (x.metavar or "").startswith(("FILE", "DIR", "PATH"))
    }
    assert paths - ONLY_READ == OUTPUTS.keys() == FLAGS.keys()


@pytest.mark.parametrize("name", OUTPUTS)
def test_every_other_kind_of_file_is_refused_before_any_work(name, refusal, monkeypatch):
    monkeypatch.setattr("cdmpp.estimating.model.OpenModel.__init__", lambda *_: pytest.fail("a model was opened"))
    before = contents()
    Path("out").mkdir()
    for other in before.keys() - set(FLAGS[name][1].split()):
        assert other in refusal(*command_of(name, other))
        for member in OUTPUTS[name].members:
            shutil.copy(other, path := Path("out", member))
            assert f"would overwrite {path}, which is not" in refusal(*command_of(name, "out")), other
            assert path.read_bytes() == before[other]
            path.unlink()
    assert contents() == before


@pytest.mark.parametrize("name", [name for name, kind in OUTPUTS.items() if not kind.members and "profile" not in name])
def test_a_command_runs_again_over_its_own_output_and_over_an_empty_file(name, cli):
    for own in FLAGS[name][1].split():
        Path(f"empty-{own}").touch()
        for target in (own, f"empty-{own}"):
            assert (result := cli(*command_of(name, target))).exit_code == 0, result.stderr
            assert Path(target).stat().st_size


@pytest.mark.parametrize(
    ("kind", "folder"),
    [
        (kinds.PREDICTOR, "my-predictor"),
        (kinds.PREDICTOR, ROOT / "zoo/predictor"),
        (kinds.DEVICE, "my-jetson"),
        (kinds.DEVICE, "my-cpu"),
        (kinds.DATABASE, "tuned"),
    ],
)
def test_a_stored_folder_is_of_its_kind(kind, folder):
    assert all(is_own(Path(folder, name)) for name, is_own in kind.members.items())


def test_a_predictor_is_trained_over_itself_also_after_a_stop_between_its_files(refusal):
    Path("my-predictor/unfinished-0").mkdir()
    command = ["train", "--store", "store.sqlite", "--out", "my-predictor"]
    assert "too few" in refusal(*command, "--runtime", "vendor", "--members", 1, "--keep-tvm", "my-predictor")
    Path("my-predictor/card.json").rename("my-predictor/unfinished-0/card.json")
    assert "too few" in refusal(*command)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_hide_nothing(link, refusal):
    for name in ("model.data", "model.onnx", "latency.json"):
        link(name, f"to-{name}")
    before = contents()
    command = ["estimate", "model.onnx", "--device", "t4", "--trace"]
    assert "is not a trace" in refusal(*command, "to-model.data")
    assert "is not a trace" in refusal(*command, "new/../model.data")
    assert "an input" in refusal(*command, "to-model.onnx")
    assert "the file of --baseline" in refusal(
        *CHECK.split(), "--baseline", "latency.json", "--junit", "to-latency.json"
    )
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("estimate model.onnx --device t4 --report new --trace tuned/../new", "the file of --report"),
        ("estimate model.onnx --device t4 --report new --trace model.onnx/new", "a part of that path is a file"),
        (f"{CHECK} --markdown new.md --junit model.onnx", "is not the JUnit XML"),
        ("check --config gate.toml --junit my-gpu.toml", "is not the JUnit XML"),
        ("check --config first.toml --update --junit first.json", "the file of --baseline"),
        ("calibrate board --base ./my-jetson --from times.csv --out my-jetson", "an input"),
        ("import store.sqlite --store store.sqlite", "an input"),
    ],
)
def test_one_bad_output_stops_all_of_them(command, message, refusal):
    Path("first.toml").write_text('baseline = "first.json"\n[[cases]]\nmodel = "model.onnx"\ndevice = "t4"\n')
    before = contents()
    assert message in refusal(*command.split())
    assert contents() == before


def test_streams_and_a_steps_summary_are_added_to():
    for name in ("log", "summary"):
        Path(name).write_text("Earlier\n")
    outputs = "--markdown summary --junit /dev/stdout --benchmark-json /dev/null"
    with Path("log").open("r+") as log:
        log.seek(0, os.SEEK_END)
        env = os.environ | {"GITHUB_STEP_SUMMARY": str(Path("summary").absolute())}
        subprocess.run([sys.executable, "-m", "cdmpp", *f"{CHECK} {outputs}".split()], stdout=log, env=env, check=True)
    assert Path("summary").read_text() == "Earlier\n" + Path("check.md").read_text()
    assert Path("log").read_text().startswith(f"Earlier\n{Path('junit.xml').read_text()}Latency check")


@needs_shared
def test_a_forgotten_file_name_costs_no_model(refusal):
    for name in ("narrow.onnxtxt", "wide.onnxtxt"):
        shutil.copy(SHARED / "models/gates" / name, name)
    before = contents()
    refusal("check", "--device", "t4", "--budget-ms", 5, "--junit", "narrow.onnxtxt", "wide.onnxtxt")
    assert contents() == before
