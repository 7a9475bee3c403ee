"""Time the schedules that `--runtime tvm` picks among on an NVIDIA GPU, and write a log that `cdmpp import` reads.

    python benchmarks/time_schedules.py generate bundle.xz                   # needs cdmpp, but no GPU; resumes
    python benchmarks/time_schedules.py time bundle.xz ansor-h200-sxm.log    # needs CuPy and PyTorch, but no TVM

The log is in Ansor's format, and its name tells the importer the device. zoo/measurements/README.md has the method.
"""

import argparse
import functools
import json
import lzma
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.synchronize import Event
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

COMPILE_SHARE = 0.55  # of the time, at most
REPEAT_S = 0.01  # less where the time that is left does not allow it
REPEATS_PER_CASE = 6  # what a case takes in all, with loading, checking and warming up
COMPILE_ERROR, RUN_ERROR, WRONG_ANSWER = 3, 4, 5  # Ansor's codes
HARDWARE = [-1, 16, 64, 49152, 2147483647, 1024, 8, 32]  # Ansor's limits for any NVIDIA GPU
# These kernels use nothing from the C++ library, whose headers take NVRTC longer than a kernel does.
LIBRARY_HEADERS = re.compile(r"#ifdef __CUDACC_RTC__\n.*?\n#endif\n", re.DOTALL)
INTEGERS = "using int64_t = long long;\nusing uint64_t = unsigned long long;\nusing uint32_t = unsigned;\n"


class Case(NamedTuple):
    workload: dict[str, Any]
    program: dict[str, Any]
    cubin: Path  # empty if the source does not compile, and missing if there was no time to try


def read_bundle(bundle: Path) -> list[dict[str, Any]]:
    with lzma.open(bundle, "rt") as lines:
        return [json.loads(line) for line in lines]


@functools.cache
def _include_options() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import get_cuda_path

    folders = [find_nvidia_header_directory(name) for name in ("cudart", "cccl", "nvcc")]
    toolkit = get_cuda_path() or "/usr/local/cuda"
    return [f"-I{folder}" for folder in (*folders, f"{toolkit}/include", f"{toolkit}/include/cccl") if folder]


def _compile(architecture: str, job: tuple[str, Path]) -> str:
    """Write the cubin, and return the compiler's complaint if it has one."""
    from cupy.cuda import nvrtc

    source, cubin = job
    program = nvrtc.createProgram(LIBRARY_HEADERS.sub(INTEGERS, source, count=1), "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={architecture}", "-std=c++17", "-w", *_include_options()])
        binary, complaint = nvrtc.getCUBIN(program) + b"\0", ""  # CuPy drops the last byte, as if it were text
    except nvrtc.NVRTCError as error:
        binary, complaint = b"", f"{error} {nvrtc.getProgramLog(program)}"
    nvrtc.destroyProgram(program)
    cubin.with_suffix(".part").write_bytes(binary)
    cubin.with_suffix(".part").rename(cubin)
    return complaint


def compile_all(cases: list[Case], architecture: str, deadline: float) -> None:
    """In shuffled order, so that running out of time costs every workload alike."""
    jobs = Random(0).sample([(case.program["source"], case.cubin) for case in cases], len(cases))
    complaints: Counter[str] = Counter()
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        results = pool.imap_unordered(functools.partial(_compile, architecture), jobs)
        try:
            for _ in jobs:
                complaints[results.next(max(0, deadline - time.time()))[:300]] += 1
        except multiprocessing.TimeoutError:
            print("The time for compiling ran out.")
    print(f"Compiled {complaints.pop('', 0)} of {len(jobs)}. Failures: {complaints.most_common(3)}", flush=True)


def _append(log: Path, case: Case, architecture: str, costs: list[float] | int, seconds: float = 0) -> None:
    """`costs` may be an error's code instead."""
    task = [case.workload["key"], f"cuda -keys=cuda,gpu -arch={architecture}", HARDWARE, "", 0, []]
    outcome = [[1e10], costs] if isinstance(costs, int) else [[float(f"{cost:.5g}") for cost in costs], 0]
    record = {"i": [task, [[], case.program["steps"]]], "r": [*outcome, round(seconds, 3), int(time.time())]}
    with log.open("a") as file:
        file.write(json.dumps(record | {"v": "v0.6"}, separators=(",", ":")) + "\n")


