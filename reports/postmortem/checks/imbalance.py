"""One replica is loaded while another has room."""

from collections.abc import Iterator

from reports.postmortem.case import SCRAPE, Case, Finding, NotChecked, RuledOut, Verdict
from reports.words import number, span

CODES = ("imbalance",)
_LOADED = 4  # requests; below that, an idle neighbour costs little


def check(case: Case) -> Iterator[Verdict]:
    if case.is_fpga:
        return
    if len(case.replicas) < 2:
        yield NotChecked("imbalance", SCRAPE)
        return
    lopsided = f"""SELECT arg_max(replica, load) AS subject, floor(at_s) AS at_s, max(load) AS most, min(load) AS least
        FROM (SELECT *, running + coalesce(waiting, 0) AS load FROM {case.readings}) GROUP BY floor(at_s)
        HAVING count(DISTINCT replica) > 1 AND most >= {_LOADED} AND least * {case.limits.imbalance_ratio} <= most"""
    for stretch in case.stretches(lopsided, 3, "avg(most) AS most", "avg(least) AS least"):
        replica, start_s, end_s = stretch["subject"], stretch["start_s"], stretch["end_s"] + 1
        if stretch["n"] >= max(case.limits.sustained_s, 0.7 * (end_s - start_s)):
            yield Finding(
                code="imbalance",
                start_s=start_s,
                end_s=end_s,
                subject=replica,
                stories=("balance", "service"),
                rank=40,
                title=f"{replica} was loaded for {span(end_s - start_s)} while another replica had room",
                chart="load",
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
                    f"SELECT ts, replica, running, waiting {case.where('samples', start_s, end_s)} ORDER BY ts, replica"
                ),
            )
    times, lasting = number(case.limits.imbalance_ratio), span(case.limits.sustained_s)
    yield RuledOut("imbalance", f"no replica held {times} times another's requests for {lasting}")
