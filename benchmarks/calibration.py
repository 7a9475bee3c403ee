"""Hold calibrated devices' estimates against `cdmpp measure`, on networks that no calibration or training saw.

    python benchmarks/calibration.py RESULTS.json DEVICE... [--runtime onnxruntime] [--set test] [--networks NAME...]

Every case is measured once in each of several passes, on the first DEVICE's threads. An estimate is scored against
each pass and against their mean. Each pass against the next is the noise floor. RESULTS.json keeps the times, so a run
goes on where it stopped. The exit code is 1 if the first DEVICE misses the target.
"""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from support.cpu_networks import NETWORKS, dims_of, path_of
from support.printing import percent, print_table, verdict

import cdmpp
from cdmpp.commands.common import without_torch
from cdmpp.predictor.metrics import error_summary

TARGETS = {"onnxruntime": 0.10, "tvm": 0.15}


def measure(network: str, batch: int, device: str, runtime: str) -> float:
    path = path_of(network)
    flags = [f"--batch={batch}", f"--runtime={runtime}", *(f"--dim={k}={v}" for k, v in dims_of(path).items())]
    command = [sys.executable, "-m", "cdmpp", "measure", path, "--device", device, *flags, "--format=json"]
    return float(json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["measured_ms"])


def estimate(network: str, batch: int, device: str, runtime: str) -> cdmpp.Estimate:
    with without_torch():
        return cdmpp.estimate(path := path_of(network), device, batch=batch, dims=dims_of(path), runtime=runtime)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("devices", nargs="+")
    parser.add_argument("--runtime", choices=TARGETS, default="onnxruntime")
    parser.add_argument("--set", choices=NETWORKS, default="test")
    parser.add_argument("--networks", nargs="+", help="in place of a set")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--passes", type=int, default=4)
    args = parser.parse_args()
    cases = list(itertools.product(args.networks or NETWORKS[args.set], args.batches))
    times = json.loads(args.results.read_text()) if args.results.exists() else {}
    for number, (network, batch) in itertools.product(range(args.passes), cases):
        if len(passes := times.setdefault(f"{network} {batch}", [])) <= number:
            passes.append(measure(network, batch, args.devices[0], args.runtime))
            args.results.write_text(json.dumps(times))

    measured = np.array([times[f"{network} {batch}"][: args.passes] for network, batch in cases])
    results = {device: [estimate(x, batch, device, args.runtime) for x, batch in cases] for device in args.devices}
    estimates = {device: np.array([[x.latency_ms] for x in column]) for device, column in results.items()}
    rows = (
        [network, str(batch), *(f"{of(measured[i]):.2f}" for of in (np.min, np.mean, np.max))]
        + [f"{column[i, 0] / measured[i].mean() - 1:+.0%}" for column in estimates.values()]
        for i, (network, batch) in enumerate(cases)
    )
    print_table(["Network", "Batch", "Least ms", "Mean ms", "Most ms", *args.devices], rows)
    scores = {device: error_summary(column, measured) for device, column in estimates.items()}
    scores |= {f"{name}, to the mean": error_summary(x[:, 0], measured.mean(1)) for name, x in estimates.items()}
    # Fitted on the scored times, so it is no accuracy. It is what a machine's change of pace does not explain.
    levelled = (first := estimates[args.devices[0]][:, 0]) * np.median(measured.mean(1) / first)
    scores[f"{args.devices[0]}, to the mean, less its bias"] = error_summary(levelled, measured.mean(1))
    if args.passes > 1:
        scores["measured against measured"] = error_summary(np.roll(measured, 1, 1), measured)
        scores["odd passes against even"] = error_summary(measured[:, ::2].mean(1), measured[:, 1::2].mean(1))
    ranges = {device: np.array([x.interval_ms for x in column]) for device, column in results.items()}
    inside = {name: f"{np.mean((x[:, :1] <= measured) & (measured <= x[:, 1:])):.0%}" for name, x in ranges.items()}
    figures = ("mape", "median_ape", "within_10", "within_20", "bias")
    rows = ([name, *percent(score, *figures), inside.get(name, "")] for name, score in scores.items())
    print_table(["", "MAPE", "Median", "In 10%", "In 20%", "Bias", "In interval"], rows)
    target = TARGETS[args.runtime]
    return verdict({f"a MAPE of at most {target:.0%}": scores[args.devices[0]]["mape"] <= target})


if __name__ == "__main__":
    sys.exit(main())
