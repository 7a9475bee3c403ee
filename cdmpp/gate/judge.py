"""Estimate each case, beside its old model or its entry in the baseline."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cdmpp.comparing.comparison import Side, at_same_sizes
from cdmpp.e2e.loading.shared_flags import Flag, refuse_strays
from cdmpp.errors import DataError, ModelError, some_of
from cdmpp.estimating.model import OpenModel
from cdmpp.gate.baseline import Baseline, Entry, entry_of
from cdmpp.gate.old_models import OldModels
from cdmpp.gate.plan import Gate, place_of
from cdmpp.gate.upgrade import difference
from cdmpp.gate.verdicts import Verdict
from cdmpp.result import Notice


def judge(
    gates: Sequence[Gate],
    baseline: Baseline | None,
    against: str | None,
    objects: Mapping[str, OpenModel],
    *,
    update: bool,
) -> list[Verdict]:
    """`objects` has the models that are no files, by the names that stand for them."""
    old_models = None if against is None else OldModels(against, gates, objects.get(against))
    strays: list[dict[Flag, str]] = []
    verdicts: dict[tuple[str, Entry], Verdict] = {}
    for model in dict.fromkeys(gate.model for gate in gates):
        opened = objects.get(model) or OpenModel(model)
        before = old_models.open(opened) if old_models else None
        strays += [side.strays for side in dict.fromkeys((opened, before)) if side]
        for gate in (gate for gate in gates if gate.model == model):
            side = Side(opened, gate.target, gate.case, strict=gate.strict)
            for flag in (flag for flag in gate.own_flags if flag in opened.strays):
                raise ModelError(f"{model}: {opened.strays[flag]}")
            if baseline:
                verdict = _beside_entry(gate, side, baseline, update=update)
            else:
                verdict = _beside_model(gate, side, before)
            if old_models and not before:
                verdict = replace(
                    verdict, old_warnings=(Notice("absent", f"{against} lacks it, so only its budget holds."),)
                )
            if earlier := verdicts.get(key := (place_of(model), verdict.new)):  # A case listed twice keeps both limits.
                verdict = replace(verdict, gate=_tighter(gate, earlier.gate))
            verdicts[key] = verdict
    refuse_strays(strays)
    if old_models:
        old_models.refuse_self_comparison()
    if baseline and not update and (missing := [verdict for verdict in verdicts.values() if not verdict.old]):
        held = [entry.name for entry in baseline.entries if entry.model == missing[0].new.model] or [
            entry.name for entry in baseline.entries
        ]
        has = f" It has {some_of([f'({name})' for name in held], 3)}." if held else ""
        raise DataError(f"The baseline {baseline.path} has no case for {missing[0].name}.{has} Add it with --update.")
    return list(verdicts.values())


def accepting(verdicts: Sequence[Verdict], *, changes_too: bool) -> list[Verdict]:
    """An update that meets a stale case is a refresh. It takes no changed model, which the upgrade would hide."""
    takes_all = changes_too or not any(verdict.stale for verdict in verdicts)
    return [replace(verdict, updating=True, accepted=takes_all or not verdict.difference) for verdict in verdicts]


def _beside_model(gate: Gate, side: Side, before: OpenModel | None) -> Verdict:
    old, warnings = None, tuple[Notice, ...]()
    if before:
        old_side = Side(before, gate.target, gate.case, strict=False)
        at_same_sizes(old_side, side)
        old_study = old_side.study()
        old, warnings = entry_of(before.label, side.case, old_study, old_side.basis), old_study.estimate.warnings
    study = side.study()
    return Verdict(gate, study.estimate, entry_of(gate.model, side.case, study, side.basis), old, warnings)


def _beside_entry(gate: Gate, side: Side, baseline: Baseline, *, update: bool) -> Verdict:
    """An update records the sizes that the model states, so only open ones follow the baseline."""
    entry, study = functools.partial(entry_of, baseline.written(gate.model), side.case), side.study()
    old, basis = baseline.find(entry(study, side.basis), gate.model), side.basis
    if old and old.basis:
        (side.fill_open_sizes if update else side.take_sizes)(old.basis)
        study = study if side.basis == basis else side.study()
    new = entry(study, side.basis)
    changed = difference(old, new, from_config=side.from_config) if old else None
    return Verdict(gate, study.estimate, new, old, difference=changed)


def _tighter(*gates: Gate) -> Gate:
    budget_ms = min((gate.budget_ms for gate in gates if gate.budget_ms), default=None)
    return replace(gates[0], tolerance=min(gate.allowed_growth for gate in gates), budget_ms=budget_ms)
