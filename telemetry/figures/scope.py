"""The part of the store that a report is about."""

from dataclasses import dataclass, replace

from telemetry.records import ResultKind, Run
from telemetry.sql import END_US, LAST_SEEN_US, LONGEST_REQUEST_S, SERVICE, START_US, is_one_of, quote
from telemetry.store.db import Db
from telemetry.store.schema import TIME_COLUMNS
from telemetry.units import iso


@dataclass(frozen=True)
class Scope:
    """Some runs, over the half-open span from `since_s` to `until_s`."""

    run_ids: tuple[str, ...]
    since_s: float | None = None
    until_s: float | None = None
    kind: str | None = None
    model: str | None = None
    service: str | None = None  # as `SERVICE` gives it
    is_step: bool = False  # the span is a load of its own, and not a part of a longer one

    @classmethod
    def of(cls, run: Run) -> "Scope":
        """A run without its warm-up."""
        warmup_s = run.known_settings.warmup_s
        return cls(run.run_ids, since_s=run.started_at + warmup_s if warmup_s and run.started_at else None)

    def within(self, since_s: float | None, until_s: float | None) -> "Scope":
        return replace(
            self,
            since_s=max((s for s in (self.since_s, since_s) if s is not None), default=None),
            until_s=min((s for s in (self.until_s, until_s) if s is not None), default=None),
        )

    @property
    def runs(self) -> str:
        return is_one_of("run_id", self.run_ids)

    def where(self, table: str) -> str:
        terms = [self.runs]
        if self.since_s is not None:
            terms.append(f"{TIME_COLUMNS[table]} >= TIMESTAMPTZ '{iso(self.since_s)}'")
        if self.until_s is not None:
            terms.append(f"{TIME_COLUMNS[table]} < TIMESTAMPTZ '{iso(self.until_s)}'")
        if self.kind is not None and table.endswith(("requests", "tasks")):
            terms.append(f"kind = {quote(self.kind)}")
        if table.endswith("requests"):
            if self.model:
                terms.append(f"model = {quote(self.model)}")
            if self.service:
                terms.append(f"{SERVICE} = {quote(self.service)}")
        return " AND ".join(terms)

    def table(self, name: str) -> str:
        return f"(FROM {name} WHERE {self.where(name)})"

    @property
    def requests(self) -> str:
        return self.table("requests")

    @property
    def in_flight(self) -> str:
        """The `from_us` and `to_us` of each request that was open in the span, even if it was sent before."""
        if self.since_s is None:
            return f"SELECT {START_US} AS from_us, {END_US} AS to_us FROM {self.requests}"
        since_us, earlier = round(self.since_s * 1e6), replace(self, since_s=self.since_s - LONGEST_REQUEST_S)
        return f"""SELECT greatest({START_US}, {since_us}) AS from_us, {END_US} AS to_us FROM {earlier.requests}
            WHERE {LAST_SEEN_US} >= {since_us}"""


def pruned_before_s(db: Db, scope: Scope) -> float | None:
    """If rows from that span have been dropped, the time from which they are whole."""
    latest = f"SELECT max(epoch(ts)) FROM results WHERE {scope.runs} AND kind = ? AND epoch(ts) > {scope.since_s or 0}"
    before_s: float | None = db.value(latest, ResultKind.PRUNED)
    return before_s


def is_pruned(db: Db, scope: Scope) -> bool:
    return pruned_before_s(db, scope) is not None
