"""vLLM, and engines like it such as SGLang: one static batch, with the host's work in each step."""

from cdmpp.e2e.pricing.serving_terms import terms_of
from cdmpp.e2e.runtimes.vendor import VendorServing
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.usable_memory import offered_bytes

_MEMORY_UTILIZATION = 0.92  # its default share of the total, for weights, activations and cache


class Vllm(VendorServing):
    name = "vllm"
    title = "vLLM"
    timed_as = "wall time"
    terms = terms_of(name)
    has_host = True
    only_decodes = True

    def usable_bytes(self, device: Device) -> int:
        return min(super().usable_bytes(device), int(_MEMORY_UTILIZATION * offered_bytes(device)))


RUNTIME = Vllm()
