"""Whether a GPU's name, as a driver or a path writes it, is that of a catalogue part and not of a near one."""

import re

from cdmpp.zoo.catalogue import Device

# The brand and the kind of memory tell no two parts apart.
_NEUTRAL = re.compile(r"nvidia|tesla|geforce|nvgpu|hbm\de?")


def words_of(name: str) -> set[str]:
    """`Tesla V100-SXM2 16 GB` has v100, sxm and 16gb."""
    text = re.sub(r"[\W_]+", " ", name.lower())
    text = re.sub(r"\bsxm\d\b", "sxm", re.sub(r"\b(\d+) ?g(?:i?b)?\b", r"\1gb", text))
    return {word for word in text.split() if not _NEUTRAL.fullmatch(word)}


def describes(words: set[str], device: Device) -> bool:
    """Every word has to be true of the part, so one such as NVL, Ti, Laptop or MIG rules it out."""
    own = words_of(
        " ".join([device.name, device.title, *device.aliases, device.architecture, f"{device.memory_gb:g}gb"])
    )
    if "nvl" in own - words:  # A plain H100 or H200 is never the NVL card.
        return False
    if "sxm" not in own:
        own.add("pcie")
    return bool(words) and words <= own
