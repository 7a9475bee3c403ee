"""Write trained networks as one ONNX file, so that estimating needs no torch."""

import logging
import warnings
from typing import Any

import onnx
import torch

from cdmpp.predictor.ast.compact import COLUMNS
from cdmpp.predictor.inputs import INPUT_NAMES
from cdmpp.predictor.learning.network import Ensemble, Network


def to_onnx(members: list[Network]) -> bytes:
    """It has an output for each head. `task` and `device` are as wide as the widest of them needs."""
    names = list(members[0].heads)
    heads = [members[0].head(name) for name in names]
    task, device = max(head.task_columns for head in heads), max(head.device_columns for head in heads)
    # The exporter takes a size of 0 or 1 for fixed.
    columns = members[0].embed.in_features if any(head.reads_programs for head in heads) else COLUMNS
    shapes = [(7, 5, columns), (7, 5), (7, task), (7, device), (7, 2)]
    rows, leaves = {0: "queries"}, {0: "queries", 1: "leaves"}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            Ensemble(members).eval(),
            tuple(torch.ones(shape) for shape in shapes),
            input_names=INPUT_NAMES,
            output_names=names,
            dynamic_shapes=(leaves, leaves, rows, rows, rows),
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    # The exporter notes stack traces, with the paths of the machine that trained.
    graph = model.graph
    items: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for item in items:
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
    return bytes(model.SerializeToString())
