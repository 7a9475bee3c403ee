"""Import tables of whole-model times, with the models that they name. docs/training.md gives their columns."""

import functools
import re
import unicodedata
from pathlib import Path, PureWindowsPath

from cdmpp.e2e.formats.sources import open_model
from cdmpp.e2e.runtimes import DEFAULT_RUNTIME, runtime_for, runtime_names
from cdmpp.errors import Error, SkipError
from cdmpp.files.csv_reader import Table
from cdmpp.files.text import file_name, plain
from cdmpp.profiler.importing.kernel_tables import row_device
from cdmpp.profiler.importing.model_rows import (
    METRICS,
    RUNTIME_NAMES,
    locate_model,
    read_metric,
    read_settings,
    written_model,
)
from cdmpp.profiler.importing.tally import Tally
from cdmpp.profiler.packing import graph_digest, pack_network
from cdmpp.profiler.store import ModelTime, Store
from cdmpp.zoo.catalogue import Device

_ENGINES = {"vllm": "vllm", "sglang": "vllm", "llama.cpp": "llama-cpp"}  # They name the runtime, where no column does.
_TRANSFER = dict.fromkeys(["yes", "true", "1"], True) | dict.fromkeys(["no", "false", "0", "unknown", ""], False)


def import_model_table(table: Table, name: str, folder: Path | None, store: Store, device: Device | None) -> Tally:
    """`name` is the source of rows that state none. `folder` holds the table, and is None inside an archive."""
    tally, runtimes, graphs = Tally(name), runtime_names(), dict[str, bytes]()
    device_named = functools.cache(functools.partial(row_device, default=device))

    @functools.cache
    def graph_of(written: str) -> str:
        if folder is None and not written.lower().startswith("zoo:"):
            raise SkipError("models are not read from an archive (unpack it, and import the folder)")
        packed = pack_network(open_model(locate_model(file_name(written), folder or Path()))[1])
        graphs[digest := graph_digest(packed)] = packed
        return digest

    def model_time(cells: dict[str, str]) -> ModelTime:
        runtime = cells.get("runtime", "").lower()
        if runtime and (runtime := RUNTIME_NAMES.get(runtime, runtime)) not in runtimes:
            raise SkipError(f"unknown runtime '{runtime}' (it is not one of {', '.join(runtimes)})")
        if (transfer := _TRANSFER.get(cells.get("includes_transfer", "").lower())) is None:
            raise SkipError("includes_transfer is not yes, no or unknown")
        spec = device_named(cells.get("device", ""))
        try:
            written, settings = written_model(cells), read_settings(table, cells)
            metric, latency = read_metric(table, cells)
            settings |= {} if metric == METRICS[0] else {"metric": metric}
            graph = graph_of(written)
        except Error as error:
            raise SkipError(str(error).rstrip(".")) from None
        model = _one_line(written.lower() if written.lower().startswith("zoo:") else PureWindowsPath(written).name)
        source, family, engine = (_one_line(cells.get(column, "")) for column in ("source", "family", "engine"))
        source, family = source or _one_line(name), family or _leading_letters(model)
        runtime = runtime or _ENGINES.get(engine.lower().partition(" ")[0], "")
        runtime = runtime_for({"runtime": runtime, **settings}) or DEFAULT_RUNTIME
        return ModelTime(spec, runtime, model, graph, settings, latency, source, family, engine, transfer)

    # A list, so that the store is not locked while the models are read.
    tally.added = store.add_model_times(list(tally.read_table(table, model_time)), graphs)
    return tally


def _leading_letters(model: str) -> str:
    """resnet50.onnx and zoo:resnet18 give resnet. Whatever stands before the first letter is kept."""
    return re.split(r"(?<=[^\W\d_])[\W\d_]", model.lower().removeprefix("zoo:"))[0]


def _one_line(text: str) -> str:
    """Text in the form that an export keeps exactly."""
    return plain(" ".join(unicodedata.normalize("NFKC", text).split()))
