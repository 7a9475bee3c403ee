"""A runtime and a dtype are each added in one place, and the commands take them."""

import sys
from pathlib import Path

import pytest

from cdmpp.e2e import runtimes
from cdmpp.zoo.dtypes import DTYPES, DType
from helpers import ROOT

MODEL = "zoo:resnet18"
RUNTIME_FILE = """
from cdmpp.e2e.fusion.rules import fuse_pointwise
from cdmpp.e2e.runtimes.vendor import Vendor


class Toy(Vendor):
    name = "toy"
    title = "an engine whose products get no epilogues"
    rules = (fuse_pointwise, *Vendor.rules)


RUNTIME = Toy()
"""


@pytest.fixture
def toy_runtime(project, monkeypatch):
    (folder := project / "runtimes").mkdir()
    (folder / "toy.py").write_text(RUNTIME_FILE)
    monkeypatch.setattr(runtimes, "__path__", [*runtimes.__path__, str(folder)])
    yield ["--device", "h100", "--runtime", "toy"]
    sys.modules.pop(f"{runtimes.__name__}.toy", None)


@pytest.fixture
def toy_dtype(project, monkeypatch):
    monkeypatch.setitem(DTYPES, "toy", DType(8, "float8_e5m2", measured_as="fp8", quantised=True))
    spec = (ROOT / "zoo/devices/h100-sxm.toml").read_text()
    Path("mine.toml").write_text(spec.replace("[peak_tflops]", "[peak_tflops]\ntoy = 1978"))
    return ["--device", "mine.toml", "--dtype", "toy"]


@pytest.mark.parametrize("key", ["runtime", "dtype"])
def test_estimate_rank_and_check_take_it(request, cli, cli_json, key):
    flags = request.getfixturevalue(f"toy_{key}")
    estimate = cli_json("estimate", MODEL, *flags)
    assert (estimate[key], estimate["fallback_share"]) == ("toy", 0)
    assert estimate["latency_ms"] != cli_json("estimate", MODEL, *flags[:2])["latency_ms"]
    (row,) = cli_json("rank", MODEL, *flags)["rows"]
    assert (row[key], row["latency_ms"]) == ("toy", estimate["latency_ms"])

    cli_json("check", MODEL, *flags, "--baseline", "base.json", "--update")
    Path("cdmpp.toml").write_text(f'baseline = "base.json"\nmodel = "{MODEL}"\ndevice = "{flags[1]}"\n{key} = "toy"')
    (case,) = cli_json("check")["cases"]
    assert (case["status"], case["old_latency_ms"]) == ("passed", estimate["latency_ms"])
    assert all("toy" in cli(command, "--help").stdout for command in ("estimate", "rank", "check"))


def test_the_runtime_has_its_own_fusion(cli_json, toy_runtime):
    toy, vendor = (cli_json("estimate", MODEL, *flags) for flags in (toy_runtime, toy_runtime[:2]))
    assert len(toy["kernels"]) > len(vendor["kernels"])


def test_weights_can_be_stored_in_the_dtype(cli_json, toy_dtype):
    toy, fp8 = (cli_json("estimate", MODEL, *toy_dtype[:2], "--weight-dtype", name) for name in ("toy", "fp8"))
    assert (toy["weight_dtype"], toy["peak_memory_bytes"]) == ("toy", fp8["peak_memory_bytes"])


def test_a_peak_in_the_dtype_is_listed_and_leaves_the_part_what_it_was(cli_json, toy_dtype):
    assert cli_json("devices", "mine.toml")["devices"][0]["peak_tflops"]["toy"] == 1978
    mine, shipped = (cli_json("estimate", MODEL, "--device", name) for name in ("mine.toml", "h100"))
    assert mine.pop("estimator_id") != shipped.pop("estimator_id")  # The peak can move an estimate.
    assert mine == shipped
