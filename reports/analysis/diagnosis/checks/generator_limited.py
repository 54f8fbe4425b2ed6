"""Our own generator could not keep up."""

from collections.abc import Iterator

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import CheckContext, CheckResult, Finding, RuledOut
from reports.charts.panels import Panel
from reports.documents.generator import generator_reasons
from reports.words import listed, percent

CODES = (FindingCode.GENERATOR_LIMITED,)


def check(context: CheckContext) -> Iterator[CheckResult]:
    generator, totals = context.figures.generator, context.figures.totals
    if generator.limited:
        start_s, end_s = (
            (totals.start.timestamp(), totals.end.timestamp()) if totals.start and totals.end else context.span_s
        )
        yield Finding(
            code=FindingCode.GENERATOR_LIMITED,
            start_s=start_s,
            end_s=end_s,
            stories=("generator",),
            rank=30,
            chart=Panel.CONCURRENCY,
            title="the load generator, not the server, was the limit",
            observed=f"In this run, {listed(generator_reasons(generator.health))}.",
            inferred="Its timings include our own delay, so treat any slowness found here with doubt.",
            remedy="Add --workers, or run the generator on a machine of its own.",
            evidence={},
            generator=generator,
            query=(
                f"SELECT ts, worker, cpu_share, lag_ms, in_flight {context.where('ticks', start_s, end_s)} "
                f"ORDER BY lag_ms DESC LIMIT 50"
            ),
        )
    elif generator.limited is not None:
        yield RuledOut(
            FindingCode.GENERATOR_LIMITED,
            f"the busiest worker used {percent(generator.cpu_share)} of a core and kept its schedule",
        )
