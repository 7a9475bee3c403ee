"""Settings for a process that is the command line's own. A program that calls the Python API keeps its settings."""

import atexit
import gc
import io
import os
import sys

# Starting and stopping are most of what these take.
_BRIEF_COMMANDS = ("estimate", "rank", "check", "diff")
_OBJECTS_BETWEEN_COLLECTIONS = 300_000


def prepare_process(command: str) -> None:
    """Call it before NumPy and ONNX Runtime are imported: that is when they read the environment."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    _make_lost_output_fail()
    if command in _BRIEF_COMMANDS:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads spin as they start, and get no work here.
        # Imports make objects that all stay alive. Searching them for cycles, then and at exit, takes 0.15 s.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)


def _make_lost_output_fail() -> None:
    if sys.stdout is None:  # It is closed, and Python would drop what is printed. This one refuses it.
        sys.stdout = os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    elif isinstance(getattr(sys.stdout, "buffer", None), io.FileIO):
        # Under PYTHONUNBUFFERED, the rest of a write that fills the disk is dropped without an error.
        sys.stdout = os.fdopen(sys.stdout.fileno(), "w", buffering=1, encoding=sys.stdout.encoding, closefd=False)
