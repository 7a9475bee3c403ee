"""An NVIDIA GPU, through NVIDIA's Python packages: what it is, and how long its kernels ran."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from cdmpp.errors import DeviceError

_BUFFER_BYTES = 8 * 2**20
_FORCED_FLUSH = 1
_KINDS = ("CONCURRENT_KERNEL", "MEMCPY", "MEMSET")  # A runtime may do a whole task as a copy or a fill.
# onnxruntime and onnxruntime-gpu hold the same files, and the one that pip installs last wins.
INSTALL = 'In cdmpp\'s folder, run: pip install ".[cuda]" && pip install --force-reinstall --no-deps onnxruntime-gpu'
_MISSING = f"Measuring on an NVIDIA GPU needs NVIDIA's Python packages. {INSTALL}"


def describe_gpu() -> dict[str, Any]:
    """The first one that CUDA_VISIBLE_DEVICES leaves, as fields of a `Host`."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DeviceError(_MISSING) from None

    def ask(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        try:
            status, *values = function(*arguments)
        except Exception:  # Each version has its own error for a driver that is missing.
            raise DeviceError("There is no NVIDIA GPU to measure on: the CUDA driver cannot be loaded.") from None
        if int(status):
            raise DeviceError(f"There is no NVIDIA GPU to measure on: the CUDA driver says {status.name}.")
        return values[0] if values else None

    def attribute(name: str) -> int:
        code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(ask(driver.cuDeviceGetAttribute, code, gpu))

    ask(driver.cuInit, 0)
    gpu, version = ask(driver.cuDeviceGet, 0), ask(driver.cuDriverGetVersion)
    return {
        "gpu": ask(driver.cuDeviceGetName, 256, gpu).partition(b"\0")[0].decode(),
        "gpu_arch": f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
        "gpu_sms": attribute("MULTIPROCESSOR_COUNT"),
        "gpu_bytes": int(ask(driver.cuDeviceTotalMem, gpu)),
        "gpu_driver": f"CUDA {version // 1000}.{version % 1000 // 10}",
    }


class KernelClock:
    """The GPU's own timestamps, from CUPTI. They leave out launch costs and the waits for other processes."""

    def __init__(self) -> None:
        try:
            from cupti import cupti
        except ImportError:
            raise DeviceError(_MISSING) from None
        self._cupti, self._nanoseconds = cupti, list[int]()
        with _blaming_cupti():
            cupti.activity_register_callbacks(lambda: (_BUFFER_BYTES, 0), self._completed)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """It slows every launch, so it must be off whenever the host's clock times anything."""
        with contextlib.ExitStack() as stack:
            with _blaming_cupti():
                for kind in (getattr(self._cupti.ActivityKind, name) for name in _KINDS):
                    self._cupti.activity_enable(kind)
                    stack.callback(self._cupti.activity_disable, kind)
            yield

    def seconds(self, run: Callable[[int], object], calls: int) -> float:
        """While `recording`. `run` must return only when the GPU has finished."""
        self._cupti.activity_flush_all(_FORCED_FLUSH)
        self._nanoseconds.clear()
        run(calls)
        self._cupti.activity_flush_all(_FORCED_FLUSH)
        if not self._nanoseconds or min(self._nanoseconds) <= 0:
            raise RuntimeError("CUPTI saw no kernel, or one without its times")
        return sum(self._nanoseconds) / 1e9

    def _completed(self, activities: list[Any]) -> None:
        self._nanoseconds += [activity.end - activity.start for activity in activities]


@contextlib.contextmanager
def _blaming_cupti() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise DeviceError(f"CUPTI cannot time this GPU: {error}. Its version has to suit the driver.") from None


kernel_clock = functools.cache(KernelClock)  # CUPTI takes one client in a process
