"""Check and time one workload's compiled kernels on the GPU, for time_schedules.py."""

import json
from itertools import pairwise
from math import ceil, nan
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import torch

from support.schedule_references import agrees, reference

REPEATS = 3
GRAPH_S = 2e-3  # long enough to hide the gap between two replays
MOST_LAUNCHES = 128  # in one graph


def open_gpu() -> None:
    torch.backends.cudnn.enabled = False  # it takes longer to load than all the references take without it
    torch.zeros(1, device="cuda")


class Bench:
    """As in Ansor, every launch reads the same tensors, so small ones stay in L2."""

    def __init__(self, workload: dict[str, Any]) -> None:
        dtype = getattr(torch, json.loads(workload["key"])[1])
        self._inputs = {
            name: torch.randn(size, dtype=dtype, device="cuda") for name, size in workload["inputs"].items()
        }
        self._out = torch.empty(workload["output"], dtype=dtype, device="cuda")
        self._wanted = reference(workload["key"], list(self._inputs.values()))
        self._terms = workload["terms"]
        self._stream = cupy.cuda.Stream(non_blocking=True)

    def costs(self, program: dict[str, Any], cubin: Path, repeat_s: float) -> list[float] | None:
        """Seconds for one launch, from each repeat. None if the output is wrong."""
        module = cupy.RawModule(path=str(cubin))
        kernel = module.get_function("main_kernel")
        pointers = tuple(np.uint64(self._inputs.get(name, self._out).data_ptr()) for name in program["arguments"])

        def launch() -> None:
            kernel((program["blocks"],), (program["threads"],), pointers)

        self._out.fill_(nan)
        torch.cuda.synchronize()
        with self._stream:
            (guess,) = self._seconds(launch, 1, 1)
        if not agrees(self._out, self._wanted, self._terms):
            return None
        launches = min(MOST_LAUNCHES, ceil(GRAPH_S / guess))
        with self._stream:
            self._stream.begin_capture()
            try:
                for _ in range(launches):
                    launch()
            finally:
                graph = self._stream.end_capture()
            (guess,) = self._seconds(graph.launch, 1, 1)
            return [time / launches for time in self._seconds(graph.launch, max(1, round(repeat_s / guess)), REPEATS)]

    def _seconds(self, run: Any, calls: int, repeats: int) -> list[float]:
        """All calls are queued behind one that warms up, so the device does not wait for the host between them."""
        events = [cupy.cuda.Event() for _ in range(repeats + 1)]
        for event in events:
            for _ in range(1 if event is events[0] else calls):
                run()
            event.record(self._stream)
        self._stream.synchronize()
        return [cupy.cuda.get_elapsed_time(start, end) / 1e3 / calls for start, end in pairwise(events)]
