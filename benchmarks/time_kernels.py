"""Time library kernels on an NVIDIA GPU, and write tables that `cdmpp import` reads.

    python benchmarks/time_kernels.py OUT --seconds 270

It needs only benchmarks/support/ and PyTorch with CUDA. OUT gets a CSV table for each family, a row at a time, and
run.json with the versions and the spread of repeats. zoo/measurements/README.md describes the method.
"""

import argparse
import csv
import json
import multiprocessing
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, prod
from pathlib import Path
from random import Random
from statistics import median

import torch
from support.kernel_cases import FAMILIES, MOST_ELEMENTS, STORAGE, Case, cases
from torch import Tensor

SLUGS = {"NVIDIA H100 80GB HBM3": "h100-sxm", "NVIDIA H200": "h200-sxm"}
OPERAND_SETS = 6  # at most
GRAPH_US = 1200  # long enough to hide the gap between two replays
LEAST_CALLS, MOST_CALLS = 2, 96  # in one graph
REPLAYS = 5
TUNED_PLANS = 8  # how many of cuDNN's candidates are tried for a convolution
ALIGNMENT = 512  # elements between the starts of operands
REPEATED = 0.03  # the share of cases that are timed again, for the spread
FAILURES_TO_DROP = 5
ATTEMPTS = 4
GRACE_S = 10


