import pytest

import cdmpp
from helpers import ROOT, model
from networks import branches, mlp


@pytest.fixture
def accelerator(tmp_path):
    spec = (ROOT / "zoo/devices/t4.toml").read_text().replace('"nvidia"', '"other"')
    (tmp_path / "npu.toml").write_text(spec + "\n[engines]\nmatrix = 2\nvector = 1\n")
    return tmp_path / "npu.toml"


def test_small_branches_overlap_down_to_the_critical_path():
    one, two, many = (cdmpp.estimate(branches(), "a100", streams=count) for count in (1, 2, 1000))
    assert one.latency_ms > two.latency_ms >= many.latency_ms == pytest.approx(one.critical_path_ms)
    assert [kernel.nodes for kernel in many.kernels if kernel.critical] == [("conv7",)]
    assert {kernel.unit for kernel in two.kernels} == {"stream 0", "stream 1"}
    assert [x.code for x in one.warnings] == [] and [x.code for x in two.warnings] == ["not-validated"]


def test_branches_that_fill_the_device_gain_next_to_nothing():
    one, four = (cdmpp.estimate(branches(256, 56), "a100", batch=32, streams=count) for count in (1, 4))
    assert 0.99 * one.latency_ms < four.latency_ms <= one.latency_ms


@pytest.mark.parametrize(("network", "device"), [(mlp(), "t4"), (branches(), "cpu")])
def test_a_chain_and_a_cpu_gain_nothing(network, device):
    one, four = (cdmpp.estimate(network, device, streams=count) for count in (1, 4))
    assert (four.latency_ms, four.kernels, four.peak_memory_bytes) == (
        one.latency_ms,
        one.kernels,
        one.peak_memory_bytes,
    )


def test_branches_that_run_together_are_in_memory_together():
    body = " ".join(f"a{i} = Conv(x, up) b{i} = Conv(a{i}, down)" for i in range(3))
    proto = model(
        f"g (float[1,8,9,9] x) => (float[] y) {{ {body} y = Concat<axis = 1>(b0, b1, b2) }}",
        up=(64, 8, 1, 1),
        down=(8, 64, 1, 1),
    )
    one, three = (cdmpp.estimate(proto, "a100", streams=count).peak_memory_bytes for count in (1, 3))
    assert three - one == 2 * 64 * 9 * 9 * 4


def test_kernels_go_to_their_kind_of_engine(accelerator, cli_json):
    result, gpu = cdmpp.estimate(branches(), accelerator), cdmpp.estimate(branches(), "t4")
    assert {(x.kind, x.unit) for x in result.kernels} == {
        ("conv", "matrix 0"),
        ("conv", "matrix 1"),
        ("pool", "vector 0"),
    }
    assert result.latency_ms < gpu.latency_ms and result.evidence == "spec-sheet"
    assert "this vendor's devices" in result.warnings[0].message
    assert cli_json("devices", accelerator)["devices"][0]["engines"] == {"matrix": 2, "vector": 1}


@pytest.mark.parametrize(
    ("old", "new", "flags", "message"),
    [
        ("vector = 1", "", "", "lacks engines.vector"),
        ("matrix = 2", "matrix = 1.5", "", "engines.matrix must be a whole number"),
        ("matrix = 2", "tensor = 2", "", "unknown key 'tensor'"),
        ("", "", "--runtime tvm", "no basis for the tvm runtime"),
        ("", "", "--streams 0", "--streams"),
    ],
)
def test_bad_engines_and_streams(accelerator, refusal, old, new, flags, message):
    accelerator.write_text(accelerator.read_text().replace(old, new))
    assert message in refusal("estimate", "zoo:resnet18", "--device", accelerator, *flags.split())
