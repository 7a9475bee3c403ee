"""Import, score and refit whole-model times. The invented times exercise the machinery, and say nothing of accuracy."""

import pytest

import cdmpp

CASES = [(f"zoo:{name}", device, batch) for name in ("resnet18", "mobilenet_v2") for device in ("t4", "l4") for batch in (1, 16)]  # fmt: skip


def told_ms(model, device, batch, **more):
    return cdmpp.estimate(model, device, batch=batch, dtype="fp16", **more).latency_ms


@pytest.fixture
def store_of(cli_json, project):
    def make(**slowdowns):
        rows = [
            f"{model},{device},{batch},fp16,{source},{told_ms(model, device, batch) * slowdown}\n"
            for source, slowdown in slowdowns.items()
            for model, device, batch in CASES
        ]
        (project / "times.csv").write_text("model,device,batch,dtype,source,latency_ms\n" + "".join(rows))
        assert cli_json("import", "times.csv", "--store", "times.db")["records"] == len(rows)
        return "times.db"

    return make


def test_it_scores_what_a_user_is_told(store_of, cli_json):
    report = cli_json("evaluate", "--store", store_of(exact=1, slow=2))
    assert report["breakdown"]["source"]["exact"]["mape"] == pytest.approx(0, abs=1e-5)
    assert report["breakdown"]["source"]["slow"]["bias"] == pytest.approx(-0.5, abs=1e-4)
    assert (report["records"], report["in_interval"]) == (16, 0.5)


def test_a_source_that_is_left_out_teaches_its_own_fit_nothing(store_of, cli_json):
    report = cli_json("evaluate", "--store", store_of(a=1, b=1, slow=2), "--split", "source")
    assert report["breakdown"]["source"]["slow"]["bias"] == pytest.approx(-0.5, abs=0.01)


@pytest.mark.parametrize("split", ["family", "chip"])
def test_one_device_is_scored_by_fits_to_all(store_of, cli_json, split):
    report = cli_json("evaluate", "--store", store_of(mine=1.3), "--split", split, "--device", "T4", "--plot", "e.png")
    assert report["records"] == 4 and report["mape"] < 1 - 1 / 1.3


def test_a_users_own_times_refit_the_shipped_predictor(store_of, cli_json):
    store = store_of(mine=1.3)
    cli_json("train", "--store", store, "--out", "mine")
    assert cli_json("evaluate", "--store", store, "--predictor", "mine")["mape"] < 0.06
    assert told_ms(*CASES[1], predictor="mine") == pytest.approx(1.3 * told_ms(*CASES[1]), rel=0.08)
    assert told_ms("zoo:mobilenet_v2", "jetson-nano", 1, predictor="mine") >= told_ms("zoo:mobilenet_v2", "jetson-nano", 1)  # fmt: skip


def test_splits_of_the_wrong_kind_are_refused(store_of, refusal):
    store = store_of(mine=1)
    assert "splits kernels" in refusal("evaluate", "--store", store, "--whole-models", "--split", "record")
    assert "no such whole-model time" in refusal("evaluate", "--store", store, "--whole-models", "--runtime", "tvm")
