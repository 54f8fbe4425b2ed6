"""The findings that the front page and the list of runs show, and each target's headroom."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from dashboards.site.findings import Findings, KeptFindings
from dashboards.site.page import SMALL_ROWS, run_url
from dashboards.site.selection import Selection
from reports.analysis.capacity.ceiling import headroom
from reports.analysis.capacity.results import Ceiling
from reports.blocks import Tile
from reports.words import UNKNOWN, number
from telemetry.errors import CannotMeasure
from telemetry.figures.scope import Scope
from telemetry.records import Run, RunSource, RunStatus
from telemetry.results import Peaks
from telemetry.store.db import Db
from telemetry.units import DAY_S

_LAST_DAY = "last day"
_BUDGET_S = 0.7  # one request starts no more diagnoses once it has spent this long on them


def last_seen_s(run: Run) -> float:
    return time.time() if run.status is RunStatus.RUNNING else run.ended_at or run.began_s


def real_traffic(runs: Sequence[Run], target: str | None) -> list[Run]:
    """The runs that saw users' own requests, the latest first."""
    real = [run for run in runs if run.target == target and run.source in (RunSource.RECORD, RunSource.IMPORT)]
    return sorted(real, key=last_seen_s, reverse=True)


@dataclass
class RecentDays:
    """Diagnoses runs for one HTTP request, within a budget of time. `is_pending` says that it left some undone."""

    db: Db
    kept: KeptFindings
    wants_findings: bool
    is_pending: bool = False
    _spent_s: float = 0

    def of(self, run: Run) -> Findings | None:
        """The findings of the run's last day. None while they are pending, and for a run with no rows."""
        since_s = last_seen_s(run) - DAY_S
        if since_s <= run.began_s:
            return self.of_whole(run)
        return self._found(run, Scope.of(run).within(since_s, None), _LAST_DAY)

    def of_whole(self, run: Run) -> Findings | None:
        return self._found(run, Scope.of(run), Selection())

    def _found(self, run: Run, scope: Scope, key: object) -> Findings | None:
        found = self.kept.get(self.db, run, key)
        if found and not found.is_stale:
            return found
        if self._spent_s > _BUDGET_S:
            self.is_pending = True
            return found
        tables = ("requests", "samples", "fpga_samples")
        if not (rows := sum(self.db.value(f"SELECT count(*) FROM {scope.table(table)}") for table in tables)):
            return None
        if rows > SMALL_ROWS / 10 and not self.wants_findings:
            self.is_pending = True
            return found
        began_s = time.monotonic()
        try:
            return self.kept.find(self.db, run, scope, key)
        except CannotMeasure:
            return None
        finally:
            self._spent_s += time.monotonic() - began_s

    def headroom_tile(self, ceiling: Ceiling | None, real: Sequence[Run]) -> Tile:
        """Over the highest peak that the store knows of, so that a quiet hour does not raise it."""
        if not (ceiling and ceiling.level):
            return Tile("Headroom", UNKNOWN, note="no ceiling has been found")
        href = run_url(ceiling.run.run_id)
        if not real:
            return Tile("Headroom", UNKNOWN, note="no real traffic is stored for this target", href=href)
        peak_per_s, busiest = max(
            ((self.kept.peak_per_s(self.db, run, ceiling.run), run) for run in real), key=lambda pair: pair[0]
        )
        at_slo = headroom(ceiling, Peaks(peak_requests_per_s=peak_per_s)).at_slo
        if not at_slo.times:
            note = f"{busiest.title} has no request rate" if at_slo.requests_per_s else "the ceiling met no SLO"
            return Tile("Headroom", UNKNOWN, note=note, href=href)
        times = f"{number(at_slo.times)} times"
        bound = "" if ceiling.is_exact else "at least "
        held = f"{bound}{number(at_slo.requests_per_s)} {ceiling.run.scenario} requests/s"
        note = f"{held}, over a peak of {number(at_slo.peak_requests_per_s)} in the run {busiest.title}"
        return Tile("Headroom", times, "plain" if at_slo.times >= 1 else "bad", note, href)
