import csv
import dataclasses
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cdmpp
from cdmpp.e2e.formats import sources
from cdmpp.e2e.loading import network
from cdmpp.ranking.batches import MOST_BATCH, largest_batch
from cdmpp.ranking.prices import read_prices
from cdmpp.zoo.catalogue import CURRENT
from networks import mlp, save

PRICES = "device,price_per_hour\na100,3.67\nt4,0.526\n"


@pytest.fixture
def model(project):
    return save(mlp(), "m.onnx")


def test_the_current_parts_fastest_first_with_each_estimates_figures(model, cli_json):
    data = cli_json("rank", model)
    rows = data["rows"]
    assert sorted(row["device"] for row in rows) == sorted(CURRENT)
    assert [row["latency_ms"] for row in rows] == sorted(row["latency_ms"] for row in rows)
    assert [row["rank"] for row in rows] == list(range(1, len(rows) + 1))
    for row in rows:
        single = cdmpp.estimate(model, row["device"]).to_dict()
        assert all(row[key] == single[key] for key in row.keys() & single.keys())
    assert data == cdmpp.rank(model).to_dict()


def test_devices_within_the_error_are_too_close_to_call(model, cli):
    devices = ["v100-pcie-16gb", "v100-pcie-32gb", "jetson-nano"]
    close = {row.device: row.too_close_to_call for row in cdmpp.rank(model, devices)}
    assert close == {devices[0]: (devices[1],), devices[1]: (devices[0],), devices[2]: ()}
    table = cli("rank", model, "--device", ",".join(devices)).stdout
    assert table.count(" 1-2  v100") == 2 and " 3  jetson" in table and "too close to call" in table


def test_lists_multiply_and_each_model_is_read_once(model, cli_json, monkeypatch):
    save(mlp((256, 256), rows=("seq",)), "text.onnx")
    reads, loads, read, load = [], [], sources.read_model, network.load
    monkeypatch.setattr(sources, "read_model", lambda path: reads.append(path) or read(path))
    monkeypatch.setattr(network, "load", lambda *args: loads.append(args) or load(*args))
    flags = "--device t4 --device a100,T4 --batch 1,4 --batch 8 --dim seq=16,32 --dtype fp16,INT8"
    rows = cli_json("rank", model, "text.onnx", *flags.split())["rows"]
    cases = {(row["model"], row["device"], row["batch"], row["dims"].get("seq"), row["dtype"]) for row in rows}
    assert len(cases) == len(rows) == 2 * 3 * 2 * (1 + 2) and not any(row["reason"] for row in rows)
    assert reads == [model, "text.onnx"]
    assert len(loads) == 1 + 3 + 3 * 2  # One finds that m.onnx has no seq.


def test_what_cannot_run_gets_a_reason_and_comes_last(model, cli, cli_json):
    Path("broken.onnx").write_bytes(Path(model).read_bytes()[:99])
    args = "broken.onnx", model, "--device", "jetson-nano,t4,h100", "--dtype", "fp8,fp16", "--batch", "4096"
    rows = cli_json("rank", *args)["rows"]
    reasons = {(row["model"], row["device"], row["dtype"]): row["reason"] for row in rows}
    assert [bool(row["reason"]) for row in rows] == [False] * 3 + [True] * 9
    assert "truncated" in reasons["broken.onnx", "t4", "fp16"] and "has no fp8" in reasons[model, "t4", "fp8"]
    assert (rows[3]["device"], rows[3]["fits"], rows[3]["rank"]) == ("jetson-nano", False, None)
    table = cli("rank", *args).stdout
    assert table.count("truncated") == 1 and "GiB usable" in " ".join(table.split())


