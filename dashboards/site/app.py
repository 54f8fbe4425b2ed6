"""The dashboard's routes. Each request opens the store, reads, and lets it go."""

import asyncio
import contextlib
import importlib.resources
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import jinja2
from aiohttp import web

from dashboards import guard
from dashboards.alarms import alarms
from dashboards.site.ceilings import ceilings_page
from dashboards.site.explain_page import explain_page
from dashboards.site.findings import KeptFindings
from dashboards.site.live_runs import LiveRuns
from dashboards.site.metrics import LiveMetrics
from dashboards.site.nights import nights_page
from dashboards.site.overview import Live, overview_blocks
from dashboards.site.page import ALL_RUNS, Page, run_link, run_url
from dashboards.site.recent import RecentDays
from dashboards.site.run_list import RunList
from dashboards.site.run_page import Now, run_page
from dashboards.site.selection import Selection
from dashboards.site.what_if import Predictor, WhatIf
from reports.analysis.compare.runs import compare_runs
from reports.analysis.diagnosis.postmortem import diagnose
from reports.analysis.trends import stored_nights
from reports.blocks import Document, Link, Text
from reports.documents.comparison import comparison_document
from reports.documents.postmortem.document import postmortem_document
from reports.render.html import charts_script, templates, vega_script
from telemetry.errors import BadInput, CannotMeasure, TidegaugeError
from telemetry.figures.models import for_model
from telemetry.journal import journals_by_run
from telemetry.records import Run, RunStatus
from telemetry.serving import Listener, until_stopped
from telemetry.store.access import find_history, list_runs, reading, reading_run
from telemetry.store.db import Db, in_memory
from telemetry.store.turns import POLL_S

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_POLICY = "default-src 'self'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'"
_SCRIPT = importlib.resources.files("dashboards").joinpath("static/dashboard.js")
_OVERVIEW_REFRESH_S = 3
_NICENESS = 5  # a live run on this machine comes first


@web.middleware
async def _guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
    if refused := guard.refusal(request.headers.get):
        return web.Response(status=refused[0], text=refused[1], headers=guard.CHALLENGE)
    response = await handler(request)
    response.headers.update(guard.SAFETY_HEADERS | {"Content-Security-Policy": _POLICY})
    response.headers.setdefault("Cache-Control", "no-store")
    return response


