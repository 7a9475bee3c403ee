"""What a request runs, as phases in turn: one inference, or a prompt and the tokens that a decoder makes from it."""

from typing import NamedTuple

from cdmpp.e2e.loading.decoder import Decoder
from cdmpp.e2e.loading.load import model_inputs
from cdmpp.e2e.loading.sizes import Sizes, check_size
from cdmpp.errors import ModelError
from cdmpp.zoo.networks.network import Network

Tokens = tuple[int | None, int | None]  # of the prompt and of the output
DEFAULT_TOKENS = (512, 128)


class Phase(NamedTuple):
    """The model at some sizes. A phase that runs 0 times counts only for its memory."""

    name: str | None
    sizes: Sizes
    runs: int = 1
    trains: bool = False


class Plan(NamedTuple):
    phases: tuple[Phase, ...]
    assumptions: tuple[str, ...] = ()
    tokens: tuple[int, int] | None = None  # of the prompt and of the output, if it decodes


def inference_plan(sizes: Sizes) -> Plan:
    return Plan((Phase(None, sizes),))


def training_plan(network: Network, sizes: Sizes, tokens: Tokens) -> Plan:
    """One phase, since the backward pass reads what the forward pass left in memory."""
    if network.decodes or tokens != (None, None):
        raise ModelError(
            "--train cannot apply to a decoder that is built for serving. Give it as hf:ORG/NAME or FILE.py:NAME."
        )
    note = (
        "A step is the forward pass, a loss that reads each output once, the backward pass and the optimiser, which is"
        " Adam by default."
    )
    return Plan((Phase(None, sizes, trains=True),), (note,))


def decoding_plan(network: Network, sizes: Sizes, tokens: Tokens) -> Plan:
    """A step's time grows about evenly with the cache, so the step in the middle stands for all."""
    counts, notes = [], []
    for flag, count, default in zip(("--prompt-tokens", "--output-tokens"), tokens, DEFAULT_TOKENS, strict=True):
        check_size(flag, default if count is None else count, 1)
        counts.append(int(count or default))
        if count is None:
            notes.append(f"{flag} is not given, so it is {default}.")
    prompt, output = counts
    decoder, length = Decoder(model_inputs(network.model)), prompt + output
    if decoder.capacity is not None and length > decoder.capacity:
        raise ModelError(f"The model's cache holds at most {decoder.capacity:,} tokens, and {length:,} are asked for.")
    if decoder.fixed_tokens not in (None, 1):
        raise ModelError(f"The model takes exactly {decoder.fixed_tokens} tokens, so it cannot decode one at a time.")
    if network.most_tokens and length > network.most_tokens:
        notes.append(f"The model was made for {network.most_tokens:,} tokens, fewer than these {length:,}.")

    if decoder.fixed_tokens:
        notes.append("The model takes one token at a time, so that is how it reads the prompt.")
        prefill = Phase("prefill", decoder.step(sizes, prompt // 2, 1), runs=prompt)
    else:
        prefill = Phase("prefill", decoder.step(sizes, 0, prompt))
    middle = Phase("decode", decoder.step(sizes, prompt + (output - 1) // 2, 1), runs=output - 1)
    last = Phase("decode", decoder.step(sizes, length - 1, 1), runs=0)
    return Plan((prefill, middle, last), tuple(notes), (prompt, output))
