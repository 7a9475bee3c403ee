"""`torch.compile` as a back end: the modules of eager PyTorch, compiled in Inductor's default mode."""

from cdmpp.profiler.measuring.backends.torch_eager import TorchEagerBackend
from cdmpp.profiler.measuring.host import Setup

_COMPILE_S = 900


class TorchCompileBackend(TorchEagerBackend):
    title = "torch.compile"
    compiles = True

    @staticmethod
    def build_on_device_s(setup: Setup) -> float:
        return _COMPILE_S


BACKEND = TorchCompileBackend
