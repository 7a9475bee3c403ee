"""A case: the sizes and settings that a model is estimated at, whatever the device.

A setting is one field of `Case`. Its flag, its key in a config and a baseline, its checks and its words in a report
follow from that. It also needs its keyword in the signatures of `cdmpp.estimate` and `cdmpp.rank`.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, get_args

from cdmpp.e2e.loading.shared_flags import SizeFlags
from cdmpp.e2e.loading.sizes import Sizes, check_size, check_sizes
from cdmpp.errors import Error, ModelError
from cdmpp.zoo.dtypes import dtype_names, weight_dtypes

Choices = Callable[[], Collection[str]]


class Setting(NamedTuple):
    kind: Any  # bool for a switch, int for a count from 1, or str for a word in lower case
    help: str
    words: str  # for people, with {} for the value
    choices: Choices | None


def _setting(help_text: str, words: str, choices: Choices | None = None, default: Any = None) -> Any:
    """A baseline leaves out a setting that is at its default, which must therefore estimate as before it existed."""
    return field(default=default, metadata={"help": help_text, "words": words, "choices": choices})


@dataclass(frozen=True)
class Case(SizeFlags):
    dtype: str | None = _setting("As if the model were converted to it.", "{}", dtype_names)
    weight_dtype: str | None = _setting("As if the weights were quantised.", "{} weights", weight_dtypes)
    prompt_tokens: int | None = _setting("Time a decoder on a prompt this long.  [default: 512]", "{} prompt tokens")
    output_tokens: int | None = _setting("Time a decoder making this many.  [default: 128]", "{} output tokens")
    kv_dtype: str | None = _setting("The type of a decoder's KV cache.", "{} cache", dtype_names)
    gpus: int = _setting("Split the model over this many, by tensor parallelism.  [default: 1]", "{} GPUs", default=1)
    autocast: bool = _setting(
        "With a 16-bit --dtype: keep fp32 weights, as PyTorch's mixed precision does.", "autocast", default=False
    )
    layout: str = _setting("PyTorch's memory format.  [default: nchw]", "{}", lambda: ("nchw", "nhwc"), "nchw")
    attention: str = _setting(
        "How PyTorch runs it, where the model does not say.  [default: fused]",
        "{} attention",
        lambda: ("fused", "plain"),
        "fused",
    )
    train: bool = _setting(
        "Time a training step. The runtime is then torch-eager by default.", "training", default=False
    )
    optimizer: str = _setting(
        "Of a training step.  [default: adam]", "optimizer {}", lambda: ("sgd", "adam", "none"), "adam"
    )
    streams: int = _setting(
        "Run up to this many independent kernels side by side.  [default: 1]", "{} streams", default=1
    )

    def settings(self) -> dict[str, Any]:
        """The sizes and settings that are not at their defaults, as JSON has them."""
        shapes = {name: list(shape) for name, shape in sorted(self.shapes.items())}
        values = vars(self) | {"dims": dict(sorted(self.dims.items())), "shapes": shapes}
        return {name: value for name, value in values.items() if value != DEFAULTS[name]}

    def words(self) -> list[str]:
        """The same for people, such as "batch 8", "seq=128" and "fp16"."""
        words = [f"batch {self.batch}"] if self.batch else []
        words += [f"{name}={size}" for name, size in sorted(self.dims.items())]
        words += [f"{name}:{'x'.join(map(str, shape))}" for name, shape in sorted(self.shapes.items())]
        return words + [SETTINGS[name].words.format(x) for name, x in self.settings().items() if name in SETTINGS]


DEFAULTS = vars(Case())  # of the sizes and the settings
SETTINGS = {x.name: Setting((get_args(x.type) or [x.type])[0], **x.metadata) for x in fields(Case) if x.metadata}


def flag_of(name: str) -> str:
    return "--" + {"dims": "dim", "shapes": "shape"}.get(name, name).replace("_", "-")


def listed(value: Any) -> list[Any]:
    """One value or several, as a list without repeats."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return [value]
    values = list(value)
    return [item for i, item in enumerate(values) if item not in values[:i]]


def case_of(arguments: Mapping[str, Any]) -> Case:
    """From the arguments of a command or a function, which may have others too. None stands for the default."""
    return Case(**{name: arguments[name] for name in DEFAULTS if arguments.get(name) is not None})


def every_case(arguments: Mapping[str, Any]) -> list[Case]:
    """As `case_of`, for each combination of the values of `batch`, `dtype` and each of `dims`, which may be lists."""
    if not isinstance(dims := {} if arguments.get("dims") is None else arguments["dims"], Mapping):
        raise Error("dims must be a mapping, such as {'seq': [128, 384]}.")
    lists = {name: listed(arguments.get(name)) for name in ("batch", "dtype")}
    lists |= {f"dim {name}": listed(dims[name]) for name in dims}
    for name in (name for name, values in lists.items() if not values):
        raise Error(f"The list for {name} is empty.")
    return [
        case_of({**arguments, "batch": batch, "dtype": dtype, "dims": dict(zip(dims, sizes, strict=True))})
        for batch, dtype, *sizes in itertools.product(*lists.values())
    ]


def check_case(case: Case) -> None:
    """Refuse what is wrong for any model."""
    check_sizes(Sizes(case.batch, case.dims, case.shapes))
    for name, setting in SETTINGS.items():
        if (value := getattr(case, name)) is None:
            continue
        if setting.kind is bool and not isinstance(value, bool):
            raise ModelError(f"{name} must be true or false, not {value!r}.")
        if setting.kind is int:
            check_size(flag_of(name), value, 1)
        elif setting.choices and value not in list(setting.choices()):
            raise ModelError(f"Unknown {name.replace('_', ' ')} '{value}'. Choose from {', '.join(setting.choices())}.")
    if case.optimizer != DEFAULTS["optimizer"] and not case.train:
        raise ModelError("--optimizer applies only to --train.")
