"""Time whole networks under PyTorch: eagerly, replayed from a CUDA graph, and as a training step.

    python benchmarks/time_networks.py OUT --device h100-sxm --minutes 20   # needs only PyTorch; run again to go on
    python benchmarks/time_networks.py OUT --graphs                         # on any machine with cdmpp
    cdmpp import OUT/times.csv --store my.db

This one file can be copied to the machine. It adds torchvision's and transformers' networks where those are installed.
OUT/results.jsonl gets a line for each case as it ends, with its repeats, versions and clocks. OUT/times.csv is the
table, and names each network as a file in OUT/graphs/, which --graphs writes: `import` runs no Python for a table.
No runtime of cdmpp's replays CUDA graphs, so those times are not in the table. Eager less graph is the host's cost.
"""

import argparse
import contextlib
import csv
import functools
import gc
import importlib
import importlib.metadata
import importlib.util
import itertools
import json
import platform
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

BATCHES = (1, 8, 64)
# PyTorch's default is tf32-conv on a GPU that has tf32, and plain fp32 elsewhere.
PRECISIONS = ("tf32-conv", "tf32", "fp32", "fp16", "bf16", "fp16-autocast", "bf16-autocast")
MODES = ("eager", "graph", "train")
_TOKENS, _VOCABULARY, _IMAGE_SIDE = 128, 8192, 224
_WARM_UP_STEPS, _LEAST_REPEATS, _MOST_REPEATS = 3, 5, 200
_LEARNING_RATE, _ADAM_EPSILON = 1e-6, 1e-4  # so that weights stay in range, also in fp16
_TIMED_AGAIN = 0.05  # the share of the cases that is timed a second time, for the noise between runs
_PROFILED_BATCH = 8  # At this batch, and the first precision, the kernels' names are kept.
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_GPU_STATE = "driver_version,clocks.sm,clocks.max.sm,clocks.mem,power.limit,temperature.gpu"
_COLUMNS = "file batch dtype precision mode optimizer runtime device latency_ms source family engine"

Record = dict[str, Any]


class Architecture(NamedTuple):
    family: str
    build: Callable[[], nn.Module]
    reads_tokens: bool = False  # or else images

    def example(self, batch: int) -> torch.Tensor:
        if self.reads_tokens:
            return torch.randint(_VOCABULARY, (batch, _TOKENS))
        return torch.randn(batch, 3, _IMAGE_SIDE, _IMAGE_SIDE)


class Experiment(NamedTuple):
    network: str
    batch: int
    precision: str
    mode: str
    run: int = 0  # 1 for a second timing


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> Any:
        return x + super().forward(x)  # type: ignore[no-untyped-call]


class SelfAttention(nn.Module):
    def __init__(self, width: int, *, causal: bool) -> None:
        super().__init__()
        self.qkv, self.out, self.causal = nn.Linear(width, 3 * width), nn.Linear(width, width), causal

    def forward(self, x: torch.Tensor) -> Any:
        query, key, value = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        return self.out(heads.transpose(1, 2).flatten(2))


