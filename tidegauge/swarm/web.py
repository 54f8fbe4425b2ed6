"""Locust's web UI over our master. The command checks each start form and starts its run."""

import importlib.resources
import json
import os
from pathlib import Path
from typing import Any

import gevent
import msgspec
from flask import Response, current_app, jsonify, request
from gevent.lock import Semaphore
from gevent.pywsgi import WSGIServer
from locust.stats import stats_history
from locust.web import WebUI

from dashboards import guard, locust_tabs
from dashboards.alarms import alarms
from loadgen import plan
from loadgen.swarm.master import Master, tell
from loadgen.target import shown_url
from reports.analysis.live import LiveStats
from reports.blocks import Text
from telemetry.errors import BadInput
from telemetry.journal import SCRAPER, JournalReader, journal_name
from telemetry.records import Batch
from telemetry.slo import parse_slo
from tidegauge.workflows.ui.form import UiSettings, in_form_words

_SCRAPES_EVERY_S = 0.5
_OUR_HEAD = (
    b'<link rel="stylesheet" href="tidegauge/locust.css"><script type="module" src="tidegauge/locust.js"></script>'
)


class Ui(WebUI):
    def __init__(self, master: Master, settings: UiSettings) -> None:
        self._master, self._settings = master, settings
        self._asking = Semaphore()
        self._stats = LiveStats()
        self._scrapes: JournalReader | None = None
        self._timer: gevent.Greenlet | None = None
        self._warning: str | None = None
        self._changes = 0  # counts starts and edits, so that a tab that has missed one can be recognised
        environment = master.environment
        environment.host = settings.target
        super().__init__(environment, settings.host, settings.port, delayed_start=True)
        assert self.app
        self.app.debug = False
        self.app.after_request_funcs.clear()  # Locust's CORS, which lets any site in
        self.app.before_request(self._before)
        self.app.after_request(self._after)
        self.app.add_url_rule("/tidegauge/state", view_func=self._state)
        self.app.add_url_rule("/tidegauge/<any('locust.js', 'locust-form.js', 'locust.css'):name>", view_func=_static)
        environment.events.test_start.add_listener(self._follow_run)
        environment.events.test_stop.add_listener(self._end_run)

    def update_template_args(self) -> None:
        WebUI.update_template_args(self)
        run = self._master.collector.run
        ours = {
            "fields": msgspec.to_builtins(self._settings.fields),
            "run_id": self._stats.run and self._stats.run.run_id,
            "changes": self._changes,
            "load_model": run and run.assignment.plan.model,
        }
        self.template_args |= locust_tabs.template_arguments()
        self.template_args |= {"extra_options": {}, "missing_host_warning": False, "tidegauge": ours}

    def open_when_ready(self, workers: int) -> None:
        while len(self._master.collector.ready_workers()) < workers:
            gevent.sleep(0.02)
        self.server = WSGIServer((self.host, self.port), self.app, log=None, error_log=None)
        try:
            self.server.start()
        except OSError as error:
            why = os.strerror(error.errno or 0)
            tell(
                plan.Ended(
                    f"Cannot listen on {self.host}:{self.port}: {why}. Choose another --port or --host.",
                    BadInput.exit_code,
                )
            )
            return
        tell(plan.Serving(self.server.server_port))
        stats_history(self._master)

    def _before(self) -> Response | None:
        if refused := guard.refusal(request.headers.get):
            return Response(refused[1], refused[0], guard.CHALLENGE, mimetype="text/plain")
        if request.path == "/stats/requests":  # a cached state from before the start would stop the page polling
            current_app.view_functions[str(request.endpoint)].clear_cache()  # type: ignore[union-attr]
        return self._swarm() if request.path == "/swarm" and request.method == "POST" else None

    def _swarm(self) -> Response:
        """In place of Locust's own, which knows only users. The command has acted by the time that it answers."""
        with self._asking:
            was_running = self._master.collector.run is not None
            answer = self._refusal_if_stale() or self._ask()
        failed_to_start = not was_running and not self._master.collector.run
        if error := answer.error or (failed_to_start and self._last_error):
            return jsonify(success=False, message=error, host=self.environment.host)
        self.environment.host, self._changes = answer.target, self._changes + 1
        if not was_running:
            self._warning = answer.warning
        for field in self._settings.fields:
            value = request.form.get(field.name, field.value)
            field.value = " ".join(map(shown_url, value.split())) if field.name in ("host", "replicas") else value
        if was_running and answer.run_time_s:  # a script may give a live run a new end
            self._cancel_timer()
            self._timer = gevent.spawn_later(answer.run_time_s, self._master.finish)
        run_time = {"run_time": round(answer.run_time_s)} if answer.run_time_s else {}
        return jsonify(success=True, message="Swarming started", host=answer.target, **run_time)

    def _ask(self) -> plan.Answer:
        tell(plan.Asked(request.form.to_dict()))
        answer: plan.Answer = self._master.answers.get()
        return answer

    def _refusal_if_stale(self) -> plan.Answer | None:
        """An edit sends every field, so one from a tab that missed another would undo it."""
        run, form = self._master.collector.run, request.form
        is_edit = run and form.get("intent") == "edit" and form.get("run_id") == run.start.run.run_id
        if is_edit and form.get("changes") != str(self._changes):
            return plan.Answer("The load was changed elsewhere since this page was loaded. Reload it, and edit again.")
        return None

    @property
    def _last_error(self) -> str:
        return in_form_words(self._master.last_error or "")

    def _after(self, response: Response) -> Response:
        response.headers.update(guard.SAFETY_HEADERS)
        if response.status_code == 200 and request.path == "/":
            response.set_data(response.get_data().replace(b"</head>", _OUR_HEAD + b"</head>"))
        elif response.status_code == 200 and request.path == "/stats/requests":
            reported = self._master.reported
            extended = locust_tabs.extended_stats(self._current_stats(), reported.cells if reported else None)
            return jsonify(json.loads(response.get_data()) | {"extended_stats": extended})
        return response

    def _state(self) -> Response:
        stats = self._current_stats()
        hint = "No target yet: type one under Host, or choose a simulator." if not self.environment.host else ""
        simulated = "Simulated: these figures are not from real hardware." if stats.run and stats.run.simulated else ""
        found = [Text(f"The run broke off. {self._last_error}", "bad")] if self._last_error else []
        found += alarms(stats)
        found += [Text(self._warning, "warn")] if self._warning else []
        run, reported = self._master.collector.run, self._master.reported
        is_stopping = bool(run and run.assignment.stop_grace_s is not None)
        return jsonify(
            dashboard_port=self._settings.dashboard_port,
            run_id=stats.run and stats.run.run_id,
            running=run is not None,
            changes=self._changes,
            hint=simulated if stats.run else hint,
            warning=" ".join(alarm.text for alarm in found),
            alarms=[{"text": alarm.text, "tone": alarm.tone} for alarm in found],
            status=locust_tabs.status(stats, is_stopping, reported.verdict if reported else None),
        )

    def _follow_run(self, **_: Any) -> None:
        assert self._master.collector.run
        start = self._master.collector.run.start
        self._stats = LiveStats(list(map(parse_slo, start.run.known_settings.slo)))
        self._stats.add(Batch(run=start.run))
        self._scrapes = JournalReader(Path(start.journal).with_name(journal_name(start.run.run_id, SCRAPER)))
        self._master.collector.on_batch = lambda batch: self._stats.add(msgspec.json.decode(batch, type=Batch))
        self.environment.locustfile = start.run.scenario
        self._master.greenlet.spawn(self._follow_scrapes, self._master.collector.run)

    def _follow_scrapes(self, run: object) -> None:
        """Reads the scrapes even while no page is open, since their journal is removed when the run is stored."""
        while self._master.collector.run is run:
            self._read_scrapes()
            gevent.sleep(_SCRAPES_EVERY_S)

    def _read_scrapes(self) -> None:
        for batch in self._scrapes.batches() if self._scrapes else ():
            self._stats.add(batch)

    def _end_run(self, **_: Any) -> None:
        self._read_scrapes()
        self._cancel_timer()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.kill(block=False)

    def _current_stats(self) -> LiveStats:
        if run := self._master.collector.run:
            self._stats.now_s = run.unix_clock.now()  # even if no worker is heard
            self._stats.present = self._master.present
        return self._stats


def _static(name: str) -> Response:
    text = importlib.resources.files("dashboards").joinpath(f"static/{name}").read_text()
    return Response(text, mimetype="text/css" if name.endswith(".css") else "text/javascript")


def add_web_ui(master: Master, settings: str, workers: int) -> None:
    ui = master.environment.web_ui = Ui(master, msgspec.json.decode(settings, type=UiSettings))
    master.greenlet.spawn(ui.open_when_ready, workers)
