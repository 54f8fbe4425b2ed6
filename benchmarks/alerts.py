"""Live alerts on simulated days: whether healthy ones stay silent, and how soon a fault is told.

The monitor is fed what a recorder would have written, every three seconds of virtual time. That is costly, so it
follows the opening minutes of a healthy day, when it has least to compare with, and the time around a fault.
--whole follows healthy days of 12 hours or more to their end. While nothing is seen it looks every 12 s, which is
within the time that any harm stays news.
"""

import argparse
import concurrent.futures
import itertools
import sys

import msgspec
from rig import check
from virtual_days import T0, Day

from reports.documents.alerts import alert_text
from telemetry.records import Batch, Run, RunSource, RunStatus
from telemetry.wire.reply import Reply
from tidegauge.workflows.alerting.monitor import Monitor

LOOK_S, HEALTHY_S, AFTER_S, LEAST_PER_S, LONGEST_FAULT_S = 3, 300, 45, 0.5, 60
CALM_LOOK_S, WHOLE_S = 12, 12 * 3600
FAULTS = ("refused", "hung", "frozen replica")


def end_s(row):
    return row.sent_at + row.latency_ms / 1000


def ongoing(row, now_s):
    """A reply's longest gap is taken to come in its middle."""
    blank = dict.fromkeys(("ttft_ms", "tpot_ms", "output_tokens", "prompt_tokens", "cached_tokens", "max_gap_ms"))
    reply = Reply(msgspec.structs.replace(row, **blank), row.sent_at)
    if row.ttft_ms is not None and row.output_tokens:
        first_s, gap_s = row.sent_at + row.ttft_ms / 1000, (row.max_gap_ms or 0) / 1000
        step_s = max(0, end_s(row) - first_s - gap_s) / row.output_tokens
        times_s = (first_s + n * step_s + gap_s * (2 * n > row.output_tokens) for n in range(row.output_tokens))
        for at_s in itertools.takewhile(lambda at_s: at_s < now_s, times_s):
            reply.output(at_s)
    return reply.so_far(now_s)


def recorded_days(seed, fault_name, least_s=HEALTHY_S, least_per_s=LEAST_PER_S):
    days = (Day(f"{seed} {fault_name} {n}", fault_name) for n in itertools.count())
    for day in (day for day in days if day.view == "record" and day.per_s >= least_per_s):
        if day.fault.end_s - day.fault.start_s <= LONGEST_FAULT_S if day.fault else day.length_s >= least_s:
            yield day


def follow(day, is_whole=False):
    """When each announcement came, and what it said."""
    from_s, to_s = (day.fault.start_s - 20, day.fault.end_s + AFTER_S) if day.fault else (0, HEALTHY_S)
    to_s = day.length_s if is_whole else min(to_s, day.length_s)
    rows = [day.record(job, place) for place, job in enumerate(day.simulate(day.fault, until_s=to_s))]
    run = Run("day", RunSource.RECORD, T0, RunStatus.RUNNING, started_at=T0)
    monitor, last_s, said = Monitor(run, 60), 0, []
    now_s = T0 + round(from_s)
    while now_s < T0 + to_s:
        ended = [row for row in rows if last_s < end_s(row) <= now_s]
        still_open = [ongoing(row, now_s) for row in rows if row.sent_at + 2 < now_s < end_s(row)]
        batch, last_s = Batch(run=run, requests=ended, ongoing=still_open), now_s
        said += [(now_s - T0, alert_text(run, told)) for told in monitor.look([batch], now_s)]
        now_s += CALM_LOOK_S if is_whole and not monitor.alerts.is_changing else LOOK_S
    return said


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=3, help="of each fault; there are four times as many healthy ones")
    parser.add_argument("--seed", default="held out")
    parser.add_argument(
        "--whole", action="store_true", help="follow only healthy days, as many as --days, to their end"
    )
    flags = parser.parse_args()
    days = list(itertools.islice(recorded_days(flags.seed, None), 4 * flags.days))
    days += [day for name in FAULTS for day in itertools.islice(recorded_days(flags.seed, name), flags.days)]
    if flags.whole:
        days = list(itertools.islice(recorded_days(flags.seed, None, WHOLE_S, 0.1), flags.days))
        print(*(f"{day.seed}: {day.length_s / 3600:.1f} h at {day.per_s:.2f} requests/s" for day in days), sep="\n")
    with concurrent.futures.ProcessPoolExecutor() as pool:
        followed = list(zip(days, pool.map(follow, days, [flags.whole] * len(days)), strict=True))
    for day, said in followed:
        for at_s, text in said or [(0, "nothing")] * bool(day.fault):
            print(f"{day.seed}, at {at_s - (day.fault.start_s if day.fault else 0):.0f} s: {text}")
    faulty = [(day, [at_s for at_s, text in said if text.startswith("FIRING")]) for day, said in followed if day.fault]
    results = [
        check("healthy days with an alert", sum(bool(said) for day, said in followed if not day.fault), "", at_most=0),
        check("faults that did not fire exactly once", sum(len(fired) != 1 for _, fired in faulty), "", at_most=0),
    ]
    sys.exit(not all(results))
