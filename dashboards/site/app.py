"""The dashboard's routes. Each request opens the store, reads, and lets it go."""

import asyncio
import contextlib
import importlib.resources
import math
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jinja2
from aiohttp import web

from dashboards import guard
from dashboards.site import pages
from dashboards.site.live_runs import LiveRuns
from dashboards.site.metrics import LiveMetrics
from reports import words
from reports.analysis.compare.runs import compare_runs
from reports.analysis.diagnosis.postmortem import diagnose
from reports.blocks import Chart, Document, Text
from reports.charts.data import Intervals
from reports.documents.comparison import comparison_document
from reports.documents.postmortem.document import postmortem_document
from reports.render.html import templates
from reports.render.svg import WIDTH_PX, to_svg
from telemetry.errors import BadInput, TidegaugeError
from telemetry.figures.scope import Scope
from telemetry.files.times import EARLIEST_S, LATEST_S
from telemetry.journal import journals_by_run
from telemetry.records import Run
from telemetry.serving import Listener, until_stopped
from telemetry.store.access import find_run, reading, reading_run
from telemetry.store.db import Db, in_memory
from telemetry.store.turns import POLL_S

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_POLICY = "default-src 'self'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'"
_SCRIPT = importlib.resources.files("dashboards").joinpath("static/dashboard.js")
_NARROWEST_CHART_PX, _MOST_WIDTH_DIGITS = 300, 5
_NICENESS = 5  # a live run on this machine comes first


@web.middleware
async def _guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
    if refused := guard.refusal(request.headers.get):
        return web.Response(status=refused[0], text=refused[1], headers=guard.CHALLENGE)
    response = await handler(request)
    response.headers.update(guard.SAFETY_HEADERS | {"Content-Security-Policy": _POLICY, "Cache-Control": "no-store"})
    return response


class Site:
    def __init__(self, store: Path) -> None:
        self._store, self._metrics = store, LiveMetrics(LiveRuns(store))
        self._thread = ThreadPoolExecutor(1)  # one, since a process cannot open the store in two modes at once
        self._verdicts: dict[tuple[str, str], str] = {}
        loaders = [jinja2.PackageLoader(package) for package in ("dashboards", "reports")]
        self._templates = templates().overlay(loader=jinja2.ChoiceLoader(loaders))
        self._thread.submit(to_svg, Chart("", Intervals([])))  # its first chart is slow
        self.app = web.Application(middlewares=[_guarded])
        self.app.router.add_get("/dashboard.js", self._script)
        self.app.router.add_get("/metrics", self._prometheus)
        for path, page in {
            "/": self._runs,
            "/runs/{run}": self._run,
            "/runs/{run}/postmortem": self._postmortem,
            "/compare": self._compare,
            "/ceilings": lambda request: self._whole_store(request, pages.ceilings_page),
            "/nights": lambda request: self._whole_store(request, pages.nights_page),
        }.items():
            self.app.router.add_get(path, self._handler(page))

    def _handler(self, page: Callable[[web.Request], str]) -> Handler:
        def respond(request: web.Request) -> web.Response:
            try:
                return web.Response(text=page(request), content_type="text/html")
            except TidegaugeError as error:
                text = self._render(
                    request, "site.html", Document("This page cannot be shown", "", [Text(str(error), "warn")])
                )
                return web.Response(
                    text=text, content_type="text/html", status=404 if isinstance(error, BadInput) else 503
                )

        async def handle(request: web.Request) -> web.StreamResponse:
            response = asyncio.get_running_loop().run_in_executor(self._thread, respond, request)
            self._thread.submit(time.sleep, 2 * POLL_S)  # or pages in a row would keep a waiting command out
            return await response

        return handle

    def _render(self, request: web.Request, template: str, document: Document, **values: Any) -> str:
        return self._templates.get_template(template).render(document=document, width_px=_width_px(request), **values)

    def _is_empty(self) -> bool:
        return not self._store.exists() and not journals_by_run(self._store)

    def _runs(self, request: web.Request) -> str:
        search, runs = request.query.get("q", ""), list[Run]()
        if not self._is_empty():
            with reading(self._store) as db:
                runs = pages.matching_runs(db, search)
                for run in runs[: pages.LISTED_RUNS]:
                    if (run.run_id, run.status) not in self._verdicts:
                        self._verdicts[run.run_id, run.status] = pages.verdict_cell(db, run)
        shown = [
            (run, words.moment(run.started_at or run.created_at), self._verdicts[run.run_id, run.status])
            for run in runs[: pages.LISTED_RUNS]
        ]
        return self._render(request, "runs.html", Document("Runs"), runs=shown, total=len(runs), search=search)

    def _run(self, request: web.Request) -> str:
        with reading_run(self._store, request.match_info["run"]) as (db, run):
            scope = _selection(request, run)
            document = pages.run_page(db, run, scope, "findings" in request.query, _width_px(request))
        zoomed = scope != Scope.of(run)
        selection = f"?from={scope.since_s or ''}&to={scope.until_s or ''}" if zoomed else ""
        return self._render(request, "run.html", document, run=run, selection=selection)

    def _postmortem(self, request: web.Request) -> str:
        with reading_run(self._store, request.match_info["run"]) as (db, run):
            document = postmortem_document(diagnose(db, [run], _selection(request, run)))
        return self._render(request, "site.html", document)

    def _compare(self, request: web.Request) -> str:
        if len(chosen := request.query.getall("run", [])) != 2:
            raise BadInput("Tick exactly two runs in the list to compare them.")
        with reading(self._store) as db:
            a, b = sorted((find_run(db, reference) for reference in chosen), key=lambda run: run.created_at)
            return self._render(request, "site.html", comparison_document(compare_runs(db, a, b)))

    def _whole_store(self, request: web.Request, page: Callable[[Db], Document]) -> str:
        with contextlib.nullcontext(in_memory()) if self._is_empty() else reading(self._store) as db:
            document = page(db)
        return self._render(request, "site.html", document)

    async def _script(self, _: web.Request) -> web.Response:
        return web.Response(text=_SCRIPT.read_text(), content_type="text/javascript")

    async def _prometheus(self, _: web.Request) -> web.Response:
        page = await asyncio.get_running_loop().run_in_executor(self._thread, self._metrics.page)
        return web.Response(body=page, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


def _width_px(request: web.Request) -> int:
    width = request.query.get("width") or request.cookies.get("width", "")
    return (
        min(max(int(width), _NARROWEST_CHART_PX), WIDTH_PX)
        if width.isdecimal() and len(width) <= _MOST_WIDTH_DIGITS
        else WIDTH_PX
    )


def _selection(request: web.Request, run: Run) -> Scope:
    try:
        edges = [float(text) if (text := request.query.get(name)) else None for name in ("from", "to")]
    except ValueError:
        edges = [math.nan]
    if not all(edge is None or EARLIEST_S <= edge < LATEST_S for edge in edges) or (edges[0] or 0) >= (
        edges[1] or math.inf
    ):
        raise BadInput("The address's 'from' and 'to' must be Unix times, in that order.")
    return Scope.of(run).within(*edges)


def serve_dashboard(store: Path, host: str, port: int, ready: Callable[[int], None], as_child: bool = False) -> None:
    async def main() -> None:
        listener = Listener(Site(store).app, host, port)
        try:
            await listener.open()
            ready(listener.port)
            await until_stopped(with_stdin=as_child)
        finally:
            await listener.close()

    guard.check_listening(host)
    os.nice(_NICENESS)
    asyncio.run(main())
