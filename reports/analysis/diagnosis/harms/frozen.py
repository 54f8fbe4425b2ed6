"""An engine that has frozen while its /health still passes, as the readings alone show it.

Requests are running, and neither its counters nor its KV cache move. A long prompt gives no output either, but it
fills the cache a chunk at a time, and some engines count a reply's tokens only when it ends. Where either may be the
reason, the stillness must last far longer.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import overlaps
from reports.analysis.diagnosis.harms.harm import Harm
from reports.analysis.diagnosis.harms.outage import outage_harm
from reports.analysis.diagnosis.harms.stall import gauges_query, stalled

_IN_DOUBT_S = 30
_FEWEST_MOVING, _STEADY_SHARE = 3, 0.6


class AllFrozen(Struct):
    frozen_replicas: list[str]
    running: int


class _Freeze(NamedTuple):
    replica: str
    start_s: float
    end_s: float
    readings: int
    running: int


def find_frozen(context: CheckContext, known: Sequence[Harm]) -> list[Harm]:
    """A stall for each freeze that the requests have not shown already, or an outage where all froze at once."""
    if not context.readings.has_counters or not (still := _still(context)):
        return []
    steady = _counting_steadily(context, still)
    freezes = [
        freeze
        for freeze in still
        if not overlaps(freeze.start_s, freeze.end_s, known)
        and (
            freeze.end_s - freeze.start_s > _IN_DOUBT_S
            or (freeze.replica in steady and not _began_in_prefill(context, freeze))
        )
    ]
    outages = list(_outages(context, [freeze for freeze in freezes if freeze.replica in steady]))
    slack_s = 2 * context.step_s
    return outages + [
        stalled(context, freeze.replica, freeze.start_s, freeze.end_s, np.empty(0, np.intp))
        for freeze in freezes
        if not any(o.start_s - slack_s <= freeze.start_s and freeze.end_s <= o.end_s + slack_s for o in outages)
    ]


def _still(context: CheckContext) -> list[_Freeze]:
    moments = f"""SELECT (replica, kv_used_share) AS subject, * FROM {context.growth}
        WHERE running >= 1 AND output_tokens = 0 AND coalesce(prompt_tokens, 0) = 0 AND kv_used_share NOT NULL"""
    found = []
    for stretch in context.stretches(moments, 1.5 * context.step_s, "any_value(replica)", "max(running)"):
        replica, running = stretch.aggregates
        start_s = stretch.start_s - context.step_s
        if stretch.moments > 1 and stretch.end_s - start_s >= context.limits.hung_s:
            found.append(_Freeze(str(replica), start_s, stretch.end_s, stretch.moments, round(running)))
    return found


def _counting_steadily(context: CheckContext, still: Sequence[_Freeze]) -> set[str]:
    """The replicas whose count of tokens otherwise rises from one reading to the next while they are at work."""
    rows = context.db.tuples(
        f"""SELECT replica, count(*) FILTER (is_moving), count(*) FROM (
                SELECT replica, running, output_tokens * lag(output_tokens) OVER w > 0 AS is_moving
                FROM {context.growth} WINDOW w AS (PARTITION BY replica ORDER BY at_s))
            WHERE running >= 1 GROUP BY replica"""
    )
    return {
        replica
        for replica, moving, busy in rows
        if moving
        >= max(_FEWEST_MOVING, _STEADY_SHARE * (busy - sum(f.readings for f in still if f.replica == replica)))
    }


def _began_in_prefill(context: CheckContext, freeze: _Freeze) -> bool:
    """The last thing that it did was to fill its cache, with at most one token for each request."""
    return context.db.exists(
        f"""FROM {context.growth} WHERE replica = ? AND at_s BETWEEN ? AND ?
            QUALIFY kv_used_share > lag(kv_used_share) OVER (ORDER BY at_s) AND output_tokens <= running""",
        freeze.replica,
        freeze.start_s - 1.5 * context.step_s,
        freeze.start_s + 1.5 * context.step_s,
    )


def _outages(context: CheckContext, freezes: Sequence[_Freeze]) -> Iterator[Harm]:
    """Each is looked for from the freeze that began last."""
    told_until_s = 0.0
    for last in freezes:
        together = [freeze for freeze in freezes if freeze.start_s <= last.start_s < freeze.end_s]
        start_s, end_s = last.start_s, min(freeze.end_s for freeze in together)
        is_total = {freeze.replica for freeze in together} >= set(context.replicas)
        is_lasting = start_s >= told_until_s and end_s - start_s >= context.limits.outage_s
        if is_total and is_lasting and not context.served(start_s + 1, end_s - 1).ok:
            told_until_s, running = end_s, sum(freeze.running for freeze in together)
            facts = AllFrozen(context.replicas, running)
            yield outage_harm(start_s, end_s, facts, gauges_query(context, start_s, end_s), running)
