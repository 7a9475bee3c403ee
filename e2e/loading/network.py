"""Load a network at the user's sizes, making it anew where it is a module."""

from dataclasses import replace

from cdmpp.e2e.loading.load import Loaded, load
from cdmpp.e2e.loading.rebatch import RebatchError
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.errors import ModelError
from cdmpp.zoo.networks.network import Network


def load_network(network: Network, sizes: Sizes, *, train: bool = False) -> Loaded:
    """A module whose graph cannot be re-batched is exported again."""
    try:
        return load(network.model, sizes)
    except RebatchError as error:
        if network.export is None:
            raise
        change = error.change
    try:
        model = network.export(*change)
    except ModelError as error:
        message = f"The module cannot be re-batched from {change.old} to {change.new}, nor exported again. {error}"
        raise RebatchError(message, change) from error
    loaded = load(model, sizes)
    note = f"The module was exported again, with its example inputs repeated to a batch of {change.new}."
    return replace(loaded, assumptions=(*loaded.assumptions, note))
