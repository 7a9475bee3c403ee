"""The figures of a device that are no part of its identity."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from edited import edited_copy

from cdmpp.e2e.estimator import choose_estimator
from cdmpp.errors import DeviceError
from cdmpp.predictor.trained import is_part, spec_digest
from cdmpp.profiler.store import open_store, write_spec
from cdmpp.zoo.calibrated import calibrated_text, read_calibrated
from cdmpp.zoo.catalogue import catalogue
from cdmpp.zoo.lookup import find_device
from helpers import ROOT

STORED = ROOT / "tests/stored/0.1"
DETAILS = ("driver_memory_mib", "host_link_gbs", "unified_memory", "fp16_fp32acc", "link_gbs", "peer_link_gbs", "fp4")


def spec_of(name):
    return (ROOT / "zoo/devices" / f"{name}.toml").read_text()


def without(text, *keys):
    return re.sub(rf"^({'|'.join(keys)}) = .*\n", "", text, flags=re.MULTILINE)


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "mine.toml").write_text(text)
        return find_device(tmp_path / "mine.toml")

    return read


def test_every_part_states_its_link_and_the_source_of_each_detail():
    for device in catalogue():
        assert (
            bool(device.unified_memory) == device.name.startswith(("jetson", "dgx-spark")) != bool(device.host_link_gbs)
        )
        stated = {*device.spec(), *device.peak_tflops}.intersection(DETAILS)
        assert stated <= set(", ".join(device.sources.values()).split(", ")), device.name


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("t4", 11, 13.2), ("a100", 23, 27), ("h100", 48, 56), ("jetson-nano", 8, 12), ("jetson-agx-orin", 25, 40)],
)
def test_a_copy_has_a_start_up_cost_and_a_rate_below_the_nominal(name, low, high):
    device = find_device(name)
    assert 2 < device.transfer_us(4) < 12
    assert low < 1e6 / device.transfer_us(10**9) < high


def test_nothing_is_copied_on_a_cpu_or_without_bytes():
    assert find_device("cpu").transfer_us(10**9) == find_device("t4").transfer_us(0) == 0


@pytest.mark.parametrize("name", ["t4", "l4", "h100", "mi300x", "jetson-tx2"])
def test_a_spec_without_a_link_gets_that_of_its_generation(name):
    part = find_device(name)
    assert replace(part, host_link_gbs=None, unified_memory=None).transfer_gbs == part.transfer_gbs


def test_only_geforce_parts_accumulate_in_fp32_at_half_the_rate():
    ratios = {x.name: x.fp16_fp32acc_tflops / x.peak_tflops["fp16"] for x in catalogue() if "fp16" in x.dtypes}
    halved = dict.fromkeys((f"rtx-{x}" for x in ("2080-ti", 3060, 3080, 3090, 4080, 4090, 5080, 5090)), 0.5)
    assert {name: ratio for name, ratio in ratios.items() if ratio != 1} == pytest.approx(halved, rel=0.001)
    assert find_device("k80").fp16_fp32acc_tflops is None


@pytest.mark.parametrize("absent", [["fp16_fp32acc"], ["fp16_fp32acc", "bf16"]])
def test_bf16_or_tf32_shows_the_rate_that_a_spec_leaves_out(read, absent):
    device = read(without(spec_of("rtx-4090"), *absent).replace("tdp_w = 450", "tdp_w = 300"))
    assert device.fp16_fp32acc_tflops == 165.15


@pytest.mark.parametrize("name", ["rtx-4090", "t4", "jetson-orin-nano"])
def test_a_copy_of_a_spec_without_the_details_is_still_that_part(read, name):
    copy, part = read(without(spec_of(name), *DETAILS)), find_device(name)
    assert copy == part and copy.spec() == part.spec() and is_part(copy, spec_digest(part))


def test_details_of_your_own_win_and_leave_the_digest_alone(read):
    mine = read(spec_of("rtx-4090").replace("link_gbs = 32", "link_gbs = 8").replace("acc = 165.15", "acc = 100"))
    assert (mine.host_link_gbs, mine.fp16_fp32acc_tflops) == (8, 100)
    assert spec_digest(mine) == spec_digest(find_device("rtx-4090"))


def test_a_store_takes_a_device_whose_details_it_does_not_keep(read, tmp_path):
    mine = read(spec_of("rtx-4090").replace("acc = 165.15", "acc = 100"))
    with open_store(Path(shutil.copy(STORED / "store.sqlite", tmp_path))) as store:
        row = next(iter(store.measurements()))
    with open_store(tmp_path / "new.db", create=True) as store:
        assert store.add([row._replace(device=mine)]) == 1


def test_a_calibrated_device_gets_the_details_of_its_base_and_keeps_its_own(tmp_path):
    stored = read_calibrated(STORED / "my-jetson")
    assert stored.device.unified_memory
    mine = replace(find_device("rtx-4090"), name="mine", tdp_w=300, host_link_gbs=16)
    (tmp_path / "device.json").write_text(calibrated_text(mine, stored.runtimes))
    assert read_calibrated(tmp_path).device.spec() == mine.spec()


@pytest.mark.parametrize("line", ['unified_memory = "perhaps"', "host_link_gbs = 0", 'driver_memory_mib = "15 GiB"'])
def test_a_bad_detail_is_named(read, line):
    with pytest.raises(DeviceError, match=f"{line.split()[0]} must be"):
        read(f"{line}\n{without(spec_of('t4'), *DETAILS)}")


def test_only_the_detail_that_moves_a_latency_is_in_the_estimator_id(read):
    def estimator_id(old="", new=""):
        device = read(spec_of("rtx-4090").replace(old, new))
        return choose_estimator(device, None).fingerprint(device)

    assert estimator_id("acc = 165.15", "acc = 100") != estimator_id()
    assert estimator_id("link_gbs = 32", "link_gbs = 8") != estimator_id()  # Collectives run over it.
    assert estimator_id("24207", "24000") == estimator_id()


def test_an_optional_figure_is_one_field_and_changes_no_identity(project, cli_json):
    field = 'bus_gbs: float | None = _optional("Bus", "GB/s")'
    run = edited_copy(
        project,
        ("zoo/device.py", "    unified_memory: ", f"    {field}\n    unified_memory: "),
        ("zoo/devices/t4.toml", "tdp_w = ", "bus_gbs = 600\ntdp_w = "),
    )
    (before,), (after,) = cli_json("devices", "t4")["devices"], json.loads(run("devices t4 --format json"))["devices"]
    assert after == before | {"bus_gbs": 600} and after["evidence"] == "whole-model"
    assert re.search(r"Bus +600.0 GB/s", run("devices t4"))
    estimate = "estimate zoo:resnet18 --device t4"
    assert json.loads(run(f"{estimate} --format json")) == cli_json(*estimate.split())
    Path("mine.toml").write_text(f"bus_gbs = -1\n{spec_of('t4')}")
    assert "line 1: bus_gbs must be above zero" in run("devices mine.toml", code=2)


def test_what_stores_and_cards_keep_of_a_part_is_fixed():
    assert write_spec(find_device("t4")) == (
        '{"vendor": "nvidia", "sm_count": 40, "boost_mhz": 1590.0, "memory_gb": 16.0, "bandwidth_gbs": 320.0, '
        '"l2_mb": 4.0, "tdp_w": 70.0, "base_mhz": 585.0, "shared_kb_per_sm": 64.0, "launch_gap_us": 1.5, '
        '"peak_tflops": {"fp32": 8.1, "fp16": 65.0, "int8": 130.0}, "target": "sm_75"}'
    )
