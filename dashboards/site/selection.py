"""The span and the model that the reader of a run's page chose, as its address keeps them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from urllib.parse import urlencode

from telemetry.figures.scope import Scope
from telemetry.moments import parse_span, span_of
from telemetry.records import Run
from telemetry.units import utc


@dataclass(frozen=True)
class Selection:
    since_s: float | None = None  # to the millisecond
    until_s: float | None = None
    model: str | None = None

    @classmethod
    def asked(cls, query: Mapping[str, str], run: Run) -> "Selection":
        since, until = (query.get(name, "").strip() or None for name in ("from", "to"))
        since_s, until_s = parse_span(since, until, span_of(run), names=("From", "To"))
        return cls(since_s and round(since_s, 3), until_s and round(until_s, 3), query.get("model") or None)

    @property
    def is_span(self) -> bool:
        return bool(self.since_s or self.until_s)

    @property
    def since(self) -> str:
        return _exact(self.since_s)

    @property
    def until(self) -> str:
        return _exact(self.until_s)

    @property
    def query(self) -> str:
        fields = {"model": self.model} if self.model else {}
        fields |= {"from": self.since, "to": self.until} if self.is_span else {}
        return f"?{urlencode(fields, safe=':')}" if fields else ""

    @property
    def whole(self) -> "Selection":
        return Selection(model=self.model)

    def span_base(self, url: str) -> str:
        """That address, ready for another span of the same model."""
        return f"{url}{self.whole.query}&" if self.model else f"{url}?"

    def of(self, run: Run) -> Scope:
        return replace(Scope.of(run).within(self.since_s, self.until_s), model=self.model)


def _exact(at_s: float | None) -> str:
    return utc(at_s).isoformat(timespec="milliseconds").replace("+00:00", "Z") if at_s else ""
