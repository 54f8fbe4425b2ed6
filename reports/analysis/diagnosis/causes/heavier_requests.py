"""About as many requests came, with longer prompts or replies."""

from msgspec import Struct

from reports.analysis.diagnosis.causes.case import REAL_SCORE, Case, Cause, Explanation, timed_requests
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.contrast import Size
from reports.analysis.diagnosis.expectation import Measure


class HeavierRequests(Struct):
    size: Size
    mean_before: float
    mean_during: float


def _explain(case: Case) -> Explanation | None:
    grown = (
        {size: change for size, change in case.work.sizes.items() if change.score >= REAL_SCORE} if case.work else {}
    )
    if not grown:
        return None
    in_tokens = {size: change for size, change in grown.items() if size in (Size.PROMPT_TOKENS, Size.OUTPUT_TOKENS)}
    size, change = max((in_tokens or grown).items(), key=lambda item: item[1].ratio)
    columns = f"count(*) AS requests, avg({size}) AS {size}, median(latency_ms) AS latency_ms"
    finding = case.finding(FindingCode.HEAVIER_REQUESTS, HeavierRequests(size, change.before, change.during), columns)
    return Explanation(finding, case.confidence(change.score))


def _needs(context: CheckContext) -> Need | None:
    return timed_requests(context) or (
        None
        if any(e.is_sized_row.any() for e in context.expectations.values() if e.measure is Measure.REPLY)
        else Need.SIZES
    )


CAUSE = Cause(FindingCode.HEAVIER_REQUESTS, _explain, _needs)