def test_a_fault_of_ours_costs_one_model_its_rows(model, monkeypatch):
    load = network.load
    monkeypatch.setattr(
        network, "load", lambda proto, sizes: load(proto, sizes) if len(proto.graph.node) > 2 else 1 / 0
    )
    good, bad = cdmpp.rank([mlp((8, 8)), model], "t4")
    assert (good.model, good.reason) == (model, None) and "ZeroDivisionError" in bad.reason


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("none.onnx", "none.onnx does not exist"),
        ("m.onnx --device t4,a1000", "Did you mean a100"),
        ("m.onnx zoo:resnet18 --device t4 --dim seq=8", "--dim seq matches no dimension"),
        ("m.onnx --batch 1,x", "'x' is not a valid integer"),
        ("m.onnx --batch 1,024", "could be one number or a list"),
        ("m.onnx --dtype fp16,fp17", "'fp17' is not one of"),
        ("m.onnx --runtime trt", "Unknown runtime 'trt'"),
        ("m.onnx --max-batch-under-ms 0", "not above zero"),
        ("m.onnx --sort cost", "needs --prices"),
        ("m.onnx --prices none.csv", "Cannot read the prices"),
        ("m.onnx --report m.onnx", "would overwrite an input"),
    ],
)
def test_bad_usage(model, refusal, args, message):
    assert message in refusal("rank", *args.split())


def test_the_largest_batch_under_a_target(project, cli_json):
    model = save(mlp((1024, 1024)), "m.onnx")
    times = {batch: cdmpp.estimate(model, "t4", batch=batch).latency_ms for batch in range(1, 33)}
    limit = (times[13] + times[14]) / 2
    fast, slow = cli_json("rank", model, "--device", "jetson-nano,t4", "--max-batch-under-ms", limit)["rows"][:2]
    assert (fast["device"], fast["batch"]) == ("t4", max(batch for batch, time in times.items() if time <= limit))
    assert slow["reason"] or slow["batch"] < fast["batch"]
    assert cdmpp.rank(model, "t4", batch=[1, 8, 32], max_batch_under_ms=limit)[0].batch == 8
    assert "Even batch 1 takes" in cdmpp.rank(model, "t4", max_batch_under_ms=times[1] / 2)[0].reason


def test_the_largest_batch_has_to_fit(model):
    (row,) = cdmpp.rank(model, "jetson-nano-2gb", max_batch_under_ms=1e9)
    assert row.fits and not cdmpp.estimate(model, "jetson-nano-2gb", batch=row.batch + 1).fits


@pytest.mark.parametrize(
    ("load", "largest"),
    [
        (lambda batch: 2, 0),
        (lambda batch: 0.3 + batch / 1000, 700),
        (lambda batch: (batch / 300) ** 3, 300),
        (lambda batch: 0.5 if batch <= 12345 else 9, 12345),
        (lambda batch: batch / 100 * (1 if batch % 8 == 0 else 1.08), 96),  # Whole tiles are quicker.
        (lambda batch: 0, MOST_BATCH),
    ],
)
def test_the_search_for_a_batch_takes_few_estimates(load, largest):
    asked = []
    assert largest_batch(lambda batch: asked.append(batch) or load(batch)) == largest
    assert len(asked) <= 40


