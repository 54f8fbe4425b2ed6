"""Our own generator could not keep up. That is a caveat on the figures, and no incident of the server's."""

from collections.abc import Iterator

from reports.analysis.diagnosis.codes import FindingCode, Ground
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, RuledOut
from telemetry.figures.series import extent


def check(context: CheckContext) -> Iterator[CheckResult]:
    generator, totals = context.figures.generator, context.figures.totals
    if generator.limited:
        sending = totals.start and totals.end and (totals.start.timestamp(), totals.end.timestamp())
        start_s, end_s = sending or extent(context.db, context.scope) or (0, 0)
        yield Finding(
            code=FindingCode.GENERATOR_LIMITED,
            start_s=start_s,
            end_s=end_s,
            facts=generator,
            query=(
                f"SELECT ts, worker, cpu_share, lag_ms, in_flight {context.where('ticks', start_s, end_s)} "
                f"ORDER BY lag_ms DESC LIMIT 50"
            ),
        )
    elif generator.limited is not None:
        yield RuledOut(FindingCode.GENERATOR_LIMITED, Ground.GENERATOR_KEPT_UP, (generator.cpu_share,))
