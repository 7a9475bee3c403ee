"""PyTorch's kernels on a CPU, in terms of ONNX Runtime's."""

import pytest

import cdmpp
from cdmpp.e2e.case import Case
from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.passes.training.backward import TrainingStep
from cdmpp.e2e.pricing.cpu_pytorch import pytorch_call_of
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.zoo.cpus import nominal_cpu
from helpers import graph_of, model


def calls(proto, runtime="torch-eager", training=None):
    chosen = find_runtime(runtime)
    tasks = Cutter(graph_of(proto)).cut(None, chosen, 0, chosen.passes(Case(), training)).tasks
    return [(x.operator, pytorch_call_of(x, describe.workload(x, "fp32"))) for x in tasks if x.kind != "view"]


def test_attention_has_both_products_and_no_traffic_for_its_scores():
    inputs = "float[1,2,512,16] q, float[1,2,16,512] k, float[1,2,512,16] v"
    ((_, call),) = calls(model(f"g ({inputs}) => (float[] y) {{ s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }}"))
    assert call.work.shape.flops > 2 * (2 * 2 * 512 * 512 * 16)
    assert call.read + call.written == 4 * (4 * 2 * 512 * 16)


def test_gradients_are_convolutions_and_an_optimiser_passes_over_the_weights():
    proto = model("g (float[1,16,8,8] x) => (float[] y) { y = Conv(x, w) }", w=(16, 16, 3, 3))
    last = {operator.phase: call for operator, call in calls(proto, training=TrainingStep("sgd"))}
    assert (last["backward"].function, last["optimizer"].function) == ("conv", "arithmetic")
    assert last["optimizer"].read == 2 * last["optimizer"].written == 2 * 4 * 16 * 16 * 9


def test_a_fused_lookup_reads_only_its_rows():
    text = "g (int64[4] i) => (float[] y) { e = Gather(table, i) y = LayerNormalization(e, w) }"
    ((_, call),) = calls(model(text, table=(1000, 32), w=(32,)), "torch-compile")
    assert call.function == "layer-norm" and call.read + call.weights < 2 * call.written


@pytest.mark.parametrize("runtime", ["torch-eager", "torch-compile"])
@pytest.mark.parametrize("network", ["zoo:mobilenet_v2", "zoo:gpt2", "zoo:resnet18"])
def test_a_training_step_takes_a_few_inferences(runtime, network):
    device = nominal_cpu(1, 32)
    inference = cdmpp.estimate(network, device, runtime=runtime, batch=4)
    step = cdmpp.estimate(network, device, runtime=runtime, batch=4, train=True)
    assert 2 < step.latency_ms / inference.latency_ms < 8
