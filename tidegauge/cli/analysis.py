"""Commands that judge what is in the store."""

import typer

from tidegauge.cli.options import STORE, Html, Json, Markdown, RunName, Since, Slos, Store, Until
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
