"""What a measurement runs on: the runtime that was asked for, and the machine that was found."""

import importlib.metadata
import platform
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from cdmpp.errors import DeviceError, suggestion
from cdmpp.profiler.importing.gpu_names import describes, words_of
from cdmpp.profiler.importing.log_devices import Target
from cdmpp.profiler.measuring import nvidia
from cdmpp.profiler.store import digest
from cdmpp.zoo.catalogue import Device, catalogue
from cdmpp.zoo.cpus import cpu_info, cpu_name, memory_gb, nominal_cpu, vector_bytes_of

_TENSORRT_PROVIDERS = ("tensorrt", "nvtensorrtrtx")
_NVIDIA_PROVIDERS = ("cuda", *_TENSORRT_PROVIDERS)
_ENGINE_BUILD_S = 1800
# A Jetson's driver names only the chip, which several modules share.
_JETSON_CHIPS = ({"orin"}, {"xavier"}, {"tegra", "x1"}, {"tegra", "x2"})
_MEMORY_SHARES = (0.8, 1.05)  # of the nameplate size, that a driver may show
# A hypervisor can hide these from a CPU whose name promises them to LLVM, and a program then dies of SIGILL.
_MAY_BE_HIDDEN = ("avx", "avx2", "avx512f")


class Setup(NamedTuple):
    runtime: str  # tvm or onnxruntime
    provider: str  # as `provider_name` gives it
    threads: int
    tf32: bool = False  # whether ONNX Runtime's providers for NVIDIA GPUs may run fp32 products so

    @property
    def on_nvidia(self) -> bool:
        return self.provider in _NVIDIA_PROVIDERS

    @property
    def engine_build_s(self) -> float:
        """How long a program may take to build on the device, beside the timeout for its run. 0 if none does."""
        return _ENGINE_BUILD_S if self.provider in _TENSORRT_PROVIDERS else 0


class Host(NamedTuple):
    """Stores keep this as JSON, so fields may be added, with defaults, but never changed."""

    name: str
    system: str
    cores: int
    cpu: str
    cpu_id: str  # tells apart the generations that a cloud gives one name
    vector_bytes: int
    library: str  # the runtime, with its version
    llvm_triple: str = ""
    llvm_cpu: str = ""
    llvm_lacks: str = ""
    gpu: str = ""
    gpu_arch: str = ""
    gpu_sms: int = 0
    gpu_bytes: int = 0
    gpu_driver: str = ""
    memory_gb: float = 0

    @property
    def kind(self) -> str:
        """Equal for hosts that run the same binaries in the same time."""
        return f"{self.cpu_id} {self.vector_bytes} {self.gpu_part} {self.library}"

    @property
    def is_jetson(self) -> bool:
        return words_of(self.gpu) in _JETSON_CHIPS

    @property
    def gpu_figures(self) -> str:
        return f"{self.gpu_sms} SMs and {self.gpu_bytes / 2**30:.0f} GiB"

    @property
    def gpu_part(self) -> str:
        """The GPU's name, with its figures where the name alone does not tell the part."""
        return f"{self.gpu} with {self.gpu_figures}" if self.is_jetson else self.gpu

    @property
    def title(self) -> str:
        return f"{self.gpu or self.cpu} ({self.name})"


