import csv
import io
import json
from pathlib import Path

import pytest

import cdmpp
from networks import mlp, save

SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_hidden_layers": 1}
PRICES = {"a100": 3.6, "t4": 0.5}


def config(**sizes):
    Path("config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 1024, **SIZES, **sizes}))
    return "config.json"


@pytest.fixture
def model(project):
    return config()


def test_a_row_meets_the_targets_and_has_its_estimates_figures(model, cli_json):
    data = cli_json("rank", model, "--device", "a100,t4", "--max-ttft-ms", "20", "--max-tpot-ms", "1")
    assert (data["sort"], data["max_ttft_ms"], data["max_tpot_ms"]) == ("throughput", 20, 1)
    for row in data["rows"]:
        assert row["fits"] and row["ttft_ms"] <= 20 and row["tpot_ms"] <= 1 and row["batch"] > 1
        single = cdmpp.estimate(model, row["device"], batch=row["batch"], gpus=row["gpus"]).to_dict()
        assert all(row[key] == single[key] for key in row.keys() & single.keys())


def test_a_missed_target_is_named(model):
    (row,) = cdmpp.rank(model, "t4", max_tpot_ms=0.001)
    assert row.rank is None and "ms for each further token, which is over 0.001 ms" in row.reason


def test_costs_are_for_all_gpus_and_for_output_tokens(model):
    ranking = cdmpp.rank(model, list(PRICES), gpus=2, batch=[1, 4], max_ttft_ms=1000, prices=PRICES)
    assert ranking.sort == "cost" and len(ranking) == 2
    for row in ranking:
        assert (row.gpus, row.batch, row.cost_per_hour) == (2, 4, 2 * row.price_per_hour)
        assert row.cost_per_million_tokens == pytest.approx(row.cost_per_hour / 3600 / row.tokens_per_s * 1e6)
    assert ranking[0].cost_per_million_tokens < ranking[1].cost_per_million_tokens


def test_a_model_gets_the_fewest_gpus_that_it_fits(project, cli):
    model = config(hidden_size=8192, intermediate_size=262144, num_attention_heads=64, num_hidden_layers=2)
    rows = cdmpp.rank(model, ["a100", "t4"])
    assert {row.device: (row.gpus, row.fits) for row in rows} == {"a100-sxm4-80gb": (1, True), "t4": (2, True)}
    assert cdmpp.rank(model, "t4", gpus=[8, 1, 4])[0].gpus == 4
    assert "It needs 2 GPUs" in cli("estimate", model, "--device", "t4").stderr


def test_the_table_and_the_csv_speak_of_tokens(model, cli):
    table = cli("rank", model, "--device", "a100,t4").stdout
    assert all(title in table for title in ("GPUs", "First token ms", "Next ms", "Tok/s"))
    (row,) = csv.DictReader(io.StringIO(cli("rank", model, "--device", "t4", "--format", "csv").stdout))
    assert {"gpus", "tokens_per_s", "ttft_interval_low_ms", "tpot_interval_high_ms", "cost_per_hour"} <= row.keys()


def test_bad_targets_and_counts_are_refused(model, refusal):
    assert "only to a language model" in refusal("rank", save(mlp(), "m.onnx"), "--max-ttft-ms", "5")
    for bad, message in [({"max_tpot_ms": 0}, "above zero"), ({"gpus": []}, "empty"), ({"gpus": [1, 0]}, "--gpus")]:
        with pytest.raises(cdmpp.Error, match=message):
            cdmpp.rank(model, "t4", **bad)
