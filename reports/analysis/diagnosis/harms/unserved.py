"""The timeline's spells, as harms: outages, stalls and bursts of errors."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, HarmKind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.harms.bad_replies import bad_replies_harm
from reports.analysis.diagnosis.harms.errors import errors_harm, failure_kinds, with_refusals_apart
from reports.analysis.diagnosis.harms.harm import Harm
from reports.analysis.diagnosis.thresholds import LEAD_S
from telemetry.scan import Indexes
from telemetry.service.spells import Sign, Spell, State


class Unserved(Struct):
    denied: int
    failures: dict[str, int]  # by HTTP status or outcome, the commonest first
    stray_successes: int
    came_back: bool
    caught_in_flight: int  # they were sent before it, and failed too
    had_no_replica: bool  # the proxy said so
    held: int  # they waited through it, and did not fail
    was_silent: bool


class SilentBoard(Struct):
    unanswered_jobs: int


class LogGap(Struct):
    log_gap_s: float


class AllUnhealthy(Struct):
    failed_health_rounds: int


class ProxyRefusals(Struct):
    denied: int


class AllFrozen(Struct):
    frozen_replicas: list[str]
    running: int


class LoggedHang(Struct):
    running: int
    came_back: bool
    # A hung engine spins, so its GPU looks busy and draws little power.
    gpu_busy_share: float | None
    gpu_power_w: float | None
    gpu_power_before_w: float | None


class Stall(Struct):
    held: int
    served_elsewhere: int
    failed_scrapes: int


def harms_of_the_timeline(context: CheckContext) -> Iterator[Harm]:
    """A replica that was down and failed nobody is no harm. The check for restarts tells of it."""
    for spell in context.timeline.spells:
        if spell.is_flawed:
            yield bad_replies_harm(context, spell)
        elif spell.is_outage or spell.state is State.SILENT:
            yield from with_refusals_apart(context, _unserved(context, spell))
        elif spell.failed and (errors := errors_harm(context, spell)):
            yield from with_refusals_apart(context, errors)


def _unserved(context: CheckContext, spell: Spell) -> Harm:
    traffic, lane, start_s, end_s = context.traffic, spell.lane, spell.start_s, spell.end_s
    failed, rows = context.open_in(spell, context.failures), context.open_in(spell, traffic)
    if spell.is_outage:
        kind, finding = HarmKind.OUTAGE, Finding(FindingCode.OUTAGE, start_s, end_s, *_outage(context, spell, failed))
    else:
        kind, finding = HarmKind.STALL, _stall(context, spell)
        failed = failed[context.failures.is_silent[failed]]
    delayed = rows[traffic.is_held[rows] & ~traffic.is_failed[rows]]
    reach_s = float(traffic.end_s[delayed].max(initial=spell.recurs_at_s))
    return Harm(kind, lane.service, lane.replica, start_s, end_s, finding, spell, failed, delayed, reach_s=reach_s)


def _outage(context: CheckContext, spell: Spell, failed: Indexes) -> tuple[Struct, str]:
    def query(columns: str, table: str, order: str = "ts") -> str:
        return context.evidence(columns, table, spell.start_s, spell.end_s, order)

    match spell.sign:
        case Sign.FPGA_COUNTERS:
            columns = "ts, inferences_total, answered_total, tokens_total, busy_share"
            return SilentBoard(spell.counted), query(columns, "fpga_samples")
        case Sign.FPGA_LOG_GAP:
            return LogGap(round(spell.duration_s, 1)), query("ts, inferences_total, connections", "fpga_samples")
        case Sign.HEALTH:
            return AllUnhealthy(spell.counted), query("ts, replica, healthy, error", "samples", "ts, replica")
        case Sign.COUNTERS:
            return AllFrozen(context.replicas, spell.counted), _gauges_query(context, spell)
        case Sign.SERVER_LOG:
            return _logged_hang(context, spell), _gauges_query(context, spell)
        case Sign.PROXY_LOG:
            return ProxyRefusals(spell.counted), query("ts, subject, text", "events")
    failures = context.failures
    facts = Unserved(
        denied=spell.failed + spell.held,
        failures=failure_kinds(failures, failed),
        stray_successes=spell.served,
        came_back=spell.is_over,
        caught_in_flight=int((failures.sent_s[failed] < spell.start_s - 0.001).sum()) * failures.stride,
        had_no_replica=bool(2 * failures.is_unreached[failed].sum() > len(failed)),
        held=spell.held,
        was_silent=spell.state is State.SILENT,
    )
    return facts, _requests_query(context, spell)


def _logged_hang(context: CheckContext, spell: Spell) -> LoggedHang:
    during = context.during(spell.start_s, spell.end_s).table("gpu_samples")
    before = context.during(spell.start_s - LEAD_S, spell.start_s).table("gpu_samples")
    busy_share, power_w = context.db.values(f"SELECT median(busy_share), median(power_w) FROM {during}")
    before_w = context.db.value(f"SELECT median(power_w) FROM {before}")
    return LoggedHang(spell.counted, spell.is_over, busy_share, power_w, before_w)


def _stall(context: CheckContext, spell: Spell) -> Finding:
    samples, replica = context.during(spell.start_s, spell.end_s).table("samples"), spell.lane.replica
    failed_scrapes = context.db.value(f"SELECT count(*) FROM {samples} WHERE replica = ? AND NOT healthy", replica)
    facts = Stall(spell.failed + spell.held, spell.served, failed_scrapes)
    query = _requests_query if spell.sign is Sign.REQUESTS else _gauges_query
    return Finding(FindingCode.STALL, spell.start_s, spell.end_s, facts, query(context, spell), replica)


def _requests_query(context: CheckContext, spell: Spell) -> str:
    """The evidence starts when the oldest request that the spell caught was sent."""
    traffic, columns = context.traffic, "sent_at, backend, outcome, http_status, ttft_ms, max_gap_ms, latency_ms, error"
    start_s = float(np.min(traffic.sent_s[context.open_in(spell, traffic)], initial=spell.start_s))
    tables = ["requests"] if spell.is_over else ["requests", "open_requests"]
    selects = (f"SELECT {columns} {context.where(table, start_s, spell.end_s)}" for table in tables)
    return f"{' UNION ALL '.join(selects)} ORDER BY sent_at"


def _gauges_query(context: CheckContext, spell: Spell) -> str:
    columns = "ts, replica, running, kv_used_share, output_tokens_total"
    return context.evidence(columns, "samples", spell.start_s, spell.end_s, "replica, ts", margin_s=3 + context.step_s)