def _pending(cases: list[Case], log: Path) -> list[Case]:
    """Each case that was reached has one line, in order."""
    return [case for case in cases if case.cubin.exists()][len(log.read_text().splitlines()) :]


def measure(cases: list[Case], log: Path, architecture: str, compiled: Event, deadline: float) -> None:
    """It starts up while the compilers run, but times nothing until they have stopped."""
    import torch
    from support import schedule_timer

    schedule_timer.open_gpu()
    compiled.wait()
    pending, bench, key = _pending(cases, log), None, None
    for number, case in enumerate(pending):
        if (start := time.time()) > deadline:
            return
        if not case.cubin.stat().st_size:
            _append(log, case, architecture, COMPILE_ERROR)
            continue
        repeat_s = min(REPEAT_S, (deadline - start) / (len(pending) - number) / REPEATS_PER_CASE)
        costs: list[float] | int
        try:
            if bench is None or key != case.workload["key"]:
                bench, key = schedule_timer.Bench(case.workload), case.workload["key"]
            costs = bench.costs(case.program, case.cubin, repeat_s) or WRONG_ANSWER
        except Exception as error:
            print(f"Failed: {case.workload['key']}: {error!r:.200}", flush=True)
            torch.cuda.synchronize()  # if the CUDA context is lost, this raises, and another process goes on
            costs = RUN_ERROR
        _append(log, case, architecture, costs, time.time() - start)


def time_bundle(bundle: Path, log: Path, folder: Path, seconds: float) -> None:
    start, deadline = time.time(), time.time() + seconds
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader", "--id=0"]
    try:
        gpu = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        sys.exit("This needs an NVIDIA GPU, and nvidia-smi finds none.")
    print(gpu, flush=True)
    architecture = "sm_" + gpu.split()[-1].replace(".", "")
    cases = [
        Case(workload, program, folder / f"{i}-{j}.cubin")
        for i, workload in enumerate(read_bundle(bundle))
        for j, program in enumerate(workload["programs"])
    ]
    log.touch()
    context = multiprocessing.get_context("spawn")
    compiled = context.Event()
    while time.time() < deadline:
        worker = context.Process(target=measure, args=(cases, log, architecture, compiled, deadline), daemon=True)
        worker.start()
        if not compiled.is_set():
            compile_all(cases, architecture, start + COMPILE_SHARE * seconds)
            print(f"Timing starts after {time.time() - start:.0f} s.", flush=True)
            compiled.set()
        worker.join(max(0, deadline + 2 - time.time()))
        status = worker.exitcode
        worker.kill()
        if not status or not (pending := _pending(cases, log)):
            break
        _append(log, pending[0], architecture, RUN_ERROR)  # A faulty kernel took its process with it.
    errors = Counter(json.loads(line)["r"][1] for line in log.read_text().splitlines())
    print(f"Timed {errors.pop(0, 0)} of {len(cases)} in {time.time() - start:.0f} s. Errors by code: {dict(errors)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    stages = parser.add_subparsers(dest="stage", required=True)
    generate = stages.add_parser("generate", help="draw workloads and schedules, and add their CUDA source to a bundle")
    generate.add_argument("bundle", type=Path)
    generate.add_argument("--workloads", type=int, default=100, help="default: %(default)s")
    generate.add_argument("--schedules", type=int, default=28, help="for each workload (default: %(default)s)")
    generate.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    timing = stages.add_parser("time", help="compile, check and time a bundle")
    timing.add_argument("bundle", type=Path)
    timing.add_argument("log", type=Path, help="a new file")
    timing.add_argument("--seconds", type=float, default=190, help="how long to run at most (default: %(default)s)")
    options = parser.parse_args()
    if options.stage == "generate":
        from support.schedule_bundle import extend

        done = {workload["key"] for workload in read_bundle(options.bundle)} if options.bundle.exists() else set()
        extend(options.bundle, done, options.workloads, options.schedules, options.seed)
    elif not options.bundle.is_file():
        sys.exit(f"There is no bundle at {options.bundle}. The stage `generate` makes one.")
    elif options.log.exists():
        sys.exit(f"{options.log} exists already. Name another log.")
    else:
        with tempfile.TemporaryDirectory() as folder:
            time_bundle(options.bundle, options.log, Path(folder), options.seconds)


if __name__ == "__main__":
    main()