def block_of(host: Host, setup: Setup) -> int:
    """How many channels ONNX Runtime keeps together, or 0."""
    on_x86 = (setup.runtime, setup.provider) == ("onnxruntime", "cpu") and "x86_64" in host.system
    return max(host.vector_bytes // 4, 8) * on_x86


def provider_name(text: str) -> str:
    """`CUDAExecutionProvider` is `cuda`, and TVM's `llvm` is `cpu`."""
    name = text.strip().lower().removesuffix("executionprovider")
    return "cpu" if name == "llvm" else name


def detect_host(setup: Setup, cores: int) -> Host:
    """It imports the runtime, so it belongs in a worker."""
    if setup.threads > cores:
        raise DeviceError(f"--threads {setup.threads} cannot apply: each thread needs a core, and there are {cores}.")
    info = cpu_info()
    flags = info.get("flags", "").split()
    cpu = cpu_name(info)
    generation = [info.get(key) for key in ("cpu family", "model", "CPU implementer", "CPU part")]
    host = Host(
        name=platform.node(),
        system=platform.platform(),
        cores=cores,
        cpu=cpu,
        cpu_id=f"{digest(f'{cpu} {generation}') % 16**4:04x}",
        vector_bytes=vector_bytes_of(info),
        memory_gb=memory_gb(),
        library="",
    )
    host = _with_tvm(host, setup, flags) if setup.runtime == "tvm" else _with_onnxruntime(host, setup)
    return host._replace(**nvidia.describe_gpu()) if setup.on_nvidia else host


def device_of(
    host: Host, setup: Setup, given: Device | None, warn: Callable[[str], object] = lambda message: None
) -> Device | None:
    """None for a GPU that the catalogue lacks. `warn` hears of a device that may be only near the real one."""
    if given and given.is_cpu and not host.gpu:  # A CPU's measurements are always under the name that is found for it.
        given = None
    if given and not (host.gpu and Target("cuda", host.gpu_arch, 0, 0).fits(given)):
        found = f"{host.gpu}, which is {host.gpu_arch}" if host.gpu else f"the provider {setup.provider}"
        raise DeviceError(f"--device {given.name} cannot apply: this runs on {found}.")
    if given and not has_figures_of(host, given):
        warn(
            f"{given.name} has {given.sm_count} SMs and {given.memory_gb:g} GB, but this {host.gpu} has"
            f" {host.gpu_figures}. Its times will pass for those of {given.name}, unless --device names its own spec."
        )
    if host.gpu:
        return given or _catalogued(host, warn)
    words = re.sub(r"\(\w+\)|@.*|\b(cpu|processor|\d+-core)\b", " ", host.cpu.lower())
    parts = [setup.provider, *re.findall(r"[a-z0-9]+", words), host.cpu_id, f"{setup.threads}x{8 * host.vector_bytes}"]
    return replace(nominal_cpu(setup.threads, host.vector_bytes), name="-".join(parts), title=host.cpu)


def has_figures_of(host: Host, device: Device) -> bool:
    least, most = _MEMORY_SHARES
    same_chip = device.target in ("", host.gpu_arch) and device.sm_count == host.gpu_sms
    return same_chip and least < host.gpu_bytes / device.memory_bytes < most


def _catalogued(host: Host, warn: Callable[[str], object]) -> Device | None:
    """The one part that has the driver's figures, and of which every word of the driver's name is true."""
    words = {"jetson"} if host.is_jetson else words_of(host.gpu)
    found = [device for device in catalogue() if has_figures_of(host, device) and describes(words, device)]
    if len(found) != 1:
        return None
    if host.is_jetson:
        warn(
            f"The driver names only the chip, {host.gpu}. By its {host.gpu_figures} it is taken for the"
            f" {found[0].title}. For another module or power mode, give its spec with --device."
        )
    return found[0]


def _with_tvm(host: Host, setup: Setup, flags: list[str]) -> Host:
    from tvm.target import codegen

    if setup.provider not in ("cpu", "cuda"):
        raise DeviceError(f"The tvm runtime has the providers cpu and cuda, not '{setup.provider}'.")
    return host._replace(
        library=f"tvm {importlib.metadata.version('apache-tvm')}",
        llvm_triple=str(codegen.llvm_get_system_triple()),
        llvm_cpu=str(codegen.llvm_get_system_cpu()),
        llvm_lacks=" ".join(feature for feature in _MAY_BE_HIDDEN if flags and feature not in flags),
    )


def _with_onnxruntime(host: Host, setup: Setup) -> Host:
    import onnxruntime

    installed = list(map(provider_name, onnxruntime.get_available_providers()))
    if setup.provider not in installed:
        hint = suggestion(setup.provider, installed)
        if setup.on_nvidia:
            hint = f" An NVIDIA GPU needs onnxruntime-gpu, installed after onnxruntime. {nvidia.INSTALL}"
        raise DeviceError(f"ONNX Runtime has no provider '{setup.provider}' here, only {', '.join(installed)}.{hint}")
    return host._replace(library=f"onnxruntime {onnxruntime.__version__}")
