"""How often the post-mortem finds a planted fault and names its cause, and how often it cries wolf.

Each day is diagnosed as `postmortem` would. A fault's strength is measured against the same day without it, so the
targets cover those that really did double the median latency or fail 5% of the requests sent during them.
"""

import argparse
import concurrent.futures
import itertools
import math
import statistics
import sys
from collections import Counter
from dataclasses import dataclass

from rig import check
from virtual_days import ALSO_ERRORS, FAULTS, NOISY, T0, Day
from virtual_readings import events_of_the_fault, harmless_events, readings

from reports.analysis.diagnosis.postmortem import diagnose
from telemetry.figures.scope import Scope
from telemetry.records import Run, RunSource, RunStatus
from telemetry.store.db import in_memory
from telemetry.store.unanswered import mark_unanswered_sql

FACTOR_BANDS = (1.2, 1.5, 1.75, 2, 3, math.inf)
SHORT_DAYS, BY_CHANCE = 2, 0.01
SAID_BY_A_SERVER = ("failed_start", "config_change", "draft_collapse")
# The target is not met yet, so CI guards against a fall from a looser level.
FALSE_INCIDENT_PERCENT, CI_FALSE_INCIDENT_PERCENT = 1, 2
SHARE_BANDS = (0.01, 0.03, 0.05, 0.1, 0.3, 1.01)


@dataclass
class Trial:
    seed: str
    fault: str | None
    view: str
    factor: float = 1.0
    failed_share: float = 0.0
    cause: str | None = None  # of the worst incident in the fault's time
    is_right: bool = False
    strays: int = 0  # incidents at other times
    is_quiet: bool = False
    is_sure: bool = False  # the cause was called certain or likely
    is_ruled_out: bool = False  # the true cause was

    @property
    def is_strong(self):
        return self.factor >= 2 or self.failed_share >= 0.05


def stored(day, jobs):
    db, run = in_memory(), Run("day", RunSource.IMPORT, T0, RunStatus.FINISHED)
    db.execute("SET threads = 1")
    db.insert("runs", "day", [run])
    for own, own_jobs in [(day, jobs), *([(day.other, day.other.simulate(None))] if day.other else [])]:
        db.insert("requests", "day", [own.record(job, place) for place, job in enumerate(own_jobs)])
        if day.is_watched:
            db.insert("samples", "day", list(readings(own, own_jobs)))
    if day.is_watched:
        db.insert("events", "day", list(harmless_events(day)))
    if day.fault:
        db.insert("events", "day", list(events_of_the_fault(day)))
    db.execute(mark_unanswered_sql("true"))
    return db, run


def diagnosed(day, jobs):
    db, run = stored(day, jobs)
    diagnosis = diagnose(db, [run], Scope(("day",)))
    assert not [item.error for item in diagnosis.not_checked if item.error], (day.seed, diagnosis.not_checked)
    return diagnosis


def is_harmed(fault, job):
    return fault.replica in (None, job.replica) or fault.does("dropped replica")


def strength(day, jobs):
    """The median latency over what the same requests take without the fault, and the share that it failed."""
    fault = day.fault
    healthy = {job.number: job for job in day.simulate(None, until_s=fault.end_s + 10 * day.reply_s)}
    since_s = fault.end_s - (fault.end_s - fault.start_s) / (4 if fault.name == "creep" else 1)
    during = [job for job in jobs if since_s <= job.sent_s and fault.is_on(job.sent_s)]
    factors = []
    for job in during:
        twin = job.number and healthy.get(job.number)
        if twin and twin.first_s and job.status == 200 and is_harmed(fault, job):
            # A longer reply is not a slower one.
            usual_s = twin.first_s - twin.sent_s + (twin.end_s - twin.first_s) * job.output / twin.output
            factors.append((job.end_s - job.sent_s) / usual_s)
    # Of a double fault, the failures are always many, and the delay decides whether there are two things to find.
    failed = 0 if fault.name in ALSO_ERRORS else sum(job.status != 200 or job.gave_up for job in during)
    return statistics.median(factors or [1]), failed / max(len(during), 1)


def trial(seed, fault_name):
    day = Day(seed, fault_name)
    jobs = day.simulate(day.fault)
    return judge(day, diagnosed(day, jobs), *(strength(day, jobs) if day.fault else ()))


def judge(day, diagnosis, factor=1.0, failed_share=0.0):
    fault, incidents = day.fault, diagnosis.incidents
    result = Trial(
        day.seed, day.fault_name, day.view, factor, failed_share, strays=len(incidents), is_quiet=diagnosis.is_quiet
    )
    if fault is None:
        result.cause = next((incident.cause.code for incident in incidents), None)
        return result
    cause = FAULTS[fault.name][0]
    result.is_ruled_out = any(item.code == cause for item in diagnosis.ruled_out)
    if then := [i for i in incidents if i.start_s <= T0 + fault.end_s and T0 + fault.start_s <= i.end_s]:
        named = [(blame.finding.code, blame.subject) for blame in then[0].causes]
        subject = NOISY if cause in ("noisy_client", "long_prefill") else day.address(fault.replica)
        # What a server says of itself has that server as its subject.
        planted = {(cause, subject), *([(cause, day.address(0))] if cause in SAID_BY_A_SERVER else [])}
        result.cause, result.strays = named[0][0], result.strays - len(then)
        result.is_right = named[0] in planted
        if fault.name in ALSO_ERRORS:
            result.is_right = not planted.isdisjoint(named[:2]) and "errors" in dict(named[:2])
        result.is_sure = then[0].confidence != "possible"
    return result