class Site:
    def __init__(self, store: Path, predictor: Predictor) -> None:
        self._what_if = WhatIf(store, self._whole_store, predictor)
        self._store, self._live, self._kept, self._list = store, LiveRuns(store), KeptFindings(), RunList()
        self._metrics = LiveMetrics(self._live)
        self._thread = ThreadPoolExecutor(1)  # one, since a process cannot open the store in two modes at once
        self._vega = ThreadPoolExecutor(1).submit(vega_script)
        loaders = [jinja2.PackageLoader(package) for package in ("dashboards", "reports")]
        self._templates = templates().overlay(loader=jinja2.ChoiceLoader(loaders))
        self.app = web.Application(middlewares=[_guarded])
        self.app.router.add_get("/{name:dashboard|charts|vega}.js", self._script)
        self.app.router.add_get("/metrics", self._prometheus)
        self.app.router.add_get("/alarms", self._alarms)
        for path, page in {
            "/": self._front,
            "/runs": self._runs,
            "/runs/{run}": self._run,
            "/runs/{run}/postmortem": self._postmortem,
            "/runs/{run}/explain": self._explain,
            "/what-if": lambda request: self._what_if.page(request.query),
            "/compare": self._compare,
            "/ceilings": self._ceilings,
            "/nights": self._nights,
        }.items():
            self.app.router.add_get(path, self._handler(page))

    def _handler(self, make: Callable[[web.Request], Page]) -> Handler:
        def respond(request: web.Request) -> web.Response:
            try:
                page, status = make(request), 200
            except TidegaugeError as error:
                page = Page(Document("This page cannot be shown", "", [Text(str(error), "warn")], [ALL_RUNS]))
                status = 404 if isinstance(error, BadInput) else 503
            text = self._templates.get_template(page.template).render(
                page=page, document=page.document, span_base=page.span_base, is_saved=False, **page.values
            )
            return web.Response(text=text, content_type="text/html", status=status)

        async def handle(request: web.Request) -> web.StreamResponse:
            response = asyncio.get_running_loop().run_in_executor(self._thread, respond, request)
            self._thread.submit(time.sleep, 2 * POLL_S)  # gives a command that waits for the store its turn
            return await response

        return handle

    def _whole_store(self) -> contextlib.AbstractContextManager[Db]:
        is_empty = not self._store.exists() and not journals_by_run(self._store)
        return contextlib.nullcontext(in_memory()) if is_empty else reading(self._store)

    def _front(self, request: web.Request) -> Page:
        if "q" in request.query:
            return self._runs(request)
        with self._whole_store() as db:
            runs, nights, recent = list_runs(db), stored_nights(db), self._recent(db, request)
            with self._live.now() as live:
                now = {run_id: Live.of(stats) for run_id, stats in live.items()}
            document = Document("Overview", "", list(overview_blocks(db, runs, nights, now, recent)))
            rows, total = self._list.rows(recent, runs, nights, "", ())
        values = {"rows": rows, "total": total, "search": ""}
        return Page(document, "runs.html", _OVERVIEW_REFRESH_S, recent.is_pending, values=values)

    def _runs(self, request: web.Request) -> Page:
        search, ticked = request.query.get("q", ""), request.query.getall("run", [])
        with self._whole_store() as db:
            recent = self._recent(db, request)
            rows, total = self._list.rows(recent, list_runs(db), stored_nights(db), search, ticked)
        values = {"rows": rows, "total": total, "search": search}
        return Page(Document("Runs"), "runs.html", is_pending=recent.is_pending, values=values)

    def _recent(self, db: Db, request: web.Request) -> RecentDays:
        return RecentDays(db, self._kept, "findings" in request.query)

    def _run(self, request: web.Request) -> Page:
        with reading_run(self._store, request.match_info["run"]) as (db, run):
            with self._live.now() as live:
                now = Now.of(live[run.run_id]) if run.status is RunStatus.RUNNING and run.run_id in live else None
            return run_page(db, run, _selection(db, request, run), self._kept, "findings" in request.query, now)

    def _postmortem(self, request: web.Request) -> Page:
        with reading_run(self._store, request.match_info["run"]) as (db, run):
            selection, url = _selection(db, request, run), run_url(run.reference)
            try:
                document = postmortem_document(diagnose(db, [run], selection.of(run)), is_zoomed=selection.is_span)
            except CannotMeasure as error:
                if not selection.is_span:
                    raise
                document = Document(f"Post-mortem: {run.title}", "", [Text(str(error))])
        document.back = [ALL_RUNS, Link(f"The run {run.title}", url + selection.query)]
        page = Page(document, span_base=selection.span_base(url), values={"selection": selection})
        page.explain_base = selection.span_base(f"{url}/explain")
        return page

    def _explain(self, request: web.Request) -> Page:
        with reading_run(self._store, request.match_info["run"]) as (db, run):
            return explain_page(db, run, request.query.get("id"), _selection(db, request, run))

    def _compare(self, request: web.Request) -> Page:
        if len(chosen := request.query.getall("run", [])) != 2:
            raise BadInput("Tick exactly two runs in the list to compare them.")
        is_swapped, query = "swap" in request.query, urlencode({"run": chosen}, doseq=True)
        with reading(self._store) as db:
            runs = sorted((find_history(db, name) for name in chosen), key=lambda run: (run.began_s, run.created_at))
            a, b = reversed(runs) if is_swapped else runs
            document = comparison_document(compare_runs(db, a, b))
        swap = Link("Swap A and B", f"/compare?{query}" if is_swapped else f"/compare?{query}&swap=1")
        document.back = [Link(ALL_RUNS.text, f"/runs?{query}"), run_link(a, "A: "), run_link(b, "B: "), swap]
        return Page(document)

    def _ceilings(self, request: web.Request) -> Page:
        with self._whole_store() as db:
            return ceilings_page(db, self._recent(db, request))

    def _nights(self, request: web.Request) -> Page:
        with self._whole_store() as db:
            return nights_page(db, request.query.get("job"))

    async def _script(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) != "vega":
            text = charts_script() if name == "charts" else _SCRIPT.read_text()
            return web.Response(text=text, content_type="text/javascript")
        text = await asyncio.wrap_future(self._vega)
        return web.Response(text=text, content_type="text/javascript", headers={"Cache-Control": "max-age=3600"})

    # These two read only journals, so neither a slow page nor a held store delays them.

    async def _alarms(self, _: web.Request) -> web.Response:
        def read() -> list[dict[str, str]]:
            with self._live.now() as live:
                return [
                    {"run": stats.run.title, "href": run_url(run_id), "text": alarm.text, "tone": alarm.tone}
                    for run_id, stats in live.items()
                    for alarm in alarms(stats)
                    if stats.run
                ]

        return web.json_response(await asyncio.to_thread(read))

    async def _prometheus(self, _: web.Request) -> web.Response:
        page = await asyncio.to_thread(self._metrics.page)
        return web.Response(body=page, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


def _selection(db: Db, request: web.Request, run: Run) -> Selection:
    selection = Selection.asked(request.query, run)
    for_model(db, selection.of(run), selection.model)  # raises if the run has no such model
    return selection


def serve_dashboard(
    store: Path, host: str, port: int, predictor: Predictor, ready: Callable[[int], None], as_child: bool = False
) -> None:
    async def main() -> None:
        listener = Listener(Site(store, predictor).app, host, port)
        try:
            await listener.open()
            ready(listener.port)
            await until_stopped(with_stdin=as_child)
        finally:
            await listener.close()

    guard.check_listening(host)
    os.nice(_NICENESS)
    asyncio.run(main())
