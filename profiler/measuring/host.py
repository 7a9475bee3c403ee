"""What a measurement runs on: the runtime that was asked for, and the machine that was found."""

import importlib.metadata
import platform
import re
from dataclasses import replace
from typing import NamedTuple

from cdmpp.errors import DeviceError, suggestion
from cdmpp.profiler.log_devices import Target
from cdmpp.profiler.measuring import nvidia
from cdmpp.profiler.store import digest
from cdmpp.zoo.catalogue import Device, catalogue
from cdmpp.zoo.cpus import cpu_info, cpu_name, memory_gb, nominal_cpu, vector_bytes_of

_NVIDIA_PROVIDERS = ("cuda", "tensorrt", "nvtensorrtrtx")
# A hypervisor can hide these from a CPU whose name promises them to LLVM, and a program then dies of SIGILL.
_MAY_BE_HIDDEN = ("avx", "avx2", "avx512f")


class Setup(NamedTuple):
    runtime: str  # tvm or onnxruntime
    provider: str  # as `provider_name` gives it
    threads: int
    tf32: bool = False  # whether ONNX Runtime's CUDA provider may run fp32 products so

    @property
    def on_nvidia(self) -> bool:
        return self.provider in _NVIDIA_PROVIDERS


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
        return f"{self.cpu_id} {self.vector_bytes} {self.gpu} {self.library}"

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


def device_of(host: Host, setup: Setup, given: Device | None) -> Device | None:
    """None for a GPU that the catalogue lacks."""
    if given and given.is_cpu and not host.gpu:  # A CPU's measurements are always under the name that is found for it.
        given = None
    if given and not (host.gpu and Target("cuda", host.gpu_arch, 0, 0).fits(given)):
        found = f"{host.gpu}, which is {host.gpu_arch}" if host.gpu else f"the provider {setup.provider}"
        raise DeviceError(f"--device {given.name} cannot apply: this runs on {found}.")
    if host.gpu:
        return given or _catalogued(host)
    words = re.sub(r"\(\w+\)|@.*|\b(cpu|processor|\d+-core)\b", " ", host.cpu.lower())
    parts = [setup.provider, *re.findall(r"[a-z0-9]+", words), host.cpu_id, f"{setup.threads}x{8 * host.vector_bytes}"]
    return replace(nominal_cpu(setup.threads, host.vector_bytes), name="-".join(parts), title=host.cpu)


def _catalogued(host: Host) -> Device | None:
    """The driver's name has to hold the part's number, and the figures have to agree."""
    words = set(re.findall(r"[a-z0-9]+", host.gpu.lower()))

    def parts(device: Device) -> set[str]:
        return set(device.name.split("-"))

    def fits(device: Device) -> bool:
        number = next((part for part in device.name.split("-") if re.search(r"\d", part)), None)
        named = number in words if number else parts(device) - {"jetson"} <= words
        same = (device.target, device.sm_count) == (host.gpu_arch, host.gpu_sms)
        return named and same and 0.85 < host.gpu_bytes / device.memory_bytes < 1.05

    return max(filter(fits, catalogue()), key=lambda device: len(parts(device) & words), default=None)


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
        hint = " The package onnxruntime-gpu has it." if setup.on_nvidia else suggestion(setup.provider, installed)
        raise DeviceError(f"ONNX Runtime has no provider '{setup.provider}' here, only {', '.join(installed)}.{hint}")
    return host._replace(library=f"onnxruntime {onnxruntime.__version__}")