class FirstOutput(nn.Module):
    """A model of transformers', which then returns a plain tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> Any:
        return self.model(x)[0]


def own_cnn(widths: tuple[int, ...], *, depthwise: bool) -> nn.Module:
    def conv(read: int, written: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
        layer = nn.Conv2d(read, written, kernel, stride, kernel // 2, groups=groups, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(written), nn.ReLU())

    def block(width: int) -> nn.Module:
        if depthwise:
            wide = 4 * width
            return Residual(conv(width, wide, 1), conv(wide, wide, 3, groups=wide), conv(wide, width, 1))
        return Residual(conv(width, width, 3), conv(width, width, 3))

    layers = [conv(3, widths[0], 3, 2)]
    for read, written in itertools.pairwise(widths):
        layers += [conv(read, written, 3, 2), block(written), block(written)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000))


def own_transformer(width: int, depth: int, *, causal: bool) -> nn.Module:
    layers: list[nn.Module] = [nn.Embedding(_VOCABULARY, width)]
    for _ in range(depth):
        layers.append(Residual(nn.LayerNorm(width), SelfAttention(width, causal=causal)))
        layers.append(
            Residual(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        )
    return nn.Sequential(*layers, nn.LayerNorm(width))


def from_torchvision(name: str) -> nn.Module:
    model: nn.Module = importlib.import_module("torchvision.models").get_model(name, weights=None)
    for part in model.modules():  # Without chance, training runs the operators of the one graph that the table names.
        if isinstance(part, nn.Dropout) or type(part).__name__ == "StochasticDepth":
            vars(part)["p"] = 0.0
    return model


def from_transformers(kind: str, sizes: dict[str, int]) -> nn.Module:
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(kind, **sizes)
    rates = [name for name, value in config.to_dict().items() if "drop" in name and isinstance(value, float)]
    config.update({**dict.fromkeys(rates, 0.0), "use_cache": False})
    return FirstOutput(transformers.AutoModel.from_config(config))


_TORCHVISION = {
    "resnet": "resnet18 resnet50 resnext50_32x4d",
    "mobilenet": "mobilenet_v2 mobilenet_v3_large",
    "alexnet": "alexnet",
    "convnext": "convnext_tiny",
    "densenet": "densenet121",
    "efficientnet": "efficientnet_b0 efficientnet_v2_s",
    "regnet": "regnet_y_1_6gf",
    "shufflenet": "shufflenet_v2_x1_0",
    "squeezenet": "squeezenet1_1",
    "swin": "swin_t",
    "vgg": "vgg16",
    "vit": "vit_b_16",
}
_SMALL_DECODER = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 12, "vocab_size": 32000}
_SMALL_DECODER |= {"num_attention_heads": 16, "num_key_value_heads": 4}
_TRANSFORMERS: dict[str, tuple[str, dict[str, int], bool]] = {  # each model type's family, sizes, and if it reads text
    "bert": ("bert", {}, True),
    "distilbert": ("bert", {}, True),
    "gpt2": ("gpt", {}, True),
    "opt": ("opt", {}, True),
    "llama": ("llama", _SMALL_DECODER, True),
    "convnext": ("convnext", {}, False),
    "resnet": ("resnet", {}, False),
    "swin": ("swin", {}, False),
    "vit": ("vit", {}, False),
}


def architectures() -> dict[str, Architecture]:
    partial = functools.partial
    found = {
        "own_resnet": Architecture("resnet", partial(own_cnn, (32, 64, 128, 256, 512), depthwise=False)),
        "own_mobilenet": Architecture("mobilenet", partial(own_cnn, (16, 24, 40, 80, 160), depthwise=True)),
        "own_encoder": Architecture("bert", partial(own_transformer, 256, 4, causal=False), True),
        "own_decoder": Architecture("gpt", partial(own_transformer, 1024, 12, causal=True), True),
    }
    if importlib.util.find_spec("torchvision"):
        for family, names in _TORCHVISION.items():
            found |= {f"tv_{name}": Architecture(family, partial(from_torchvision, name)) for name in names.split()}
    if importlib.util.find_spec("transformers"):
        for kind, (family, sizes, reads_tokens) in _TRANSFORMERS.items():
            found[f"hf_{kind}"] = Architecture(family, partial(from_transformers, kind, sizes), reads_tokens)
    return found


def experiments(networks: list[str], batches: list[int], precisions: list[str], modes: list[str]) -> list[Experiment]:
    """Shuffled, so that a run that is cut short is a fair sample. A case's place does not depend on the others."""

    def draw(purpose: str, experiment: Experiment) -> float:
        return random.Random(f"{purpose} {tuple(experiment)}").random()

    first = list(itertools.starmap(Experiment, itertools.product(networks, batches, precisions, modes)))
    again = [x._replace(run=1) for x in first if draw("again", x) < _TIMED_AGAIN]
    return sorted(first + again, key=functools.partial(draw, "place"))


def step_of(architecture: Architecture, experiment: Experiment, place: str) -> Callable[[], object]:
    name, _, autocast = experiment.precision.removesuffix("-conv").partition("-")
    torch.backends.cudnn.allow_tf32 = name != "fp32"
    torch.backends.cuda.matmul.allow_tf32 = experiment.precision == "tf32"
    stored = torch.float32 if autocast else _DTYPES.get(name, torch.float32)
    with torch.device(place):
        module, x = architecture.build().to(stored), architecture.example(experiment.batch)
    x = x.to(stored) if x.is_floating_point() else x
    module.train(trains := experiment.mode == "train")

    def forward() -> Any:
        with torch.autocast(place, _DTYPES[name]) if autocast else contextlib.nullcontext():
            return module(x)

    if not trains:
        return torch.no_grad()(forward)
    optimizer = torch.optim.Adam(module.parameters(), _LEARNING_RATE, eps=_ADAM_EPSILON)

    def train() -> None:
        optimizer.zero_grad()
        forward().mean().backward()
        optimizer.step()

    return train


