"""Every command holds a model to the usable memory, not to the nameplate size."""

import csv
import io
from pathlib import Path

import pytest

import cdmpp
from helpers import ROOT, model
from networks import save

GIB = 2**30


def needing(gib):
    """Half is its input, and half its output."""
    return model(f"g (float[batch,{round(gib * 1024)},{2**17}] x) => (float[] y) {{ y = Relu(x) }}")


@pytest.mark.parametrize(
    ("device", "gib", "fits"),
    [("t4", 15.2, False), ("t4", 13, True), ("l40s", 47, False), ("l40s", 42, True), ("jetson-orin-nano", 7, False)],
)
def test_fits(device, gib, fits):
    result = cdmpp.estimate(needing(gib), device)
    assert result.usable_memory_bytes < result.device_memory_bytes > result.peak_memory_bytes
    assert result.fits == fits == ("does-not-fit" not in [notice.code for notice in result.warnings])


def test_every_command_refuses_a_model_between_the_usable_and_the_nameplate_size(project, cli, cli_json):
    path, on = save(needing(15.2), "m.onnx"), ("--device", "t4")
    result = cli_json("estimate", path, *on)
    assert result["device_memory_bytes"] == 16 * GIB
    (row,), diff = cli_json("rank", path, *on)["rows"], cli_json("diff", path, path, *on)["new"]
    for answer in (result, row, diff):
        assert (answer["fits"], answer["usable_memory_bytes"]) == (False, result["usable_memory_bytes"])
    assert row["rank"] is None and "usable" in row["reason"]
    assert cli("check", path, *on, "--budget-ms", 1e6).exit_code == 1
    for command in (["estimate"], ["rank"], ["diff", path], ["check", "--budget-ms", 1e6]):
        record = next(csv.DictReader(io.StringIO(cli(*command, path, *on, "--format", "csv").stdout)))
        assert int(record["usable_memory_bytes"]) == result["usable_memory_bytes"]


def test_the_largest_batch_stops_at_the_usable_memory():
    (row,) = cdmpp.rank(needing(1), "t4", max_batch_under_ms=1e6)
    assert row.batch == row.usable_memory_bytes // GIB == 13


def test_a_close_fit_says_what_was_set_aside_and_what_was_assumed(project):
    def memory_notes(gib, device):
        return " ".join(note for note in cdmpp.estimate(needing(gib), device).assumptions if "memory" in note.lower())

    assert "t4 offers 14.6 GiB" in memory_notes(13.5, "t4") and not memory_notes(5, "t4")
    assert "taken to offer" in memory_notes(30, "mi100")
    Path("big.toml").write_text((ROOT / "zoo/devices/t4.toml").read_text().replace("memory_gb = 16", "memory_gb = 32"))
    assert "is not used" in memory_notes(20, "big.toml") and cdmpp.estimate(needing(20), "big.toml").fits


def test_the_list_of_devices_has_the_same_columns_for_each(cli, cli_json):
    rows = {row["name"]: row for row in csv.DictReader(io.StringIO(cli("devices", "--format", "csv").stdout))}
    for entry in cli_json("devices")["devices"]:
        row = rows[entry["name"]]
        assert (row["evidence"], int(row["usable_memory_bytes"])) == (entry["evidence"], entry["usable_memory_bytes"])
    assert (rows["t4"]["host_link_gbs"], rows["jetson-nano"]["unified_memory"]) == ("16.0", "true")
    assert "fp16_fp32acc 165.15" in " ".join(cli("devices", "rtx-4090").stdout.split())
