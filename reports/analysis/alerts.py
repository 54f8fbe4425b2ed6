"""When to speak: once when an incident begins or an SLO is missed, and once when that is over.

The diagnosis is run again and again on a moving span, so an incident's edges and cause shift from one look to the next.
An alert stands for all the sightings that overlap it. It is over only when the trouble has stayed away for a while and
service has been seen since: a server that nobody asks any more is not known to be well.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from reports.analysis.diagnosis.codes import FindingCode, HarmKind
from reports.analysis.slo_verdict import ENOUGH_MISSES
from telemetry.results import SloReason, SloResult, Verdict
from telemetry.service.spells import WHOLE, Lane

SLO_CAUSE = "slo"
_NEAR_S = 10  # sightings this close are one
_LAST_WAIT_S = 3
# An incident that is found only after its end is still told. Slowness that takes that long to show was slight.
_NEWS_FOR_S, _SLOW_NEWS_FOR_S = 90, 15
# For each harm: how long it must be seen before it is told, and how long it must be gone.
_CONFIRMED_AFTER_S = {HarmKind.ERRORS: 1, HarmKind.SLOW: 4, HarmKind.RISK: 6}
_GONE_AFTER_S = {HarmKind.OUTAGE: 8, HarmKind.STALL: 10, HarmKind.ERRORS: 15, HarmKind.SLOW: 30, HarmKind.RISK: 15}
_SLO_CONFIRMED_AFTER_S, _SLO_GONE_AFTER_S = 2, 10
_RELAPSE_S, _MOST_DOUBLINGS = 600, 4  # each relapse doubles the wait
_RESTARTS = {FindingCode.RESTART.value, FindingCode.RESTART_LOOP.value}
_DENIES_SERVICE = (HarmKind.OUTAGE, HarmKind.STALL, HarmKind.ERRORS)


class AlertState(StrEnum):
    FIRING = "firing"
    RESOLVED = "resolved"


@dataclass
class Sighting:
    """An incident, or a missed SLO, at one look."""

    start_s: float
    end_s: float
    harm: HarmKind | None  # None for an SLO
    cause: str
    subject: str | None
    sentence: str
    denied_until_s: float | None = None  # what follows is only slow
    service: Lane = WHOLE

    def is_told_by(self, resolved_s: float) -> bool:
        """The backlog of an outage is worked off slowly, which is no news unless it goes on."""
        is_aftermath = self.denied_until_s is not None and self.denied_until_s <= resolved_s
        return self.end_s <= resolved_s + _GONE_AFTER_S[HarmKind.SLOW] * is_aftermath


@dataclass
class Alert:
    latest: Sighting
    seen_from_s: float
    start_s: float
    end_s: float
    number: int = 0
    told: Sighting | None = None  # as it was when it fired
    relapses: int = 0
    resolved_s: float | None = None

    def covers(self, seen: Sighting) -> bool:
        """A risk may turn into harm, but two risks are one only if they are the same fault."""
        own = self.latest
        if None in (own.harm, seen.harm) or own.harm is seen.harm is HarmKind.RISK:
            is_alike = (own.cause, own.subject) == (seen.cause, seen.subject) or (
                own.subject == seen.subject and {own.cause, seen.cause} <= _RESTARTS
            )
        else:
            is_alike = HarmKind.RISK not in (own.harm, seen.harm) or abs(seen.start_s - self.start_s) <= 3 * _NEAR_S
        return (
            is_alike
            and _are_of_one_model(own, seen)
            and seen.start_s <= self.end_s + _NEAR_S
            and self.start_s <= seen.end_s + _NEAR_S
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
        """Whether any that was told is still open, or so lately over that its incident could be found again."""
        return any(alert.told for alert in self._alerts)

    @property
    def is_changing(self) -> bool:
        """Whether any awaits its confirmation or its end. A risk that has been told may stand for days."""
        return any(
            a.resolved_s is None and not (a.told and a.latest.harm in (None, HarmKind.RISK)) for a in self._alerts
        )

    @property
    def harm_since_s(self) -> float | None:
        return min((a.start_s for a in self.open if a.latest.harm not in (None, HarmKind.RISK)), default=None)

    def update(
        self, sightings: Sequence[Sighting], now_s: float, is_well: Callable[[Alert], bool], is_last: bool = False
    ) -> Iterator[Announcement]:
        """`sightings` are worst first. `is_well` says if there is evidence that an alert's trouble has ended.

        The last look waits for nothing.
        """
        mildest_first = reversed(sightings)  # so that the worst speaks for an alert that has several
        seen = [alert for sighting in mildest_first if (alert := self._take(sighting, now_s))]
        self._alerts = [
            alert
            for alert in self._alerts
            if (alert.told or any(alert is other for other in seen))
            and now_s - (alert.resolved_s or now_s) < _RELAPSE_S
        ]
        for alert in (alert for alert in self._alerts if alert.resolved_s is None):
            if self._is_news(alert, now_s):
                self._numbered += not alert.number
                alert.number, alert.told = alert.number or self._numbered, alert.latest
                yield Announcement(AlertState.FIRING, alert)
                if not is_last:
                    continue
            harm = alert.latest.harm
            wait_s = (_GONE_AFTER_S[harm] if harm else _SLO_GONE_AFTER_S) * 2 ** min(alert.relapses, _MOST_DOUBLINGS)
            if alert.told and now_s - alert.end_s >= (_LAST_WAIT_S if is_last else wait_s) and is_well(alert):
                alert.resolved_s = now_s
                yield Announcement(AlertState.RESOLVED, alert)

    def _take(self, sighting: Sighting, now_s: float) -> Alert | None:
        if now_s - sighting.end_s > _NEWS_FOR_S:
            return None
        covering = [alert for alert in self._alerts if alert.covers(sighting) or _is_held_by(alert, sighting)]
        if alert := next((alert for alert in covering if alert.resolved_s is None), None):
            is_part = sighting.harm is HarmKind.RISK and alert.latest.harm is not HarmKind.RISK
            if sighting.end_s >= alert.end_s - _LAST_WAIT_S and not is_part:
                alert.latest = sighting
            alert.end_s = max(alert.end_s, min(sighting.end_s, now_s))
            return alert
        if any(sighting.is_told_by(alert.resolved_s or 0) for alert in covering):
            return None
        if sighting.harm is HarmKind.SLOW and now_s - sighting.end_s > _SLOW_NEWS_FOR_S:
            return None
        relapses = sum(bool(a.resolved_s) and (a.latest.harm is None) == (sighting.harm is None) for a in self._alerts)
        self._alerts.append(Alert(sighting, now_s, sighting.start_s, min(sighting.end_s, now_s), relapses=relapses))
        return self._alerts[-1]

    def _is_news(self, alert: Alert, now_s: float) -> bool:
        """One that was told is news again when it begins to deny service, or when an outage begins within it."""
        harm = alert.latest.harm
        if told := alert.told:
            is_new_outage = harm is HarmKind.OUTAGE and told.harm is not harm
            is_new_outage &= alert.latest.start_s > told.end_s + _NEAR_S
            has_spread = harm in _DENIES_SERVICE and not told.service.contains(alert.latest.service)
            return is_new_outage or has_spread or (harm in _DENIES_SERVICE and told.harm not in _DENIES_SERVICE)
        return now_s - alert.seen_from_s >= (_CONFIRMED_AFTER_S.get(harm, 0) if harm else _SLO_CONFIRMED_AFTER_S)


def _are_of_one_model(first: Sighting, second: Sighting) -> bool:
    """One model's open alert must not keep another's outage from being told."""
    return first.service.contains(second.service) or second.service.contains(first.service)


def _is_held_by(alert: Alert, sighting: Sighting) -> bool:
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
