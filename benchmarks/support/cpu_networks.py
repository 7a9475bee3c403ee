"""The networks that calibration is judged on. Nothing was chosen by a result on those for testing."""

from pathlib import Path

from cdmpp.e2e.formats.sources import open_model
from cdmpp.e2e.loading.load import model_inputs

GRAPHS = Path(__file__).parents[3] / "shared/data/models/graphs"
SEQUENCE = 128

NETWORKS = {
    "development": (
        *("resnet34", "mobilenet_v2", "squeezenet1_0", "densenet121", "efficientnet_b0", "shufflenet_v2_x1_0"),
        *("vgg11", "lcnet_100", "bert_base", "swin_t"),
    ),
    "test": (
        *("resnet50", "resnext50_32x4d", "inception_v3", "mnasnet1_0", "mobilenet_v3_large", "darknet53", "hrnet_w18"),
        *("seresnet50", "alexnet", "efficientnet_b2_260", "densenet169", "vgg16"),
        *("gpt2", "minilm_l6_h384", "vit_b_16", "swin_b"),
    ),
}


def path_of(name: str, graphs: Path = GRAPHS) -> str:
    """The network's file, or its name in the zoo if the folder lacks it."""
    return next((str(path) for path in sorted(graphs.glob(f"{name}.onnx*"))), f"zoo:{name}")


def dims_of(path: str) -> dict[str, int | str]:
    inputs = model_inputs(open_model(path)[1].model).values()
    return {"seq": SEQUENCE} if any("seq" in (typed.shape or ()) for typed in inputs) else {}
