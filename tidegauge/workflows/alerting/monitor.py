"""One look after another at a live run: the post-mortem's search on its last minutes, and its SLOs."""

from collections.abc import Iterator

from dashboards.live import LiveStats
from reports.analysis.alerts import SLO_CAUSE, Alert, Alerts, Announcement, Sighting, is_missed
from reports.analysis.diagnosis.codes import Doubt, HarmKind
from reports.analysis.diagnosis.postmortem import diagnose
from reports.analysis.verdicts import judge_slos, own_slos
from reports.documents.alerts import missed_slo_sentence
from reports.documents.postmortem.sentences import incident_sentence
from telemetry.figures.generator import generator_figures
from telemetry.figures.replicas import as_scraped
from telemetry.figures.scope import Scope
from telemetry.figures.series import extent
from telemetry.records import FAILURES, Batch, Run
from telemetry.results import SloResult, Verdict
from telemetry.sql import LAST_SEEN_US
from telemetry.store.recent import RecentRows

_CALM_SEARCH_EVERY_S, _OUT_OF_POOL_S = 6, 120


class Monitor:
    def __init__(self, run: Run, slo_window_s: float) -> None:
        self.stats, self.alerts, self.rows = LiveStats(), Alerts(), RecentRows(run.run_id, slo_window_s)
        self.slos: list[SloResult] = []
        self.has_crashed_check = False
        self._run, self._window_s, self._scope = run, slo_window_s, Scope((run.run_id,))
        self._incidents: list[Sighting] = []
        self._has_news, self._search_due_s = False, 0.0

    def look(self, batches: list[Batch], now_s: float, is_last: bool = False) -> list[Announcement]:
        for batch in batches:
            self.stats.add(batch)
        self.stats.now_s = now_s
        if batches:
            self.rows.add(batches)
            self.rows.trim(now_s, self.alerts.harm_since_s)
            self._has_news = True
        if self._has_news and (is_last or now_s >= self._search_due_s or self._is_uneasy(batches)):
            self._has_news, self._search_due_s = False, now_s + _CALM_SEARCH_EVERY_S
            self._incidents = list(self._find_incidents())
        self.slos = self._judge_slos(now_s)
        missed = [
            Sighting(now_s, now_s, None, SLO_CAUSE, result.slo.text, missed_slo_sentence(result, self._window_s))
            for result in self.slos
            if is_missed(result)
        ]
        return list(self.alerts.update([*self._incidents, *missed], now_s, self._is_well, is_last))

    def _is_uneasy(self, batches: list[Batch]) -> bool:
        """The search is costly, so while nothing looks amiss it is run less often."""
        requests = [request for batch in batches for request in batch.requests]
        return (
            self.alerts.is_changing
            or any(request.outcome in FAILURES for request in requests)
            or any(sample.healthy is False for batch in batches for sample in batch.samples)
            or bool(self.rows.silent)
        )

    def _find_incidents(self) -> Iterator[Sighting]:
        if not extent(self.rows.db, self._scope):
            return
        diagnosis = diagnose(self.rows.db, [self._run], self._scope, is_live=True)
        self.has_crashed_check = Doubt.CHECK_CRASHED in diagnosis.doubts
        for found in diagnosis.incidents:
            sentence = incident_sentence(diagnosis, found)
            denied_until_s = max((harm.end_s for harm in found.harms if harm.kind is not HarmKind.SLOW), default=None)
            cause = found.cause.code.value
            yield Sighting(found.start_s, found.end_s, found.harm, cause, found.subject, sentence, denied_until_s)

    def _judge_slos(self, now_s: float) -> list[SloResult]:
        """On the requests that ended in the window or are still open. A rate waits for one whole window."""
        db, since_s = self.rows.db, now_s - self._window_s
        if not (slos := own_slos(self._run)):
            return []
        window, requests = self._scope.within(since_s, None), f"(FROM requests WHERE {LAST_SEEN_US} >= {since_s * 1e6})"
        results = judge_slos(db, window, slos, generator_figures(db, window), requests)
        return [r for r in results if r.slo.is_of_each_request or since_s >= (self._run.started_at or 0)]

    def _is_well(self, alert: Alert) -> bool:
        db, harm, subject = self.rows.db, alert.latest.harm, alert.latest.subject
        if harm is None:
            return any(result.slo.text == subject and result.verdict is Verdict.PASS for result in self.slos)
        if db.exists("FROM samples WHERE replica = ?", subject) and (
            harm is HarmKind.RISK or not db.exists("FROM requests")
        ):
            return db.exists("FROM samples WHERE replica = ? AND error IS NULL AND epoch(ts) > ?", subject, alert.end_s)
        if harm is HarmKind.RISK:
            return extent(db, self._scope.within(alert.end_s + 1, None)) is not None
        if not db.exists("FROM requests"):
            readings = "SELECT ts FROM samples WHERE healthy UNION ALL SELECT ts FROM fpga_samples"
            return db.exists(f"FROM ({readings}) WHERE epoch(ts) > ?", alert.end_s)
        replica = as_scraped(db, self._scope, "backend")
        # A replica that has had no request for long is out of the pool, and the others' service is what counts.
        may_be_pooled = self.stats.now_s - alert.end_s < _OUT_OF_POOL_S
        on_replica = subject if may_be_pooled and db.exists(f"FROM requests WHERE {replica} = ?", subject) else None
        return db.exists(
            f"FROM requests WHERE outcome = 'ok' AND {LAST_SEEN_US} >= ? AND coalesce({replica} = ?, {not on_replica})",
            round(alert.end_s * 1e6) - 1000,
            on_replica,
        )