def test_prices_give_the_cost_of_a_million(model, cli):
    Path("p.csv").write_text(PRICES + "tpu-v5,1\n")
    result = cli("rank", model, "--device", "a100,t4,l4", "--prices", "p.csv", "--sort", "cost", "--format", "csv")
    *priced, unpriced = csv.DictReader(io.StringIO(result.stdout))
    for row in priced:
        hours = 1e6 * float(row["latency_ms"]) / 1e3 / 3600
        assert float(row["cost_per_million"]) == pytest.approx(hours * {"t4": 0.526}.get(row["device"], 3.67), rel=1e-4)
    assert float(priced[0]["cost_per_million"]) < float(priced[1]["cost_per_million"])
    assert (unpriced["device"], unpriced["cost_per_million"]) == ("l4", "")
    assert "line 4 is not used" in result.stderr and "no price for l4" in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PRICES.replace("\n", "\r\n"),
        PRICES.upper(),
        "Cloud prices 2026;\n\nDevice;Price per hour\n;\nA100;3,67\n\nTesla T4;0,526\n",
        'GPU,Region,Price ($/h)\na100,east,"3,67"\nt4,east,"0,526"\nl4,east,\n',
        "device\tprice\tprice per month\na100\t$3.67\t2000\nt4\t$ 0.526/hr\t300\nt4\t0.526\t300\n",
        "Device,\nDevice,EUR\na100,3.67 \u20ac\nt4,0.526 EUR\n",
        "a100,3.67\nt4,0.526",
        "device,price,hours\na100,3.67,730\nt4,0.526,730",
        "Card,Hourly\na100,3.67\nt4,0.526",
        "Our prices\na100;3,67\nt4;0,526",
    ],
)
def test_prices_read_the_same_however_they_were_saved(project, text):
    Path("p.csv").write_text(text, encoding="utf-8")
    prices = read_prices("p.csv")
    assert {device.name: price for device, price in prices.per_hour.items()} == {"a100-sxm4-80gb": 3.67, "t4": 0.526}
    assert not prices.warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PRICES + "l4,0,8\n", "line 4: it does not have 2 cells"),
        (PRICES + 'l4,"1,250"\n', "line 4: the price '1,250' is not a clear number"),
        (PRICES + "A100-80GB,2\n", "line 4: a100-sxm4-80gb has another price on line 2"),
        (PRICES + "l4,cheap\n", "line 4: the price 'cheap'"),
        (PRICES + "l4,-1\n", "line 4: it needs a device, and a price of zero or more"),
        ("device,price\na100,$3\nt4,1 EUR\n", "line 3: this price is in EUR"),
        ("device,spot price,list price\na100,1,3\n", "line 1: spot_price or list_price could be the price"),
        ("device,price per month\na100,900\n", "line 1: price_per_month is not the price of an hour"),
        *(
            (f"{header}\nt4,380\n", "line 1: ")
            for header in ("Card,Monthly", "gpu,Price/yr", "gpu,price/24h", "gpu,memory_gb")
        ),
        ("device,price,currency\na100,3,USD\nt4,90,JPY\n", "line 3: this price is in JPY"),
        ("device,price,unit\na100,3,hour\nt4,90,month\n", "line 3: the price is for 'month'"),
        ("device,price,notes\nt4,1,53\n", "line 2: is the price 1.53?"),
        ("device,price\n", "no price of a known device"),
        ("", "needs two columns"),
    ],
)
def test_unclear_prices_name_their_line(model, refusal, text, message):
    Path("p.csv").write_text(text)
    assert message in refusal("rank", model, "--device", "t4", "--prices", "p.csv")


def test_jobs_change_nothing_even_from_a_script_without_a_guard(project):
    Path("many").mkdir(), Path("many/bad.onnx").write_text("no model"), Path("many/config.json").write_text("{}")
    for width in range(64, 64 * 12, 64):
        save(mlp((64, width)), f"many/{width}.onnx")
    Path("script.py").write_text("import cdmpp\nprint(cdmpp.rank('many', ['t4', 'l4'], jobs=2).to_dict())")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True)
    ranking = cdmpp.rank("many", ["t4", "l4"])
    assert done.stdout.strip() == str(ranking.to_dict()) and len(ranking) == 2 * 12


def test_python_takes_objects_under_names(project):
    ranking = cdmpp.rank({"wide": mlp((64, 4096)), "slim": mlp((64, 64))}, "t4", batch=np.array([2]), prices={"T4": 1})
    assert [(row.model, row.batch, row.price_per_hour) for row in ranking] == [("slim", 2, 1), ("wide", 2, 1)]
    assert [row.model for row in cdmpp.rank([mlp((64, 64))] * 2, "t4")] == ["net", "net #2"]
    assert ranking.to_dict()["rows"][0]["batch"] == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        ranking[0].rank = 1
    for wrong in ({"batch": []}, {"batch": 0}, {"dtype": "fp17"}, {"dims": [1]}, {"jobs": 0}, {"prices": {"t4": -1}}):
        with pytest.raises(cdmpp.Error):
            cdmpp.rank(mlp((64, 64)), "t4", **wrong)


@pytest.mark.parametrize("flags", ["--batch 1,512", "--batch 1,2 --max-batch-under-ms 0.9 --sort cost"])
def test_the_table_fits_80_columns(model, cli, flags):
    Path("p.csv").write_text(PRICES + "rtx-pro-6000,2.5\n")
    lines = cli("rank", model, "--device", "all", "--prices", "p.csv", *flags.split()).stdout.splitlines()
    assert max(map(len, lines)) <= 80 and any("rtx-pro-6000-server" in line and "spec-sheet" in line for line in lines)
