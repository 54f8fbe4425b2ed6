"""What the servers themselves said: health checks, counters and logs. Each gives the spells of single replicas."""

import itertools
from collections.abc import Iterator

from telemetry.figures.fpga_server import fpga_seconds
from telemetry.figures.readings import Readings
from telemetry.figures.scope import Scope
from telemetry.figures.stretches import joined, stretches
from telemetry.records import EventCode
from telemetry.service.spells import FEWEST_FAILURES, WHOLE, Lane, Limits, Sign, Spell, State
from telemetry.signals import LOGGED_TOKENS_PER_S
from telemetry.sql import is_one_of, quote
from telemetry.store.db import Db

# A long prompt gives no output either, and some engines count a reply's tokens only when it ends. Where either may be
# the reason, the stillness must last this long.
CERTAIN_HANG_S = 30
# An engine counts tokens as it makes them if its counter moved in this many of its busy readings, and in this share.
_FEWEST_MOVING = 3
_STEADY_SHARE = 0.6
_IDLE_S = 600  # after so long with no word, nobody knows whether a server stayed as it was
_REFUSALS_APART_S = 30  # a proxy's refusals that are at most this far apart are one outage
_FPGA_GAP_S = 5  # the FPGA server logs each second, so a longer gap than this is a break
_STOP_CODES = (EventCode.SERVER_DIED, EventCode.SERVER_STOPPING)
_START_CODES = (EventCode.SERVER_STARTING, EventCode.SERVER_READY)


def unhealthy(db: Db, readings: Readings) -> Iterator[Spell]:
    """A replica that was never healthy is down too."""
    samples = readings.scope.table("samples")
    if not db.exists(f"FROM {samples} WHERE NOT healthy"):
        return
    failing = f"SELECT DISTINCT replica FROM {samples} WHERE NOT healthy"
    for replica, start_s, end_s, checks, is_over in db.tuples(
        f"""SELECT replica, floor(epoch(min(ts))), floor(epoch(max(ts))) + 1, count(*), passed < any_value(all_passed)
            FROM (SELECT *, count_if(healthy) OVER (PARTITION BY replica ORDER BY ts) AS passed,
                    count_if(healthy) OVER (PARTITION BY replica) AS all_passed
                FROM {samples} WHERE healthy NOT NULL AND replica IN ({failing}))
            WHERE NOT healthy GROUP BY replica, run_id, passed ORDER BY 2, 1"""
    ):
        lane = Lane(replica=replica)
        yield Spell(
            state=State.DOWN, lane=lane, start_s=start_s, end_s=end_s, sign=Sign.HEALTH, counted=checks, is_over=is_over
        )


def frozen(db: Db, readings: Readings, limits: Limits) -> Iterator[Spell]:
    """Requests are running, and neither the counters nor the KV cache move. /health may well pass."""
    if not readings.has_counters:
        return
    growth, step_s = readings.growth_table(db), readings.step_s
    moments = f"""SELECT (replica, kv_used_share) AS subject, * FROM {growth}
        WHERE running >= 1 AND output_tokens = 0 AND coalesce(prompt_tokens, 0) = 0 AND kv_used_share NOT NULL"""
    still = stretches(db, moments, 1.5 * step_s, "any_value(replica)", "max(running)")
    still = [one for one in still if one.moments > 1 and one.end_s - one.start_s + step_s >= limits.hung_s]
    if not still:
        return
    counts = db.tuples(
        f"""SELECT replica, count(*) FILTER (running >= 1 AND is_moving), count(*) FILTER (running >= 1), max(at_s)
            FROM (SELECT *, output_tokens * lag(output_tokens) OVER (PARTITION BY replica ORDER BY at_s) > 0
                AS is_moving FROM {growth}) GROUP BY replica"""
    )
    for replica, moving, busy, last_s in counts:
        own = [one for one in still if one.aggregates[0] == replica]
        counts_each_token = moving >= max(_FEWEST_MOVING, _STEADY_SHARE * (busy - sum(one.moments for one in own)))
        for one in own:
            start_s = one.start_s - step_s
            _, most_running = one.aggregates
            is_certain = one.end_s - start_s > CERTAIN_HANG_S
            if is_certain or (counts_each_token and not _began_in_prefill(db, growth, replica, start_s, step_s)):
                yield Spell(
                    state=State.SILENT, lane=Lane(replica=replica), start_s=start_s, end_s=one.end_s,
                    sign=Sign.COUNTERS, counted=round(most_running), is_over=one.end_s < last_s,
                )  # fmt: skip


def _began_in_prefill(db: Db, growth: str, replica: str, start_s: float, step_s: float) -> bool:
    """The last thing that it did was to fill its cache, with at most one token for each request."""
    return db.exists(
        f"""FROM {growth} WHERE replica = ? AND abs(at_s - ?) <= {1.5 * step_s}
            QUALIFY kv_used_share > lag(kv_used_share) OVER (ORDER BY at_s) AND output_tokens <= running""",
        replica,
        start_s,
    )


def was_at_work(db: Db, readings: Readings, replicas: list[str], start_s: float, end_s: float) -> bool:
    """Whether any of them made tokens, or filled its cache, all through that time. Its edges are left out."""
    margin_s = readings.step_s + 1
    if not readings.has_counters or end_s - start_s <= 2 * margin_s:
        return False
    return db.exists(
        f"""SELECT replica FROM (SELECT replica, output_tokens > 0
                    OR kv_used_share > lag(kv_used_share) OVER (PARTITION BY replica ORDER BY at_s) AS has_moved
                FROM {readings.growth_table(db)} WHERE {is_one_of("replica", replicas)} AND at_s BETWEEN ? AND ?)
            GROUP BY replica HAVING avg(has_moved::INT) >= 0.5""",
        start_s + margin_s,
        end_s - 1,
    )


