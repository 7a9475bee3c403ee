"""Try each change on a model, and keep those that gain."""

from cdmpp.advising.advice import LEAST_GAIN, Advice, Suggestion
from cdmpp.advising.changes import KINDS, Change, Subject
from cdmpp.advising.trial import Trial
from cdmpp.e2e.case import Case
from cdmpp.estimating.model import OpenModel, PathLike, Study, Target
from cdmpp.result import FORMAT_VERSION

_LAYERS_NAMED = 3
_MORE_FALLBACK = 0.001  # of the old latency. A change with this much more rests on a guess.
_SHARED_FIELDS = ("model", "device", "device_title", "runtime", "dtype", "batch", "latency_ms", "interval_ms")


def advise(opened: OpenModel, target: Target, case: Case, *, strict: bool, predictor: PathLike | None) -> Advice:
    run = opened.run(target, case, strict=strict)
    before = run.study()
    now, subject = before.estimate, Subject(opened, target, predictor, run, before.estimate)
    found = (_suggestion(before, change) for kind in KINDS for change in kind(subject))
    return Advice(
        FORMAT_VERSION,
        **{name: getattr(now, name) for name in _SHARED_FIELDS},
        transfer_ms=now.transfer_ms,
        suggestions=tuple(sorted(filter(None, found), key=lambda suggestion: -suggestion.gain)),
        assumptions=now.assumptions,
        warnings=now.warnings,
    )


def _suggestion(before: Study, change: Change) -> Suggestion | None:
    """None if it gains too little, stops the model from fitting, or gains by moving work to a fallback price."""
    trial = Trial(before, change.run.study(), with_copies=change.kind == "copies")
    old, new = before.estimate, trial.after.estimate
    guessed = (new.fallback_share * trial.item_ms(new)) / trial.item_ms(old) - old.fallback_share
    if trial.gain < LEAST_GAIN or (old.fits and not new.fits) or guessed > _MORE_FALLBACK:
        return None
    low, high = trial.gain_interval
    return Suggestion(
        kind=change.kind,
        change=change.text if new.fits else f"{change.text} It still does not fit in memory.",
        settings=change.settings,
        widths=change.widths,
        layers=change.layers or trial.layers(_LAYERS_NAMED),
        gain=round(trial.gain, 6),
        gain_interval=(round(low, 6), round(high, 6)),
        latency_ms=new.latency_ms,
        batch=new.batch,
        transfer_ms=new.transfer_ms,
        peak_memory_bytes=new.peak_memory_bytes,
    )
