"""The cost of pointwise arithmetic that is fused into a kernel, beyond the little that measured kernels have too."""

from math import hypot
from typing import NamedTuple

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Node
from cdmpp.e2e.ir.task import Task, per_structure
from cdmpp.zoo.catalogue import Device

# Instructions for each element that the predictor's time covers: about a bias, a GELU and a residual.
USUAL_INSTRUCTIONS = 16
# With a constant second operand these become a multiplication or two.
_BY_DATA = {"Div": 5, "Mod": 8, "Pow": 9}
_USUAL_ROW_PASSES = 2  # reductions or normalisations in one kernel, as a layer norm that is spelt out has
_ROW_PASS_INSTRUCTIONS = 8  # for each element of a further one
_DEPENDENT_CYCLES = 4  # until the next instruction of a thread can use a result


class Arithmetic(NamedTuple):
    """Vector instructions beyond the usual ones."""

    in_all: int
    for_each_element: float

    def time_us(self, device: Device) -> float:
        """The vector units bound a large kernel, and one thread's chain a small one."""
        instructions_per_us = device.peak_tflops["fp32"] * 1e6 / 2  # The peak counts a multiply-add twice.
        return max(self.in_all / instructions_per_us, self.for_each_element * _DEPENDENT_CYCLES / device.boost_mhz)

    def added_to(self, kernel_us: float, device: Device) -> float:
        """It overlaps with the kernel's other work, but least well where the two are equal."""
        return hypot(kernel_us, self.time_us(device))


@per_structure
def further_arithmetic(task: Task) -> Arithmetic:
    sizes = {node: task.tensors[node.output].size for node in task.having(ops.POINTWISE)}
    elements = max(1, sum(task.tensors[name].size for name in task.outputs), *sizes.values())
    instructions = sum(_instructions(task, node) * size for node, size in sizes.items())
    further = max(0, instructions - USUAL_INSTRUCTIONS * elements)
    if task.kind == "rows":
        passes = task.having(ops.ROWWISE)[_USUAL_ROW_PASSES:]
        further += _ROW_PASS_INSTRUCTIONS * sum(task.tensors[node.inputs[0]].size for node in passes)
        elements = max([elements, *(task.tensors[node.inputs[0]].size for node in passes)])
    return Arithmetic(further, further / elements)


def _instructions(task: Task, node: Node) -> int:
    if node.op in _BY_DATA and not task.tensors[node.inputs[1]].constant:
        return _BY_DATA[node.op]
    return ops.vector_cost(node.op)
