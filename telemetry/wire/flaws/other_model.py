"""A gateway fell back to another model.

A reply often names its model otherwise than the request did: by its file, its version or an alias. So another name
counts only if the gateway says that it fell back, or if this server has been answering under the name asked for.
"""

import re

from telemetry.wire.flaws.exchange import Exchange

FALLBACK_HEADER = "x-litellm-attempted-fallbacks"
_MOST_MODELS = 1000


def is_found(exchange: Exchange) -> bool:
    return exchange.is_by_other_model


def says_it_fell_back(header: str | None) -> bool:
    return (header or "0").strip() != "0"


class ModelNames:
    """What one server has called its models."""

    def __init__(self) -> None:
        self._truly_named: set[str] = set()

    def is_another(self, asked: str, named: str) -> bool:
        if asked == named:
            if len(self._truly_named) < _MOST_MODELS:
                self._truly_named.add(asked)
            return False
        shorter, longer = sorted((re.sub(r"[\W_]", "", name.lower()) for name in (asked, named)), key=len)
        return asked in self._truly_named and shorter not in longer
