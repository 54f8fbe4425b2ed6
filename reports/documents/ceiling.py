"""A ceiling, as a document."""

from collections.abc import Iterator

from reports.analysis.capacity.results import Ceiling, Headroom, Level, NoAdvice, SearchEnd, Step, StepReason
from reports.blocks import Block, Document, Heading, Table, Text
from reports.charts.results import ceiling_charts
from reports.documents.phrases import describe, missing_records, simulated_label, slo_reason
from reports.words import UNKNOWN, count, ms, number, percent
from telemetry.records import LoadModel, RunStatus
from telemetry.results import Verdict

_STEP_REASONS = {
    StepReason.GENERATOR_LIMITED: "the generator was the limit",
    StepReason.RECORDS_MISSING: "records are missing",
    StepReason.SUSTAINED_ERRORS: "sustained errors",
    StepReason.HUNG: "requests hung",
    StepReason.GROWING_QUEUE: "the queue was still growing",
    StepReason.TOO_SHORT: "too short",
    StepReason.OTHER_WORK: "prompts were cut, or another model answered",
}
SEARCH_ENDS = {
    SearchEnd.LAST_STEP: "the last of the steps",
    SearchEnd.CONFIRMED: "confirmed",
    SearchEnd.CAP: "the cap",
    SearchEnd.THROUGHPUT_LEVELLED: "throughput stopped growing",
    SearchEnd.NO_LEVEL_PASSED: "no level met the SLO",
    SearchEnd.SUSTAINED_ERRORS: "sustained errors",
    SearchEnd.HUNG: "a step in which requests hung",
    SearchEnd.NO_OUTPUT: "a step in which nothing came back",
    SearchEnd.GENERATOR: "the generator",
    SearchEnd.SLO_UNKNOWN: "an SLO that could not be judged",
    SearchEnd.TOO_MANY_STEPS: "too many steps",
    SearchEnd.INTERRUPT: "an interrupt",
}
_NO_ADVICE = {
    NoAdvice.NONE_PASSED: "no step passed",
    NoAdvice.STILL_RISING: "throughput was still rising at the highest level, so try higher ones",
    NoAdvice.NEXT_UNJUDGED: "the level above the best that passed has no verdict, so it may be better still",
}


def ceiling_document(ceiling: Ceiling) -> Document:
    blocks = [*simulated_label(ceiling.run.simulated), *ceiling_blocks(ceiling)]
    return Document(f"Ceiling: {ceiling.run.title}", describe(ceiling.run), blocks)


def load_words(level: Level | None, unit: LoadModel) -> str:
    return count(level, "user") if unit is LoadModel.USERS else f"{number(level)} arrivals/s"


def ceiling_level(ceiling: Ceiling) -> str:
    """In a few words. The true ceiling is no lower than the level that was held."""
    if not ceiling.level:
        return "none met the SLO" if ceiling.verdict is Verdict.FAIL else UNKNOWN
    level = load_words(ceiling.level, ceiling.unit)
    return level if ceiling.is_exact else f"at least {level}"


def ceiling_headline(ceiling: Ceiling) -> str:
    held = f" It had held {load_words(ceiling.level, ceiling.unit)}." if ceiling.level else ""
    if hung := next((step for step in ceiling.steps if step.reason is StepReason.HUNG), None):
        return f"The server hung at {load_words(hung.level, ceiling.unit)}.{held}"
    if ceiling.verdict is Verdict.FAIL:
        return "No level met the SLO."
    if ceiling.run.status is RunStatus.INTERRUPTED:
        return f"The ceiling is unknown: the run was interrupted.{held}"
    if ceiling.verdict is Verdict.UNKNOWN:
        return "The ceiling is unknown: no step gave a sound verdict."
    if ceiling.slo_level and ceiling.first_failing and not ceiling.is_exact:
        passed, failed = (load_words(level, ceiling.unit) for level in (ceiling.level, ceiling.first_failing))
        return (
            f"The ceiling lies between {passed}, which met the SLO at {number(ceiling.requests_per_s)} requests/s, "
            f"and {failed}, which did not."
        )
    level = load_words(ceiling.level, ceiling.unit)
    if ceiling.at_least:
        level = f"at least {level}"
    what = "meets the SLO up to" if ceiling.slo_level else "gains throughput up to"
    return f"The server {what} {level}, serving {number(ceiling.requests_per_s)} requests/s."