def hung_by_its_log(db: Db, scope: Scope) -> Iterator[Spell]:
    """A server that was at work logs requests running at no tokens a second, or says that its engine does not answer.

    That lasts until a reading shows work again, or until the server ends. A long prompt logs no tokens either, but its
    cache fills.
    """
    is_still = f"running >= 1 AND {LOGGED_TOKENS_PER_S.sql} = 0"
    samples, events = scope.table("samples"), scope.table("events")
    if not db.exists(
        f"""SELECT 1 FROM {samples} WHERE log_role NOT NULL AND {is_still}
            UNION ALL SELECT 1 FROM {events} WHERE code = {quote(EventCode.ENGINE_SILENT)}"""
    ):
        return
    marks = db.tuples(
        f"""SELECT replica, epoch(ts) AS at_s, CASE WHEN NOT coalesce({is_still}, false) THEN 'working'
                WHEN kv_used_share = lag(kv_used_share) OVER (PARTITION BY replica ORDER BY ts) THEN 'still'
                ELSE 'filling' END, running FROM {samples} WHERE log_role NOT NULL
            UNION ALL SELECT subject, epoch(ts), code, 0 FROM {events}
                WHERE {is_one_of("code", (EventCode.ENGINE_SILENT, *_STOP_CODES, *_START_CODES))} ORDER BY 1, 2"""
    )
    for replica, own in itertools.groupby(marks, key=lambda mark: mark[0]):
        yield from _hangs(Lane(replica=replica), [mark[1:] for mark in own])


def _hangs(lane: Lane, marks: list[tuple[float, str, float]]) -> Iterator[Spell]:
    """Walks one replica's marks, each a time, a state or an event's code, and a count of running requests.

    While the server is running, any mark but `working` opens a possible hang. A `still` mark confirms it, and so does a
    later sign of stillness or a stop. Stillness extends it, and any other mark closes it.
    """
    spell, is_confirmed, is_running = None, False, False
    for at_s, mark, running in [*marks, (0, "the log ends", 0)]:
        is_stillness = mark in ("still", EventCode.ENGINE_SILENT)
        if spell and (is_stillness or mark in _STOP_CODES) and at_s - spell.end_s <= _IDLE_S:
            spell.end_s, is_confirmed = at_s, True
            if is_stillness:
                continue
        if spell and is_confirmed:
            spell.is_over = mark in ("working", "filling", *_START_CODES)
            yield spell
        is_running = mark in ("working", "still", "filling") or (is_running and is_stillness)
        spell, is_confirmed = None, mark == "still"
        if is_running and mark != "working":
            spell = Spell(
                state=State.SILENT, lane=lane, start_s=at_s, end_s=at_s, sign=Sign.SERVER_LOG, counted=round(running)
            )


def of_fpga_server(db: Db, scope: Scope) -> Iterator[Spell]:
    """An outage looks idle in its log. The sign is jobs starting while the count of answers stands still."""
    if not db.exists(f"FROM {scope.table('fpga_samples')}"):
        return
    silent = f"""SELECT *, epoch(ts) AS at_s,
            count_if(restarted OR coalesce(answered, tokens) > 0) OVER (ORDER BY ts) AS subject
        FROM {fpga_seconds(scope)} QUALIFY inferences > 0 AND NOT restarted AND coalesce(answered, tokens) = 0"""
    found = stretches(db, silent, _IDLE_S, "sum(inferences)", "arg_min(span_s, at_s)")
    lasting = [one for one in found if one.moments >= FEWEST_FAILURES]
    for one in joined(lasting, lambda last, after: after.start_s - last.end_s <= _FPGA_GAP_S):
        inferences, first_span_s = one.aggregates
        jobs, start_s = int(inferences), one.start_s - first_span_s
        yield Spell(
            state=State.SILENT, lane=WHOLE, start_s=start_s, end_s=one.end_s, sign=Sign.FPGA_COUNTERS, counted=jobs
        )
    gaps = f"FROM {fpga_seconds(scope)} WHERE restarted AND source = 'log' AND span_s > {_FPGA_GAP_S}"
    for start_s, end_s in db.tuples(f"SELECT epoch(ts) - span_s, epoch(ts) {gaps} ORDER BY ts"):
        yield Spell(state=State.DOWN, lane=WHOLE, start_s=start_s, end_s=end_s, sign=Sign.FPGA_LOG_GAP)


def logged_refusals(scope: Scope) -> str:
    """SQL for the moments at which the proxy's error log says that it had no replica."""
    events = scope.table("events")
    return f"SELECT 0 AS subject, epoch(ts) AS at_s FROM {events} WHERE code = {quote(EventCode.NO_LIVE_UPSTREAMS)}"


def refused_by_the_proxy(db: Db, scope: Scope) -> Iterator[Spell]:
    for one in stretches(db, logged_refusals(scope), _REFUSALS_APART_S):
        if one.moments >= FEWEST_FAILURES:
            start_s, end_s = one.start_s, one.end_s + 1
            yield Spell(
                state=State.DOWN, lane=WHOLE, start_s=start_s, end_s=end_s, sign=Sign.PROXY_LOG, counted=one.moments
            )
