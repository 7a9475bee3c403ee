from dataclasses import replace

import pytest

from cdmpp.zoo.catalogue import by_name, catalogue
from cdmpp.zoo.lookup import find_device
from cdmpp.zoo.usable_memory import offered_bytes, stated_bytes, usable_memory_bytes
from helpers import needs_shared, shared_rows

MIB, GIB = 2**20, 2**30


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("jetson-nano-2gb", 0.7, 1.2),
        ("jetson-orin-nano", 5, 6.5),
        ("t4", 13.4, 14.1),
        ("l40s", 42.5, 43.8),
        ("rtx-a6000", 45.5, 47),
        ("jetson-agx-orin", 54, 59),
        ("h100", 77, 78.7),
        ("mi300x", 188, 191.5),
    ],
)
def test_usable_gib(name, low, high):
    assert low < usable_memory_bytes(find_device(name)) / GIB < high


def test_every_part_loses_a_context_and_a_jetson_the_systems_share_too():
    for device in catalogue():
        assert bool(stated_bytes(device)) == bool(device.driver_memory_mib), device.name
        assert 0 < usable_memory_bytes(device) < offered_bytes(device) - 350 * MIB < device.memory_bytes
    orin = find_device("jetson-orin-nano")
    assert usable_memory_bytes(orin) < usable_memory_bytes(replace(orin, unified_memory=False)) - 0.5 * GIB


def test_the_rule_for_a_spec_without_the_figure_never_promises_more_than_a_driver_offers():
    ratios = {
        device.name: offered_bytes(replace(device, driver_memory_mib=None)) / stated
        for device in catalogue()
        if (stated := stated_bytes(device)) and device.name != "b300"  # whose nameplate is in decimal GB
    }
    assert min(ratios.values()) > 0.91 and max(ratios.values()) < 1.001
    assert all(ratios[name] > 0.97 for name in ("t4", "l40s", "rtx-4090", "h100-sxm", "mi300x", "jetson-orin-nano"))


@pytest.mark.parametrize("name", ["t4", "h100", "jetson-nano", "cpu"])
def test_more_memory_is_more_usable_whatever_figure_an_adapted_spec_keeps(name):
    sizes = [0.001, 0.03, 0.5, 2, 8, 24, 64, 192, 1000]
    usable = [usable_memory_bytes(replace(find_device(name), memory_gb=size)) for size in sizes]
    assert usable == sorted(set(usable))
    assert all(0.4 < count / (size * GIB) < 1 for count, size in zip(usable, sizes, strict=True))


@needs_shared
def test_the_catalogue_has_the_published_totals():
    rows = [row for row in shared_rows("data/devices/usable_memory.csv") if row["device"] in by_name()]
    rows = [row for row in rows if row["total_mib"]]
    assert len(rows) >= 20
    assert all(offered_bytes(by_name()[row["device"]]) == int(row["total_mib"]) * MIB for row in rows)