def share(trials, holds):
    return sum(map(holds, trials)) / len(trials) if trials else math.nan


def print_confusion(strong, healthy):
    print("| Planted | Days | Right | Named in its place |\n|---|---|---|---|")
    for name in (*FAULTS, None):
        own = [one for one in strong if one.fault == name] if name else healthy
        wrong = [one.cause for one in own if (not one.is_right if name else one.cause)]
        others = ", ".join(f"{cause or 'nothing'} {days}" for cause, days in Counter(wrong).most_common())
        print(f"| {name or 'nothing'} | {len(own)} | {len(own) - len(wrong)} | {others} |")


def print_sensitivity(trials, label, value, bands):
    print(f"\n| {label} | Days | Found |\n|---|---|---|")
    for low, high in itertools.pairwise(bands):
        own = [one for one in trials if low <= value(one) < high]
        print(f"| {low:g} to {high:g} | {len(own)} | {share(own, lambda one: one.cause is not None):.0%} |")


def judged(name, count, days, is_short, **target):
    """A few days cannot measure a share to within 2%, so the short form fails only on a miss beyond chance."""
    if not days:
        return True
    is_met = check(name, 100 * count / days, "%", **target)
    if is_met or not is_short:
        return is_met
    allowed = (target.get("at_most") or 100 - target["at_least"]) / 100
    wrong = count if "at_most" in target else days - count
    chance = sum(math.comb(days, n) * allowed**n * (1 - allowed) ** (days - n) for n in range(wrong, days + 1))
    print(f"       at the target, {wrong} or more of {days} would be wrong with a chance of {chance:.0%}")
    return chance >= BY_CHANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=100, help="of each fault; there are six times as many healthy ones")
    parser.add_argument("--seed", default="held out", help="change it after tuning a rule on its days")
    parser.add_argument("--only", action="append", choices=[*FAULTS, "healthy"], help="just these days. Repeatable")
    parser.add_argument("--misses", action="store_true", help="list each day that was judged wrongly")
    parser.add_argument("--short", action="store_true", help=f"{SHORT_DAYS} other days of each fault, for CI")
    flags = parser.parse_args()
    if flags.short:
        flags.days, flags.seed = SHORT_DAYS, "ci"
    plan = [(f"{flags.seed} {name} {n}", name) for name in FAULTS for n in range(flags.days)]
    plan += [(f"{flags.seed} healthy {n}", None) for n in range(6 * flags.days)]
    plan = [(seed, name) for seed, name in plan if not flags.only or (name or "healthy") in flags.only]
    with concurrent.futures.ProcessPoolExecutor() as pool:
        trials = list(pool.map(trial, *zip(*plan, strict=True), chunksize=4))
    sys.exit(not report(trials, flags))


def report(trials, flags):
    faulty, healthy = [one for one in trials if one.fault], [one for one in trials if not one.fault]
    strong = [one for one in faulty if one.is_strong]
    print_confusion(strong, healthy)
    unfailing = [one for one in faulty if one.failed_share < SHARE_BANDS[0]]
    print_sensitivity(unfailing, "Latency, times", lambda one: one.factor, FACTOR_BANDS)
    failing = [one for one in faulty if FAULTS[one.fault][0] == "errors"]
    print_sensitivity(failing, "Share failed", lambda one: one.failed_share, SHARE_BANDS)
    for view in sorted({one.view for one in strong}):
        print(f"{view}: {share([one for one in strong if one.view == view], lambda one: one.is_right):.1%} right")
    found_share, right_share = (
        share(faulty, holds) for holds in (lambda one: bool(one.cause), lambda one: one.is_right)
    )
    print(f"all {len(faulty)} planted faults, weak ones too: {found_share:.1%} found, {right_share:.1%} right")
    print(f"strong faults called quiet: {sum(one.is_quiet for one in strong)} of {len(strong)}")
    print(f"healthy days called quiet: {share(healthy, lambda one: one.is_quiet):.1%}")
    print(f"faulty days with an incident at another time: {share(faulty, lambda one: one.strays > 0):.1%}")
    if flags.misses:
        print(*(one for one in strong + healthy if (not one.is_right if one.fault else one.strays)), sep="\n")
    right, found = (sum(map(holds, strong)) for holds in (lambda one: one.is_right, lambda one: one.cause is not None))
    sure_and_wrong = sum(one.is_sure and not one.is_right for one in strong)
    print(f"strong faults whose cause was ruled out: {sum(one.is_ruled_out for one in strong)} of {len(strong)}")
    alarms = sum(one.strays > 0 for one in healthy)
    most_alarms = CI_FALSE_INCIDENT_PERCENT if flags.short else FALSE_INCIDENT_PERCENT
    results = [
        judged("cause and subject right", right, len(strong), flags.short, at_least=90),
        judged("wrong, and certain or likely", sure_and_wrong, len(strong), flags.short, at_most=3),
        judged("harm found", found, len(strong), flags.short, at_least=98),
        judged("healthy days with an incident", alarms, len(healthy), flags.short, at_most=most_alarms),
    ]
    return all(results)


if __name__ == "__main__":
    main()