class Timer:
    """Operands are slices of one random buffer for each type, so a case spends no time on making its data."""

    def __init__(self) -> None:
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.benchmark_limit = TUNED_PLANS
        # Otherwise all cached memory goes back to the driver after each convolution is tuned.
        getattr(torch._C, "_cudnn_set_conv_benchmark_empty_cache", lambda _: None)(False)
        self._memory = torch.cuda.get_device_properties(0).total_memory
        self._buffers = {dtype: _random(2 * MOST_ELEMENTS, dtype) for dtype in set(STORAGE.values())}
        self.reset()

    def reset(self) -> None:
        """Start a memory pool for the graphs. It lasts while a graph uses it, and a failed capture can spoil it."""
        torch.cuda.synchronize()
        self._pool = torch.cuda.graph_pool_handle()
        self._keeper = self._capture(lambda _: self._buffers[torch.float32][:8] + 1, 1)

    def latency_us(self, case: Case) -> float:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = case.dtype == "tf32"
        sets = self._operand_sets(case)

        def call(turn: int) -> Tensor:
            return case.call(*sets[turn % len(sets)])

        if (elements := call(0).numel()) != case.output:  # this call also tunes and loads the kernel
            raise ValueError(f"the output has {elements} elements, not {case.output}")
        if torch.cuda.memory_reserved() > self._memory / 2:
            torch.cuda.empty_cache()  # which a capture cannot do for itself
        (eager_us,) = _times_us(lambda: call(1), 1)
        # An eager call of a short kernel shows the host's time, not the kernel's.
        guess_us = eager_us if eager_us > 100 else min(eager_us, 2 * case.rough_us + 2)
        calls = min(MOST_CALLS, max(LEAST_CALLS, ceil(GRAPH_US / guess_us)))
        return median(_times_us(self._capture(call, calls).replay, REPLAYS)) / calls

    def _operand_sets(self, case: Case) -> list[list[Tensor]]:
        buffer = self._buffers[STORAGE[case.dtype]]
        spans = [ceil(prod(sizes) / ALIGNMENT) * ALIGNMENT for sizes in case.operands]
        sets, start = [], 0
        for _ in range(min(OPERAND_SETS, len(buffer) // sum(spans))):
            operands = []
            for sizes, span in zip(case.operands, spans, strict=True):
                operands.append(buffer[start : start + prod(sizes)].view(sizes))
                start += span
            if case.indices:
                operands.append(torch.randperm(case.indices, device=buffer.device))
            sets.append(operands)
        return sets

    def _capture(self, call: Callable[[int], Tensor], calls: int) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool)  # torch.cuda.graph would empty the allocator's cache each time
        try:
            for turn in range(calls):
                call(turn)
        finally:
            graph.capture_end()
        return graph


def _random(elements: int, dtype: torch.dtype) -> Tensor:
    buffer = torch.empty(elements, dtype=dtype, device="cuda")
    return buffer.normal_() if dtype.is_floating_point else buffer.random_(-127, 128)


def _times_us(run: Callable[[], object], count: int) -> list[float]:
    """All runs are queued behind one that warms up, so the device does not wait for the host between them."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for event in events:
        run()
        event.record()
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in pairwise(events)]


@dataclass
class Family:
    name: str
    cases: Iterator[Case]
    share: float
    seconds: float = 0
    rows: int = 0
    failures: int = 0

    @property
    def dropped(self) -> bool:
        return self.failures >= FAILURES_TO_DROP and not self.rows


def _attempt(timer: Timer, case: Case, quiet: bool = False) -> float | None:
    try:
        return timer.latency_us(case)
    except Exception as error:
        if not quiet:
            print(f"Failed: {case.library} {case.dtype} {case.columns}: {str(error)[:200]}", flush=True)
    timer.reset()  # if the CUDA context is lost, this raises, and main starts another process
    return None


def _append(folder: Path, device: str, case: Case, latency_us: float) -> None:
    row = {"device": device, "runtime": f"{case.library}-graph", "dtype": case.dtype, "latency_us": f"{latency_us:.3f}"}
    with (folder / f"{case.table}.csv").open("a", newline="") as file:
        writer = csv.DictWriter(file, [*row, *case.columns], lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(row | case.columns)


def measure(folder: Path, device: str, seed: int, deadline: float) -> None:
    """The family that is furthest behind its share of the time goes next, so that stopping early costs all alike."""
    torch.set_grad_enabled(False)
    torch.manual_seed(seed)
    timer = Timer()
    families = [Family(name, cases(draw, Random(f"{seed} {name}")), share) for name, (draw, share) in FAMILIES.items()]
    timed: list[tuple[Case, float]] = []
    stop = deadline - REPEATED * (deadline - time.time())
    while (start := time.time()) < stop and (live := [family for family in families if not family.dropped]):
        family = min(live, key=lambda family: family.seconds / family.share)
        case = next(family.cases)
        if latency := _attempt(timer, case, quiet=family.failures >= FAILURES_TO_DROP):
            _append(folder, device, case, latency)
            timed.append((case, latency))
            family.rows += 1
        else:
            family.failures += 1
        family.seconds += time.time() - start
    for family in families:
        outcome = "dropped, as its first cases all failed" if family.dropped else f"{family.failures} failed"
        print(f"{family.name}: {family.rows} rows in {family.seconds:.0f} s, {outcome}", flush=True)
    if not timed:
        sys.exit("No kernel was timed.")
    spreads = []
    for case, first in Random(seed).sample(timed, ceil(REPEATED * len(timed))):
        if time.time() < deadline and (second := _attempt(timer, case)):
            spreads.append(max(first, second) / min(first, second) - 1)
    spreads.sort()
    points = {"median": 0.5, "p90": 0.9, "p99": 0.99} if spreads else {}
    spread = {name: round(spreads[int(point * len(spreads))], 4) for name, point in points.items()}
    rows = dict(sorted(Counter(case.table for case, _ in timed).items()))
    _record(folder, seed=seed, rows=rows, repeats=len(spreads), repeat_spread=spread)


def _record(folder: Path, **facts: object) -> None:
    path = folder / "run.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(known | facts, indent=2) + "\n")
    print(json.dumps(facts), flush=True)


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="OUT", help="a folder without tables in it")
    parser.add_argument("--seconds", type=float, default=270, help="how long to run (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the shapes (default: %(default)s)")
    parser.add_argument("--device", help="the GPU's name in `cdmpp devices`; not needed for an H100 SXM or H200")
    options = parser.parse_args()
    deadline = time.time() + options.seconds
    if not torch.cuda.is_available():
        sys.exit(f"This needs an NVIDIA GPU and a CUDA build of PyTorch. PyTorch {torch.__version__} finds no GPU.")
    gpu = torch.cuda.get_device_name()
    if not (device := options.device or SLUGS.get(gpu)):
        sys.exit(f"Give the name of the {gpu} in `cdmpp devices` with --device.")
    if any(options.out.glob("*.csv*")):
        sys.exit(f"{options.out} already holds tables. Name another folder.")
    options.out.mkdir(parents=True, exist_ok=True)
    versions = {"torch": torch.__version__, "cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    _record(options.out, gpu=gpu, driver=_driver(), **versions, seconds=options.seconds)
    context = multiprocessing.get_context("spawn")
    # A faulty kernel takes its process's CUDA context with it. The next process goes on with other shapes.
    for seed in range(options.seed, options.seed + ATTEMPTS):
        worker = context.Process(target=measure, args=(options.out, device, seed, deadline))
        worker.start()
        worker.join(deadline + GRACE_S - time.time())
        if worker.exitcode == 0:
            return
        worker.kill()
        if time.time() > deadline - GRACE_S:
            break
    sys.exit(f"The run did not end cleanly. The rows timed so far are in {options.out}.")


if __name__ == "__main__":
    main()
