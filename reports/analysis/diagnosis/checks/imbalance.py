"""One replica is loaded while another has room."""

from collections.abc import Iterator

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import SCRAPE, CheckContext, CheckResult, Finding, NotChecked, RuledOut
from reports.charts.panels import Panel
from reports.words import number, span

CODES = (FindingCode.IMBALANCE,)
_LOADED = 4  # requests; below that, an idle neighbour costs little


def check(context: CheckContext) -> Iterator[CheckResult]:
    if context.is_fpga:
        return
    if len(context.replicas) < 2:
        yield NotChecked(FindingCode.IMBALANCE, SCRAPE)
        return
    lopsided = f"""SELECT arg_max(replica, load) AS subject, floor(at_s) AS at_s, max(load) AS most, min(load) AS least
        FROM (SELECT *, running + coalesce(waiting, 0) AS load FROM {context.readings}) GROUP BY floor(at_s)
        HAVING count(DISTINCT replica) > 1 AND most >= {_LOADED} AND least * {context.limits.imbalance_ratio} <= most"""
    for stretch in context.stretches(lopsided, 3, "avg(most) AS most", "avg(least) AS least"):
        replica, start_s, end_s = stretch["subject"], stretch["start_s"], stretch["end_s"] + 1
        if stretch["n"] >= max(context.limits.sustained_s, 0.7 * (end_s - start_s)):
            yield Finding(
                code=FindingCode.IMBALANCE,
                start_s=start_s,
                end_s=end_s,
                subject=replica,
                stories=("balance", "service"),
                rank=40,
                title=f"{replica} was loaded for {span(end_s - start_s)} while another replica had room",
                chart=Panel.LOAD,
                observed=(
                    f"It held {number(round(stretch['most'], 1))} requests on average, "
                    f"and the least loaded replica {number(round(stretch['least'], 1))}."
                ),
                inferred="Either the proxy could not see this load, or it was not using the other replica.",
                remedy=(
                    "Send every client through the proxy, and check that its upstream block has least_conn, "
                    "a zone and every replica."
                ),
                evidence={"mean_load": round(stretch["most"], 2), "least_mean_load": round(stretch["least"], 2)},
                query=(
                    f"SELECT ts, replica, running, waiting {context.where('samples', start_s, end_s)} "
                    f"ORDER BY ts, replica"
                ),
            )
    times, lasting = number(context.limits.imbalance_ratio), span(context.limits.sustained_s)
    yield RuledOut(FindingCode.IMBALANCE, f"no replica held {times} times another's requests for {lasting}")
