"""CMD, the sampling of tasks, and fine-tuning."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from timings import SMALL, quiet, schedule_records, schedules_of

from cdmpp.predictor.learning.fit import fit, forward
from cdmpp.predictor.learning.moment_discrepancy import central_moment_discrepancy
from cdmpp.predictor.learning.task_sampling import sample_tasks
from cdmpp.profiler.training.dataset import schedule_dataset
from cdmpp.profiler.training.holdout import fine_tune, predict
from cdmpp.profiler.training.splits import by_sampled_tasks


def test_cmd_is_the_sum_of_the_gaps_between_central_moments():
    # Squashed, one set is -1/4 and 1/4, and the other is 1/8 throughout.
    source, target = torch.tensor([[-0.5], [0.5]]).atanh(), torch.tensor([[0.25], [0.25]]).atanh()
    assert central_moment_discrepancy(source, target).item() == pytest.approx(1 / 8 + 1 / 4**2 + 1 / 4**4)
    assert central_moment_discrepancy(source, source.flip(0)).item() == 0


def test_training_with_cmd_draws_the_codes_of_two_devices_together():
    source, target = schedules_of("t4", "k80").samples, schedules_of("a100").samples.inputs

    def gap(weight):
        network = fit([source], replace(SMALL, cmd_weight=weight), seed=0, target=target).network
        return central_moment_discrepancy(*(forward(network, inputs)[1][0] for inputs in (source.inputs, target)))

    assert gap(1) < gap(0) / 2


def test_kmeans_takes_a_task_from_each_cluster_and_the_largest_first():
    inputs = schedules_of("t4").samples.inputs.take(slice(12))
    places = np.array([0, 0, 50, 51, 52, 52, 53, 54, 100, 100, 101, 101], np.float32)
    leaves = np.broadcast_to(places[:, None, None], inputs.leaves.shape)
    tasks = np.array([10, 10, 11, 11, 12, 12, 13, 13, 14, 14, 14, 14])
    assert sample_tasks(replace(inputs, leaves=leaves), tasks, 3, seed=0) == [12, 14, 10]
    assert sample_tasks(inputs, tasks, 9, seed=0) == [10, 11, 12, 13, 14]


def test_fine_tuning_learns_a_slower_device_and_leaves_the_original_alone():
    sources, settings = schedules_of("t4"), replace(SMALL, tuning_steps=150, tuning_rate=1)
    slower = schedule_dataset(schedule_records("a100", slowdown=4), quiet, Counter())
    split = by_sampled_tasks(slower, 10, "kmeans", seed=0)
    members = [fit([sources.samples], replace(settings, epochs=10), seed=0)]
    before = predict(members, split.test).scores()
    assert before["median_ape"] > 0.4
    assert predict(fine_tune(members, split, settings), split.test).scores()["median_ape"] < 0.2
    assert predict(members, split.test).scores() == before
