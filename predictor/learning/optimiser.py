"""Muon (Jordan et al., 2024) for the weight matrices, and AdamW for the rest.

Muon takes about a third of the steps that AdamW alone needs for the same error. PyTorch's own works in bfloat16, which
most CPUs emulate.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from cdmpp.predictor.settings import Settings

_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 4
_NARROWEST = 16  # a matrix with a shorter side is left to AdamW
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class Optimiser:
    def __init__(self, parameters: Sequence[nn.Parameter], settings: Settings) -> None:
        self._parameters, self._settings = parameters, settings
        self._momenta = {p: torch.zeros_like(p) for p in parameters if p.ndim == 2 and min(p.shape) >= _NARROWEST}
        self._adam = torch.optim.AdamW([p for p in parameters if p not in self._momenta], weight_decay=0, fused=True)

    @torch.no_grad()
    def step(self, share: float) -> None:
        """Apply and clear the gradients, at a share of the full rates."""
        nn.utils.clip_grad_norm_(self._parameters, 2.0, foreach=True)
        self._adam.param_groups[0]["lr"] = share * self._settings.learning_rate
        self._adam.step()
        rate = share * self._settings.matrix_rate
        for matrix, momentum in self._momenta.items():
            if matrix.grad is not None:
                momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
                update = _orthogonalised(matrix.grad.lerp(momentum, _MOMENTUM))
                scale = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
                matrix.mul_(1 - rate * self._settings.weight_decay).sub_(update, alpha=rate * scale)
        for parameter in self._parameters:
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        """The weights, and all else that the next step depends on."""
        state: dict[str, Tensor] = {}
        for i, p in enumerate(self._parameters):
            own = {"momentum": self._momenta[p]} if p in self._momenta else self._adam.state[p]
            state |= {f"{i}.{name}": tensor.detach() for name, tensor in {"value": p, **own}.items()}
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for i, p in enumerate(self._parameters):
            p.data.copy_(state[f"{i}.value"])
            if p in self._momenta:
                self._momenta[p].copy_(state[f"{i}.momentum"])
            elif f"{i}.step" in state:
                self._adam.state[p] = {name: state[f"{i}.{name}"] for name in _ADAM_STATE}


def _orthogonalised(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    x: Tensor = matrix / (matrix.norm() + 1e-9)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
