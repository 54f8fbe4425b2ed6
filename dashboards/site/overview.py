"""The front page: how each target is now, and how its last day and night went."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from urllib.parse import quote

from dashboards.alarms import alarms
from dashboards.site.findings import OPEN_INCIDENT, Findings, incidents_tile
from dashboards.site.nights import night_text
from dashboards.site.page import job_url, run_url
from dashboards.site.recent import RecentDays, last_seen_s, real_traffic
from reports.analysis.capacity.stored import latest_ceiling
from reports.analysis.check.results import stored_check
from reports.analysis.live import LiveStats
from reports.analysis.trends import NightRecord
from reports.blocks import Block, Heading, Link, SpanText, Table, Text, Tile, Tiles
from reports.documents.phrases import TONES
from reports.words import UNKNOWN, count, listed, moment, ms, number, percent, span
from telemetry.records import OVERLOADED_ON_PURPOSE, Flaw, Outcome, Run, RunSource, RunStatus
from telemetry.results import Figures, Usage, Verdict
from telemetry.store.db import Db
from telemetry.units import DAY_S

_MOST_TARGETS = 12  # the latest ones. Those with a live run or a nightly job are shown as well
_MOST_RUNS = 4  # diagnosed for each target, since a diagnosis takes seconds
_MOST_INCIDENTS = 5
_MOST_CLIENTS = 3
_NIGHT_IS_OLD_S = 1.5 * DAY_S  # with no night for this long, one was missed
_NO_TARGET = "No target named"
_TIME_FORMAT = "%Y-%m-%d %H:%M UTC"


@dataclass
class Live:
    """What the front page shows of one run that is going on."""

    tile: Tile
    has_incident: bool

    @classmethod
    def of(cls, stats: LiveStats) -> "Live":
        return cls(_now_tile(stats), stats.has_incident)


def _now_tile(stats: LiveStats) -> Tile:
    recent, problems = stats.tallies()[0], [alarm.tone for alarm in alarms(stats)]
    checked = [replica.is_up for replica in stats.replicas.values() if replica.is_up is not None]
    notes = [f"{sum(checked)} of {count(len(checked), 'replica')} up"] if checked else []
    if stats.run and stats.run.source is not RunSource.WATCH:
        notes += [f"{number(stats.in_flight)} in flight"]
        notes += [f"{number(recent.outcomes[Outcome.OK])} ok and {number(recent.failed)} failed in 30 s"]
    tile = Tile("Now", "idle", "plain", ", ".join(notes), run_url(stats.run.run_id) if stats.run else None)
    if stats.unserved:
        return replace(tile, value="not answering", tone="bad")
    if problems or recent.failed:
        return replace(tile, value="trouble", tone="bad" if "bad" in problems else "warn")
    is_generating = any(replica.recent_tokens_per_s for replica in stats.replicas.values())
    if recent.outcomes[Outcome.OK] or recent.output_tokens or is_generating:
        return replace(tile, value="answering", tone="good")
    return replace(tile, value="busy") if stats.in_flight else tile


def _target_of(run: Run, runs: Sequence[Run]) -> str:
    """A watch has only replicas, which another run may have shown to be a target's."""
    if run.target or not (own := run.known_settings.replica):
        return run.target or _NO_TARGET
    alike = (other.target for other in runs if other.target and {*own} & {other.target, *other.known_settings.replica})
    return next(alike, None) or ", ".join(own)


def overview_blocks(
    db: Db, runs: Sequence[Run], nights: Sequence[NightRecord], now: Mapping[str, Live], recent: RecentDays
) -> Iterator[Block]:
    by_target: dict[str, list[Run]] = {}
    runs = [run for run in runs if not run.is_predicted]
    targets = {run.run_id: _target_of(run, runs) for run in runs}
    for run in sorted(runs, key=last_seen_s, reverse=True):
        by_target.setdefault(targets[run.run_id], []).append(run)
    # A night on which the server was down made no run, so a job belongs where its last run went.
    job_targets = {night.name: targets[night.run_id] for night in nights if night.run_id}
    last_nights: dict[str, list[NightRecord]] = {}
    for night in {night.name: night for night in nights}.values():
        last_nights.setdefault(job_targets.get(night.name, _NO_TARGET), []).append(night)
    live = [targets[run_id] for run_id in now if run_id in targets]
    troubled = [target for target, own in last_nights.items() if any(one.verdict is not Verdict.PASS for one in own)]
    shown = list(dict.fromkeys([*live, *troubled, *list(by_target)[:_MOST_TARGETS], *last_nights]))
    for target in shown:
        own = by_target.get(target, [])
        yield Heading(f"{target} (simulated)" if any(run.simulated for run in own) else target)
        yield from _target_blocks(db, own, last_nights.get(target, []), now, recent)
    if left := len(by_target.keys() - shown):
        yield from (Heading("Other targets"), Link(f"{count(left, 'older target')}: search all runs", "/runs"))


