"""A night, a check or a run as JUnit XML."""

from reports.analysis.check.results import Check
from reports.analysis.nights import Night
from reports.analysis.report import Report
from reports.analysis.slo_verdict import worst_of
from reports.documents.check import check_reasons
from reports.documents.flaws import flaw_warnings
from reports.documents.night import job_news, report_problem
from reports.documents.phrases import slo_sentence
from reports.render.junit import TestCase, to_junit
from telemetry.metrics import ERROR_SHARE, FLAWED_SHARE
from telemetry.results import Verdict


def night_junit(night: Night) -> str:
    cases = [TestCase(job.kind, job.name, job.verdict, "; ".join(job_news(job))) for job in night.results]
    return to_junit("tidegauge nightly", cases)


def check_junit(check: Check) -> str:
    return to_junit(f"tidegauge {check.run.title}", [_check_case(check)])


def _check_case(check: Check) -> TestCase:
    return TestCase("check", "gives right answers", check.verdict, " ".join(check_reasons(check)))


def report_junit(report: Report) -> str:
    """One case for each SLO, and one for whether the run measured the server at all."""
    cases = [TestCase("slo", result.slo.text, result.verdict, slo_sentence(result)) for result in report.slos]
    problems = [report_problem(problem, report) or "" for problem in report.run_verdict.problems]
    if not problems and not report.figures.has_data:
        problems = ["Nothing was recorded."]
    cases.append(TestCase("run", "is sound", Verdict.UNKNOWN if problems else Verdict.PASS, " ".join(problems)))
    if report.check:
        cases.append(_check_case(report.check))
    elif report.figures.checked_replies or report.figures.canaries:
        cases.append(_replies_case(report))
    return to_junit(f"tidegauge {report.run.title}", cases)


def _replies_case(report: Report) -> TestCase:
    """An SLO on all the errors or flaws says how many bad replies are allowed. Otherwise none is, nor a bad canary."""
    warnings, verdict = list(flaw_warnings(report.figures)), Verdict.PASS
    if any(canary.alarming for canary in report.figures.canaries):
        verdict = Verdict.FAIL
    elif any(warning.tone == "bad" for warning in warnings):
        limits = [one for one in report.slos if one.slo.metric in (ERROR_SHARE, FLAWED_SHARE)]
        verdict = worst_of(one.verdict for one in limits if not one.slo.is_narrowed) or Verdict.FAIL
    return TestCase("run", "has sound replies", verdict, " ".join(warning.text for warning in warnings))
