"""What it costs to estimate a PyTorch module: ResNet-50 in a warm process, and a 70B Llama on the meta device.

Run it as `python benchmarks/modules.py`. It needs the extra `torch`, and no network.
"""

import resource
import statistics
import sys
import time

import torch
import transformers

import cdmpp

_DEVICE = "h100"
_REPEATS = 7
_LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
_LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8}


def cpu_seconds(module: torch.nn.Module, example: torch.Tensor, batch: int | None = None) -> float:
    start = time.process_time()
    cdmpp.estimate(module, _DEVICE, example_inputs=example, batch=batch, strict=True)
    return time.process_time() - start


def llama() -> None:
    with torch.device("meta"):
        module = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(_LLAMA_70B | {"use_cache": False}))
        seconds = cpu_seconds(module.bfloat16(), torch.zeros(1, 2048, dtype=torch.int64))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    size = module.num_parameters() / 1e9
    print(f"Llama, {size:.1f}B parameters: {seconds:.1f} s of CPU time, and at most {peak / 1e6:.0f} MB in the process")


def resnet() -> None:
    module, image = transformers.ResNetForImageClassification(transformers.ResNetConfig()), torch.zeros(1, 3, 224, 224)
    for batch, label in ((None, "at its example's batch"), (32, "traced again at batch 32")):
        first, *warm = (cpu_seconds(module, image, batch) for _ in range(1 + _REPEATS))
        print(f"ResNet-50 {label}: {statistics.median(warm):.3f} s of CPU time when warm, {first:.3f} s at first")


if __name__ == "__main__":
    llama()  # It goes first, as the peak is that of the whole process.
    resnet()
