"""RNN, GRU and LSTM as libraries run them: one product for the inputs of all steps, and then the steps."""

from cdmpp.e2e.operators.site import Rule, Site

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def recurrent(s: Site, cell: str, projected: str, weights: str) -> list[str]:
    """The outputs of a node with the attributes and optional inputs of ONNX's operator `cell`.

    `projected` is the input's product, as [steps, batch, directions * gates * hidden] or with the batch first if the
    layout says so. `weights` are the recurrent ones, as [directions, gates * hidden, hidden]. Every sequence is taken
    to have the full length.
    """
    (directions, width, hidden), batch_first, dtype = s.shape(weights), s.attr("layout", 0), s.dtype(projected)
    if width != GATES[cell] * hidden or directions != (2 if s.attr("direction") == "bidirectional" else 1):
        raise s.mismatch("the weights do not suit the hidden size or the direction")

    def steps_first(x: str) -> str:
        return s.transpose(x, 1, 0, 2) if batch_first else x

    bias = s.input(3) or s.filled([directions, 2 * width], 0, dtype)
    gates = steps_first(s.add(projected, s.input(3) and s.reshape(s.slice(bias, 1, 0, width), -1)))
    steps, batch, _ = s.shape(gates)
    state = directions, batch, hidden
    first = [steps_first(s.inputs[i]) if s.input(i) else s.filled(state, 0, dtype) for i in (5, 6)]
    if any(s.shape(x) != state for x in first):
        raise s.mismatch("the initial state does not suit the input")
    inputs = [s.reshape(gates, steps, batch, directions, width), *first, weights, s.slice(bias, 1, width, 2 * width)]
    attrs = {
        "cell": cell,
        "backwards": s.attr("direction") == "reverse",
        "activations": tuple(s.attr("activations", _ACTIVATIONS[cell] * directions)),
        "alphas": tuple(s.attr("activation_alpha", ())),
        "betas": tuple(s.attr("activation_beta", ())),
        "clip": s.attr("clip"),
        "coupled": s.attr("input_forget", 0),
        "reset_last": s.attr("linear_before_reset", 0),
    }
    shapes = {"all": (steps, batch, directions, hidden), "hidden": state, "cell": state}
    typed = [(f"{s.origin.name} ({part})", shape, dtype) for part, shape in shapes.items()]
    peepholes = [s.inputs[7]] if s.input(7) else []
    every, *last = s.write("Recurrence", inputs + peepholes, typed, attrs)
    return [s.transpose(every, *((1, 0, 2, 3) if batch_first else (0, 2, 1, 3))), *map(steps_first, last)]


def _layer(s: Site) -> list[str]:
    weights = s.transpose(s.reshape(s.inputs[1], -1, s.shape(1)[2]), 1, 0)
    return recurrent(s, s.op_type, s.op("MatMul", s.inputs[0], weights), s.inputs[2])


RULES: dict[str, Rule] = dict.fromkeys(GATES, _layer)
