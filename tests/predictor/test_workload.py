"""A kind of kernel is one class, and a dtype is one entry."""

from dataclasses import dataclass, fields, replace
from typing import ClassVar

import pytest

from cdmpp.e2e.pricing.gpu_library import PaddingPricer
from cdmpp.e2e.pricing.tvm_schedules import GpuSchedulePricer
from cdmpp.predictor import workload
from cdmpp.predictor.trained import shipped_predictor
from cdmpp.predictor.workload import (
    Attention,
    Conv,
    MatMul,
    Nest,
    Pointwise,
    Pool,
    Rows,
    Shape,
    Workload,
    parse_shape,
    shape_key,
)
from cdmpp.zoo.dtypes import DTYPES
from cdmpp.zoo.lookup import find_device

WINDOW = 1, 8, (2, 3), (4, 5), (6, 7), (8, 9)
STORED_KEYS = {
    Conv(*WINDOW, 16, 2, (3, 4), 1): '["Conv",1,8,[2,3],[4,5],[6,7],[8,9],16,2,[3,4],1]',
    Pool(*WINDOW): '["Pool",1,8,[2,3],[4,5],[6,7],[8,9]]',
    MatMul(1, 2, 3, 4, 5): '["MatMul",1,2,3,4,5]',
    Attention(1, 4, 2, 3, 5, 6, 7, True): '["Attention",1,4,2,3,5,6,7,true]',
    Rows(3, 4, 2, 1, True): '["Rows",3,4,2,1,true]',
    Pointwise(1, 2): '["Pointwise",1,2]',
}


def time_us(work, device, pricer=PaddingPricer):
    ((scored,),) = pricer(shipped_predictor()).score([(None, work)], device)
    return scored.latency_us


@pytest.mark.parametrize(("shape", "key"), STORED_KEYS.items())
def test_a_stored_key_never_changes_and_holds_every_field(shape, key):
    assert (shape_key(shape), parse_shape(key)) == (key, shape)
    assert set(shape.stored_as[1:]) == {field.name for field in fields(shape)}


def test_a_new_kind_of_kernel_is_stored_and_priced(monkeypatch):
    monkeypatch.setattr(workload, "_SHAPES", dict(workload._SHAPES))

    @dataclass(frozen=True)
    class Experts(Shape):
        stored_as = ("Toy", "tokens", "count")
        kinds: ClassVar = {"experts": True}
        count: int
        tokens: int

        @property
        def nest(self):
            return Nest(self.count, self.tokens, 1024, 1024)

        @property
        def traffic(self):
            return self.count * 1024 * (1024 + 2 * self.tokens)

    shape, device = Experts(8, 512), find_device("a100")
    assert shape_key(shape) == '["Toy",512,8]' and parse_shape(shape_key(shape)) == shape
    product = time_us(Workload(MatMul(*shape.nest), "fp16"), device)
    assert product / 2 < time_us(Workload(shape, "fp16"), device) < 2 * product


@pytest.mark.parametrize("pricer", [PaddingPricer, GpuSchedulePricer])
@pytest.mark.parametrize("name", ["t4", "a100"])
@pytest.mark.parametrize("like", ["int8", "fp16"])
def test_a_new_dtype_is_priced_as_a_known_one_with_its_bits_and_peak(monkeypatch, like, name, pricer):
    toy = f"toy-{like}"
    monkeypatch.setitem(DTYPES, toy, DTYPES[like])
    device, shape = find_device(name), MatMul(1, 512, 1000, 1024)
    device = replace(device, peak_tflops={**device.peak_tflops, toy: device.peak_tflops[like]})
    assert time_us(Workload(shape, toy), device, pricer) == time_us(Workload(shape, like), device, pricer)
