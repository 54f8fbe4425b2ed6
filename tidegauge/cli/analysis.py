"""Commands that judge what is in the store."""

from typing import Annotated

import typer

from tidegauge.cli.options import STORE, Html, Json, Markdown, RunName, Since, Slos, Store, Until, flag
from tidegauge.cli.output import finish

app = typer.Typer()


@app.command()
def report(
    run: RunName = None,
    slo: Slos = None,
    since: Since = None,
    until: Until = None,
    html: Html = None,
    markdown: Markdown = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """A run's exact figures, and its SLO verdicts."""
    from reports.documents.report import report_document
    from telemetry.results import Verdict
    from tidegauge.workflows.reporting import read_report

    found, charts = read_report(run, store, slo or (), since, until, with_charts=bool(html or markdown))
    verdict = Verdict.UNKNOWN if not found.figures.has_data else found.slo_verdict if slo else None
    finish(found, report_document(found, charts), as_json, verdict, html, markdown)


@app.command()
def compare(
    a: Annotated[str, typer.Argument(metavar="RUN", help="A: the baseline.")],
    b: Annotated[str, typer.Argument(metavar="RUN", help="B: the one that is judged.")],
    min_change: Annotated[str, flag("Ignore changes smaller than this.", "PERCENT")] = "5%",
    html: Html = None,
    markdown: Markdown = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Set two runs, or two ceilings, side by side, with confidence intervals."""
    from reports.analysis.compare.changes import ChangeVerdict
    from reports.documents.comparison import comparison_document
    from telemetry.results import Verdict
    from telemetry.units import parse_share
    from tidegauge.workflows.reporting import read_comparison

    comparison = read_comparison(a, b, store, parse_share(min_change, "--min-change"))
    is_worse = comparison.verdict is ChangeVerdict.WORSE
    verdict = Verdict.UNKNOWN if not comparison.measured else Verdict.FAIL if is_worse else None
    finish(comparison, comparison_document(comparison), as_json, verdict, html, markdown)


@app.command()
def postmortem(
    run: RunName = None,
    since: Since = None,
    until: Until = None,
    threshold: Annotated[list[str] | None, flag("Change a check's threshold. Repeatable.", "NAME=VALUE")] = None,
    html: Html = None,
    markdown: Markdown = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Explain what happened in a run, or (with --since and no RUN) in a span of time across runs."""
    from reports.documents.postmortem.document import postmortem_document
    from tidegauge.workflows.reporting import open_diagnosis

    with open_diagnosis(run, store, since, until, threshold or ()) as diagnosis:
        document = postmortem_document(diagnosis, charts=bool(html or markdown))
    finish(diagnosis, document, as_json, None, html, markdown)
