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
from dashboards.live import LiveStats
from loadgen import plan
from loadgen.swarm.master import Master, tell
from telemetry.errors import BadInput
from telemetry.journal import JournalReader
from telemetry.records import Batch
from telemetry.slo import parse_slo
from tidegauge.workflows.ui.form import UiSettings

_SCRIPT = importlib.resources.files("dashboards").joinpath("static/locust.js")


class Ui(WebUI):
    def __init__(self, master: Master, settings: UiSettings) -> None:
        self._master, self._settings = master, settings
        self._asking = Semaphore()
        self._stats = LiveStats()
        self._scrapes: JournalReader | None = None
        environment = master.environment
        environment.host = settings.target
        assert environment.parsed_options
        environment.parsed_options.num_users = environment.parsed_options.spawn_rate = settings.users
        super().__init__(environment, settings.host, settings.port, delayed_start=True)
        assert self.app
        self.app.debug = False
        self.app.jinja_env.policies["json.dumps_kwargs"] = {}  # keeps our fields in their order
        self.app.after_request_funcs.clear()  # Locust's CORS, which lets any site in
        self.app.before_request(self._before)
        self.app.after_request(self._after)
        self.app.add_url_rule("/tidegauge/state", view_func=self._state)
        self.app.add_url_rule("/tidegauge/locust.js", view_func=self._script)
        environment.events.test_start.add_listener(self._follow_run)

    def update_template_args(self) -> None:
        WebUI.update_template_args(self)
        self.template_args |= locust_tabs.template_arguments()
        self.template_args |= {"extra_options": self._settings.fields, "missing_host_warning": False}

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
        if request.path != "/swarm" or request.method != "POST":
            return None
        with self._asking:
            tell(plan.Asked(request.form.to_dict()))
            error = self._master.answers.get().error
        if error:
            return jsonify({"success": False, "message": error, "host": self.environment.host})
        for name, field in self._settings.fields.items():
            field["default_value"] = request.form.get(name, field["default_value"])
        return None

    def _after(self, response: Response) -> Response:
        response.headers.update(guard.SAFETY_HEADERS)
        if response.status_code == 200 and request.path == "/":
            script = b'<script type="module" src="tidegauge/locust.js"></script></body>'
            response.set_data(response.get_data().replace(b"</body>", script))
        elif response.status_code == 200 and request.path == "/stats/requests":
            extended = locust_tabs.extended_stats(self._current_stats())
            return jsonify(json.loads(response.get_data()) | {"extended_stats": extended})
        return response

    def _script(self) -> Response:
        return Response(_SCRIPT.read_text(), mimetype="text/javascript")

    def _state(self) -> Response:
        stats, run = self._current_stats(), self._master.collector.run
        hint = "No target yet: type one under Host, or choose a simulator." if not self.environment.host else ""
        simulated = "Simulated: these figures are not from real hardware." if stats.run and stats.run.simulated else ""
        return jsonify(
            dashboard_port=self._settings.dashboard_port,
            run_id=stats.run and stats.run.run_id,
            running=run is not None,
            hint=simulated if stats.run else hint,
            warning=self._master.last_error or locust_tabs.warning(stats),
        )

    def _follow_run(self, **_: Any) -> None:
        assert self._master.collector.run
        start = self._master.collector.run.start
        self._stats = LiveStats(list(map(parse_slo, start.run.known_settings.slo)))
        self._stats.run = start.run
        self._scrapes = JournalReader(Path(start.journal.replace(".main.jsonl", ".scraper.jsonl")))
        self._master.collector.on_batch = lambda batch: self._stats.add(msgspec.json.decode(batch, type=Batch))

    def _current_stats(self) -> LiveStats:
        for batch in self._scrapes.batches() if self._scrapes else ():
            self._stats.add(batch)
        return self._stats


def add_web_ui(master: Master, settings: str, workers: int) -> None:
    ui = master.environment.web_ui = Ui(master, msgspec.json.decode(settings, type=UiSettings))
    master.greenlet.spawn(ui.open_when_ready, workers)
