"""A back end that, like TensorRT, builds for longer than it runs."""

import time

from cdmpp.profiler.measuring.backends.backend import Executable
from cdmpp.profiler.measuring.backends.onnxruntime import OnnxRuntimeBackend
from cdmpp.profiler.measuring.timing import looped


class SlowToBuild(OnnxRuntimeBackend):
    BUILD_S = 2.5

    def load(self, binary, inputs, outputs):
        if binary == b"bad":
            raise RuntimeError("no such engine")
        time.sleep(self.BUILD_S)
        return Executable(lambda calls: looped(tuple, calls), list, is_model=True)
