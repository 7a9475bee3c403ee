"""Give `calibrate --from` five rows of one source and device, and score that source's other rows.

    python benchmarks/from_timings.py [--validate]

The five are drawn at random, many times over. Jetson AGX Xavier is the test. `--validate` compares priors on the other
devices, with no Jetson among them. The engine's constants are fitted without the source that is scored.
The exit code is 1 if the target is missed.
"""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from published import FOLDER, cases_of, read_rows, sizes_of
from support.printing import print_table, verdict

from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.pricing.correction import GAP
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.predictor.trained import shipped_predictor
from cdmpp.profiler.calibrating.from_timings import PRIOR, fit_to_times, timed_model
from cdmpp.profiler.calibrating.timings import Timing
from cdmpp.profiler.calibrating.whole_models import Prior, Timed, total_us
from cdmpp.profiler.engine_fit import EngineFit
from cdmpp.zoo.lookup import find_device

GIVEN, TARGET_MAPE, TESTED = 5, 0.15, "jetson-agx-xavier"
_FEWEST_ROWS, _MOST_ROWS = 12, 30

Groups = dict[tuple[str, str], list[Timed]]


def groups(wanted: Callable[[str], bool]) -> Groups:
    rows, found = defaultdict(list), {}
    cases = cases_of(read_rows(FOLDER), shipped_predictor())
    fit = EngineFit([case.timed for case in cases])
    for row, timed, _ in cases:
        timing = Timing(0, "", row["file"], sizes_of(row), row["dtype"], timed.measured_us)
        rows[timed.source, timed.device.name].append(timing)
    for (source, name), timings in rows.items():
        if wanted(name) and len(timings) >= _FEWEST_ROWS:
            kept, device = np.random.default_rng(0).permutation(len(timings))[:_MOST_ROWS], find_device(name)
            estimator = _with_constants(fit.constants(fit.groups["source"] != source))
            found[source, name] = [timed_model(timings[i], device, estimator) for i in sorted(kept)]
    return found


def _with_constants(constants: dict[str, float]) -> Estimator:
    predictor = copy.copy(shipped_predictor())
    predictor.card = predictor.card | {"engine": predictor.card["engine"] | {"constants": constants}}
    return Estimator(find_runtime("vendor"), predictor)


def errors(name: str, models: list[Timed], prior: Prior, draws: int) -> np.ndarray:
    """For each draw: the MAPE of the other rows before and after, and the one that the command reports."""
    device, random, scores = find_device(name), np.random.default_rng(1), []

    def mape(rows: list[Timed], constants: dict[str, float]) -> float:
        return float(np.mean([abs(total_us(row.loads, constants) / row.measured_us - 1) for row in rows]))

    for _ in range(draws):
        shuffled = [models[i] for i in random.permutation(len(models))]
        given, others = shuffled[:GIVEN], shuffled[GIVEN:]
        fit = fit_to_times(given, device, Estimator(find_runtime("vendor"), shipped_predictor()), prior)
        reported = np.mean(np.abs(fit.left_out_us / [row.measured_us for row in given] - 1))
        scores.append([mape(others, {GAP: device.launch_gap_us}), mape(others, fit.constants), reported])
    return np.array(scores)


def validate() -> int:
    found = groups(lambda name: "jetson" not in name)
    priors = {f"traits may move by {width}": PRIOR._replace(others=width) for width in (0, 0.12, 0.25, 0.5)}
    priors["one factor alone"] = Prior(PRIOR.noise, {"all": 1}, 0)
    means = {x: np.mean([errors(key[1], rows, priors[x], 5) for key, rows in found.items()], (0, 1)) for x in priors}
    print_table(
        [f"Prior, on {len(found)} groups", "Before", "After"],
        ([x, f"{m[0]:.1%}", f"{m[1]:.1%}"] for x, m in means.items()),
    )
    return 0


def _within(scores: np.ndarray) -> float:
    return float(np.mean(scores[:, 1] <= TARGET_MAPE))


def main() -> int:
    found = groups(lambda name: name == TESTED)
    scores = {source: errors(name, models, PRIOR, 100) for (source, name), models in found.items()}
    rows = (
        [source, *(f"{x:.1%}" for x in (*table.mean(0), *np.quantile(table[:, 1], [0.1, 0.9]), _within(table)))]
        for source, table in scores.items()
    )
    print_table(["Source", "Before", "After", "Reported", "After, p10", "After, p90", "Draws within target"], rows)
    return verdict({f"{TARGET_MAPE:.0%} on {x}": table[:, 1].mean() <= TARGET_MAPE for x, table in scores.items()})


if __name__ == "__main__":
    sys.exit(validate() if sys.argv[1:] == ["--validate"] else main())
