"""The one formula that turns a kernel's time alone into its time in a model:

    max(alone + terms @ constants, floor) * exp(traits @ constants) + overheads @ constants

Every constant has a name, and counts as zero if it is not given. A runtime's file lists its *terms*, whose constants
are fitted on published times and shipped. *Traits* and *overheads* are the same under every runtime, and their
constants are a calibrated device's own. Where a host issues the kernels, its time for each is a sum of terms too.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.e2e.ir.graph import Operator
from cdmpp.e2e.ir.records import record, token
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels.precision import Precision
from cdmpp.e2e.pricing.price import Price
from cdmpp.e2e.pricing.pricer import Pricer
from cdmpp.predictor.roofline import uses_tensor_cores
from cdmpp.predictor.workload import MATRIX_KINDS, Attention, MatMul, Rows, Workload
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import width_of

Vector = NDArray[np.float64]
Constants = Mapping[str, float | Vector]  # A fit may give each kernel a value of its own.

# Calibrated devices store these names. All are in microseconds.
CALL = "call_us"  # of a whole run
GAP = "gap_us"  # between two kernels
ALONE = "alone_us"  # of a run of one empty kernel, which each kernel's time alone includes
COPY = "copy_us"  # for each part of a concatenation, which the fusion rules take as free and an engine may not
COLD = "cold_us_per_mib"  # of weights that have left the cache since the last run
HOST = "host-factor"  # not a time, but the logarithm of a factor on the host's

_CACHE_MIB = 16
_EMBEDDING_KERNELS = 32  # among the first this many, a model looks its tokens up
_LEAST_SHARE = 0.1  # of a kernel's time, that is left when ALONE is taken off
_FAMILIES = {"rows": "light", "pool": "light", "pointwise": "light", "attention": "matmul"}


class Step(NamedTuple):
    """The sizes of a language model's pass."""

    batch: int = 1
    tokens: int = 1  # that are new, in each request


_ONE_TOKEN = Step()


@record
class Kernel:
    """A task and its price alone, as the formula sees them."""

    task: Task
    price: Price
    device: Device
    unfused_us: float = 0  # of attention: how much longer it takes as a product, a softmax and a product
    halved_peak: bool = False  # the device's 16-bit products run at half the rate, because they sum in fp32
    copies: int = 0  # the parts of the concatenations in it, and in the views before it
    step: Step = _ONE_TOKEN
    is_first: bool = False  # of its pass

    @property
    def kind(self) -> str:
        return self.price.workload.shape.kind

    @property
    def operator(self) -> Operator:
        return self.task.operator

    @property
    def alone_us(self) -> float:
        """Libraries' fused attention is for 16 bits or fewer."""
        wide = width_of(self.price.workload.dtype) == 4
        return self.price.latency_us + (self.unfused_us if wide else 0)

    @property
    def launches(self) -> int:
        return sum(count for _, count in self.price.programs) or 1  # A fallback has no program.

    @property
    def before_ampere(self) -> bool:
        return self.device.vendor == "nvidia" and not self.device.is_modern

    @property
    def on_tensor_cores(self) -> bool:
        return self.kind in MATRIX_KINDS and uses_tensor_cores(self.device, self.price.workload.dtype)

    @property
    def weight_mib(self) -> float:
        """A lookup reads only a few rows of its table."""
        inputs = (self.task.tensors[name] for name in self.task.inputs)
        return min(sum(tensor.bytes for tensor in inputs if tensor.constant), self.price.workload.bytes) / 2**20

    @property
    def traits(self) -> dict[str, float]:
        task, roof = self.task, self.price.roof
        return {
            "all": 1.0,
            _FAMILIES.get(self.kind, self.kind): 1.0,
            self.price.workload.dtype: float(self.kind in MATRIX_KINDS),
            "short": roof.launch / roof.base,
            "memory-bound": roof.memory / (roof.memory + roof.tiled + roof.launch),
            "residual": float(task.kind == "conv" and sum(not task.tensors[x].constant for x in task.inputs) > 1),
        }


class Term(NamedTuple):
    meaning: str
    applies: Callable[[Kernel], bool]
    time_us: Callable[[Kernel], float]
    limits: tuple[float, float] = (0, math.inf)  # that its cause sets to the constant
    size: float = 1.0  # of a constant that would be no surprise
    start: float = 0.0  # the constant before any fit
    on_host: bool = False  # it is the host's time for issuing the kernel

    def of(self, kernel: Kernel) -> float:
        return self.time_us(kernel) if self.applies(kernel) else 0.0


