"""The tasks that a calibration may measure: those of random networks, which stand for the models to come."""

from collections.abc import Iterable, Iterator
from random import Random

from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.loading.load import load
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.profiler.measuring.backends import find_backend
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.models import RunnableModel, model_of, runnable_tasks
from cdmpp.profiler.measuring.runnable_tasks import RunnableTask
from cdmpp.zoo.networks.network import Network
from cdmpp.zoo.networks.random_cnns import random_cnn
from cdmpp.zoo.networks.random_transformers import random_transformer

_GPU_FACTOR = 8  # how many times larger a task may be on a GPU
_CNN_SHARE = 0.55  # of the networks; the others are transformers


def random_models(seeds: Iterable[int], runtime: str, dtype: str | None, depth: int = 1) -> Iterator[RunnableModel]:
    for seed in seeds:
        random = Random(f"model {seed}")
        network = Network((random_cnn if random.random() < _CNN_SHARE else random_transformer)(seed, depth))
        loaded = load(network.model, Sizes(random.choice(find_backend(runtime).pool_batches)))
        yield model_of(f"random network {seed}", network, loaded, dtype)


def pool_tasks(seeds: Iterable[int], setup: Setup, dtype: str | None, block: int) -> Iterator[RunnableTask]:
    """Each task comes once."""
    seen = set[str]()
    for model in random_models(seeds, setup.runtime, dtype):
        for runnable in runnable_tasks([model], setup.runtime, block):
            if runnable.task.key not in seen and _is_affordable(runnable.task, setup):
                seen.add(runnable.task.key)
                yield runnable


def _is_affordable(task: Task, setup: Setup) -> bool:
    size = sum(task.tensors[name].bytes for name in (*task.inputs, *task.outputs))
    backend = find_backend(setup.runtime)
    share = max(describe.macs(task) / backend.pool_most_macs, size / backend.pool_most_bytes)
    return share <= (_GPU_FACTOR if setup.on_nvidia else 1)
