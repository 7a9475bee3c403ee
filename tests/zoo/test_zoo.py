import re
from dataclasses import replace

import onnx
import pytest

import cdmpp
from cdmpp.errors import DeviceError
from cdmpp.predictor.roofline import uses_tensor_cores
from cdmpp.zoo.catalogue import by_name, catalogue, shipped_device
from cdmpp.zoo.lookup import find_device
from cdmpp.zoo.networks.network import NETWORKS, find_network
from helpers import ROOT, needs_shared, shared_rows

T4 = (ROOT / "zoo/devices/t4.toml").read_text()


def test_names_are_unique_and_every_device_cites_sources():
    names = [name for device in catalogue() for name in (device.name, *device.aliases)]
    assert len(names) == len(set(names))
    assert all(device.sources for device in catalogue())


@pytest.mark.parametrize("name", ["a100", "A100", " a100_80GB", "A100 SXM4 80GB"])
def test_a100_is_the_80_gb_sxm4_part(name):
    assert find_device(name).name == "a100-sxm4-80gb"


@needs_shared
def test_every_slug_of_the_data_has_its_figures():
    for row in shared_rows("data/kernels/devices.csv"):
        device = find_device(row["device"])
        ours = device.figures() | {
            f"{dtype}_tflops": device.peak_tflops.get(dtype) for dtype in ("fp32", "tf32", "fp16")
        }
        ours |= {"int8_tops": device.peak_tflops.get("int8"), "fp32_matrix_tflops": device.matrix_tflops("fp32")}
        theirs = {key: float(row[key]) for key in ours if row.get(key)}
        assert len(theirs) >= 9 and {key: ours[key] for key in theirs} == theirs, row["device"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_spec_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "mine.toml").write_bytes(f"# caf\xe9\n{T4}".replace("\n", "\r\n").encode(encoding))
    assert find_device(tmp_path / "mine.toml") == find_device("t4")


@pytest.mark.parametrize(
    "retype",
    [
        str.upper,
        lambda text: text.replace('"nvidia"', '"NVIDIA"').replace("sm_count", "SM-Count"),
        lambda text: text.replace("fp32 = 8.1", 'fp32 = "8,1"'),
        lambda text: text.replace('"sm_75"', '"SM75"'),
        lambda text: text.replace('"sm_75"', '"7.5"'),
        lambda text: f"{text}\0",
    ],
)
def test_a_spec_as_people_type_it(tmp_path, retype):
    (tmp_path / "mine.toml").write_text(retype(T4), encoding="utf-8")
    mine, real = (cdmpp.estimate("zoo:resnet18", device) for device in (tmp_path / "mine.toml", "t4"))
    assert (mine.latency_ms, mine.evidence, mine.estimator_id) == (real.latency_ms, real.evidence, real.estimator_id)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bandwidth_gbs = 320", 'bandwidth_gbs = "1,555"', "write 1555 or 1.555"),
        ("bandwidth_gbs = 320", "SM_COUNT = 41", "sm_count is given twice"),
        ("bandwidth_gbs = 320", "bandwidth_gbs 320", "not valid TOML"),
        ("bandwidth_gbs = 320", "bandwidth_gbs = 1.008", "Is 1008 meant"),
        ("boost_mhz = 1590", "boost_mhz = 1.59", "Is 1590 meant"),
        ("memory_gb = 16", "memory_gb = 1e308", "beyond any device"),
        ("format_version = 1", "launch_gap_us: 50", "not valid TOML"),
        ("format_version = 1", "My GPU, as of May", "not valid TOML"),
        ("fp32 = 8.1", "fp32 = 8,1", "not valid TOML"),
        ("fp32 = 8.1", "fp32 = -8.1", "above zero"),
    ],
)
def test_what_is_unclear_in_a_spec_names_its_line(tmp_path, old, new, message):
    (tmp_path / "mine.toml").write_text(T4.replace(old, new))
    with pytest.raises(DeviceError, match=f"line {T4.splitlines().index(old) + 1}: .*{message}"):
        find_device(tmp_path / "mine.toml")


