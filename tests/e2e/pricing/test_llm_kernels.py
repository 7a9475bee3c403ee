"""Expert layers, collectives, quantised products and latent attention, as the fitted formulas price them."""

from dataclasses import replace

import pytest

import cdmpp
from cdmpp.e2e.ir.graph import Graph, Node, Tensor
from cdmpp.e2e.kernels.precision import choose_precision
from cdmpp.e2e.passes.pytorch.operators import FindOperators
from cdmpp.e2e.pricing.price import price
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.predictor.llm_kernels.formulas import FittedKernel, fitted_times_us
from cdmpp.predictor.llm_kernels.shapes import Collective, Experts
from cdmpp.predictor.trained import shipped_predictor
from cdmpp.predictor.workload import Attention, MatMul, Workload
from cdmpp.zoo.lookup import find_device
from helpers import graph_of, model

KERNELS = {
    "fp8": lambda n: FittedKernel(Workload(MatMul(1, n, 4096, 4096), "fp8"), quantises=True),
    "fp4": lambda n: FittedKernel(Workload(MatMul(1, 8, 64 * n, 4096), "fp4"), quantises=True),
    "int4": lambda n: FittedKernel(Workload(MatMul(1, n, 4096, 4096), "fp16", 0, -3 * 2**22, 0.25)),
    "experts": lambda n: FittedKernel(Workload(Experts(n, 128, 8, 2048, 1536, 768), "bf16")),
    "latent": lambda n: FittedKernel(Workload(Attention(4, 16, 1, 1, 8 * n, 576, 512), "bf16")),
    "all-reduce": lambda n: FittedKernel(Workload(Collective(4096 * n, 4, reduces=True), "bf16")),
}


def times(kernels, device):
    return fitted_times_us(shipped_predictor().llm_kernels_weights, kernels, device)


def prices(graph, device="h100-sxm", dtype=None, runtime="vendor"):
    device, runtime = find_device(device), find_runtime(runtime)
    pricer = runtime.pricer(device)(shipped_predictor())
    return price(runtime.fuse(graph), choose_precision(dtype, device, tf32=False), pricer)


@pytest.mark.parametrize("make", KERNELS.values(), ids=KERNELS)
def test_more_work_is_never_quicker_and_a_better_device_never_slower(make):
    kernels, device = [make(n) for n in (*range(1, 70), 500, 4096)], find_device("b200-sxm")
    usual = times(kernels, device)
    assert usual == sorted(usual)
    for figure in ("bandwidth_gbs", "link_gbs", "sm_count"):
        better = times(kernels, replace(device, **{figure: 2 * getattr(device, figure)}))
        assert figure == "sm_count" or all(new <= old for new, old in zip(better, usual, strict=True))
        assert better[-1] <= usual[-1]


def test_pcie_and_single_links_are_slower_than_a_switch():
    kernel, device = KERNELS["all-reduce"](4096), find_device("h100-sxm")
    others = replace(device, peer_link_gbs=64), replace(device, link_gbs=None)
    switch, single, pcie = (times([kernel], x)[0] for x in (device, *others))
    assert switch < single < pcie


@pytest.mark.parametrize("runtime", ["vendor", "onnxruntime", "tvm", "torch-eager", "torch-compile"])
def test_a_collective_is_a_kernel_of_its_own(runtime):
    nodes = (
        Node("a", "Relu", ("x",), ("a",)),
        Node("b", "AllReduce", ("a",), ("b",), {"gpus": 8}),
        Node("y", "Relu", ("b",), ("y",)),
    )
    graph = Graph(nodes, dict.fromkeys("xaby", Tensor((8, 4096), "float16")), ("x",), ("y",))
    if find_runtime(runtime).is_pytorch:
        graph = FindOperators(fused_attention=True)(graph)
    (cost,) = (cost for task, cost in prices(graph, runtime=runtime).items() if task.kind == "collective")
    assert (cost.bound, cost.source, cost.workload.shape) == ("link", "predictor", Collective(8 * 4096, 8, True))


def test_a_layer_of_experts_is_one_kernel():
    proto = model(
        """g (float[4,64] x, float[4,8] r) => (float[4,64] y)
        { y = com.microsoft.MoE <k = 2, activation_type = "silu"> (x, r, a, "", b, "", c) }""",
        a=(8, 32, 64),
        b=(8, 64, 32),
        c=(8, 32, 64),
    )
    (cost,) = prices(graph_of(proto)).values()
    assert cost.workload.shape == Experts(4, 8, 2, 64, 64, 32)
    result = cdmpp.estimate(proto, "b200-sxm", dtype="fp4")
    assert result.macs == 4 * 2 * 3 * 64 * 32 and [kernel.kind for kernel in result.kernels] == ["experts"]


def test_activations_are_quantised_once():
    graph = graph_of(model("g (float[64,256] x) => (float[64,256] y) { y = MatMul(x, w) }", w=(256, 256)))
    narrow = {
        name: replace(graph.tensors[name], packed="float8_e4m3fn", packed_bits=8) for name in graph.nodes[0].inputs
    }
    (quantising,) = prices(graph, dtype="fp8").values()
    (given,) = prices(replace(graph, tensors={**graph.tensors, **narrow})).values()
    assert given.by_formula and given.workload.dtype == "fp8" and given.latency_us < quantising.latency_us


def test_a_convolutional_network_keeps_the_networks_prices():
    proto = model(
        "g (float[1,8,4,4] x) => (float[1,16] y) { c = Conv(x, k)  f = Flatten(c)  y = MatMul(f, w) }",
        k=(8, 8, 3, 3),
        w=(32, 16),
    )
    assert not any(cost.by_formula for cost in prices(graph_of(proto), "b200-sxm", "fp4").values())


def test_a_step_of_latent_attention_is_one_kernel_that_reads_the_latent_once():
    proto = model("""g (float[2,16,1,576] q, float[2,1,4096,576] k) => (float[2,16,1,512] y) {
        start = Constant <value_ints = [0]> ()  end = Constant <value_ints = [512]> ()
        axis = Constant <value_ints = [3]> ()
        t = Transpose <perm = [0, 1, 3, 2]> (k)  v = Slice(k, start, end, axis)
        s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v) }""")
    (cost,) = prices(graph_of(proto)).values()
    assert cost.by_formula and cost.bytes == pytest.approx(2 * 4096 * 576 * 4, rel=0.01)