def _target_blocks(
    db: Db,
    runs: Sequence[Run],
    last_nights: Sequence[NightRecord],
    now: Mapping[str, Live],
    recent: RecentDays,
) -> Iterator[Block]:
    target = next((run.target for run in runs if run.target), None)
    searched = [run for run in runs if run.source not in OVERLOADED_ON_PURPOSE]
    searched = [run for run in searched if last_seen_s(run) > last_seen_s(searched[0]) - DAY_S]
    days = [(run, day) for run in searched[:_MOST_RUNS] if (day := recent.of(run))]
    real = real_traffic(runs, target)
    room = recent.headroom_tile(latest_ceiling(db, target), real)
    is_open = any(now[run.run_id].has_incident for run in runs if run.run_id in now)
    incidents = OPEN_INCIDENT if is_open else _incidents(days, len(searched), recent.is_pending)
    figures = [day.report.figures for _, day in days]
    replies = [_flaws(figures, recent.is_pending), _last_check(db, runs), _cache_misses(figures, recent.is_pending)]
    yield Tiles([_now(runs, now), incidents, _last_night(last_nights), room, *replies])
    yield from (night_text(night) for night in last_nights if night.verdict is not Verdict.PASS)
    told = [(run, text) for run, day in days for text in day.texts]
    for run, text in sorted(told, key=lambda pair: pair[1].tone != "bad")[:_MOST_INCIDENTS]:
        assert isinstance(text.text, SpanText)
        href = f"{run_url(run.run_id)}?from={text.text.start_s}&to={text.text.end_s}"
        yield Text(str(text.text), text.tone, f"{run.title}, {moment(text.text.start_s, '%b %d')}:", href)
    if real and (day := recent.of(real[0])) and (clients := day.report.figures.by_client):
        yield _heaviest_clients(clients)
    if target:
        yield Link(count(len(runs), "run"), f"/runs?q={quote(target, safe='')}")


def _heaviest_clients(clients: Mapping[str, Usage]) -> Table:
    def tokens(name: str) -> float:
        return (clients[name].prompt_tokens or 0) + (clients[name].output_tokens or 0)

    rows = []
    for name in sorted(clients, key=tokens, reverse=True)[:_MOST_CLIENTS]:
        usage = clients[name]
        counts = map(number, (usage.requests, usage.prompt_tokens, usage.output_tokens))
        rows.append([name, *counts, percent(usage.error_share), ms(usage.latency_p95_ms)])
    return Table(["heaviest clients", "requests", "tokens in", "tokens out", "failed", "p95"], rows)


def _now(runs: Sequence[Run], now: Mapping[str, Live]) -> Tile:
    live = [now[run.run_id].tile for run in runs if run.run_id in now]
    seen = f"; last seen {moment(last_seen_s(runs[0]), _TIME_FORMAT)}" if runs else ""
    unwatched = Tile("Now", UNKNOWN, note=f"nothing is watching it{seen}")
    return min(live, key=lambda tile: ("bad", "warn", "good", "plain").index(tile.tone), default=unwatched)


def _incidents(days: Sequence[tuple[Run, Findings]], runs: int, is_pending: bool) -> Tile:
    if not days:
        if is_pending:
            return Tile("Incidents", "…", note="being looked for")
        return Tile("Incidents", UNKNOWN, note="no traffic")
    worst, _ = max(days, key=lambda pair: pair[1].incidents)
    tile = incidents_tile([day for _, day in days], f"{run_url(worst.run_id)}/postmortem")
    covered = f"in the day to {moment(last_seen_s(days[0][0]), _TIME_FORMAT)}"
    if len(days) < runs:
        covered += f", in {len(days)} of its {runs} runs"
        tile = replace(tile, value="none found", tone="plain") if tile.tone == "good" else tile
    return replace(tile, note=", ".join(filter(None, (covered, tile.note))))


def _flaws(days: Sequence[Figures], is_pending: bool) -> Tile:
    if not (checked := sum(day.checked_replies for day in days)):
        return Tile("Flaws", "…") if is_pending else Tile("Flaws", UNKNOWN, note="no reply was checked")
    flaws = sum((Counter(day.flaws) for day in days), Counter[Flaw]())
    among = f"in {number(checked)} checked"
    if not flaws:
        return Tile("Flaws", "none", note=among)
    kinds = listed([flaw.replace("_", " ") for flaw, _ in flaws.most_common()])
    return Tile("Flaws", number(flaws.total()), "bad", f"{among}: {kinds}")


def _last_check(db: Db, runs: Sequence[Run]) -> Tile:
    checks = (run for run in runs if run.source is RunSource.CHECK and run.status is not RunStatus.RUNNING)
    if not (run := next(checks, None)):
        return Tile("Last check", "none", note="run 'tidegauge check'")
    verdict = check.verdict if (check := stored_check(db, run)) else Verdict.UNKNOWN
    return Tile(
        "Last check", verdict.upper(), TONES[verdict], moment(last_seen_s(run), _TIME_FORMAT), run_url(run.run_id)
    )


def _cache_misses(days: Sequence[Figures], is_pending: bool) -> Tile:
    label, misses = "Lost to cache misses", [miss for day in days for miss in day.cache_misses]
    if misses:
        lost_ms = [miss.lost_ms for miss in misses if miss.lost_ms is not None]
        note = f"estimated, in {count(sum(miss.requests for miss in misses), 'request')}"
        return Tile(label, ms(sum(lost_ms)) if lost_ms else UNKNOWN, "warn", note)
    if any(day.totals.cached_share for day in days):
        return Tile(label, "none found")
    return Tile(label, "…") if is_pending else Tile(label, UNKNOWN, note="no cached tokens were counted")


def _last_night(nights: Sequence[NightRecord]) -> Tile:
    if not nights:
        return Tile("Last night", "none", note="no nightly has run")
    worst = min(nights, key=lambda night: (list(Verdict).index(night.verdict), -night.ts))
    passed = f"{sum(night.verdict is Verdict.PASS for night in nights)} of {count(len(nights), 'job')} passed"
    if (age_s := time.time() - max(night.ts for night in nights)) > _NIGHT_IS_OLD_S:
        note = f"the last was {count(round(age_s / DAY_S), 'day')} ago, when {passed}"
        return Tile("Last night", "missed", "warn", note, job_url(worst.name))
    return Tile(
        "Last night", worst.verdict.upper(), TONES[worst.verdict], f"{passed}, {span(age_s)} ago", job_url(worst.name)
    )