def captured(step: Callable[[], object]) -> Callable[[], object]:
    torch.cuda.synchronize()
    # PyTorch asks for a warm-up on a side stream. This also restores the stream, which a failed capture does not.
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(_WARM_UP_STEPS):
            step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    return graph.replay


def timed(architecture: Architecture, experiment: Experiment, place: str, seconds: float) -> Record:
    """The wall time of a step, with its input on the device, and a wait for the device after it."""
    step = step_of(architecture, experiment, place)  # It keeps alive the weights that a CUDA graph reads.
    run, on_gpu = captured(step) if experiment.mode == "graph" else step, place == "cuda"

    def once_ms() -> float:
        start = time.perf_counter()
        run()
        if on_gpu:
            torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    for _ in range(_WARM_UP_STEPS):
        once_ms()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    repeats = list[float]()
    while len(repeats) < _LEAST_REPEATS or (sum(repeats) < 1e3 * seconds and len(repeats) < _MOST_REPEATS):
        repeats.append(round(once_ms(), 4))
    record = {"latency_ms": round(statistics.median(repeats), 4), "repeats_ms": repeats}
    if not on_gpu:
        return record
    return record | {"peak_bytes": torch.cuda.max_memory_allocated(), "gpu_state": gpu_state()}


def kernels(architecture: Architecture, experiment: Experiment, place: str) -> Record:
    """What the profiler sees in one step, each with its count and its microseconds: a GPU's kernels, or operators."""
    step, on_gpu = step_of(architecture, experiment, place), place == "cuda"
    step()
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        step()
    times = ((x, x.self_device_time_total if on_gpu else x.self_cpu_time_total) for x in profile.key_averages())
    return {"kernels": [[x.key, x.count, round(time_us, 2)] for x, time_us in times if time_us]}


def gpu_state() -> dict[str, str]:
    if not shutil.which("nvidia-smi"):
        return {}
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
    command = ["nvidia-smi", gpu, f"--query-gpu={_GPU_STATE}", "--format=csv,noheader"]
    printed = subprocess.run(command, capture_output=True, text=True, check=False)
    return (
        {} if printed.returncode else dict(zip(_GPU_STATE.split(","), printed.stdout.strip().split(", "), strict=False))
    )


def machine(place: str) -> Record:
    packages = [name for name in ("torchvision", "transformers") if importlib.util.find_spec(name)]
    versions = {"torch": str(torch.__version__), **{name: importlib.metadata.version(name) for name in packages}}
    info = Path("/proc/cpuinfo")
    models = [x for x in info.read_text().splitlines() if x.startswith("model name")] if info.exists() else []
    found: Record = {"cpu": models[0].partition(": ")[2] if models else platform.processor()}
    if place == "cuda":
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        found["gpu"] = torch.cuda.get_device_name(0)
    return found | {"threads": torch.get_num_threads(), "python": platform.python_version(), "versions": versions}


def read_records(path: Path) -> list[Record]:
    """A line that an interruption cut short is passed over, and its case runs again."""
    records = []
    for line in path.read_text().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return records


def append(path: Path, record: Record) -> None:
    is_cut_short = path.exists() and not path.read_bytes().endswith(b"\n")
    with path.open("a") as file:
        print("\n" if is_cut_short else "", json.dumps(record), sep="", file=file)


def experiment_of(record: Record) -> Experiment:
    return Experiment(*(record[name] for name in Experiment._fields))


def graph_name(record: Record) -> str:
    return f"graphs/{record['network']}_b{record['batch']}.onnx"


def write_table(out: Path) -> None:
    with (out / "times.csv").open("w", newline="") as file:
        (writer := csv.writer(file)).writerow(_COLUMNS.split())
        for x in read_records(out / "results.jsonl"):
            if "latency_ms" not in x or x["mode"] == "graph" or x["run"]:
                continue
            dtype, _, how = (
                ("fp32", "", "tf32-conv") if x["precision"] == "tf32-conv" else x["precision"].partition("-")
            )
            mode = ("train", "adam") if x["mode"] == "train" else ("infer", "")
            rest = x["device"], x["latency_ms"], "time_networks", x["family"], f"pytorch {x['versions']['torch']}"
            writer.writerow([graph_name(x), x["batch"], dtype, how or "whole", *mode, "eager", *rest])


