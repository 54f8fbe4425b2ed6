"""An embedding with nulls or NaN in it, or with nothing but zeros."""

import array
import base64
import math
import re

from telemetry.wire.flaws.exchange import Exchange

_NO_NUMBER = re.compile(rb'null|"')
_NOT_ZERO = re.compile(rb"[1-9]")


def is_found(exchange: Exchange) -> bool:
    return any(_is_bad(bytes(vector)) for vector in exchange.vectors)


def _is_bad(vector: bytes) -> bool:
    """As it stands in the JSON: a list, or 32-bit floats in base64."""
    if vector.startswith(b"["):
        return bool(_NO_NUMBER.search(vector)) or not _NOT_ZERO.search(vector)
    try:
        numbers = array.array("f", base64.b64decode(vector))
    except ValueError:  # it is packed in some other way
        return False
    return not any(numbers) or not math.isfinite(sum(numbers))
