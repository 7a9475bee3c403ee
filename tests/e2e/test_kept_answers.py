"""What is kept from one estimate for the next must change no answer."""

import copy
import gc
import weakref
from dataclasses import replace

import pytest

import cdmpp
from cdmpp.e2e.case import Case
from cdmpp.e2e.ir import task
from cdmpp.e2e.kernels.describe import shape_of
from cdmpp.e2e.loading.known_nodes import KNOWN
from cdmpp.e2e.pricing import gpu_library, price
from cdmpp.estimating.model import OpenModel, target_of
from cdmpp.predictor.trained import shipped_predictor
from cdmpp.predictor.workload import MatMul, Workload
from cdmpp.zoo.lookup import find_device
from cdmpp.zoo.networks.cnns import resnet
from helpers import ROOT, graph_of, kernels_of, model

STORED = ROOT / "tests/stored/0.1"
MEMOS = KNOWN, task._STRUCTURES, price._PRICES, gpu_library._SCORED


def forget():
    for memo in MEMOS:
        memo.clear()


def assert_each_is_as_if_alone(estimates):
    alone = []
    for estimate in estimates:
        forget()
        alone.append(estimate())
    assert all(own not in alone[:i] for i, own in enumerate(alone))
    forget()
    assert [estimate() for estimate in estimates * 2] == alone * 2


def small(width=12, depths=(2, 1)):
    return resnet(depths, bottleneck=True, width=width, size=32)


def test_other_devices_dtypes_runtimes_and_calibrations():
    proto, a100 = small(), find_device("a100")
    before = proto.SerializeToString()
    settings = [
        *((device, {}) for device in ("a100", "t4", "jetson-nano", STORED / "my-jetson", "cpu")),
        (replace(a100, bandwidth_gbs=100.0), {}),
        (a100.with_peak("tf32", 1.0), {}),
        *((a100, {"dtype": dtype}) for dtype in ("fp32", "fp16", "int8")),
        *((a100, flags) for flags in ({"batch": 3}, {"weight_dtype": "int4"}, {"train": True}, {"streams": 2})),
        *((a100, {"runtime": runtime}) for runtime in ("torch-eager", "torch-compile")),
        (replace(a100, host_us_per_operator=50.0), {"runtime": "torch-eager"}),
    ]
    assert_each_is_as_if_alone([lambda x=x, flags=flags: cdmpp.estimate(proto, x, **flags) for x, flags in settings])
    assert proto.SerializeToString() == before


def test_another_predictor():
    predictors = None, STORED / "my-predictor"
    assert_each_is_as_if_alone([lambda x=x: cdmpp.estimate(small(), "a100", predictor=x) for x in predictors])


def test_equal_devices_with_other_optional_figures():
    proto, h100 = model("g (float[8,64] x) => (float[] y) { y = Relu(x) }"), find_device("h100")
    pricer = target_of(h100).estimator.pricer(h100)
    assert pricer.setting(h100) is pricer.setting(replace(h100))
    assert pricer.setting(h100) is not pricer.setting(replace(h100, link_gbs=1.0))
    devices = h100, replace(h100, host_link_gbs=1.0)
    assert_each_is_as_if_alone([lambda x=x: cdmpp.estimate(proto, x) for x in devices])


def test_variants_that_share_layers():
    protos = [small(width, depths) for width in (5, 10, 20) for depths in ((1,), (2, 1), (1, 2, 1))]
    assert_each_is_as_if_alone([lambda x=x: cdmpp.estimate(x, "a100") for x in protos])


@pytest.mark.parametrize("pricer", [gpu_library.GpuLibraryPricer, gpu_library.PaddingPricer])
def test_a_kept_time_is_right_to_the_last_bit_wherever_its_kernel_stands(pricer):
    device, predictor = find_device("rtx-4090"), shipped_predictor()
    parts = [(None, Workload(MatMul(1, 17 * i + 3, 58 + i, 128 + 7 * i), "fp16")) for i in range(60)]
    batches = [parts[start:stop] for start in range(5) for stop in range(60, start, -1)]
    assert_each_is_as_if_alone([lambda x=x: pricer(predictor).score(x, device) for x in batches])


