"""Our own generator could not keep up."""

from collections.abc import Iterator

from reports.postmortem.case import Case, Finding, RuledOut, Verdict
from reports.words import listed, percent
from telemetry.units import from_iso

CODES = ("generator_limited",)


def check(case: Case) -> Iterator[Verdict]:
    generator = case.summary["generator"]
    if generator["limited"]:
        start_s, end_s = from_iso(case.summary["start"]), from_iso(case.summary["end"])
        yield Finding(
            code="generator_limited",
            start_s=start_s,
            end_s=end_s,
            stories=("generator",),
            rank=30,
            chart="concurrency",
            title="the load generator, not the server, was the limit",
            observed=f"In this run, {listed(generator['reasons'])}.",
            inferred="Its timings include our own delay, so treat any slowness found here with doubt.",
            remedy="Add --workers, or run the generator on a machine of its own.",
            evidence=generator,
            query=(
                f"SELECT ts, worker, cpu_share, lag_ms, in_flight {case.where('ticks', start_s, end_s)} "
                f"ORDER BY lag_ms DESC LIMIT 50"
            ),
        )
    elif generator["limited"] is not None:
        yield RuledOut(
            "generator_limited",
            f"the busiest worker used {percent(generator['cpu_share'])} of a core and kept its schedule",
        )
