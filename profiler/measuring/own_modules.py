"""The PyTorch module that FILE.py:NAME or hf:ORG/NAME stands for, built to be run. Only workers import this."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cdmpp.e2e.formats.names import HUB
from cdmpp.e2e.formats.pytorch.examples import Examples
from cdmpp.e2e.formats.pytorch.function import build_from_file
from cdmpp.e2e.formats.pytorch.module import Shapes
from cdmpp.e2e.formats.sources import python_file_of
from cdmpp.profiler.measuring.weights import WeightOrigin

_file_imports = contextlib.ExitStack()  # Never closed, since `forward` may import too, and the worker runs one model.


class OwnModule(NamedTuple):
    module: torch.nn.Module
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    weights: WeightOrigin


def build_module(name: str, shapes: Shapes, place: Callable[[torch.Tensor], torch.Tensor]) -> OwnModule:
    """`place` moves and converts each input, whatever object holds it."""
    weights: WeightOrigin
    if name.lower().startswith(HUB):
        from cdmpp.e2e.formats.pytorch.hub import random_module

        (module, given), weights = random_module(name[len(HUB) :], shapes), "random"
    else:
        _file_imports.enter_context((file := python_file_of(name)).imports())
        (module, given), weights = build_from_file(file, on_meta=False), "stored"
    examples = Examples(module, given)
    if any(x.is_meta for x in (*module.parameters(), *module.buffers(), *examples.tensors.values())):
        raise RuntimeError("its weights or inputs are on the meta device, and so have no values")
    has_bags = any(isinstance(part, torch.nn.EmbeddingBag) for part in module.modules())
    inputs = {}
    for key, example in examples.tensors.items():
        if has_bags and example.dim() == 1 and not example.is_floating_point() and example.shape != tuple(shapes[key]):
            raise RuntimeError(f"'{key}' may hold an EmbeddingBag's offsets, so its example must have the size to run")
        strided = torch.empty_like(examples.on_meta(key, shapes[key]), device=example.device)
        inputs[key] = place(strided.copy_(examples.resized(key, shapes[key])))
    return OwnModule(module, *examples.arguments(inputs), weights)
