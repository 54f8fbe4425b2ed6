"""One replica is loaded while another has room."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, ruled_out_if
from telemetry.scan import median
from telemetry.sql import quote

_LOADED = 4  # requests; below that, an idle neighbour costs little
_LOPSIDED_SHARE = 0.7  # of a stretch's seconds
_REPLIES_IN_A_ROW = 3


class Imbalance(Struct):
    mean_load: float
    least_mean_load: float


def check(context: CheckContext) -> Iterator[CheckResult]:
    if len(context.replicas) < 2:
        yield NotChecked(FindingCode.IMBALANCE, Need.READINGS)
        return
    readings, step_s = context.readings, context.step_s
    # A replica is set only against those that serve the same model.
    requests = context.timeline.requests
    pools = {name: place for place, lane in enumerate(requests.services) for name in requests.replicas_of(lane)}
    cases = "".join(f" WHEN {quote(name)} THEN {place}" for name, place in pools.items())
    pool = f", CASE replica{cases} END" if len(requests.services) > 1 and pools else ""
    lopsided = f"""SELECT arg_max(replica, load) AS subject, {readings.moment}::DOUBLE AS at_s, max(load) AS most,
            min(load) AS least
        FROM (SELECT *, running + coalesce(waiting, 0) AS load FROM {readings.rows}) GROUP BY at_s{pool}
        HAVING min(hash(replica)) != max(hash(replica))
            AND most >= {_LOADED} AND least * {context.limits.imbalance_ratio} <= most"""
    for stretch in context.stretches(lopsided, 3 * step_s, "avg(most)", "avg(least)"):
        start_s, end_s = stretch.start_s, stretch.end_s + step_s
        # Chance makes a few readings lopsided, however far apart they are, and for as long as a few replies take.
        is_steady = stretch.moments * step_s >= _LOPSIDED_SHARE * (end_s - start_s)
        reply_s = median(context.traffic.latency_ms[context.traffic.open_in(start_s, end_s)]) / 1000
        is_brief = stretch.moments < context.limits.sustained_s or end_s - start_s < _REPLIES_IN_A_ROW * reply_s
        if is_steady and not is_brief:
            facts = Imbalance(*(round(load, 2) for load in stretch.aggregates))
            query = context.evidence("ts, replica, running, waiting", "samples", start_s, end_s, order="ts, replica")
            yield Finding(FindingCode.IMBALANCE, start_s, end_s, facts, query, stretch.subject)
    yield ruled_out_if(not readings.is_logged, FindingCode.IMBALANCE, Need.READINGS)  # an idle replica logs nothing
