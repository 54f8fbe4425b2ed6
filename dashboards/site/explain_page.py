"""Why a request or a session was slow, reached from a run's slowest requests or from a point on its charts."""

from dashboards.site.page import Page, explain_url, run_url
from dashboards.site.selection import Selection
from reports.analysis.explanation import explain
from reports.blocks import Link, Text
from reports.documents.explanation import explanation_document
from telemetry.errors import BadInput
from telemetry.figures.scope import Scope
from telemetry.figures.totals import sessions_of_several
from telemetry.records import Run
from telemetry.sql import END_US, LONGEST_REQUEST_S
from telemetry.store.db import Db

_AROUND_S = 30  # how much the link to the charts shows before and after the request


def explain_page(db: Db, run: Run, wanted: str | None, selection: Selection) -> Page:
    """With no id in `wanted`, it explains the selection's slowest request."""
    runs, url = Scope(run.run_ids), run_url(run.reference)
    found = explain(db, wanted or _slowest_id(db, selection.of(run)), runs)
    document, first, last = explanation_document(found), found.turns[0], found.turns[-1]
    around = Selection(first.start_s - _AROUND_S, last.start_s + last.latency_ms / 1000 + _AROUND_S, selection.model)
    document.back = [Link(f"The run {run.title}", url), Link("Charts of that time", url + around.query)]
    if not found.session_id:
        session_id = db.value(
            f"SELECT any_value(session_id) FROM {runs.requests} WHERE request_id = ?", first.request_id
        )
        if session_id and sessions_of_several(db, runs, [session_id]):
            document.back.append(Link("Its session", explain_url(run, session_id)))
    if not wanted:
        document.blocks.insert(0, Text(f"The slowest from {selection.since} to {selection.until}."))
    return Page(document)


def _slowest_id(db: Db, scope: Scope) -> str:
    """The slowest request sent in that span, as a latency chart shows it. If none was, the slowest that was open."""
    since_s = scope.since_s or 0
    earlier = Scope(scope.run_ids, since_s - LONGEST_REQUEST_S, scope.until_s, model=scope.model)
    for rows in (scope.requests, f"{earlier.requests} WHERE {END_US} >= {since_s * 1e6}"):
        if request_id := db.value(f"SELECT arg_max(request_id, latency_ms) FROM {rows}"):
            return str(request_id)
    raise BadInput("No timed request was open then. Go back, and choose another point.")
