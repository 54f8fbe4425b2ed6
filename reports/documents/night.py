"""A night's results: as a document, and in the index of all nights."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime

from reports.analysis.capacity.results import Ceiling
from reports.analysis.compare.verdict import ChangeVerdict
from reports.analysis.nights import BaselineState, IndexedNight, JobProblem, JobResult, Night
from reports.analysis.report import Report
from reports.analysis.trends import NightChange, NightRecord
from reports.analysis.verdicts import RunProblem
from reports.blocks import Block, Bullets, Document, Heading, Link, Table, Text
from reports.charts.results import trend_charts
from reports.documents.ceiling import ceiling_headline
from reports.documents.generator import generator_reasons
from reports.documents.phrases import TONES, change_words, slo_sentence, value_words
from reports.documents.server import changes_words
from reports.documents.usage import usage_tables
from reports.words import count, listed, moment, number, span
from telemetry.metrics import Metric, metric_of
from telemetry.records import OBSERVED
from telemetry.results import Verdict
from telemetry.units import utc

_MOST_INDEX_CHARS = 300
BASELINE_NOTES = {
    BaselineState.HISTORY_UNKNOWN: "History is unknown, because the store is held. Only the SLOs were judged.",
    BaselineState.ACCEPTED: "Accepted as the new baseline.",
    BaselineState.NONE_YET: "No baseline yet: no earlier comparable night has passed.",
}
_HEADLINE_VERBS = {Verdict.FAIL: "failed", Verdict.UNKNOWN: "could not be measured", Verdict.PASS: "passed"}
_PROBLEMS: dict[RunProblem | JobProblem, str] = {
    RunProblem.INTERRUPTED: "The run broke off before its end.",
    RunProblem.RECORDS_MISSING: "Some of its records are missing.",
    RunProblem.FAILURES_HIDDEN: "Replies were unusually short for a time, so streams may have died. Add the error log.",
    RunProblem.NONE_SUCCEEDED: "No request succeeded.",
    RunProblem.MOSTLY_FAILED: "Most requests failed or hung.",
    RunProblem.MOSTLY_OTHER_WORK: "Most prompts were cut, or answered by another model.",
    JobProblem.TARGET_STOPPED: "The target stopped serving during the run.",
    JobProblem.USERS_HARMED: "Requests failed or stalled in an incident, and there is no SLO that allows for it.",
    JobProblem.CEILING_LIMITED: "The generator was the limit.",
    JobProblem.GRID_INCOMPLETE: "Some of the grid's cells could not be measured.",
}


def about_report(report: Report) -> str:
    totals, own = report.figures.totals, report.figures.server_totals
    if totals.requests:
        about = f"{count(totals.requests, 'request')} in {span(totals.duration_s)}, {number(totals.failed)} failed."
    else:
        about = f"{count(own.requests, 'request')} by the server's own count." if own else "Readings, and no requests."
    return f"Last 24 hours: {about}" if report.run.source in OBSERVED else about


def problem_words(problem: RunProblem | JobProblem | None) -> str | None:
    return _PROBLEMS[problem] if problem else None


def report_problem(problem: RunProblem | JobProblem | None, report: Report) -> str | None:
    if problem is RunProblem.GENERATOR_LIMITED:
        return f"The generator was the limit: {generator_reasons(report.figures.generator.health)[0]}."
    return problem_words(problem)


def ceiling_problem(problem: RunProblem | JobProblem | None, ceiling: Ceiling) -> str | None:
    return ceiling_headline(ceiling) if problem is JobProblem.NO_CEILING else problem_words(problem)


def what_changed(night: Night) -> list[str]:
    """Worst first."""
    jobs = [job for verdict in Verdict for job in night.results if job.verdict is verdict]
    return [f"{job.name}: {line}" for job in jobs for line in job_news(job)]


def job_news(job: JobResult) -> list[str]:
    return list(night_news(job.trend[-1], job.postmortem))


def night_news(night: NightRecord, postmortem: str | None = None) -> Iterator[str]:
    """`postmortem` is the name of a file that the reader has at hand."""
    if night.problem:
        yield night.problem
    yield from map(slo_sentence, night.unmet_slos)
    yield from _change_sentences(night.changes)
    if night.server_changes:
        yield f"Changed since its baseline: {changes_words(night.server_changes)}."
    elif night.server_changes is not None and night.has_regressed:
        yield "Nothing that is known of the server has changed since its baseline."
    yield from night.remarks
    if night.incidents:
        where = f"; see {postmortem}" if postmortem else ""
        yield f"{count(len(night.incidents), 'incident')} ({listed(night.incidents)}){where}"


def _change_sentences(changes: Iterable[NightChange]) -> Iterator[str]:
    for change in changes:
        metric = metric_of(change.metric)
        how = "has crept" if change.verdict is ChangeVerdict.CREEPING else f"is {change.verdict}"
        now, before = value_words(metric, change.value), value_words(metric, change.baseline)
        yield f"{metric.label} {how}: {now} against {before} ({change_words(metric, change.change)})"


def night_headline(night: Night) -> str:
    tally = Counter(job.verdict for job in night.results)
    parts = [f"{tally[verdict]} {verb}" for verdict, verb in _HEADLINE_VERBS.items() if tally[verdict]]
    incidents = sum(len(job.incidents) for job in night.results)
    despite = f", with {count(incidents, 'incident')}" if incidents else ""
    return f"{night.verdict.upper()}: {listed(parts)}{despite}."


def night_document(night: Night) -> Document:
    if any(job.changes for job in night.results):
        no_news = "Nothing changed beyond the usual night-to-night noise."
    else:
        no_news = "There is no baseline to compare with."
    blocks: list[Block] = [Text(night_headline(night), TONES[night.verdict]), Heading("What changed")]
    blocks.append(Bullets(what_changed(night) or [no_news]))
    for job in night.results:
        blocks += _job_blocks(job)
    back = [Link("All nights", "../index.html")]
    return Document("Nightly report", f"{moment(night.started)} | {night.config}", blocks, back)


def _job_blocks(job: JobResult) -> Iterator[Block]:
    yield Heading(f"{job.name}{' (simulated)' if job.simulated else ''}: {job.verdict}")
    yield Text(job.about)
    yield from (Text(slo_sentence(result), TONES[result.verdict]) for result in job.slos)
    changes = {change.metric: change for change in job.changes}
    if rows := [_value_row(metric_of(key), value, changes.get(key)) for key, value in job.values.items()]:
        yield Table(["", "tonight", "baseline", "change", "noise limit", "verdict"], rows)
    yield from usage_tables(job.by_client, job.by_model)
    if job.baseline_state:
        yield Text(BASELINE_NOTES[job.baseline_state])
    if job.postmortem:
        yield Link("Post-mortem", job.postmortem)
    yield from trend_charts(job.trend)


def _value_row(metric: Metric, value: float, change: NightChange | None) -> list[str]:
    tonight = [metric.label, value_words(metric, value)]
    if change is None:
        return [*tonight, "", "", "", ""]
    limit = change_words(metric, change.limit).replace("+", "\u00b1")
    return [*tonight, value_words(metric, change.baseline), change_words(metric, change.change), limit, change.verdict]


def index_document(folders: Mapping[str, IndexedNight], history: Sequence[NightRecord]) -> Document:
    """From each night's folder name, and the store's record of every job's nights."""
    news: dict[datetime, list[str]] = {}
    for job in sorted(history, key=lambda job: list(Verdict).index(job.verdict)):
        news.setdefault(utc(job.ts), []).extend(f"{job.name}: {line}" for line in night_news(job))
    rows: list[list[str | Link]] = [
        [Link(name, f"{name}/nightly.html"), night.verdict, "; ".join(news.get(night.started, ()))[:_MOST_INDEX_CHARS]]
        for name, night in sorted(folders.items(), key=lambda item: item[1].started, reverse=True)
    ]
    return Document("All nights", "", [Table(["night", "verdict", "what changed"], rows)])
