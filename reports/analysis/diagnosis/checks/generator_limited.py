"""Our own generator could not keep up. That is a caveat on the figures, and no incident of the server's."""

from collections.abc import Iterator

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, RuledOut
from telemetry.figures.series import extent


def check(context: CheckContext) -> Iterator[CheckResult]:
    generator, totals = context.figures.generator, context.figures.totals
    if generator.limited:
        sending = totals.start and totals.end and (totals.start.timestamp(), totals.end.timestamp())
        start_s, end_s = sending or extent(context.db, context.scope) or (0, 0)
        columns = "ts, worker, cpu_share, lag_ms, in_flight"
        query = context.evidence(columns, "ticks", start_s, end_s, order="lag_ms DESC LIMIT 50")
        yield Finding(FindingCode.GENERATOR_LIMITED, start_s, end_s, generator, query)
    elif generator.limited is not None:
        yield RuledOut(FindingCode.GENERATOR_LIMITED, (generator.cpu_share,))