@pytest.mark.parametrize("left_out", ["bf16", "bf16|tf32"])
def test_a_spec_that_lists_fewer_dtypes_is_the_same_chip(tmp_path, left_out):
    text = (ROOT / "zoo/devices/rtx-3090.toml").read_text()
    (tmp_path / "mine.toml").write_text(re.sub(f"(?m)^({left_out}) = .*", "", text))
    mine, real = (cdmpp.estimate("zoo:mobilenet_v2", x, dtype="fp16") for x in (tmp_path / "mine.toml", "rtx-3090"))
    assert "bf16" not in find_device(tmp_path / "mine.toml").dtypes and mine.latency_ms == real.latency_ms


def test_another_target_loses_the_evidence_of_the_name(tmp_path):
    (tmp_path / "t4.toml").write_text(T4.replace("sm_75", "sm_90"))
    assert cdmpp.estimate("zoo:resnet18", tmp_path / "t4.toml").evidence == "spec-sheet"


def test_a_turing_card_with_no_tensor_rate_has_no_tensor_cores():
    t4 = find_device("t4")
    gtx = replace(t4, peak_tflops={"fp32": 5.0, "fp16": 10.1, "int8": 20.0})
    assert [uses_tensor_cores(x, dtype) for x in (t4, gtx) for dtype in ("fp16", "int8")] == [True, True, False, False]


def test_changed_figures_lose_the_evidence_of_the_name(tmp_path):
    (tmp_path / "t4.toml").write_text(T4.replace("bandwidth_gbs = 320", "bandwidth_gbs = 160"))
    mine, real = (cdmpp.estimate("zoo:resnet18", device) for device in (tmp_path / "t4.toml", "t4"))
    assert (mine.evidence, real.evidence) == ("spec-sheet", "whole-model")
    assert mine.estimator_id != real.estimator_id
    assert mine.latency_ms > real.latency_ms


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sm_count = 40", "", "lacks sm_count"),
        ("sm_count = 40", "sm_cont = 40", "unknown key 'sm_cont'. Did you mean sm_count"),
        ("sm_count = 40", 'sm_count = "40 SMs"', "sm_count must be a number"),
        ("sm_count = 40", "sm_count = 0", "above zero"),
        ("sm_count = 40", "sm_count = nan", "must be a number"),
        ("sm_count = 40", "sm_count = ", "not valid TOML"),
        ("fp32 = 8.1", "fp32 = 8.1\nl2_mb = 4", "Move it above"),
        ("format_version = 1", "format_version = 2", "Upgrade cdmpp"),
        ('"nvidia"', '"intel"', "only nvidia and amd"),
    ],
)
def test_a_bad_spec_names_its_fault(tmp_path, old, new, message):
    (tmp_path / "mine.toml").write_text(T4.replace(old, new))
    with pytest.raises(DeviceError, match=message):
        find_device(tmp_path / "mine.toml")


@pytest.mark.parametrize(
    ("name", "macs"),
    [
        ("resnet18", 1_814_073_344),
        ("resnet50", 4_089_184_256),
        ("mobilenet_v2", 300_774_272),
        ("bert_base", 12 * 128 * (12 * 768**2 + 2 * 128 * 768)),
        ("gpt2", 12 * 128 * (12 * 768**2 + 2 * 128 * 768)),
        ("vit_b_16", 12 * 197 * (12 * 768**2 + 2 * 197 * 768) + 196 * 768**2 + 768 * 1000),
    ],
)
def test_reference_networks(name, macs):
    result = cdmpp.estimate(f"zoo:{name}", "a100", strict=True)
    assert (result.macs, result.fallback_share) == (macs, 0)
    onnx.shape_inference.infer_shapes(NETWORKS[name]().model, check_type=True, strict_mode=True)


def test_network_names_ignore_case_and_punctuation():
    assert find_network("ViT-B/16") == NETWORKS["vit_b_16"]()


def test_every_name_is_found_without_reading_the_whole_catalogue():
    assert {name: shipped_device(name) for name in by_name()} == by_name()
    assert shipped_device("nvidia") is None
