"""The signs of a restart in each source.

One restart may show in several. Counters and health checks are taken first, then the server's log, then systemd's
units, and each adds only what no earlier source saw. A host's boot is then attached to the restart that it explains,
or is told by itself if there is none.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import overlaps
from reports.analysis.diagnosis.thresholds import SAME_MOMENT_S
from telemetry.figures.fpga_server import fpga_seconds
from telemetry.figures.series import extent
from telemetry.records import Event, EventCode
from telemetry.scrape.counters import has_new_start_sql
from telemetry.signals import HOST_BOOTED, OUTPUT_TOKENS, PROMPT_TOKENS

STOPS = (EventCode.UNIT_STOPPED, EventCode.UNIT_EXITED)
SERVER_STATES = (EventCode.SERVER_STARTING, EventCode.SERVER_READY, EventCode.SERVER_STOPPING, EventCode.SERVER_DIED)
_ROUTINE_UNITS = re.compile(r"user[@-]|systemd-|(serial-)?getty@|sshd?@|modprobe@")  # these come and go all day
_SERVING_UNITS = re.compile(r"llm|llama|sglang|nginx|caddy|haproxy|traefik", re.IGNORECASE)
_SHUTDOWN_S = 120  # the longest from a sign of a shutdown to the journal's last line
_LONGEST_SILENT_DEATH_S = 600  # a log that was silent for longer was probably idle
_SAME_BOOT_S = 30  # a boot time moves when the clock is set


class RestartSign(StrEnum):
    NEW_COUNTERS = "new_counters"
    BETWEEN_RUNS = "between_runs"
    FAILING_HEALTH = "failing_health"
    FPGA_COUNTERS = "fpga_counters"
    SERVER_LOG = "server_log"
    UNIT_STARTED = "unit_started"
    UNIT_FAILED = "unit_failed"
    HOST_JOURNAL = "host_journal"
    HOST_BOOT_TIME = "host_boot_time"


class HostFate(StrEnum):
    REBOOT = "reboot"  # it shut down in order
    POWER_OFF = "power_off"  # its journal just ends: it lost power, or hung and was reset
    BOOT = "boot"  # nothing says which


@dataclass(frozen=True)
class ObservedRestart:
    subject: str
    host: str
    start_s: float
    end_s: float
    sign: RestartSign
    last_up_s: float | None = None
    came_back: bool = True
    host_fate: HostFate | None = None


def observed_restarts(context: CheckContext) -> list[ObservedRestart]:
    restarts = [*_of_counters(context), *_gone_for_good(context), *_of_fpga_server(context)]
    boots = list(_of_journals(context))
    boots += [boot for boot in _of_boot_times(context) if not overlaps(boot.start_s, boot.end_s, boots)]
    # Every unit stops for a reboot.
    units = [u for u in _of_units(context) if not any(u.host == boot.host and _was_down_at(u, boot) for boot in boots)]
    for source in (list(_of_server_logs(context)), list(_may_serve(context, units))):
        restarts += [one for one in source if not overlaps(one.start_s, one.end_s, restarts, SAME_MOMENT_S)]
    for boot in boots:
        replica = context.replica_on(boot.host)
        down = [one for one in restarts if _was_down_at(one, boot) and one.host_fate is None]
        own = [one for one in down if one.subject in (replica, boot.host)]
        if not own and not replica and len(down) == 1:  # no name matches, but only one server was down
            own = down
        told = [replace(one, host=boot.host, host_fate=boot.host_fate) for one in own]
        restarts = [one for one in restarts if one not in own] + (told or [boot])
    return restarts


def _may_serve(context: CheckContext, units: list[ObservedRestart]) -> Iterator[ObservedRestart]:
    """The restarts of the units that may be part of the service: they are so named, or their stops were felt."""
    for host, name in dict.fromkeys((unit.host, unit.subject) for unit in units):
        own = [unit for unit in units if (unit.host, unit.subject) == (host, name)]
        if _SERVING_UNITS.search(name) or not went_unfelt(context, [(one.start_s, one.end_s) for one in own]):
            yield from own


def went_unfelt(context: CheckContext, stops_s: Sequence[tuple[float, float]]) -> bool:
    """Whether service was seen to go on through more of these stops than it did not."""
    traffic, spans_s = context.traffic, [(start_s - 1, end_s + SAME_MOMENT_S) for start_s, end_s in stops_s]
    unharmed_s = [span_s for span_s in spans_s if not overlaps(*span_s, context.timeline.spells)]
    return sum(bool(traffic.is_ok[traffic.open_in(*one)].any()) for one in unharmed_s) > len(spans_s) - len(unharmed_s)


def _was_down_at(restart: ObservedRestart, boot: ObservedRestart) -> bool:
    """Whether it was down when that host booted."""
    return restart.start_s <= boot.end_s <= restart.end_s + SAME_MOMENT_S


def _of_counters(context: CheckContext) -> Iterator[ObservedRestart]:
    for replica, at_s, before_s, unwatched in context.db.tuples(
        f"""SELECT replica, epoch(ts) AS at_s, lag(epoch(ts)) OVER w, run_id != lag(run_id) OVER w AS unwatched
            FROM {context.readings.growth_by_block([OUTPUT_TOKENS, PROMPT_TOKENS])}
            WINDOW w AS (PARTITION BY replica ORDER BY ts)
            QUALIFY {has_new_start_sql("w")} OR (restarted AND (NOT unwatched OR process_started_s IS NULL))
            ORDER BY at_s, replica"""
    ):
        sign = RestartSign.BETWEEN_RUNS if unwatched else RestartSign.NEW_COUNTERS
        yield ObservedRestart(replica, "", min(before_s + 0.5, at_s), at_s, sign, before_s)


def _gone_for_good(context: CheckContext) -> Iterator[ObservedRestart]:
    """The replicas that were failing their health checks at the end, with those that never passed one."""
    for replica, up_s, down_s, end_s in context.db.tuples(
        f"""SELECT replica, epoch(max(ts) FILTER (healthy)) AS up_s, coalesce(up_s + 0.5, epoch(min(ts))) AS down_s,
                epoch(max(ts) FILTER (NOT healthy)) AS end_s FROM {context.scope.table("samples")} GROUP BY replica
            HAVING end_s - coalesce(up_s, down_s) > {max(SAME_MOMENT_S, 1.5 * context.step_s)} ORDER BY 1"""
    ):
        yield ObservedRestart(replica, "", down_s, end_s, RestartSign.FAILING_HEALTH, up_s, came_back=False)


def _of_fpga_server(context: CheckContext) -> Iterator[ObservedRestart]:
    for at_s, span_s in context.db.tuples(
        f"SELECT epoch(ts), span_s FROM {fpga_seconds(context.scope)} WHERE restarted ORDER BY ts"
    ):
        yield ObservedRestart("the chat server", "", at_s - span_s, at_s, RestartSign.FPGA_COUNTERS)


def _of_units(context: CheckContext) -> Iterator[ObservedRestart]:
    stopped: dict[tuple[str, str], float] = {}
    for event in context.events_of(*STOPS, EventCode.UNIT_STARTED, EventCode.UNIT_FAILED):
        unit, has_started, host = event.subject or "", event.code == EventCode.UNIT_STARTED, _host_of(event)
        if event.code in STOPS:
            if unit.endswith(".service") and not _ROUTINE_UNITS.match(unit):
                stopped.setdefault((host, unit), event.ts)
        elif (host, unit) in stopped:
            sign = RestartSign.UNIT_STARTED if has_started else RestartSign.UNIT_FAILED
            yield ObservedRestart(unit, host, stopped.pop((host, unit)), event.ts, sign, came_back=has_started)


def _host_of(event: Event) -> str:
    return event.source.partition(" ")[2]


def _of_server_logs(context: CheckContext) -> Iterator[ObservedRestart]:
    events = sorted(context.events_of(*SERVER_STATES), key=lambda event: event.subject or "")
    for server, own in itertools.groupby(events, key=lambda event: event.subject or ""):
        yield from _of_one_server(context, server, list(own))


def _of_one_server(context: CheckContext, server: str, events: list[Event]) -> Iterator[ObservedRestart]:
    """It is down from a stop or a death until it is ready. A start that fails is a restart of its own."""
    down_s: float | None = None
    for before, event in zip([None, *events], events, strict=False):
        if event.code == EventCode.SERVER_READY:
            if down_s is not None:
                yield ObservedRestart(server, "", down_s, event.ts, RestartSign.SERVER_LOG)
            down_s = None
        elif event.code != EventCode.SERVER_STARTING:
            if down_s is not None:
                yield ObservedRestart(server, "", down_s, event.ts, RestartSign.SERVER_LOG, came_back=False)
            down_s = event.ts
        elif down_s is None:
            down_s = _killed_s(context, event, before)
    if down_s is not None:
        later = context.during(events[-1].ts + SAME_MOMENT_S, None)
        back_s = context.db.value(f"SELECT epoch(min(ts)) FROM {later.table('samples')} WHERE replica = ?", server)
        _, last_s = extent(context.db, context.scope) or (0, down_s)
        # A log often ends with the stop that its owner gave it. That matters only if requests still came.
        if back_s or events[-1].code != EventCode.SERVER_STOPPING or context.db.exists(f"FROM {later.requests}"):
            yield ObservedRestart(server, "", down_s, back_s or last_s, RestartSign.SERVER_LOG, came_back=bool(back_s))


def _killed_s(context: CheckContext, start: Event, before: Event | None) -> float | None:
    """When a server went down that starts with no word of a stop. None if nothing shows that it ran before."""
    earlier = context.during(None, start.ts)
    read_s = context.db.value(f"SELECT epoch(max(ts)) FROM {earlier.table('samples')} WHERE replica = ?", start.subject)
    last_s: float = max(read_s or -math.inf, before.ts if before else -math.inf)
    if last_s == -math.inf:  # a new container has a new log
        served = f"SELECT epoch(max(sent_at)) FROM {earlier.requests} WHERE outcome = 'ok'"
        last_s = context.db.value(served) or -math.inf
    if last_s == -math.inf:
        return None
    return last_s if start.ts - last_s <= _LONGEST_SILENT_DEATH_S else start.ts


def _of_journals(context: CheckContext) -> Iterator[ObservedRestart]:
    last_seen_s: dict[str, float] = {}
    marks = context.events_of(EventCode.HOST_LAST_SEEN, EventCode.HOST_BOOTED)
    for event in sorted(marks, key=lambda mark: (mark.ts, mark.code == EventCode.HOST_BOOTED)):
        host = event.subject or ""
        if event.code == EventCode.HOST_LAST_SEEN:
            last_seen_s[host] = event.ts
        elif (last_s := last_seen_s.pop(host, None)) is not None:
            fate = _fate(context, event, last_s)
            yield ObservedRestart(host, host, last_s, event.ts, RestartSign.HOST_JOURNAL, last_s, host_fate=fate)


def _fate(context: CheckContext, boot: Event, last_s: float) -> HostFate:
    """A journal of one unit lacks the host's own words for a shutdown, but it has that unit's stop."""
    signs = context.events_of(EventCode.HOST_SHUTDOWN, EventCode.UNIT_STOPPED)
    is_orderly = any(_host_of(sign) == _host_of(boot) and 0 <= last_s - sign.ts <= _SHUTDOWN_S for sign in signs)
    return HostFate.REBOOT if is_orderly else HostFate.POWER_OFF


def _of_boot_times(context: CheckContext) -> Iterator[ObservedRestart]:
    """The changes in a host's boot time, as node_exporter or this machine gave it."""
    for host, last_s, booted_s in context.db.tuples(
        f"""SELECT replica, lag(last_s) OVER w, booted_s FROM (
                SELECT replica, {HOST_BOOTED.sql} AS booted_s, epoch(max(ts)) AS last_s
                FROM {context.scope.table("samples")} WHERE booted_s NOT NULL GROUP BY ALL)
            WINDOW w AS (PARTITION BY replica ORDER BY last_s)
            QUALIFY booted_s - lag(booted_s) OVER w > {_SAME_BOOT_S}
                AND booted_s > lag(last_s) OVER w - {_SAME_BOOT_S} ORDER BY booted_s"""
    ):
        end_s = max(booted_s, last_s + 1)
        yield ObservedRestart(
            host, host, last_s + 0.5, end_s, RestartSign.HOST_BOOT_TIME, last_s, host_fate=HostFate.BOOT
        )
