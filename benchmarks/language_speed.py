"""Time the estimate of a language model with 2 layers and with 80, which have the sizes of Llama 3 70B's.

    python benchmarks/language_speed.py

Each estimate opens the config anew, and lists the kernels of every layer. The exit code is 1 if the target is missed.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from support.printing import print_table, verdict

import cdmpp

CONFIG = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}
FEW, MANY = 2, 80  # layers
MOST_RATIO = 1.5
ROUNDS = 7


def seconds(layers: int, folder: Path) -> float:
    path = folder / "config.json"
    path.write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    start = time.process_time()
    cdmpp.estimate(path, "h100-sxm")
    return time.process_time() - start


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        rounds = [(seconds(FEW, Path(folder)), seconds(MANY, Path(folder))) for _ in range(ROUNDS)]
    few, many = map(min, zip(*rounds, strict=True))
    print_table(["Layers", "CPU time"], [[str(FEW), f"{few * 1e3:.0f} ms"], [str(MANY), f"{many * 1e3:.0f} ms"]])
    target = f"{MANY} layers take at most {MOST_RATIO} times as long as {FEW} (they take {many / few:.2f})"
    return verdict({target: many <= MOST_RATIO * few})


if __name__ == "__main__":
    sys.exit(main())
