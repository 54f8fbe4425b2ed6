"""A spell of replies that are flawed and no failures: a fallback, cut prompts or leaked markup."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding
from reports.analysis.diagnosis.thresholds import APART_S
from telemetry.records import OTHER_WORK_FLAWS, Flaw
from telemetry.sql import is_one_of

_FLAWS = (*OTHER_WORK_FLAWS, Flaw.LEAKED_MARKUP)
_FEWEST = 4  # flawed replies
_LEAST_SHARE = 0.01  # of the replies of that time


class LesserFlaws(Struct):
    flaw: Flaw
    flawed: int
    requests: int
    replica: str | None  # if all were on one
    model: str | None  # if all asked for one
    answered_by: str | None


def check(context: CheckContext) -> Iterator[CheckResult]:
    moments = f"""SELECT flaw AS subject, epoch(sent_at) AS at_s, backend, model, answered_by
        FROM {context.scope.requests} WHERE {is_one_of("flaw", _FLAWS)}"""
    only = (f"if(min({name}) = max({name}), min({name}), NULL)" for name in ("backend", "model", "answered_by"))
    for stretch in context.stretches(moments, APART_S, "count(*)", *only):
        flawed, *shared = stretch.aggregates
        if flawed < _FEWEST:
            continue
        requests = context.served(stretch.start_s - 0.001, stretch.end_s + 0.001).ok
        if flawed >= _LEAST_SHARE * requests:
            facts = LesserFlaws(Flaw(stretch.subject), flawed, requests, *shared)
            query = (
                "SELECT backend, flaw, model, answered_by, count(*) AS requests, "
                "median(prompt_tokens) AS prompt_tokens "
                f"{context.where('requests', stretch.start_s, stretch.end_s)} GROUP BY ALL ORDER BY ALL"
            )
            yield Finding(FindingCode.BAD_REPLIES, stretch.start_s, stretch.end_s, facts, query, facts.replica)
