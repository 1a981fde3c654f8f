"""Sizes in bytes as people write them, such as "2GB" or "512 MiB"."""

import math
import re

_UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?([a-z]+)")


def parse_size(text: str) -> int | None:
    """None unless the text is a number above 0 and a unit."""
    found = _SIZE.fullmatch(text.lower())
    if found is None or found[2] not in _UNITS:
        return None
    return round(float(found[1]) * _UNITS[found[2]]) or None


def format_size(size: int) -> str:
    """Rounded up, so that a limit of the size that is shown is enough."""
    if (megabytes := math.ceil(size / 10**6)) < 1000:
        return f"{megabytes} MB"
    return f"{math.ceil(size / 10**7) / 100:,.2f} GB"
