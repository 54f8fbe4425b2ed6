"""One look after another at a live run: the post-mortem's search on its last minutes, and its SLOs."""

from collections.abc import Iterator

from msgspec.structs import replace

from dashboards.status import status_words
from reports.analysis.alerts import SLO_CAUSE, Alert, Alerts, Announcement, Sighting, is_met_again, is_missed
from reports.analysis.diagnosis.codes import Doubt, HarmKind
from reports.analysis.diagnosis.postmortem import diagnose
from reports.analysis.live import LiveStats
from reports.analysis.verdicts import judge_slos, own_slos
from reports.documents.alerts import missed_slo_sentence
from reports.documents.postmortem.sentences import incident_sentence
from telemetry.figures.generator import generator_figures
from telemetry.figures.scope import Scope
from telemetry.figures.series import extent
from telemetry.live.recent import EARLIER, RecentRows
from telemetry.records import Batch, Run
from telemetry.results import SloResult
from telemetry.service.requests import with_open
from telemetry.service.spells import Lane, Sign, State
from telemetry.service.timeline import Timeline
from telemetry.sql import LAST_SEEN_US

_QUIET_SEARCH_EVERY_S = 6  # while nothing looks amiss
_OUT_OF_POOL_S = 120  # a replica with no request for this long after an incident is taken to have left the pool


class Monitor:
    def __init__(self, run: Run, slo_window_s: float) -> None:
        self.stats, self.alerts, self.rows = LiveStats(), Alerts(), RecentRows(run.run_id, slo_window_s)
        self.slos: list[SloResult] = []
        self.has_crashed_check = False
        self._run, self._window_s, self._scope = run, slo_window_s, Scope((run.run_id,))
        self._timeline: Timeline | None = None
        self._incidents: list[Sighting] = []
        self._has_news, self._search_due_s = False, 0.0

    def look(self, batches: list[Batch], now_s: float, is_last: bool = False) -> list[Announcement]:
        for batch in batches:
            self.stats.add(batch)
            self.rows.add(batch)
        self.stats.now_s = now_s
        if batches:
            self.rows.flush()
            self.rows.trim(now_s, self.alerts.harm_since_s)
            self._has_news = True
        if self._has_news and (is_last or now_s >= self._search_due_s or self._looks_amiss(now_s)):
            self._has_news, self._search_due_s = False, now_s + _QUIET_SEARCH_EVERY_S
            self._incidents = list(self._find_incidents(now_s))
        self.slos = self._judge_slos(now_s)
        missed = [
            Sighting(now_s, now_s, None, SLO_CAUSE, result.slo.text, missed_slo_sentence(result, self._window_s))
            for result in self.slos
            if is_missed(result)
        ]
        return list(self.alerts.update([*self._incidents, *missed], now_s, self._has_recovered, is_last))

    def status(self) -> str:
        return status_words(self.stats, self.rows.unanswered, self.slos, self.alerts.open, self.has_crashed_check)

    def _looks_amiss(self, now_s: float) -> bool:
        """The search is costly, so while nothing looks amiss it is run less often."""
        return self.alerts.is_changing or bool(self.stats.present.spells) or self.rows.may_have_fault(now_s)

    def _find_incidents(self, now_s: float) -> Iterator[Sighting]:
        if not extent(self.rows.db, self._scope):
            return
        earlier = Scope((EARLIER,)) if self.rows.db.exists("FROM requests WHERE run_id = ?", EARLIER) else None
        diagnosis = diagnose(self.rows.db, [self._run], self._scope, is_live=True, earlier=earlier)
        self.has_crashed_check = Doubt.CHECK_CRASHED in diagnosis.doubts
        self._timeline = diagnosis.context.timeline
        self.stats.present = self._timeline.present(now_s)
        for found in diagnosis.incidents:
            sentence = incident_sentence(diagnosis, found)
            denied_until_s = max((harm.end_s for harm in found.harms if harm.kind is not HarmKind.SLOW), default=None)
            cause = found.cause.code.value
            yield Sighting(
                found.start_s, found.end_s, found.harm, cause, found.subject, sentence, denied_until_s, found.service
            )

    def _judge_slos(self, now_s: float) -> list[SloResult]:
        """On the requests that ended in the window or are still open. A rate waits for one whole window."""
        db, since_s = self.rows.db, now_s - self._window_s
        if not (slos := own_slos(self._run)):
            return []
        window = self._scope.within(since_s, now_s)
        ended = f"(FROM {self._scope.requests} WHERE {LAST_SEEN_US} >= {since_s * 1e6})"
        requests = with_open(db, ended, self.stats.cut_now())
        results = judge_slos(db, window, slos, generator_figures(db, window), requests)
        return [r for r in results if r.slo.is_of_each_request or since_s >= (self._run.started_at or 0)]

    def _has_recovered(self, alert: Alert) -> bool:
        """An alert ends only on evidence of health, since a server that gets no traffic also shows no harm."""
        db, harm, subject = self.rows.db, alert.latest.harm, alert.latest.subject
        if harm is None:
            return any(result.slo.text == subject and is_met_again(result) for result in self.slos)
        timeline, now_s = self._timeline, self.stats.now_s
        if timeline is None or timeline.state(now_s, Lane(replica=subject)) in (State.SILENT, State.DOWN):
            return False
        if canaries := [s for s in timeline.spells if s.sign is Sign.CANARY and subject in (None, s.lane.replica)]:
            if not all(spell.is_over for spell in canaries):
                return False
            if canaries[-1].end_s >= alert.end_s - 0.001:
                return True
        if harm is HarmKind.RISK or not timeline.requests.services:
            if db.exists("FROM samples WHERE replica = ?", subject):
                return db.exists(
                    "FROM samples WHERE replica = ? AND error IS NULL AND epoch(ts) > ?", subject, alert.end_s
                )
            return extent(db, self._scope.within(alert.end_s + 1, None)) is not None
        # A replica that has had no request for long is out of the pool, and the others' service is what counts.
        is_pooled = subject in timeline.requests.replicas and now_s - alert.end_s < _OUT_OF_POOL_S
        lane = replace(alert.latest.service, replica=subject if is_pooled else None)
        return timeline.last_served_s(lane) >= alert.end_s - 0.001
