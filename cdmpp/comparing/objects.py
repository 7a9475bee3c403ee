"""Open and name the models of a diff or a check that are Python objects, and no files."""

import os
from collections.abc import Sequence
from typing import Any

from cdmpp.errors import Error
from cdmpp.estimating.model import OpenModel


def open_each(models: Sequence[Any], example_inputs: Any) -> list[OpenModel]:
    """A module may be compared with a file, which takes no example inputs. If none is a module, they are refused."""
    modules = [model for model in models if hasattr(model, "named_parameters")]
    return [OpenModel(x, example_inputs if not modules or any(x is y for y in modules) else None) for x in models]


def name_each(
    pairs: Sequence[tuple[Any, Any]], against: Any, example_inputs: Any
) -> tuple[list[str], dict[str, OpenModel]]:
    """A name for each model and then for any old one, and under their names those that are no files."""
    pairs = [*pairs, *([] if against is None else [("the old model", against)])]
    objects = [model for _, model in pairs if not isinstance(model, str | os.PathLike)]
    if example_inputs is not None and not objects:
        raise Error("example_inputs applies only to a torch.nn.Module. Use batch, dims or shapes.")
    names, found, opened = [], dict[str, OpenModel](), iter(open_each(objects, example_inputs))
    for key, model in pairs:
        if isinstance(model, str | os.PathLike):
            names.append(os.fspath(model))
            continue
        own = next(opened)
        own.label = str(key or own.label)
        if found.setdefault(own.label, own) is not own:
            raise Error(f"Two models are called {own.label}. Give them as a mapping from names to models.")
        names.append(own.label)
    if against is not None and any(model is against for _, model in pairs[:-1]) and names[-1] in found:
        raise Error("against is the model itself. Give its old version.")
    return names, found
