"""What the dashboard's pages share."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from reports.blocks import Document, Link
from telemetry.records import Run

ALL_RUNS = Link("All runs", "/runs")
SMALL_ROWS = 250_000  # with no more rows than this, a page works everything out before it is sent


@dataclass
class Page:
    document: Document
    template: str = "site.html"
    refresh_s: float | None = None
    is_pending: bool = False  # it has more to show, which takes longer. The browser then asks for its `findings`
    span_base: str | None = None  # where a link to a span of time goes
    explain_base: str | None = None  # where a click on a chart's point goes
    values: dict[str, Any] = field(default_factory=dict)  # for its template


def run_url(run_id: str) -> str:
    return f"/runs/{quote(run_id, safe='')}"


def run_link(run: Run, prefix: str = "") -> Link:
    return Link(prefix + run.title, run_url(run.run_id))


def explain_url(run: Run, request_or_session_id: str) -> str:
    return f"{run_url(run.reference)}/explain?id={quote(request_or_session_id, safe='')}"


def job_url(name: str) -> str:
    return f"/nights?job={quote(name, safe='')}"
