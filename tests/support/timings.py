"""Invented timings, which exercise the machinery of training and scoring. They say nothing about accuracy."""

import functools
import itertools
from collections import Counter

from cdmpp.e2e.programs.ast_cache import compact_asts
from cdmpp.e2e.programs.program import Scheduled
from cdmpp.e2e.schedules.ansor.sketches import candidates, workload_key
from cdmpp.predictor.inputs import schedule_inputs
from cdmpp.predictor.roofline import roofline
from cdmpp.predictor.settings import Settings
from cdmpp.predictor.workload import MatMul, Workload
from cdmpp.profiler.store import Measurement, ScheduleRecord, digest, open_store
from cdmpp.profiler.training.dataset import schedule_dataset
from cdmpp.zoo.lookup import find_device

SHAPES = [MatMul(1, m, n, k) for m, n, k in itertools.product([1, 16, 100, 512, 4096], repeat=3)]
SMALL = Settings(members=1, epochs=3, batch=64, width=16, hidden=16)


def quiet(stage, done, total):
    pass


def kernel_rows(source, device, overhead=0.0, shapes=SHAPES):
    """Each takes twice its base, plus the harness's overhead."""
    spec = find_device(device)
    times = (2 * roofline(Workload(shape, "fp16"), spec).base + overhead for shape in shapes)
    return [
        Measurement(digest(f"{source} {device} {i}"), source, spec, "vendor", "", shape, "fp16", "none", "", time)
        for i, (shape, time) in enumerate(zip(shapes, times, strict=True))
    ]


def schedule_records(device, shapes=SHAPES[65:], count=6, slowdown=2):
    """`count` candidates of each shape. Each takes `slowdown` times its base."""
    keys, spec = [workload_key(Workload(shape, "fp32")) for shape in shapes], find_device(device)
    asts = compact_asts(Scheduled("ansor", key, steps) for key in keys for steps in candidates(key, count))
    times = slowdown * schedule_inputs(list(asts.values()), [spec] * len(asts)).base_us
    return [
        ScheduleRecord(digest(device + program.key), "mine", spec, *program[:3], float(time), (float(time),))
        for program, time in zip(asts, times, strict=True)
    ]


@functools.cache
def schedules_of(*devices):
    return schedule_dataset([record for name in devices for record in schedule_records(name)], quiet, Counter())


def write_store(path, kernels, schedules):
    with open_store(path, create=True) as store:
        store.add(kernels)
        store.add_schedules(schedules)
    return path
