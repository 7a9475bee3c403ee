"""The forms of a model's name: a path, zoo:NAME, hf:ORG/NAME or FILE.py:NAME. This imports nothing heavy."""

import re

ZOO, HUB = "zoo:", "hf:"
_FUNCTION = re.compile(r"(.+\.py):([^\W\d]\w*)", re.IGNORECASE | re.DOTALL)


def has_no_file(model: str) -> bool:
    return model.lower().startswith((ZOO, HUB))


def split_function(model: str) -> tuple[str, str]:
    """The FILE.py and the NAME of FILE.py:NAME. Any other model comes back whole, with an empty NAME."""
    found = None if has_no_file(model) else _FUNCTION.fullmatch(model)
    return (found[1], found[2]) if found else (model, "")


def is_module(model: str) -> bool:
    """Whether the name stands for a PyTorch module."""
    return model.lower().startswith(HUB) or bool(split_function(model)[1])


def file_of(model: str) -> str:
    return split_function(model)[0]
