"""What is left to say when no change is found behind a harm: that requests queued, or only that it happened."""

from collections.abc import Sequence

from msgspec import Struct

from reports.analysis.diagnosis.causes.case import Case, Cause, Explanation
from reports.analysis.diagnosis.codes import Confidence, FindingCode


class Unexplained(Struct):
    ruled_out: list[FindingCode]
    not_checked: list[FindingCode]


def _saturation(case: Case) -> Explanation | None:
    """The requests in hand explain the delay, though the data does not show why there were so many."""
    queues = [finding for finding in case.findings if finding.code is FindingCode.SATURATION]
    return Explanation(queues[0], Confidence.POSSIBLE) if queues else None


def explain(case: Case, others: Sequence[Cause]) -> Explanation:
    """This one always applies."""
    others = [cause for cause in others if not (case.context.is_fpga and cause.code is FindingCode.GPU_CONTENTION)]
    lacking = {cause.code: not case.work or cause.needs(case.context) for cause in others if cause.needs}
    facts = Unexplained(
        [code for code, lacks in lacking.items() if not lacks], [code for code, lacks in lacking.items() if lacks]
    )
    columns = "backend, count(*) AS requests, median(latency_ms) AS p50_ms, max(latency_ms) AS max_ms"
    finding = case.finding(FindingCode.UNEXPLAINED, facts, columns, case.first.replica)
    return Explanation(finding, Confidence.POSSIBLE, case.first.replica)


SATURATION = Cause(FindingCode.SATURATION, _saturation)
