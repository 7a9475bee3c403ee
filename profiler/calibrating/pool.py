"""The tasks that a calibration may measure: those of random networks, which stand for the models to come."""

from collections.abc import Iterable, Iterator
from random import Random

from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.loading.load import load
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.models import Model, model_of, subjects_of
from cdmpp.profiler.measuring.subjects import Subject
from cdmpp.zoo.networks.network import Network
from cdmpp.zoo.networks.random_cnns import random_cnn
from cdmpp.zoo.networks.random_transformers import random_transformer

_BATCHES = {"onnxruntime": (1, 1, 1, 1, 2, 4, 8, 8, 16), "tvm": (1, 1, 1, 1, 1, 1, 2, 4, 8)}
# A larger task teaches no more, and takes longer. A schedule may be fifty times slower than a library's kernel.
_MOST_MACS = {"onnxruntime": 3e9, "tvm": 5e8}
_MOST_BYTES = {"onnxruntime": 2**27, "tvm": 2**25}
_GPU_FACTOR = 8


def random_models(seeds: Iterable[int], runtime: str, dtype: str | None, depth: int = 1) -> Iterator[Model]:
    for seed in seeds:
        random = Random(f"model {seed}")
        network = Network((random_cnn if random.random() < 0.55 else random_transformer)(seed, depth))
        loaded = load(network.model, Sizes(random.choice(_BATCHES[runtime])))
        yield model_of(f"random network {seed}", network, loaded, dtype)


def pool_subjects(seeds: Iterable[int], setup: Setup, dtype: str | None, block: int) -> Iterator[Subject]:
    """Each task comes once."""
    seen = set[str]()
    for model in random_models(seeds, setup.runtime, dtype):
        for subject in subjects_of([model], setup.runtime, block):
            if subject.task.key not in seen and _is_affordable(subject.task, setup):
                seen.add(subject.task.key)
                yield subject


def _is_affordable(task: Task, setup: Setup) -> bool:
    size = sum(task.tensors[name].bytes for name in (*task.inputs, *task.outputs))
    share = max(describe.macs(task) / _MOST_MACS[setup.runtime], size / _MOST_BYTES[setup.runtime])
    return share <= (_GPU_FACTOR if setup.on_nvidia else 1)
