"""Commands that judge what is in the store."""

from typing import Annotated

import typer

from tidegauge.cli.options import STORE, Html, Json, Markdown, RunName, Since, Slos, Store, Until, flag
from tidegauge.cli.output import finish, has_data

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
    from reports.pages import report_page
    from telemetry.slo import parse_slo
    from telemetry.store.access import reading_run
    from tidegauge.reporting import narrowed

    slos = list(map(parse_slo, slo or ()))
    with reading_run(store, run) as (db, found):
        figures, document = report_page(db, found, narrowed(found, since, until), slos, charts=bool(html or markdown))
    verdict = "unknown" if not has_data(figures) else figures["verdict"] if slos else None
    finish(figures, document, as_json, verdict, html, markdown)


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
    from reports.compare import compare_document
    from tidegauge import comparing

    result = comparing.compare(a, b, store, min_change=comparing.parse_share(min_change, "--min-change"))
    verdict = "unknown" if not result["measured"] else "fail" if result["verdict"] == "worse" else None
    finish(result, compare_document(result), as_json, verdict, html, markdown)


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
    from reports.postmortem.document import postmortem_document
    from tidegauge.reporting import inquiry_into

    with inquiry_into(run, store, since, until, threshold or ()) as inquiry:
        figures, document = inquiry.figures(), postmortem_document(inquiry, charts=bool(html or markdown))
    finish(figures, document, as_json, None, html, markdown)
