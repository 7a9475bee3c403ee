"""Functions from a graph to a graph. They run after loading and before fusion."""

from collections.abc import Callable

from cdmpp.e2e.ir.graph import Graph

Pass = Callable[[Graph], Graph]
