"""Which layer and which of PyTorch's operators a node comes from, where its metadata says so."""

import re

import onnx

from cdmpp.e2e.ir.graph import Operator
from cdmpp.e2e.loading.wiring import WrittenNode
from cdmpp.e2e.operators import pytorch as marks
from cdmpp.e2e.operators.site import SourceNode

_FX_NODE = re.compile(r"%(\w+) .*?target=(?:torch\.ops\.\w+\.(\w+)|[\w.]*?(\w+)\])")
_QUOTED = re.compile(r"'([^']*)'")


class Origins:
    """The nodes of one call share one `Operator`."""

    def __init__(self) -> None:
        self._operators: dict[tuple[str, str], Operator] = {}

    def of(self, written: WrittenNode, name: str, prefix: str) -> SourceNode:
        """`prefix` names the run of a function or a loop's body that the node is in."""
        if not (node := written.proto).metadata_props:
            return SourceNode(prefix + name, written.op_type, Operator())
        metadata = {entry.key: entry.value for entry in node.metadata_props if isinstance(entry.value, str)}
        if call := metadata.get(marks.OPERATOR):
            aten, layer = call.partition(" ")[0], metadata.get(marks.LAYER, "")
        elif found := _FX_NODE.match(metadata.get("pkg.torch.onnx.fx_node", "")):
            call, aten = found[1], found[2] or found[3]
            aten = aten.strip("_") if aten.startswith("__") else aten.removesuffix("_")
            # The scopes are the paths of the enclosing modules, and then the call's own name.
            scopes = _QUOTED.findall(metadata.get("pkg.torch.onnx.name_scopes", ""))
            layer = _folded_layer(node, aten) or next(filter(None, reversed(scopes[:-1])), call)
        else:
            return SourceNode(prefix + name, node.op_type, Operator())
        operator = self._operators.setdefault((prefix, call), Operator(aten))
        return SourceNode(prefix + name, node.op_type, operator, layer)


def _folded_layer(node: onnx.NodeProto, aten: str) -> str:
    """A layer that the exporter folded a batch norm into has the norm's metadata, but keeps its weight's name."""
    weight = node.input[1] if len(node.input) > 1 else ""
    is_folded = "batch_norm" in aten and node.op_type in ("Conv", "ConvTranspose", "Gemm")
    return weight.removesuffix(".weight") if is_folded and weight.endswith(".weight") else ""
