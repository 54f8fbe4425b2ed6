"""More concurrency gives less throughput."""

import itertools
import math
from collections.abc import Iterator

from reports.analysis.capacity.ceiling import has_fallen
from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import SCRAPE, CheckContext, CheckResult, Finding, NotChecked, RuledOut
from reports.charts.panels import Panel
from reports.words import number
from telemetry.sql import second_of
from telemetry.store.db import SqlRow

CODES = (FindingCode.PAST_KNEE,)


def check(context: CheckContext) -> Iterator[CheckResult]:
    seconds, table = f"SELECT replica, at_s, running, output_tokens / span_s AS rate FROM {context.readings}", "samples"
    if not context.replicas:
        table = "ticks"
        seconds = f"""SELECT 'the server' AS replica, at_s, sum(running) AS running, sum(rate) AS rate FROM (
            SELECT {second_of("ts")} AS at_s, avg(in_flight) AS running,
                sum(output_tokens) * 1000 / sum(span_ms) AS rate
            FROM {context.scope.table("ticks")} GROUP BY at_s, worker) GROUP BY at_s"""
    # Seconds with no output at all are an outage's business.
    levels = context.db.rows(
        f"""SELECT replica, round(avg(running)) AS running, avg(rate) AS rate, var_samp(rate) / count(*) AS variance,
                min(at_s) AS start_s, max(at_s) AS end_s FROM ({seconds}) WHERE running >= 1 AND rate > 0
            GROUP BY replica, round(2 * log2(greatest(running, 1)))
            HAVING count(*) >= greatest(2, {context.limits.sustained_s}) ORDER BY replica, 2"""
    )
    compared = False
    for replica, group in itertools.groupby(levels, key=lambda level: level["replica"]):
        own = list(group)
        compared = compared or len(own) > 1
        best = max(own, key=lambda level: level["rate"])
        if worse := [level for level in own if level["running"] > best["running"] and _is_lower(context, level, best)]:
            yield _finding(context, replica, best, worse, table)
    if compared:
        yield RuledOut(
            FindingCode.PAST_KNEE, "throughput did not fall at the higher levels of concurrency that were seen"
        )
    else:
        yield NotChecked(
            FindingCode.PAST_KNEE,
            f"time at two or more levels of concurrency: 'tidegauge ceiling'{f', or {SCRAPE}' * (not context.is_fpga)}",
        )


def _is_lower(context: CheckContext, level: SqlRow, best: SqlRow) -> bool:
    is_beyond_chance = best["rate"] - level["rate"] > 4 * math.sqrt(best["variance"] + level["variance"])
    return is_beyond_chance and has_fallen(level["rate"], best["rate"], context.limits.knee_drop)


def _finding(context: CheckContext, replica: str, best: SqlRow, worse: list[SqlRow], table: str) -> Finding:
    start_s, end_s, top = min(w["start_s"] for w in worse), max(w["end_s"] for w in worse), worse[-1]
    columns = (
        "ts, replica, running, output_tokens_total" if table == "samples" else "ts, in_flight, output_tokens, span_ms"
    )
    return Finding(
        code=FindingCode.PAST_KNEE,
        start_s=start_s,
        end_s=end_s,
        subject=replica,
        stories=("load",),
        rank=45,
        chart=Panel.TOKENS,
        title=f"{replica} did less work with more requests at once",
        observed=(
            f"It gave {number(best['rate'])} tokens/s with {number(best['running'])} requests running, "
            f"and {number(top['rate'])} with {number(top['running'])}."
        ),
        inferred="If the traffic was alike at both times, the extra requests slowed all of them down.",
        remedy=(
            f"Set --max-num-seqs near {number(best['running'])}, "
            f"and confirm with 'tidegauge ceiling' on your own traffic."
        ),
        evidence={
            "best_running": best["running"],
            "best_tokens_per_s": round(best["rate"], 1),
            "running": top["running"],
            "tokens_per_s": round(top["rate"], 1),
        },
        query=(
            f"SELECT {columns} {context.where(table, min(start_s, best['start_s']), max(end_s, best['end_s']))} "
            f"ORDER BY ts"
        ),
    )
