"""Start ONNX Runtime's sessions: on a provider, with the reason if it does not load, or plainly for a reference."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.lowering.to_onnx import to_onnx
from cdmpp.e2e.passes.convert import converted
from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring.host import Setup, provider_name
from cdmpp.profiler.measuring.operands import Array

_STDERR = 2
_ONLY_FATAL_ERRORS = 4
_TF32_SWITCH = "NVIDIA_TF32_OVERRIDE"
_LOGGED_ERROR = re.compile(r"\[E:onnxruntime:[^\]]*\] (?:.*\[ONNXRuntimeError\] : \d+ : \w+ : )?([^\n\x1b]+)")


def open_session(setup: Setup, model: bytes, options: Any, provider_options: Mapping[str, Any]) -> Any:
    import onnxruntime

    names = {provider_name(name): name for name in onnxruntime.get_available_providers()}
    providers = {names[setup.provider]: dict(provider_options)}
    if setup.on_nvidia and "cuda" in names:  # TensorRT leaves to it what it cannot run.
        onnxruntime.preload_dlls()
        providers[names["cuda"]] = {"use_tf32": int(setup.tf32)}
    # ONNX Runtime only logs which library is missing. It then goes on with the CPU, or raises a vaguer error.
    with _captured_stderr() as log:
        try:
            session = onnxruntime.InferenceSession(model, options, list(providers.items()), enable_fallback=0)
        except Exception:
            if "Failed to load library" not in (cause := _first_error(log)):
                raise
        else:
            if names[setup.provider] in session.get_providers():
                return session
            cause = _first_error(log) or "it gives no reason"
    raise DeviceError(f"ONNX Runtime cannot load its provider {setup.provider}: {cause}. See docs/measuring.md.")


def switch_tf32(*, on: bool) -> None:
    """The TensorRT provider has no option for it. NVIDIA's libraries all obey this variable, if it is set first."""
    if on:
        os.environ.pop(_TF32_SWITCH, None)
    else:
        os.environ[_TF32_SWITCH] = "0"


@contextlib.contextmanager
def _captured_stderr() -> Iterator[IO[bytes]]:
    """Native code writes to the descriptor, past `sys.stderr`."""
    with tempfile.TemporaryFile() as log, os.fdopen(os.dup(_STDERR), "wb") as original:
        os.dup2(log.fileno(), _STDERR)
        try:
            yield log
        finally:
            os.dup2(original.fileno(), _STDERR)


def _first_error(log: IO[bytes]) -> str:
    log.seek(0)
    match = _LOGGED_ERROR.search(log.read().decode(errors="replace"))
    return match[1].rstrip(". ") if match else ""


def session_options(threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _ONLY_FATAL_ERRORS
    return options


def run_plainly(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The graph's outputs on the CPU, in fp32, and with no optimisation."""
    import onnxruntime

    graph, options = converted(graph, "fp32"), session_options(threads=1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = to_onnx(graph).SerializeToString()
    feeds = {name: x.astype(graph.tensors[name].dtype) for name, x in zip(graph.leaves, inputs, strict=True)}
    return list(onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feeds))