def test_nodes_that_differ_in_one_thing():
    bodies = [
        "y = Conv(x, w)",
        "y = Conv<strides=[2,2]>(x, w)",
        "y = Conv<dilations=[2,2]>(x, w)",
        "y = ConvTranspose(x, w)",
        "y = Mul(x, x)",
        "y = Mul(x, z)",
        "y = Div(x, z)",
        "y = Softmax<axis=1>(x)",
        "y = Softmax<axis=2>(x)",
        "other = Softmax<axis=2>(x) y = Identity(other)",
    ]
    texts = [f"g (float[1,8,32,32] x, float[1,8,32,32] z) => (float[] y) {{ {body} }}" for body in bodies]
    protos = [*(model(text, w=(8, 8, 3, 3)) for text in texts), model(texts[-2], 11, w=(8, 8, 3, 3))]
    assert_each_is_as_if_alone([lambda x=x: cdmpp.estimate(x, "a100") for x in protos])


def test_a_known_node_is_still_folded_where_it_reads_constants():
    graph_of(model("g (float[64] x) => (float[] y) { y = Neg(x) }"))
    graph = graph_of(model("g (float[64] x) => (float[] y) { a = Neg(w) y = Add(x, a) }", w=(64,)))
    assert [node.op for node in graph.nodes] == ["Add"]


def test_a_functions_attribute_is_read_at_each_call():
    text = """g (float[8,64] x) => (float[] y) { a = local.f<k=0>(x) y = local.f<k=1>(a) }
        <domain: "local", opset_import: ["" : 20]> f <k> (p) => (q) { q = Softmax<axis: int = @k>(p) }"""
    assert [node.attrs["axes"] for node in graph_of(model(text)).nodes] == [(0,), (1,)]


def test_a_shape_that_the_file_states_is_not_kept():
    def output_shape(size):
        graph = graph_of(model(f"g (float[8,64] x) => (float[{size}] y) {{ y = Band(x) }}"))
        return graph.tensors[graph.outputs[0]].shape

    assert [output_shape(size) for size in (3, 5)] == [(3,), (5,)]


def test_tasks_share_a_structure_whatever_their_names():
    def structure(body):
        (only,) = kernels_of(model(f"g (float[64] x, float[64] z) => (float[] y) {{ {body} }}"))
        return only.structure

    forget()
    assert structure("a = Add(x, z) y = Mul(a, x)") is structure("b = Add(z, x) y = Mul(b, z)")
    assert structure("a = Add(x, z) y = Mul(a, x)") is not structure("a = Add(x, z) y = Mul(a, z)")


def test_a_copy_of_a_task_leaves_the_answers_behind():
    own = kernels_of(small())[0]
    shape, copied = shape_of(own), copy.deepcopy(own)
    assert own.structure.answers and not copied.structure.answers and shape_of(copied) == shape


@pytest.mark.parametrize("most", [1, 3])
def test_full_caches_stay_small_and_change_nothing(monkeypatch, most):
    expected = cdmpp.estimate(small(), "a100")
    forget()
    for memo in MEMOS:
        monkeypatch.setattr(memo, "most", most)
    assert cdmpp.estimate(small(), "a100") == expected
    assert all(0 < len(memo) <= most for memo in MEMOS)


def test_only_the_latest_open_models_keep_their_graphs():
    target, opened = target_of("a100"), [OpenModel(small()) for _ in range(8)]
    graphs = [weakref.ref(own.run(target, Case()).outcome.loaded.graph) for own in opened]
    gc.collect()
    assert graphs[0]() is None and graphs[-1]() is not None
    assert opened[0].run(target, Case()).estimate() == opened[-1].run(target, Case()).estimate()
