"""Published whole-model latencies, imported as `cdmpp import` would, and priced."""

import argparse
import contextlib
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from cdmpp.commands.common import progress_bars
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.predictor.trained import Predictor
from cdmpp.profiler.importing.inputs import find_inputs, import_inputs
from cdmpp.profiler.store import open_store
from cdmpp.profiler.whole_models.fit import RuntimeFit
from cdmpp.profiler.whole_models.samples import samples_of

FOLDER = Path(__file__).parents[2] / "shared/data"
TABLES = ("models/latencies.csv", "pytorch/more_vendor.csv")
# Networks that share their kinds of layer. Any other is of the family that its name starts with.
_FAMILIES = {
    "bert": "bert|minilm|gpt",
    "resnet": "resnet|darknet",
    "mobilenet": "mobilenet|mnasnet|lcnet",
    "vgg": "vgg|alexnet",
}


def add_folder(parser: argparse.ArgumentParser) -> None:
    def folder(text: str) -> Path:
        if missing := [table for table in TABLES if not Path(text, table).is_file()]:
            raise argparse.ArgumentTypeError(f"{text} has no {missing[0]}")
        return Path(text)

    parser.add_argument("folder", nargs="?", type=folder, default=str(FOLDER), help=f"with {' and '.join(TABLES)}")


def family(file: str) -> str:
    name = Path(file).name.removeprefix("trt_")
    return next((kin for kin, pattern in _FAMILIES.items() if re.search(pattern, name)), re.split("[^a-z]", name)[0])


@contextlib.contextmanager
def imported(folder: Path, tables: tuple[str, ...] = TABLES) -> Iterator[Path]:
    """A temporary store with the tables' times."""
    with tempfile.TemporaryDirectory() as scratch:
        with open_store(path := Path(scratch, "times.db"), create=True) as store:
            import_inputs(find_inputs(folder / table for table in tables), store, None, lambda *_: None)
        yield path


def vendor_fit(folder: Path, predictor: Predictor, *, as_new_chip: bool = False) -> RuntimeFit:
    with imported(folder) as path, open_store(path) as store, progress_bars() as progress:
        times = [time._replace(family=family(time.model)) for time in store.model_times()]
        samples = samples_of(store, times, predictor, progress, skipped := Counter[str](), as_new_chip=as_new_chip)
    assert not skipped, skipped
    return RuntimeFit(find_runtime("vendor"), samples)
