"""`torch.compile` in Inductor's default mode: libraries for convolutions and products, and fusion for the rest."""

from cdmpp.e2e.case import Case
from cdmpp.e2e.fusion.pytorch import inductor_tasks
from cdmpp.e2e.ir.dag import Dag
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.passes import Pass
from cdmpp.e2e.passes.pytorch.strides import PlaceCopies
from cdmpp.e2e.runtimes.runtime import Estimated
from cdmpp.e2e.runtimes.torch_eager import TorchEager


class TorchCompile(TorchEager):
    name = "torch-compile"
    fuses_across_layers = True
    title = "torch.compile, without CUDA graphs"

    def copies(self, case: Case) -> Pass:
        """Inductor chooses the layout itself."""
        return PlaceCopies(channels_last=case.layout == "nhwc", converts_convolutions=True)

    def fuse(self, graph: Graph, block: int = 0) -> Dag[Task]:
        return inductor_tasks(graph)

    def unvalidated(self, estimated: Estimated, general: list[str]) -> list[str]:
        trains = any(kernel.phase == "backward" for kernel in estimated.timeline.kernels)
        return [*general, "compiled training"] if trains else general


RUNTIME = TorchCompile()
