import csv
import io

from cdmpp.zoo.catalogue import catalogue


def test_the_listing_has_every_device_and_its_evidence(cli, cli_json):
    evidence = {entry["name"]: entry["evidence"] for entry in cli_json("devices")["devices"]}
    assert list(evidence) == [device.name for device in catalogue()]
    assert [evidence[x] for x in ("t4", "h100-sxm", "rtx-4090")] == ["whole-model", "kernels", "spec-sheet"]
    assert [row["name"] for row in csv.DictReader(io.StringIO(cli("devices", "--format", "csv").stdout))] == list(
        evidence
    )
    table = cli("devices").stdout
    assert all(name in table for name in evidence) and max(map(len, table.splitlines())) <= 80


def test_evidence_depends_on_the_runtime(cli_json):
    evidence = {entry["name"]: entry["evidence"] for entry in cli_json("devices", "--runtime", "tvm")["devices"]}
    assert (evidence["mi50"], evidence["t4"]) == ("kernels", "spec-sheet")


def test_one_device_shows_its_sources_and_what_was_measured(cli):
    text = cli("devices", "A100", "--format", "markdown").stdout
    assert "A100 SXM4 80 GB" in text and "gmasse/gpu-specs" in text and "matmul in bf16" in text
