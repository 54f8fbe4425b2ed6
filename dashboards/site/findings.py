"""Diagnoses take seconds, so the dashboard keeps what it shows of them, and works them out after a page is up."""

import time
from collections import OrderedDict
from dataclasses import dataclass

from reports.analysis.diagnosis.apart import span_differences
from reports.analysis.diagnosis.codes import HarmKind
from reports.analysis.diagnosis.postmortem import diagnose
from reports.analysis.report import Report
from reports.blocks import Block, Text, Tile
from reports.charts.data import Mark
from reports.documents.apart import difference_blocks
from reports.documents.postmortem.accounts import doubt_words
from reports.documents.postmortem.document import incident_texts, marks_of
from reports.documents.postmortem.wording import code_name
from reports.words import number
from telemetry.figures.models import scope_for_ceiling
from telemetry.figures.scope import Scope
from telemetry.figures.windows import peak_requests_per_s
from telemetry.records import Run, RunStatus
from telemetry.service.strips import Strip, strips
from telemetry.store.db import Db
from telemetry.store.kept import kept_report

_MOST_CACHED = 1000
_MOST_INCIDENTS_SHOWN = 5
_LEAST_FRESH_S = 15  # a live run's findings are reused for at least this long
_FRESH_TIMES_COST = 10  # and for so many times what they took, so that diagnoses take a tenth of the time at most
OPEN_INCIDENT = Tile("Incidents", "open now", "bad")


@dataclass
class Findings:
    report: Report
    incidents: int
    causes: list[str]
    has_harm: bool
    texts: list[Text]
    doubts: list[str]
    marks: list[Mark]
    strips: list[Strip]
    apart: list[Block]
    fresh_until_s: float | None  # None once the run is over

    @property
    def is_stale(self) -> bool:
        return self.fresh_until_s is not None and time.monotonic() > self.fresh_until_s


def incidents_tile(found: list[Findings], href: str | None = None) -> Tile:
    if incidents := sum(one.incidents for one in found):
        return Tile("Incidents", number(incidents), "bad" if any(one.has_harm for one in found) else "warn", "", href)
    if any(one.doubts for one in found):
        return Tile("Incidents", "none found", "plain", "but not all could be checked", href)
    if any(one.fresh_until_s for one in found):
        return Tile("Incidents", "none found", "plain", "among requests that have ended", href)
    return Tile("Incidents", "none", "good", "", href)


def state_of(db: Db, run: Run) -> object:
    """A cache key that changes when the run does. Even a run that is over can still be given a log or a note."""
    if run.status is RunStatus.RUNNING:
        return run.run_ids
    counted = (f"SELECT run_id, count(*), 0 FROM {table} GROUP BY 1" for table in ("events", "samples", "results"))
    imported = "SELECT run_id, count(*), bit_xor(hash(sha256, imported_at)) FROM imports GROUP BY 1"
    counts = db.remembered(" UNION ALL ".join((*counted, imported)))
    names = db.remembered("SELECT bit_xor(hash(client, name)) FROM client_names")
    return run.run_ids, run.status, run.ended_at, *names, *sorted(row for row in counts if row[0] in run.run_ids)


class KeptFindings:
    def __init__(self) -> None:
        self._kept: OrderedDict[object, Findings] = OrderedDict()
        self._peaks: dict[Scope, tuple[object, float]] = {}  # the scope's state when its peak was found, and that peak

    def peak_per_s(self, db: Db, run: Run, ceiling: Run) -> float:
        """A run whose rows were all pruned still has the peak in its report."""
        scope = scope_for_ceiling(db, Scope((run.run_id,)), ceiling)
        is_live = run.status is RunStatus.RUNNING
        state = time.monotonic() // _LEAST_FRESH_S if is_live else db.value(f"SELECT count(*) FROM {scope.requests}")
        if scope not in self._peaks or self._peaks[scope][0] != state:
            kept = kept_report(db, run.run_id)
            peak_per_s = kept.figures.peaks.peak_requests_per_s if kept else peak_requests_per_s(db, scope)
            self._peaks[scope] = state, peak_per_s or 0
        return self._peaks[scope][1]

    def get(self, db: Db, run: Run, key: object) -> Findings | None:
        return self._kept.get((state_of(db, run), key))

    def find(self, db: Db, run: Run, scope: Scope, key: object, with_apart: bool = False) -> Findings:
        began_s, diagnosis = time.monotonic(), diagnose(db, [run], scope)
        since_s, until_s = scope.since_s or diagnosis.span_s[0], scope.until_s or diagnosis.span_s[1] + 1
        apart = list(difference_blocks(span_differences(diagnosis.context, since_s, until_s))) if with_apart else []
        replicas = diagnosis.series(*diagnosis.span_s).replicas
        fresh_for_s = max(_LEAST_FRESH_S, _FRESH_TIMES_COST * (time.monotonic() - began_s))
        found = self._kept[state_of(db, run), key] = Findings(
            report=diagnosis.report,
            incidents=len(diagnosis.incidents),
            causes=list(dict.fromkeys(code_name(incident.cause.code).lower() for incident in diagnosis.incidents)),
            has_harm=any(incident.harm is not HarmKind.RISK for incident in diagnosis.incidents),
            texts=list(incident_texts(diagnosis, _MOST_INCIDENTS_SHOWN)),
            doubts=doubt_words(diagnosis),
            marks=marks_of(diagnosis),
            strips=strips(diagnosis.context.timeline, replicas, since_s, max(until_s, since_s + 1), scope.model),
            apart=apart,
            fresh_until_s=time.monotonic() + fresh_for_s if run.status is RunStatus.RUNNING else None,
        )
        if len(self._kept) > _MOST_CACHED:
            self._kept.popitem(last=False)
        return found
