"""The limits of a check, as people type them. A ValueError says what is wrong."""

import math
import re

from cdmpp.files.documents import decimal

DEFAULT_TOLERANCE = 0.05


def tolerance_of(value: object) -> float:
    text = str(value).strip()
    if not text.endswith("%"):
        raise ValueError(f"'{text}' needs a percent sign, as in 5%: without one it could be a fraction or a percentage")
    if (percent := decimal(text[:-1])) < 0:
        raise ValueError(f"'{text}' is below zero")
    return round(percent / 100, 12)


def budget_of(value: object) -> float:
    if not 0 < (budget := decimal(re.sub(r"(?i)\s*ms\s*$", "", str(value)))) < math.inf:
        raise ValueError(f"'{value}' is not above zero")
    return budget


def rate_of(value: object) -> float:
    if not 0 < (rate := decimal(re.sub(r"(?i)\s*/\s*s\s*$", "", str(value)))) < math.inf:
        raise ValueError(f"'{value}' is not above zero")
    return rate