class KernelTable(NamedTuple):
    """What the formula reads of some kernels. Each vector has an entry for each kernel."""

    alone_us: Vector
    floor_us: Vector
    terms: Mapping[str, Vector]
    traits: Mapping[str, Vector]
    overheads: Mapping[str, Vector]
    host_terms: Mapping[str, Vector] = {}
    stated_host_us: Vector | None = None  # None where no host issues the kernels

    def host_us(self, constants: Constants) -> Vector:
        stated = 0 * self.alone_us if self.stated_host_us is None else self.stated_host_us
        return np.asarray((stated + _weighted(self.host_terms, constants)) * np.exp(constants.get(HOST, 0)))

    def host_slopes(self, constants: Constants) -> dict[str, Vector]:
        factor = np.exp(constants.get(HOST, 0))
        return {name: values * factor for name, values in self.host_terms.items()} | {HOST: self.host_us(constants)}

    def times_us(self, constants: Constants) -> Vector:
        return np.asarray(self._own_us(constants) * self._factors(constants) + _weighted(self.overheads, constants))

    def slopes(self, constants: Constants) -> dict[str, Vector]:
        """How each kernel's time moves with each constant."""
        own, factors = self._own_us(constants), self._factors(constants)
        free = np.where(own > self.floor_us, factors, 0)
        slopes = {name: values * free for name, values in self.terms.items()}
        return slopes | {name: values * own * factors for name, values in self.traits.items()} | dict(self.overheads)

    def _own_us(self, constants: Constants) -> Vector:
        time = np.maximum(self.alone_us + _weighted(self.terms, constants), self.floor_us)
        return np.maximum(time - constants.get(ALONE, 0), _LEAST_SHARE * time)

    def _factors(self, constants: Constants) -> Vector:
        return np.asarray(np.exp(_weighted(self.traits, constants)))


def _weighted(columns: Mapping[str, Vector], constants: Constants) -> Vector | float:
    return sum((values * constants[name] for name, values in columns.items() if name in constants), 0.0)


def _rows_by_structure(kernels: Sequence[Kernel], terms: Mapping[str, Term]) -> list[list[float]]:
    rows, own_terms = [], token(*terms.values())
    for x in kernels:
        key = own_terms, x.unfused_us, x.halved_peak, x.copies, x.step, x.is_first
        rows.append(x.price.answers.get(key) or x.price.answers.keep(key, [term.of(x) for term in terms.values()]))
    return rows


def table_of(
    kernels: Sequence[Kernel], terms: Mapping[str, Term], *, with_traits: bool, by_structure: bool = False
) -> KernelTable:
    """The kernels are those of one run of a model. With `by_structure`, no term reads more of a task than that."""
    alone = np.array([kernel.alone_us for kernel in kernels])
    floor = np.array([kernel.price.roof.floor if terms else 0 for kernel in kernels])
    rows = (
        _rows_by_structure(kernels, terms)
        if by_structure
        else [[x.of(kernel) for x in terms.values()] for kernel in kernels]
    )
    columns = dict(zip(terms, np.array(rows, float).reshape(len(kernels), len(terms)).T.copy(), strict=True))
    host_terms = {name: columns.pop(name) for name, term in terms.items() if term.on_host}
    stated = (
        [(x.device.host_us_per_operator or 0) if x.operator.name and not x.operator.within else 0 for x in kernels]
        if host_terms
        else None
    )
    table = KernelTable(alone, floor, columns, {}, {}, host_terms, None if stated is None else np.array(stated, float))
    if not with_traits:
        return table
    traits: dict[str, Vector] = defaultdict(lambda: np.zeros(len(kernels)))
    for row, kernel in enumerate(kernels):
        for name, value in kernel.traits.items():
            traits[name][row] = value
    # Weights that overflow the cache by themselves were cold in the kernel's own timing too.
    mib = np.array([kernel.weight_mib for kernel in kernels])
    cold = mib.sum() / (mib.sum() + _CACHE_MIB) * mib * _CACHE_MIB / (mib + _CACHE_MIB)
    copies = np.array([kernel.copies for kernel in kernels], float)
    return table._replace(traits=dict(traits), overheads={COLD: cold, COPY: copies})


def kernels_of(
    tasks: Iterable[Task], prices: Mapping[Task, Price], precision: Precision, unfusing: Pricer | None
) -> list[Kernel]:
    """`tasks` are in order, with the views. `unfusing` prices attention as three kernels too."""
    device, halved = precision.priced_device, precision.fp32_sums
    unfused: dict[Task, float] = defaultdict(lambda: -device.launch_gap_us)
    if unfusing and (parts := [(task, part) for task, cost in prices.items() for part in _unfused(cost.workload)]):
        for (task, _), (scored,) in zip(parts, unfusing.score(parts, device), strict=True):
            unfused[task] += scored.latency_us + device.launch_gap_us
    kernels, copies, step = list[Kernel](), 0, _step_of(prices)
    for task in tasks:
        for node in task.nodes:
            if node.op == "Concat":
                copies += len(node.inputs)
        if cost := prices.get(task):
            longer_us = max(0, unfused[task] - cost.latency_us) if task in unfused else 0
            kernels.append(Kernel(task, cost, device, longer_us, halved, copies, step, not kernels))
            copies = 0
    return kernels


def _step_of(tasks: Iterable[Task]) -> Step:
    """The first matrix of integers that a model reads holds its tokens, or their positions."""
    tensors = (task.tensors[name] for task in itertools.islice(tasks, _EMBEDDING_KERNELS) for name in task.inputs)
    tokens = (x for x in tensors if x.dtype in ("int64", "int32") and len(x.shape) > 1 and not x.constant)
    return next((Step(*tensor.shape[:2]) for tensor in tokens), _ONE_TOKEN)


def _unfused(workload: Workload) -> tuple[Workload, ...]:
    """The three kernels of attention."""
    shape, dtype = workload.shape, workload.dtype
    if not isinstance(shape, Attention):
        return ()
    batch, queries, _, keys = shape.nest
    return (
        Workload(MatMul(batch, queries, keys, shape.head_dim), dtype),
        Workload(Rows(batch * queries, keys, passes=2), "fp32" if dtype == "tf32" else dtype),
        Workload(MatMul(batch, queries, shape.value_dim, keys), dtype),
    )
