"""A whole back end in one file: ONNX's reference evaluator. A test installs it under the name of a runtime."""

import importlib

import onnx

from cdmpp.e2e.lowering.to_onnx import to_onnx
from cdmpp.profiler.measuring.backends.backend import Backend, Executable, LoadedModel
from cdmpp.profiler.measuring.timing import looped
from cdmpp.profiler.measuring.weights import constants_of, read_stored


class ToyBackend(Backend):
    title = "The toy"

    @staticmethod
    def prepare():
        importlib.import_module("onnx.reference")

    @staticmethod
    def with_library(host, setup):
        return host._replace(library="toy 1")

    def define(self, task, inputs):
        return to_onnx(task.graph).SerializeToString().hex()

    def build(self, definition, schedule):
        return bytes.fromhex(definition)

    def load(self, binary, inputs, outputs):
        evaluator = onnx.reference.ReferenceEvaluator(onnx.ModelProto.FromString(binary))
        feeds = dict(zip(evaluator.input_names, inputs, strict=True))
        return Executable(
            lambda calls: looped(lambda: evaluator.run(None, feeds), calls), lambda: evaluator.run(None, feeds)
        )

    def load_model(self, model, schedules):
        constants, origin = constants_of(model, read_stored(model))
        values, binary = model.random_inputs() | constants, to_onnx(model.graph).SerializeToString()
        return LoadedModel(self.load(binary, [values[name] for name in model.graph.leaves], ()), origin, rewritten=True)


BACKEND = ToyBackend
