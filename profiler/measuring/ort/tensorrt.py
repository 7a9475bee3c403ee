"""The options of ONNX Runtime's TensorRT provider, and its cache of engines."""

import contextlib
import hashlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
from filelock import FileLock

from cdmpp.e2e.programs.ast_cache import cache_folder
from cdmpp.profiler.measuring import nvidia
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.operands import Array

_MOST_BYTES = 4 * 2**30  # of engines beside the one in use
_COMPLETE = "complete"  # a file in an engine's folder, written once the engine has run


@contextlib.contextmanager
def engine_options(
    setup: Setup, model: onnx.ModelProto, weights: Mapping[str, Array], feeds: Mapping[str, Array]
) -> Iterator[dict[str, Any]]:
    """The block has to open the session and run it once, since open shapes put the build off until then.

    One process builds at a time, because TensorRT chooses its kernels by timing them.
    """
    root = cache_folder() / "tensorrt"
    folder = root / _key(setup, model, weights, feeds)
    has_fp16 = any(array.dtype == "float16" for array in feeds.values())
    has_fp16 |= any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root.with_suffix(".lock")):
        if not (folder / _COMPLETE).exists():  # Its build was cut short, or it failed to load.
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        (folder / _COMPLETE).unlink(missing_ok=True)
        _evict(root, folder)
        yield {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder), "trt_fp16_enable": has_fp16}
        (folder / _COMPLETE).touch()


def _key(setup: Setup, model: onnx.ModelProto, weights: Mapping[str, Array], feeds: Mapping[str, Array]) -> str:
    """ONNX Runtime would take a cached engine for any graph with the same names, so each gets a folder of its own."""
    import onnxruntime

    shapes = {name: array.shape for name, array in feeds.items()}
    key = hashlib.sha256(repr((setup.tf32, onnxruntime.__version__, nvidia.describe_gpu(), shapes)).encode())
    key.update(model.SerializeToString())
    for array in weights.values():
        key.update(array.tobytes())
    return key.hexdigest()[:32]


def _evict(root: Path, in_use: Path) -> None:
    """Keep the cache within its size. The engines that were used least recently go first."""
    others, total = [folder for folder in root.glob("*/") if folder != in_use], 0
    for folder in sorted(others, key=lambda folder: folder.stat().st_mtime_ns, reverse=True):
        total += sum(file.stat().st_size for file in folder.iterdir())
        if total > _MOST_BYTES:
            shutil.rmtree(folder)
