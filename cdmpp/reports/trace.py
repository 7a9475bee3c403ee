"""An estimate's timeline in Chrome's trace format, with a track for each execution unit."""

import json
from typing import Any

from cdmpp.output.quantities import natural
from cdmpp.result import Estimate

_ARGUMENTS = ("nodes", "ops", "shape", "dtype", "bound", "source", "critical", "flops", "bytes", "phase", "runs")


def chrome_trace(result: Estimate) -> str:
    tracks = {unit: i for i, unit in enumerate(sorted({kernel.unit for kernel in result.kernels}, key=natural), 1)}
    title = f"{result.model} on {result.device} (estimated)"
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "pid": 1, "tid": 0, "args": {"name": title}}]
    events += [{"ph": "M", "name": "thread_name", "pid": 1, "tid": i, "args": {"name": x}} for x, i in tracks.items()]
    busy_until = dict.fromkeys(tracks, 0)
    for kernel in result.kernels:
        # Viewers count whole nanoseconds, and drop a slice that rounding has pushed into the one before.
        start = max(round(kernel.start_us * 1e3), busy_until[kernel.unit])
        end = busy_until[kernel.unit] = max(round((kernel.start_us + kernel.latency_us) * 1e3), start + 1)
        events.append(
            {
                "ph": "X",
                "name": kernel.name,
                "cat": kernel.kind,
                "pid": 1,
                "tid": tracks[kernel.unit],
                "ts": start / 1e3,
                "dur": (end - start) / 1e3,
                "args": {name: value for name in _ARGUMENTS if (value := getattr(kernel, name)) is not None},
            }
        )
    about = {name: getattr(result, name) for name in ("model", "device", "runtime", "latency_ms", "estimator_id")}
    lines = ",\n".join(map(json.dumps, events))
    return f'{{"traceEvents": [\n{lines}\n],\n"displayTimeUnit": "ns",\n"otherData": {json.dumps(about)}}}\n'
