"""A spell of replies that are flawed and no failures: a fallback, cut prompts or leaked markup."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding
from telemetry.records import OTHER_WORK_FLAWS, Flaw
from telemetry.sql import is_one_of

_FLAWS = (*OTHER_WORK_FLAWS, Flaw.LEAKED_MARKUP)
_FEWEST, _LEAST_SHARE, _APART_S = 4, 0.01, 300


class LesserFlaws(Struct):
    flaw: Flaw
    flawed: int
    requests: int
    replica: str | None  # if all were on one
    model: str | None  # the same
    answered_by: str | None


def check(context: CheckContext) -> Iterator[CheckResult]:
    moments = f"""SELECT flaw AS subject, epoch(sent_at) AS at_s, backend, model, answered_by
        FROM {context.scope.requests} WHERE {is_one_of("flaw", _FLAWS)}"""
    only = (f"if(min({name}) = max({name}), min({name}), NULL)" for name in ("backend", "model", "answered_by"))
    for stretch in context.stretches(moments, _APART_S, "count(*)", *only):
        flawed, *shared = stretch.aggregates
        if flawed < _FEWEST:
            continue
        requests = context.served(stretch.start_s - 0.001, stretch.end_s + 0.001).ok
        if flawed >= _LEAST_SHARE * requests:
            facts, columns = LesserFlaws(Flaw(stretch.subject), flawed, requests, *shared), "flaw, model, answered_by"
            yield Finding(
                code=FindingCode.BAD_REPLIES,
                start_s=stretch.start_s,
                end_s=stretch.end_s,
                subject=facts.replica,
                facts=facts,
                query=f"SELECT backend, {columns}, count(*) AS requests, median(prompt_tokens) AS prompt_tokens "
                f"{context.where('requests', stretch.start_s, stretch.end_s)} GROUP BY ALL ORDER BY ALL",
            )
