"""The kinds of kernel that have no reference program, so that only a fitted formula prices them."""

from dataclasses import dataclass
from typing import ClassVar

from cdmpp.predictor.workload import Nest, Shape, ceil_div


@dataclass(frozen=True)
class Experts(Shape):
    """A layer of routed experts, from the router's scores to the weighted sum of the experts' outputs."""

    stored_as = ("Experts", "tokens", "experts", "chosen", "hidden", "up", "inner")
    kinds: ClassVar = {"experts": True}

    tokens: int
    experts: int
    chosen: int  # experts for each token
    hidden: int
    up: int  # the outputs of an expert's first products together: twice `inner` if it is gated
    inner: int  # the inputs of its last product

    @property
    def reached(self) -> float:
        """The expected number of distinct experts, if each token chooses at random."""
        return self.experts * (1 - (1 - self.chosen / self.experts) ** self.tokens)

    @property
    def expert_weights(self) -> int:
        return self.hidden * (self.up + self.inner)

    @property
    def weights_read(self) -> int:
        return round(self.reached * self.expert_weights)

    @property
    def nest(self) -> Nest:
        reached = round(self.reached)
        return Nest(reached, ceil_div(self.tokens * self.chosen, reached), self.up + self.inner, self.hidden)

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.chosen * self.expert_weights

    @property
    def traffic(self) -> int:
        return self.weights_read + 2 * self.tokens * self.hidden

    def text(self) -> str:
        return f"{self.chosen} of {self.experts}, {self.hidden} by {self.inner}, on {self.tokens}x{self.hidden}"


@dataclass(frozen=True)
class Collective(Shape):
    """An all-reduce or an all-gather, as one of its GPUs sees it."""

    stored_as = ("Collective", "elements", "gpus", "reduces")
    kinds: ClassVar = {"collective": False}
    flops = 0

    elements: int  # of the whole result
    gpus: int
    reduces: bool

    @property
    def sent(self) -> float:
        """The elements that each GPU sends. An all-reduce is a reduce-scatter and then an all-gather."""
        rounds = 2 if self.reduces else 1
        return rounds * self.elements * (self.gpus - 1) / self.gpus

    @property
    def nest(self) -> Nest:
        return Nest(1, 1, self.elements, 1)

    @property
    def traffic(self) -> int:
        return self.elements + (self.elements if self.reduces else self.elements // self.gpus)

    def text(self) -> str:
        return f"{'all-reduce' if self.reduces else 'all-gather'} of {self.elements} on {self.gpus} GPUs"
