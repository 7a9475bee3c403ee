import numpy as np
import pytest
from timings import schedules_of

from cdmpp.e2e.schedules.ansor.sketches import workload_key
from cdmpp.errors import DataError
from cdmpp.predictor.workload import Conv, Workload
from cdmpp.profiler.training.identity import schedule_identity
from cdmpp.profiler.training.splits import by_device, by_record, by_sampled_tasks, by_workload
from cdmpp.profiler.training.trial_data import program_of

DEVICES = ("t4", "a100-sxm4-40gb", "a100-sxm4-80gb")


def workloads(data):
    return {row.workload for row in data.rows}


def test_by_record_a_schedule_is_on_one_side_for_every_device():
    data = schedules_of(*DEVICES)
    train, test = by_record(data)
    assert not set(map(program_of, train.rows)) & set(map(program_of, test.rows))
    assert workloads(train) & workloads(test)
    assert [len(train) / len(data), len(test) / len(data)] == pytest.approx([0.8, 0.1], abs=0.06)


def test_by_workload_a_workload_is_on_one_side_for_every_device_and_in_every_store():
    train, test = by_workload(schedules_of(*DEVICES))
    assert test and not workloads(train) & workloads(test)
    assert workloads(test) == workloads(by_workload(schedules_of("t4")).test)


def test_near_twins_share_a_side():
    def draw(size, epilogue_ops):
        shape = Conv(1, 64, (size, size), (56, 56), (3, 3), (1, 1), 64)
        return schedule_identity("ansor", workload_key(Workload(shape, "fp32", epilogue_ops))).draw

    assert draw(56, 0) == draw(58, 0) == draw(56, 2)


def test_by_device_another_part_with_the_same_chip_is_on_neither_side():
    train, test = by_device(schedules_of(*DEVICES), "a100-sxm4-40gb")
    assert (set(train.devices), set(test.devices)) == ({"t4"}, {"a100-sxm4-40gb"})
    with pytest.raises(DataError, match="needs two chips"):
        by_device(schedules_of("t4"), "t4")


@pytest.mark.parametrize("sampling", ["kmeans", "random"])
def test_sampled_tasks_are_not_tested_on(sampling):
    data = schedules_of("t4")
    measured, others = by_sampled_tasks(data, 7, sampling, seed=0)
    assert (len(np.unique(measured.tasks)), len(measured) + len(others)) == (7, len(data))
    assert not workloads(measured) & workloads(others)
