"""Write a layer's MLP, or its mixture of experts."""

from cdmpp.zoo.language_models.block_sizes import Experts
from cdmpp.zoo.language_models.writer import Writer
from cdmpp.zoo.networks.builder import ORT_DOMAIN

_GATED = {"silu": "swiglu", "gelu": "geglu"}  # as the MoE operator names them
_GATE_THEN_UP = 2  # its swiglu_fusion for one matrix whose halves are the two projections


def mlp(w: Writer, name: str, x: str, hidden: int) -> str:
    shape = w.shape
    if shape.family.gated:
        gate, up = _gate_and_up(w, name, x, hidden)
        y = w.builder.op(f"{name}.gated", "Mul", _activation(w, name, gate), up)
    else:
        y = _activation(w, name, w.linear(f"{name}.up_proj", x, shape.width, hidden, bias=shape.mlp_bias))
    return w.linear(f"{name}.down_proj", y, hidden, shape.width, bias=shape.mlp_bias)


def _gate_and_up(w: Writer, name: str, x: str, hidden: int) -> list[str]:
    """Engines run the gate's product and the other as one, if both are quantised alike."""
    shape, gate, up = w.shape, f"{name}.gate_proj", f"{name}.up_proj"
    if not w.stored_alike(gate, up):
        return [w.linear(part, x, shape.width, hidden, bias=shape.mlp_bias) for part in (gate, up)]
    both = w.linear(f"{name}.gate_up_proj", x, shape.width, 2 * hidden, bias=shape.mlp_bias, module=up)
    return [w.builder.op(f"{name}.gate", "Split", both, more=[f"{name}.up"], axis=-1, num_outputs=2), f"{name}.up"]


def _activation(w: Writer, name: str, x: str) -> str:
    b, kind = w.builder, w.shape.family.activation
    if kind == "silu":
        return w.silu(name, x)
    if kind == "gelu":
        return b.op(f"{name}.act", "Gelu", x, approximate="tanh")
    y = b.op(f"{name}.act", "Relu", x)
    return b.op(f"{name}.squared", "Mul", y, y) if kind == "relu2" else y


def mixture(w: Writer, name: str, x: str, experts: Experts) -> str:
    b, shape = w.builder, w.shape
    logits = w.spared_linear(f"{name}.router", x, shape.width, experts.routed, bias=shape.family.expert_bias)
    if experts.width == shape.width:
        y = _routed(w, f"{name}.experts", x, logits, experts)
    else:
        y = w.linear(f"{name}.fc1_latent_proj", x, shape.width, experts.width)
        y = _routed(w, f"{name}.experts", y, logits, experts)
        y = w.linear(f"{name}.fc2_latent_proj", y, experts.width, shape.width)
    if not experts.shared_hidden:
        return y
    shared = mlp(w, f"{name}.shared_expert", x, experts.shared_hidden)
    if shape.family.gated_shared_expert:
        gate = w.spared_linear(f"{name}.shared_expert_gate", x, shape.width, 1)
        shared = b.op(f"{name}.shared_gated", "Mul", shared, b.op(f"{name}.shared_sigmoid", "Sigmoid", gate))
    return b.op(f"{name}.sum", "Add", y, shared)


def _routed(w: Writer, name: str, x: str, logits: str, experts: Experts) -> str:
    b, family = w.builder, w.shape.family

    def stacked(part: str, module: str, inputs: int, outputs: int) -> tuple[str, str]:
        """The weight and the bias of all experts. The first expert's quantisation stands for the others'."""
        weight = b.weight(f"{name}.{part}.weight", experts.routed, outputs, inputs)
        w.note_packing(weight, f"{name}.0.{module}", inputs, outputs, experts.routed)
        return weight, b.weight(f"{name}.{part}.bias", experts.routed, outputs) if family.expert_bias else ""

    if family.gated:
        first = stacked("gate_up_proj", "up_proj", experts.width, 2 * experts.hidden)
    else:
        first = stacked("up_proj", "up_proj", experts.width, experts.hidden)
    return b.op(
        name,
        "MoE",
        *(x, logits, *first, *stacked("down_proj", "down_proj", experts.hidden, experts.width)),
        domain=ORT_DOMAIN,
        k=experts.chosen,
        normalize_routing_weights=1,
        activation_type=_GATED[family.activation] if family.gated else family.activation,
        swiglu_fusion=_GATE_THEN_UP if family.gated else 0,
    )