def ceiling_blocks(ceiling: Ceiling) -> Iterator[Block]:
    yield Text(ceiling_headline(ceiling), "good" if ceiling.verdict is Verdict.PASS else "bad")
    yield from missing_records(dict.fromkeys(gap for step in ceiling.steps for gap in step_gaps(step)))
    yield Table(None, list(_facts(ceiling)))
    yield Heading("Steps")
    header = [ceiling.unit, "tokens/s", "per user", "ok/s", "TTFT p95", "latency p95", "failed", "requests", "verdict"]
    yield Table(header, list(map(_step_row, ceiling.steps)))
    yield from ceiling_charts({"": ceiling})


def _facts(ceiling: Ceiling) -> Iterator[list[str]]:
    unit, peak, clean = ceiling.unit, ceiling.throughput_peak, ceiling.highest_without_errors
    error_free = "none"
    if clean:
        error_free = f"{load_words(clean.level, unit)}, at a p95 of {ms(clean.figures.totals.latency_ms.p95)}"
    yield ["Highest load without errors", error_free]
    what = "tokens" if peak and peak.output_tokens_per_s else "requests"
    throughput = f"{number(peak.throughput)} {what}/s at {load_words(peak.level, unit)}" if peak else UNKNOWN
    yield ["Throughput peak", throughput]
    falls = f"past {load_words(ceiling.falls_after, unit)}" if ceiling.falls_after else "not seen"
    yield ["More load gives less", falls]
    advice = f"{ceiling.concurrency_per_replica} per replica, counting {count(ceiling.replicas or 1, 'replica')}"
    yield ["Recommended concurrency", f"{UNKNOWN}: {_NO_ADVICE[ceiling.no_advice]}" if ceiling.no_advice else advice]
    if ceiling.headroom:
        yield from headroom_rows(ceiling, ceiling.headroom)
    yield ["Ended by", SEARCH_ENDS[ceiling.ended_by]]


def headroom_rows(ceiling: Ceiling, headroom: Headroom) -> list[list[str]]:
    slo, free = headroom.at_slo, headroom.error_free
    if slo.times:
        rates = f"{number(slo.requests_per_s)} requests/s over a real peak of {number(slo.peak_requests_per_s)}"
        at_least = "" if ceiling.is_exact else "at least "
        at_slo = f"{at_least}{number(slo.times)} times: {rates}"
    else:
        at_slo = f"unknown: {'the real run has no request rate' if slo.requests_per_s else 'the ceiling met no --slo'}"
    if free.times:
        counts = f"{number(free.requesters)} busy requesters over {number(free.peak_connections)} connections"
        error_free = f"{number(free.times)} times: {counts}, but at a p95 of {ms(free.p95_ms)}"
    else:
        error_free = "unknown: it needs an error-free step, and the real run's peak connections"
    return [["Headroom at the SLO", at_slo], ["Headroom without errors", error_free]]


def step_gaps(step: Step) -> list[str]:
    silent = f"{step.silent_workers} of {step.workers} workers fell silent, so this level was not reached"
    return [*step.figures.generator.gaps, *([silent] if step.silent_workers else [])]


def step_reason(step: Step) -> str | None:
    """Why it did not pass."""
    if step.reason:
        return _STEP_REASONS[step.reason]
    if step.verdict is Verdict.PASS:
        return None
    deciding = [result for result in step.slos if result.verdict is step.verdict]
    if step.verdict is Verdict.FAIL:
        return ", ".join(result.slo.text for result in deciding)
    return slo_reason(deciding[0])


def step_progress(step: Step) -> str:
    tokens, p95 = number(step.output_tokens_per_s), ms(step.figures.totals.latency_ms.p95)
    return f"{load_words(step.level, step.unit)}: {step.verdict}, {tokens} tokens/s, p95 {p95}"


def _step_row(step: Step) -> list[str]:
    totals, reason = step.figures.totals, step_reason(step)
    return [
        *map(number, (step.level, step.output_tokens_per_s, step.user_tokens_per_s, step.requests_per_s)),
        ms(totals.ttft_ms.p95),
        ms(totals.latency_ms.p95),
        percent(totals.error_share),
        number(totals.requests),
        f"{step.verdict} ({reason})" if reason else step.verdict,
    ]
