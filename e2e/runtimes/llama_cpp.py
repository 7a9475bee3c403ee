"""llama.cpp with all layers on the GPU."""

from collections.abc import Iterable

from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.pricing.serving_terms import LLAMA_CPP_PIECE, terms_of
from cdmpp.e2e.runtimes.runtime import Estimated
from cdmpp.e2e.runtimes.vendor import VendorServing


class LlamaCpp(VendorServing):
    name = "llama-cpp"
    title = "llama.cpp"
    timed_as = "wall time"
    terms = terms_of(name)
    has_host = True
    only_decodes = True
    has_timed_kernels = False
    int4_bits = 4.9  # Q4_K_M
    prompt_piece = LLAMA_CPP_PIECE

    def sums_in_fp32(self, tasks: Iterable[Task], *, has_cache: bool) -> bool:
        return False

    def unvalidated(self, estimated: Estimated, general: list[str]) -> list[str]:
        kernels, found = estimated.timeline.kernels, super().unvalidated(estimated, general)
        if any(kernel.task.kind == "collective" for kernel in kernels):
            found.append("llama.cpp on several GPUs")
        if kernels[0].alone.step.batch > 1:
            found.append("llama.cpp with a batch")
        return found


RUNTIME = LlamaCpp()
