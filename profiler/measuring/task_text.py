"""A task as JSON, with the PyTorch operators that its nodes belong to, which ONNX cannot hold. Stores keep this."""

import json
from typing import Any

from cdmpp.e2e.ir.graph import Node, Operator, Tensor
from cdmpp.e2e.ir.task import Task

_FORMAT_VERSION = 1


def task_text(task: Task) -> str:
    operators = {x: i for i, x in enumerate(dict.fromkeys(node.operator for node in task.nodes))}
    nodes = [[x.name, x.op, x.inputs, x.outputs, dict(x.attrs), x.source_op, operators[x.operator]] for x in task.nodes]
    return json.dumps(
        {
            "format_version": _FORMAT_VERSION,
            "kind": task.kind,
            "operators": [operator.name for operator in operators],
            "nodes": nodes,
            "inputs": task.inputs,
            "outputs": task.outputs,
            "tensors": {name: [x.shape, x.dtype, x.constant] for name, x in task.tensors.items()},
        }
    )


def is_task_text(text: str) -> bool:
    return text.startswith("{")


def read_task(text: str) -> Task:
    """Text of another form is a ValueError."""
    try:
        data = _with_tuples(json.loads(text))
        if data["format_version"] != _FORMAT_VERSION:
            raise ValueError(f"the task is of format {data['format_version']}")
        operators = [Operator(name) for name in data["operators"]]
        nodes = tuple(Node(*fields[:-1], operator=operators[fields[-1]]) for fields in data["nodes"])  # type: ignore[misc]
        tensors = {name: Tensor(*fields) for name, fields in data["tensors"].items()}
        return Task(data["kind"], nodes, data["inputs"], data["outputs"], tensors)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"the text is no task: {error!r}") from None


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
