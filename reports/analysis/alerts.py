"""Decides when to alert: once when an incident begins or an SLO is missed, and once when that is over.

The diagnosis is run again and again on a moving span, so an incident's edges and cause shift from one evaluation to the
next. Each evaluation gives *sightings*, and `Alerts.update` does this with them:

1. Each sighting joins the alert that it overlaps, or starts a pending one.
2. A pending alert is dropped if it was not seen this time, and fires once it has been seen for long enough.
3. An alert that has fired is resolved when the trouble has stayed away for a while and service has been seen since. A
   server that nobody asks any more is not known to be well.

The monitor saves `Alerts` as JSON to survive a restart, so the names of these classes' fields are a stored format.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from reports.analysis.diagnosis.codes import FindingCode, HarmKind
from reports.analysis.slo_verdict import ENOUGH_MISSES
from telemetry.results import SloReason, SloResult, Verdict
from telemetry.service.spells import WHOLE, Lane

SLO_CAUSE = "slo"
_MERGE_WITHIN_S = 10  # sightings this close together belong to one alert
_RISK_TO_HARM_S = 30  # a risk and a harm that begin this close together belong to one alert
_LAST_WAIT_S = 3  # how long trouble must be gone to be resolved by the last evaluation
_SAME_END_S = 3  # a sighting that ends this little before its alert does still describes the present
_REPORTABLE_FOR_S = 90  # an incident that is found only after its end still fires
_SLOWNESS_REPORTABLE_FOR_S = 15  # slowness that takes longer than this to show was slight
# For each harm: how long it must be seen before it fires, and how long it must be gone before it is resolved.
_CONFIRMED_AFTER_S = {HarmKind.ERRORS: 1, HarmKind.SLOW: 4, HarmKind.RISK: 6}
_GONE_AFTER_S = {HarmKind.OUTAGE: 8, HarmKind.STALL: 10, HarmKind.ERRORS: 15, HarmKind.SLOW: 30, HarmKind.RISK: 15}
_SLO_CONFIRMED_AFTER_S = 2
_SLO_GONE_AFTER_S = 10
# Against flapping, each alert that was resolved within this time doubles the wait before the next is resolved.
_RELAPSE_S = 600
_MOST_DOUBLINGS = 4
_RESTARTS = {FindingCode.RESTART.value, FindingCode.RESTART_LOOP.value}
_DENIES_SERVICE = (HarmKind.OUTAGE, HarmKind.STALL, HarmKind.ERRORS)


class AlertState(StrEnum):
    FIRING = "firing"
    RESOLVED = "resolved"


@dataclass
class Sighting:
    """An incident, or a missed SLO, as one evaluation saw it."""

    start_s: float
    end_s: float
    harm: HarmKind | None  # None for an SLO
    cause: str
    subject: str | None
    sentence: str
    denied_until_s: float | None = None  # after this, requests were served again, though slowly
    service: Lane = WHOLE

    def ended_with_alert(self, resolved_s: float) -> bool:
        """The backlog of an outage is worked off slowly, which needs no alert of its own unless it goes on."""
        is_aftermath = self.denied_until_s is not None and self.denied_until_s <= resolved_s
        grace_s = _GONE_AFTER_S[HarmKind.SLOW] if is_aftermath else 0
        return self.end_s <= resolved_s + grace_s


@dataclass
class Alert:
    latest: Sighting
    seen_from_s: float
    start_s: float
    end_s: float
    number: int = 0
    told: Sighting | None = None  # the sighting with which it fired. None while it is pending
    relapses: int = 0
    resolved_s: float | None = None

    def covers(self, seen: Sighting) -> bool:
        """A risk may turn into harm, but two risks are one only if they are the same fault."""
        own = self.latest
        if None in (own.harm, seen.harm) or own.harm is seen.harm is HarmKind.RISK:
            is_same_cause = own.cause == seen.cause or {own.cause, seen.cause} <= _RESTARTS
            is_alike = is_same_cause and own.subject == seen.subject
        else:
            is_alike = HarmKind.RISK not in (own.harm, seen.harm) or abs(seen.start_s - self.start_s) <= _RISK_TO_HARM_S
        return (
            is_alike
            and _are_of_one_model(own, seen)
            and seen.start_s <= self.end_s + _MERGE_WITHIN_S
            and self.start_s <= seen.end_s + _MERGE_WITHIN_S
        )


@dataclass(frozen=True)
class Announcement:
    state: AlertState
    alert: Alert


def is_missed(result: SloResult) -> bool:
    """A window is judged all day long, so one or two misses in a small one wake nobody."""
    return result.verdict is Verdict.FAIL and (not result.more_needed or result.missed >= ENOUGH_MISSES)


def is_met_again(result: SloResult) -> bool:
    """Light traffic never fills a window enough to pass, so there it is enough that requests came and none missed."""
    return result.verdict is Verdict.PASS or (result.reason is SloReason.TOO_FEW_SAMPLES and not result.missed)


@dataclass
class Alerts:
    _alerts: list[Alert] = field(default_factory=list)
    _numbered: int = 0

    @property
    def open(self) -> list[Alert]:
        return [alert for alert in self._alerts if alert.told and alert.resolved_s is None]

    @property
    def remembers_any(self) -> bool:
        """Whether an alert that fired is still open, or ended so lately that its incident could be found again."""
        return any(alert.told for alert in self._alerts)

    @property
    def is_changing(self) -> bool:
        """Whether an alert awaits its confirmation or its end. One for a risk or an SLO may stay open for days."""
        unresolved = (alert for alert in self._alerts if alert.resolved_s is None)
        return any(not alert.told or alert.latest.harm not in (None, HarmKind.RISK) for alert in unresolved)

    @property
    def harm_since_s(self) -> float | None:
        return min((a.start_s for a in self.open if a.latest.harm not in (None, HarmKind.RISK)), default=None)

    def update(
        self, sightings: Sequence[Sighting], now_s: float, is_well: Callable[[Alert], bool], is_last: bool = False
    ) -> Iterator[Announcement]:
        """`sightings` are worst first. `is_well` says if there is evidence that an alert's trouble has ended.

        In the last evaluation of a run, an alert may fire and be resolved at once.
        """
        mildest_first = reversed(sightings)  # so that the worst speaks for an alert that has several
        seen = [alert for sighting in mildest_first if (alert := self._alert_for(sighting, now_s))]

        def is_kept(alert: Alert) -> bool:
            has_expired = now_s - (alert.resolved_s or now_s) >= _RELAPSE_S
            return not has_expired and (bool(alert.told) or any(alert is other for other in seen))

        self._alerts = list(filter(is_kept, self._alerts))
        for alert in self._alerts:
            if alert.resolved_s is not None:
                continue
            if self._should_fire(alert, now_s):
                if not alert.number:
                    self._numbered += 1
                    alert.number = self._numbered
                alert.told = alert.latest
                yield Announcement(AlertState.FIRING, alert)
                if not is_last:
                    continue
            wait_s = _LAST_WAIT_S if is_last else _wait_to_resolve_s(alert)
            if alert.told and now_s - alert.end_s >= wait_s and is_well(alert):
                alert.resolved_s = now_s
                yield Announcement(AlertState.RESOLVED, alert)

    def _alert_for(self, sighting: Sighting, now_s: float) -> Alert | None:
        """Adds the sighting to its alert, which may be a new one. None if it is too old, or was already announced."""
        if now_s - sighting.end_s > _REPORTABLE_FOR_S:
            return None
        covering = [alert for alert in self._alerts if alert.covers(sighting) or _joins_open_alert(alert, sighting)]
        if alert := next((alert for alert in covering if alert.resolved_s is None), None):
            would_hide_harm = sighting.harm is HarmKind.RISK and alert.latest.harm is not HarmKind.RISK
            if sighting.end_s >= alert.end_s - _SAME_END_S and not would_hide_harm:
                alert.latest = sighting
            alert.end_s = max(alert.end_s, min(sighting.end_s, now_s))
            return alert
        if any(sighting.ended_with_alert(alert.resolved_s or 0) for alert in covering):
            return None
        if sighting.harm is HarmKind.SLOW and now_s - sighting.end_s > _SLOWNESS_REPORTABLE_FOR_S:
            return None
        relapses = sum(bool(a.resolved_s) and (a.latest.harm is None) == (sighting.harm is None) for a in self._alerts)
        self._alerts.append(Alert(sighting, now_s, sighting.start_s, min(sighting.end_s, now_s), relapses=relapses))
        return self._alerts[-1]

    def _should_fire(self, alert: Alert, now_s: float) -> bool:
        """An open alert fires again if it begins to deny service, spreads, or has a new outage within it."""
        latest, harm = alert.latest, alert.latest.harm
        if told := alert.told:
            began_later = latest.start_s > told.end_s + _MERGE_WITHIN_S
            is_new_outage = harm is HarmKind.OUTAGE and told.harm is not HarmKind.OUTAGE and began_later
            has_spread = harm in _DENIES_SERVICE and not told.service.contains(latest.service)
            has_worsened = harm in _DENIES_SERVICE and told.harm not in _DENIES_SERVICE
            return is_new_outage or has_spread or has_worsened
        wait_s = _CONFIRMED_AFTER_S.get(harm, 0) if harm else _SLO_CONFIRMED_AFTER_S
        return now_s - alert.seen_from_s >= wait_s


def _wait_to_resolve_s(alert: Alert) -> float:
    harm = alert.latest.harm
    wait_s = _GONE_AFTER_S[harm] if harm else _SLO_GONE_AFTER_S
    return float(wait_s * 2 ** min(alert.relapses, _MOST_DOUBLINGS))


def _are_of_one_model(first: Sighting, second: Sighting) -> bool:
    """One model's open alert must not keep another model's outage from being announced."""
    return first.service.contains(second.service) or second.service.contains(first.service)


def _joins_open_alert(alert: Alert, sighting: Sighting) -> bool:
    """Harm that comes while users are already known to suffer is part of that alert, however long the pause."""
    own = alert.latest
    is_same_fault = (own.harm, own.cause, own.subject) == (sighting.harm, sighting.cause, sighting.subject)
    is_same_sort = is_same_fault or {own.harm, sighting.harm}.isdisjoint((None, HarmKind.RISK))
    return (
        alert.resolved_s is None
        and bool(alert.told)
        and is_same_sort
        and _are_of_one_model(own, sighting)
        and sighting.end_s >= alert.start_s
    )
