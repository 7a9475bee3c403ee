"""The reference networks that `zoo:NAME` stands for."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import onnx

from cdmpp.errors import ModelError
from cdmpp.zoo.networks import cnns, transformers


class Packed(NamedTuple):
    """How a quantised checkpoint stores one weight."""

    dtype: str
    bits: float  # of one element, with its share of the scales and zero points
    activations: str | None = None  # the narrow type that its product runs in, on a device that has it


class LiveModule(NamedTuple):
    """A PyTorch module in this process. No file or store keeps it."""

    # Traces it at these shapes of its inputs, and in training mode or not.
    trace: Callable[[Mapping[str, Sequence[int]], bool], "Network"]
    shapes: Mapping[str, tuple[int, ...]]  # of the example inputs
    integers: frozenset[str]  # the inputs that are not floats
    reads_sequences: bool  # it has one of PyTorch's recurrent or attention layers
    may_be_time_major: bool  # such a layer takes the batch on its second axis
    has_bags: bool  # it has an EmbeddingBag


class Network(NamedTuple):
    model: onnx.ModelProto
    default_dims: Mapping[str, int] = {}
    decodes: bool = False  # it is timed token by token, unless the user fixes its dimensions
    most_tokens: int | None = None
    dtype: str | None = None  # that it was built in, though a device without that may use another
    weight_dtype: str | None = None  # of most of the packed weights
    assumptions: tuple[str, ...] = ()
    warnings: tuple[tuple[str, str], ...] = ()  # each a code and a message
    packed: Mapping[str, Packed] = {}  # by the names of the weights, which the model itself has as floats
    module: LiveModule | None = None  # that it was traced from
    spared: tuple[str, ...] = ()  # the weights that quantisers leave in floats, and so --weight-dtype does
    # The elements of weights that are loaded but never read, by their form. None is floats.
    idle: Mapping[Packed | None, int] = {}
    # A layer that repeats is written once. For the prefix of its nodes' names, those of all the layers that it stands
    # for, its own first, such as {"layers.0.": ("layers.0.", "layers.1.")}. Each has weights and a cache of its own.
    repeats: Mapping[str, tuple[str, ...]] = {}
    kv_dtype: str | None = None  # that its checkpoint keeps the cache in


NETWORKS: dict[str, Callable[[], Network]] = {
    "resnet18": lambda: Network(cnns.resnet((2, 2, 2, 2), bottleneck=False)),
    "resnet50": lambda: Network(cnns.resnet((3, 4, 6, 3), bottleneck=True)),
    "mobilenet_v2": lambda: Network(cnns.mobilenet_v2()),
    "bert_base": lambda: Network(transformers.bert(), {"seq": 128}),
    "vit_b_16": lambda: Network(transformers.vit()),
    "gpt2": lambda: Network(transformers.gpt2(), {"seq": 128}),
}


def find_network(name: str) -> Network:
    """Letter case and punctuation do not matter: ViT-B/16 is vit_b_16."""
    for known, build in NETWORKS.items():
        if known.replace("_", "") == re.sub(r"[\W_]", "", name.lower()):
            return build()
    raise ModelError(f"The zoo has no network '{name}'. It has {', '.join(NETWORKS)}.")
