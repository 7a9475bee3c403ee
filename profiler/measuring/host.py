"""What a measurement runs on: the runtime that was asked for, and the machine that was found."""

import platform
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from cdmpp.errors import DeviceError
from cdmpp.profiler.importing.gpu_names import describes, words_of
from cdmpp.profiler.importing.log_devices import Target
from cdmpp.profiler.store import digest
from cdmpp.zoo.catalogue import Device, catalogue
from cdmpp.zoo.cpus import cpu_info, cpu_name, memory_gb, nominal_cpu, vector_bytes_of

_TENSORRT_PROVIDERS = ("tensorrt", "nvtensorrtrtx")
_NVIDIA_PROVIDERS = ("cuda", *_TENSORRT_PROVIDERS)
_ENGINE_BUILD_S = 1800
# A Jetson's driver names only the chip, which several modules share.
_JETSON_CHIPS = ({"orin"}, {"xavier"}, {"tegra", "x1"}, {"tegra", "x2"})
_MEMORY_SHARES = (0.8, 1.05)  # the least and the most of a GPU's stated memory that its driver may report


class Setup(NamedTuple):
    runtime: str  # which names its back end too
    provider: str  # as `provider_name` gives it
    threads: int
    tf32: bool = False  # whether an NVIDIA GPU may run fp32 products as tf32
    tf32_convolutions_only: bool = False  # as is PyTorch's default

    def runs_tf32(self, kind: str) -> bool:
        """For a task of this kind."""
        return self.tf32 and (kind == "conv" or not self.tf32_convolutions_only)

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


def provider_name(text: str) -> str:
    """`CUDAExecutionProvider` is `cuda`, and TVM's `llvm` is `cpu`."""
    name = text.strip().lower().removesuffix("executionprovider")
    return "cpu" if name == "llvm" else name


def describe_machine(setup: Setup, cores: int) -> Host:
    """Without the runtime and the GPU, which `Backend.detect_host` adds."""
    if setup.threads > cores:
        raise DeviceError(f"--threads {setup.threads} cannot apply: each thread needs a core, and there are {cores}.")
    info = cpu_info()
    cpu = cpu_name(info)
    generation = [info.get(key) for key in ("cpu family", "model", "CPU implementer", "CPU part")]
    return Host(
        name=platform.node(),
        system=platform.platform(),
        cores=cores,
        cpu=cpu,
        cpu_id=f"{digest(f'{cpu} {generation}') % 16**4:04x}",
        vector_bytes=vector_bytes_of(info),
        memory_gb=memory_gb(),
        library="",
    )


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
    """The catalogue's GPU whose figures and name match what the driver reports, if exactly one does."""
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
