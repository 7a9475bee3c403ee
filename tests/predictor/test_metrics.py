import numpy as np
import pytest

from cdmpp.predictor.inputs import Prediction
from cdmpp.predictor.metrics import error_summary, ranking_summary


def ranking(predicted, measured, tasks, cautious=None):
    times = np.array(predicted, float), np.array(cautious or predicted, float)
    return ranking_summary(Prediction(*times), np.array(measured, float), np.array(tasks))


def test_errors_are_relative_to_the_measurement():
    assert error_summary([105, 85, 200, 1], [100, 100, 100, 1]) == {
        "records": 4,
        "mape": 0.3,
        "median_ape": 0.1,
        "within_10": 0.5,
        "within_20": 0.75,
        "bias": 0.025,
    }


def test_schedules_are_ranked_within_their_task_and_a_long_task_counts_no_more():
    # The first task's pick takes twice its best, and one of its three pairs is out of order. The second is right.
    scores = ranking([2, 5, 1, 6, 3, 7], [1, 1000, 2, 2000, 3, 3000], [0, 1, 0, 1, 0, 1])
    assert scores == pytest.approx(
        {"ranked_tasks": 2, "pairwise": 5 / 6, "top1": 2 / 3, "top5": 1, "top1_by_latency": 2 / 3}, abs=1e-4
    )


def test_picks_follow_the_cautious_time():
    scores = ranking([1, 2], [4, 1], [0, 0], cautious=[9, 3])
    assert (scores["top1"], scores["top1_by_latency"], scores["pairwise"]) == (1, 0.25, 0)


@pytest.mark.parametrize("measured", [[1, 2, 4], [4, 2, 1]])
def test_a_constant_prediction_gains_nothing_from_the_order_of_the_records(measured):
    scores = ranking([1, 1, 1], measured, [0, 0, 0])
    assert (scores["top1"], scores["pairwise"]) == (0.25, 0.5)


def test_a_task_with_one_time_is_not_ranked():
    assert ranking([1, 2, 3], [5, 5, 7], [0, 0, 1])["ranked_tasks"] == 0