def write_graphs(out: Path) -> None:
    import onnx

    from cdmpp.e2e.formats.sources import open_model
    from cdmpp.errors import Error

    known = architectures()
    wanted = {graph_name(x): x for x in read_records(out / "results.jsonl") if "latency_ms" in x}
    (out / "graphs").mkdir(exist_ok=True)
    for name, record in sorted(wanted.items()):
        if (out / name).exists():
            continue
        if not (architecture := known.get(record["network"])):
            print(f"{name} is left out: the package that builds it is not installed here.", file=sys.stderr)
            continue
        try:
            _, network = open_model(architecture.build().eval(), (architecture.example(record["batch"]),))
            onnx.save(network.model, out / name)
        except Error as error:
            print(f"{name} is left out: {error}", file=sys.stderr)


def campaign(args: argparse.Namespace, place: str) -> None:
    deadline, known, about = time.monotonic() + 60 * args.minutes, architectures(), machine(place)
    about["device"], results, profiles = args.device, args.out / "results.jsonl", args.out / "kernels.jsonl"
    if any(x.get(key) != about.get(key) for x in read_records(results) for key in ("device", "gpu")):
        sys.exit(f"{args.out} holds times of another device. Choose another folder.")
    every = experiments(args.networks or list(known), args.batches, args.precisions, args.modes)
    profiled = [x for x in every if (x.batch, x.precision, x.run) == (_PROFILED_BATCH, args.precisions[0], 0)]
    # Profiles come last, since the profiler slows the launches of all that follows it in the process.
    work: list[tuple[Path, Callable[[Architecture, Experiment, str], Record], list[Experiment]]] = [
        (results, functools.partial(timed, seconds=args.seconds), every),
        (profiles, kernels, [x for x in profiled if x.mode != "graph"]),
    ]
    for path, measure, planned in work[1:] if args.kernels_only else work:
        done = set(map(experiment_of, read_records(path)))
        for experiment in (waiting := [x for x in planned if x not in done]):
            if time.monotonic() >= deadline:
                print(
                    f"The time is spent, with {len(waiting) - waiting.index(experiment)} left. Run it again to go on."
                )
                return
            architecture = known[experiment.network]
            try:
                found = measure(architecture, experiment, place)
            except Exception as error:  # such as a lack of memory, or a network that cannot be captured
                found = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
            stamp = {"family": architecture.family, "at": datetime.now(UTC).isoformat(timespec="seconds")}
            append(path, experiment._asdict() | stamp | about | found)
            print(*experiment[:4], found.get("latency_ms") or found.get("error") or "profiled", flush=True)
            gc.collect()
            if place == "cuda":
                # These end the run if a case broke the GPU's generator or context, and later cases stay to do.
                torch.rand(1, device=place)
                torch.cuda.synchronize()
                torch.cuda.empty_cache()


def main(arguments: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    has_tf32 = on_gpu and torch.cuda.get_device_capability() >= (8, 0)
    precisions = ["tf32-conv", "fp16", "bf16"] if has_tf32 else ["fp32", "fp16"] if on_gpu else ["fp32"]
    modes = [mode for mode in MODES if on_gpu or mode != "graph"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--device", default="", help="its name in `cdmpp devices`; else `import` needs --device")
    parser.add_argument("--minutes", type=float, default=20, help="after which no further case starts")
    parser.add_argument("--seconds", type=float, default=0.3, help="of repeats in each case")
    parser.add_argument("--networks", nargs="+", choices=architectures(), metavar="NAME")
    parser.add_argument("--batches", nargs="+", type=int, default=list(BATCHES))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=precisions)
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--kernels-only", action="store_true", help="only list kernels, which otherwise comes last")
    parser.add_argument("--graphs", action="store_true", help="time nothing: write the models that the table names")
    args = parser.parse_args(arguments)
    if min(args.batches) < 1:
        parser.error("a batch has to be at least 1")
    if args.graphs:
        if not (args.out / "results.jsonl").exists():
            parser.error(f"{args.out} has no results.jsonl")
        write_graphs(args.out)
        return
    args.out.mkdir(parents=True, exist_ok=True)
    try:
        campaign(args, "cuda" if on_gpu else "cpu")
    finally:
        write_table(args.out)


if __name__ == "__main__":
    main()
