"""The reference networks that `zoo:NAME` stands for."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx

from cdmpp.errors import ModelError
from cdmpp.zoo import cnns, transformers


class Network(NamedTuple):
    build: Callable[[], onnx.ModelProto]
    default_dims: Mapping[str, int]


NETWORKS = {
    "resnet18": Network(lambda: cnns.resnet((2, 2, 2, 2), bottleneck=False), {}),
    "resnet50": Network(lambda: cnns.resnet((3, 4, 6, 3), bottleneck=True), {}),
    "mobilenet_v2": Network(cnns.mobilenet_v2, {}),
    "bert_base": Network(transformers.bert, {"seq": 128}),
    "vit_b_16": Network(transformers.vit, {}),
    "gpt2": Network(transformers.gpt2, {"seq": 128}),
}


def find_network(name: str) -> Network:
    """Letter case and punctuation do not matter: ViT-B/16 is vit_b_16."""
    for known, network in NETWORKS.items():
        if known.replace("_", "") == re.sub(r"[\W_]", "", name.lower()):
            return network
    raise ModelError(f"The zoo has no network '{name}'. It has {', '.join(NETWORKS)}.")
