"""Amounts of memory, as people write them."""

import math
import numbers
import re

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)(?:e\+?(\d{1,2}))?\s*(?:([kmgt])(i?))?(?:b|bytes?)?")
# Less is a number of gigabytes or a share that lacks its unit.
_MIN_BYTES = 1024


def in_bytes(setting: str, value: object) -> int:
    """GB is 1000 MB, and GiB is 1024 MiB."""
    size = math.nan
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    elif isinstance(value, str) and (
        parts := _SIZE.fullmatch(value.strip().lower().replace("_", ""))
    ):
        digits, exponent, prefix, is_binary = parts.groups()
        unit = (1024 if is_binary else 1000) ** (" kmgt".index(prefix or " "))
        size = float(f"{digits}e{exponent or 0}") * unit
    if not _MIN_BYTES <= size < math.inf:
        raise ValueError(
            f"{setting}={value!r} is no amount of memory. Pass bytes, from {_MIN_BYTES} up, or "
            "text with a unit, such as '12GB' or '11.5 GiB'."
        )
    return round(size)
