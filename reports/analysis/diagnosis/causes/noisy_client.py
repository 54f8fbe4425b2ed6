"""One client brought most of the added work."""

from msgspec import Struct

from reports.analysis.diagnosis.causes.case import REAL_SCORE, Case, Cause, Explanation, timed_requests
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from telemetry.sql import quote


class NoisyClient(Struct):
    requests: int
    share_before: float  # of the work, as far as its size is known
    share_during: float


def _explain(case: Case) -> Explanation | None:
    if not (case.work and (change := case.work.client) and change.score >= REAL_SCORE):
        return None
    facts = NoisyClient(change.requests, change.share_before, change.share_during)
    is_that_client = f"{case.context.sender} = {quote(change.client)}"
    columns = f"{is_that_client} AS is_that_client, count(*) AS requests, median(latency_ms) AS latency_ms"
    finding = case.finding(FindingCode.NOISY_CLIENT, facts, columns, change.client)
    return Explanation(finding, case.confidence(change.score), change.client)


def _needs(context: CheckContext) -> Need | None:
    return timed_requests(context) or (None if len(context.traffic.clients) > 1 else Need.CLIENTS)


CAUSE = Cause(FindingCode.NOISY_CLIENT, _explain, _needs)
