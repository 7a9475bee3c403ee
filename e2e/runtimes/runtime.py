"""What a runtime decides. Its file subclasses `Runtime`, and overrides what differs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import ClassVar, NamedTuple

from cdmpp.e2e.case import Case
from cdmpp.e2e.fusion.partition import Partition
from cdmpp.e2e.ir.dag import Dag
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels.precision import Precision, choose_precision
from cdmpp.e2e.passes import Pass
from cdmpp.e2e.pricing.in_model import Term
from cdmpp.e2e.pricing.pricer import Pricer
from cdmpp.e2e.replay.timeline import Timeline
from cdmpp.e2e.schedules.metaschedule.database import Database
from cdmpp.zoo.calibrated import Calibration
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.device import OTHER_VENDOR
from cdmpp.zoo.usable_memory import usable_memory_bytes


class Estimated(NamedTuple):
    """An estimate that is made, for its runtime to comment on."""

    graph: Graph  # as it was loaded
    timeline: Timeline
    precision: Precision
    database: Database | None
    calibration: Calibration | None


class Runtime:
    name: ClassVar[str]  # that of its file, with hyphens
    title: ClassVar[str]  # for people
    timed_as: ClassVar[str] = "device time"
    rules: ClassVar[tuple[Callable[[Partition], None], ...]]  # of fusion, in order
    gpu_pricer: ClassVar[type[Pricer]]
    cpu_pricer: ClassVar[type[Pricer] | None] = None
    uses_tf32: ClassVar[bool] = True  # for fp32 products, unless --dtype says otherwise
    takes_database: ClassVar[bool] = False
    terms: ClassVar[Mapping[str, Term]] = {}  # of `pricing/in_model.py`'s formula, fitted on whole models
    terms_by_structure: ClassVar[bool] = False  # They read no more of a task than that, so their values are kept.
    habits: ClassVar[Mapping[str, Term]] = {}  # further terms that a fit gives each source, and does not ship
    fit_name: ClassVar[str] = ""  # of the runtime whose fit on whole models it shares, if any
    constant_pull: ClassVar[float] = 0.0007  # in a fit, the weight of each constant's squared move against the error
    factor_pull: ClassVar[float] = 0.3  # the same for the factor that each source gets on all of its times
    unfuses_wide_attention: ClassVar[bool] = False  # 32-bit attention costs at least its three kernels
    is_pytorch: ClassVar[bool] = False  # its kernels are PyTorch's operators, and it can train
    has_host: ClassVar[bool] = False  # a host issues its kernels in turn, and its time counts
    only_decodes: ClassVar[bool] = False  # it runs nothing but language models
    int4_bits: ClassVar[float | None] = None  # of a weight under --weight-dtype int4, if it has a format of its own
    prompt_piece: ClassVar[int | None] = None  # the most tokens of prompts whose activations it holds at once
    # One kernel may end a layer and begin the next, as a residual's add and a norm do. The first and the last of a
    # model's repeated layers are then priced apart from the others, which takes longer.
    fuses_across_layers: ClassVar[bool] = False
    # Its kernels are those of the libraries that were timed, so its range can follow the classes that its time is in.
    has_timed_kernels: ClassVar[bool] = True
    takes_gpus: ClassVar[bool] = True  # it can split a model over several
    can_be_measured: ClassVar[bool] = False  # the profiler has a back end for it

    def pricer(self, device: Device) -> type[Pricer]:
        return self.cpu_pricer if device.is_cpu and self.cpu_pricer else self.gpu_pricer

    def for_decoding(self) -> "Runtime":
        """What runs a language model under this name."""
        return self

    def usable_bytes(self, device: Device) -> int:
        return usable_memory_bytes(device)

    def has_basis(self, device: Device) -> bool:
        """Whether it can be estimated on a device that is not calibrated under it."""
        return self.cpu_pricer is not None if device.is_cpu else device.vendor != OTHER_VENDOR

    def precision(self, case: Case, device: Device, preferred: str | None = None) -> Precision:
        return choose_precision(case.dtype, device, preferred, tf32=self.uses_tf32)

    def passes(self, case: Case, training: Pass | None = None) -> tuple[Pass, ...]:
        """They run on the graph before fusion. `training` makes it a training step."""
        return ()

    def terms_on(self, device: Device) -> Mapping[str, Term]:
        """They were fitted on GPUs."""
        return {} if device.is_cpu else self.terms

    def sums_in_fp32(self, tasks: Iterable[Task], *, has_cache: bool) -> bool:
        """Whether the fp16 products of this model accumulate in fp32, which GeForce cards run at half the rate."""
        return False

    def channel_block(self, device: Device) -> int:
        """How many channels it keeps together in memory, or 0."""
        return 0

    def fuse(self, graph: Graph, block: int = 0) -> Dag[Task]:
        partition = Partition(graph, block)
        for rule in self.rules:
            rule(partition)
        return partition.task_graph()

    def assumptions(self, estimated: Estimated) -> Iterator[str]:
        yield from ()

    def warnings(self, estimated: Estimated) -> Iterator[tuple[str, str]]:
        """Each is a code and a message."""
        yield from ()

    def unvalidated(self, estimated: Estimated, general: list[str]) -> list[str]:
        """What no whole-model measurement stands behind. `general` has what holds under every runtime."""
        return general
