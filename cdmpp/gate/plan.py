"""Which cases to check, from the command line and the config together."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cdmpp.e2e.case import DEFAULTS, Case, every_case, flag_of
from cdmpp.e2e.formats.names import HUB
from cdmpp.e2e.loading.shared_flags import Flag
from cdmpp.e2e.runtimes import runtime_for
from cdmpp.errors import Error
from cdmpp.estimating.model import Target, device_of, target_of
from cdmpp.gate.config import Config, Values
from cdmpp.gate.limits import DEFAULT_TOLERANCE


@dataclass(frozen=True)
class Gate:
    """One model at one case on one device, with the limits that it has to meet."""

    model: str
    target: Target
    case: Case
    strict: bool
    tolerance: float | None
    budget_ms: float | None
    own_flags: tuple[Flag, ...]  # that a case of the config gives this model alone, and so have to match it

    @property
    def allowed_growth(self) -> float:
        return DEFAULT_TOLERANCE if self.tolerance is None else self.tolerance

    @property
    def identity(self) -> tuple[object, ...]:
        return place_of(self.model), self.target.device, self.target.estimator.runtime.name, self.case


def place_of(model: str) -> str:
    """The same for every path to the model. A link to a model is a model of its own: it can be pointed elsewhere."""
    if model.lower().startswith("zoo:"):
        return "zoo:" + re.sub(r"[\W_]+", "_", model[4:].lower())
    if model.lower().startswith(HUB):
        return model.lower()
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(model)))  # noqa: PTH100, PTH111
    return os.path.join(os.path.realpath(folder), name)  # noqa: PTH118


def plan(models: Sequence[str], flags: Values, config: Config) -> list[Gate]:
    """`flags` are those that were given. They beat a case's own values, which beat those at the config's top."""
    defining = [name for name in (*DEFAULTS, "runtime") if name in flags]
    if not models and not config.cases:
        where = f"{config.path} has no [[cases]]" if config.path else "no cdmpp.toml or [tool.cdmpp] lists any"
        raise Error(f"There is nothing to check: no MODEL is given, and {where}.")
    if not models and defining:
        raise Error(f"{flag_of(defining[0])} needs a MODEL. The cases of {config.path} have their own settings.")
    overrides = {name: value for name, value in flags.items() if name not in (*defining, "devices")}
    devices = [device_of(name) for name in flags.get("devices", ())]
    wanted = {place_of(model) for model in models}
    listed: list[Gate] = []
    for case in config.cases:
        values = _layered({"devices": devices}, config.defaults, case, overrides)
        values["models"] = [x for x in values["models"] if not models or place_of(x) in wanted]
        listed += _gates(values, case if len(case.get("models", ())) == 1 else {})
    chosen = [gate for gate in listed if not devices or gate.target.device in devices]
    if not models:
        if missing := [device for device in devices if all(gate.target.device != device for gate in chosen)]:
            raise Error(f"No case of {config.path} is on {missing[0].name}.")
        return chosen

    gates = []
    for model in {place_of(model): model for model in models}.values():
        own = [gate for gate in listed if place_of(gate.model) == place_of(model)]
        if own and not defining:
            gates += [gate for gate in own if gate in chosen]
            others = [device for device in devices if all(gate.target.device != device for gate in own)]
            if not others:
                continue
        else:
            others = devices or config.defaults.get("devices") or [gate.target.device for gate in own]
        for gate in _gates(_layered(config.defaults, flags, {"models": [model], "devices": others}), {}):
            twin = next((other for other in own if other.identity == gate.identity), gate)
            gates.append(replace(twin, model=model))
    return gates


def _layered(*layers: Values) -> Values:
    values = {name: value for layer in layers for name, value in layer.items()}
    return values | {
        name: {k: v for layer in layers for k, v in layer.get(name, {}).items()} for name in ("dims", "shapes")
    }


def _gates(values: Values, own: Values) -> Iterator[Gate]:
    if values["models"] and not values.get("devices"):
        raise Error(f"No device is named for {values['models'][0]}. Add --device, or `device` to the config.")
    own_flags = tuple((kind, name) for kind in ("dims", "shapes") for name in own.get(kind, ()))
    cases = every_case(values)
    for model in values["models"]:
        for case in cases:
            for device in values["devices"]:
                target = target_of(device, runtime_for(values), values.get("predictor"))
                tolerance, budget = values.get("tolerance"), values.get("budget_ms")
                yield Gate(model, target, case, values.get("strict", False), tolerance, budget, own_flags)
