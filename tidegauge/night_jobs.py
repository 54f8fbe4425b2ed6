"""A night's jobs. Each gives one result, and none can stop the others."""

import contextlib
import hashlib
import json
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from loadgen.sim.host import simulator
from reports.ceiling import headline
from reports.comparison import WORKLOAD
from reports.postmortem.document import postmortem_document
from reports.postmortem.inquiry import investigate
from reports.render.files import write_document
from reports.words import count, number, span
from telemetry.errors import CannotMeasure, TidegaugeError
from telemetry.figures.scope import Scope
from telemetry.figures.series import extent
from telemetry.figures.summary import run_report
from telemetry.records import OBSERVED, Run
from telemetry.slo import parse_slo
from telemetry.store.access import list_runs, reading, reading_run
from telemetry.store.db import Db, Row
from tidegauge.ceilings import ceiling
from tidegauge.importing import import_files
from tidegauge.night_config import CeilingJob, LogsJob, NightConfig, RunJob
from tidegauge.running import run, verdict_of

DAY_S = 86_400


def _result(name: str, kind: str, **known: object) -> Row:
    nothing = dict.fromkeys(("problem", "run_id", "simulated", "key", "unit", "postmortem"))
    empty = {"verdict": "unknown", "about": "", "values": {}, "slos": [], "incidents": []}
    return {"name": name, "kind": kind, **empty, **nothing} | known


@dataclass
class Jobs:
    config: NightConfig
    store: Path
    folder: Path
    deadline_s: float  # on the monotonic clock
    progress: bool

    def all(self) -> Iterator[Row]:
        imported = {}
        for logs in self.config.logs:  # first, so that the deadline cannot cost us the real traffic
            try:
                imported[self._import(logs)] = logs
            except TidegaugeError as error:
                yield _result(logs.name, "traffic", problem=str(error))
        try:
            yield from self._traffic(imported)
        except TidegaugeError as error:
            if imported:
                yield _result("real traffic", "traffic", problem=str(error))
        for job in (*self.config.run, *self.config.ceiling):
            try:
                yield self._load(job)
            except TidegaugeError as error:
                yield _result(job.name, job.kind, problem=str(error))

    def _left_s(self) -> float:
        if (left_s := self.deadline_s - time.monotonic()) <= 0:
            raise CannotMeasure("Not run: the night's deadline had passed, or it was interrupted.")
        return left_s

    def _import(self, job: LogsJob) -> str:
        self._left_s()
        result = import_files(
            job.paths(), self.store, name=job.name, target=job.target, timezone=job.timezone, date_order=job.date_order,
            columns=job.map, log_format=job.log_format,
        )  # fmt: skip
        return str(result["run_id"])

    def _traffic(self, imported: dict[str, LogsJob]) -> list[Row]:
        """The last 24 hours of everything imported, recorded or watched."""
        now_s, results = time.time(), []
        with reading(self.store) as db:
            groups: dict[str, list[Run]] = {job.name: [] for job in imported.values()}
            for found in list_runs(db, "list_contains(?, source)", OBSERVED):
                if extent(db, Scope((found.run_id,), now_s - DAY_S, now_s)):
                    groups.setdefault(found.name or f"{found.source} {found.target or ''}".strip(), []).append(found)
            rules = {job.name: job.slo for job in imported.values()}
            for name, runs in groups.items():
                slos = list(map(parse_slo, rules.get(name) or self.config.traffic_slo))
                if not runs:
                    results.append(_result(name, "traffic", problem="The logs hold nothing from the last 24 hours."))
                    continue
                scope = Scope(tuple(found.run_id for found in runs), now_s - DAY_S, now_s)
                figures = run_report(db, runs[0], scope, slos if runs[0].source != "watch" else ())
                result = _judged(name, "traffic", figures, figures["verdict"] or "pass", workload=None)
                results.append(result | self._explained(db, runs, scope, name))
        return results

    def _load(self, job: RunJob) -> Row:
        with contextlib.ExitStack() as stack:
            left_s, load = self._left_s(), job.load()
            if job.simulator:
                sim = stack.enter_context(simulator(job.simulator, speed=job.simulator_speed))
                load = job.load(target=sim["target"], replica=sim.get("replicas", []))
            if isinstance(job, CeilingJob):
                figures = ceiling(
                    load, self.store, steps=job.steps, step_duration=job.step_duration, max_load=job.max_load,
                    max_step_duration=job.max_step_duration, progress=self.progress, time_limit_s=left_s,
                )  # fmt: skip
            else:
                figures = run(load, self.store, progress=self.progress, time_limit_s=left_s)
        settings = figures["run"]["settings"]
        workload = [job.target or job.simulator, job.simulator_speed, *map(settings.get, WORKLOAD)]
        if figures["run"]["status"] != "finished":
            self.deadline_s = -math.inf if figures["run"]["status"] == "stopped" else self.deadline_s
            problem = f"The run was {figures['run']['status']} before its end, by the deadline, a signal or a crash."
            return _result(job.name, job.kind, run_id=figures["run"]["run_id"], problem=problem)
        if isinstance(job, CeilingJob):
            return _judged_ceiling(job.name, figures, [*workload, job.slo])
        result = _judged(job.name, "run", figures, verdict_of(figures), workload)
        with reading_run(self.store, result["run_id"]) as (db, found):
            result |= self._explained(db, [found], Scope.of(found), job.name)
        if result["verdict"] == "pass" and {"outage", "restart_loop"} & set(result["incidents"]):
            result |= {"verdict": "unknown", "problem": "The target stopped serving during the run."}
        return result

    def _explained(self, db: Db, runs: list[Run], scope: Scope, name: str) -> Row:
        inquiry = investigate(db, runs, scope)
        if not inquiry.incidents:
            return {}
        file = f"postmortem-{''.join(c if c.isalnum() else '-' for c in name)}.html"
        write_document(postmortem_document(inquiry), self.folder / file, (self.folder / file).with_suffix(".md"))
        return {"incidents": [incident[0].code for incident in inquiry.incidents], "postmortem": file}


def _key(name: str, kind: str, workload: object) -> str:
    """Nights are comparable when this is equal."""
    return hashlib.sha256(json.dumps([name, kind, workload], sort_keys=True).encode()).hexdigest()[:16]


def _judged(name: str, kind: str, figures: Row, verdict: str, workload: object) -> Row:
    agents, run, problem = figures["agents"] or {}, figures["run"], None
    values = {f"{key}.{p}": figures[key][p] for key in ("latency_ms", "ttft_ms") for p in ("p50", "p95")}
    values |= {"error_share": figures["error_share"], "valid_tool_calls": agents.get("valid_share")}
    values |= {"expected_tool": agents.get("expected_tool_share")}
    values |= {"stalled_share": figures["stalled_share"]} if kind == "run" else {}
    if (run["settings"] or {}).get("load_model") == "users":
        values["output_tokens_per_s"] = figures["output_tokens_per_s"]
    if figures["generator"]["limited"]:
        verdict, values, problem = "unknown", {}, f"The generator was the limit: {figures['generator']['reasons'][0]}."
    elif figures["requests"] and not figures["outcomes"].get("ok"):
        verdict, problem = "fail" if verdict == "fail" else "unknown", "No request succeeded."
    elif kind == "run" and figures["failed"] + figures["stalled"] > figures["outcomes"].get("ok", 0):
        verdict, problem = "fail" if verdict == "fail" else "unknown", "Most requests failed or hung."
    own = figures["server_totals"]
    about = (
        f"{count(figures['requests'], 'request')} in {span(figures['duration_s'])}, {number(figures['failed'])} failed."
    )
    if not figures["requests"]:
        about = (
            f"{count(own['requests'], 'request')} by the server's own count." if own else "Readings, and no requests."
        )
    return _result(
        name, kind, verdict=verdict, problem=problem, run_id=run["run_id"], simulated=run["simulated"],
        about=f"Last 24 hours: {about}" if kind == "traffic" else about, key=_key(name, kind, workload),
        slos=figures["slos"], values={metric: value for metric, value in values.items() if value is not None},
    )  # fmt: skip


def _judged_ceiling(name: str, figures: Row, workload: object) -> Row:
    limited = any(step["generator"]["limited"] for step in figures["steps"]) and figures["at_least"]
    peak, values = figures["throughput_peak"], {}
    if figures["ceiling"] and not limited:
        values = {"ceiling": figures["ceiling"], "output_tokens_per_s": peak["output_tokens_per_s"]}
        held = [step for step in figures["steps"] if step[figures["unit"]] <= figures["ceiling"]]
        values["error_share"] = max(step["error_share"] or 0 for step in held)
    problem = "The generator was the limit." if limited else None if figures["ceiling"] else headline(figures)
    return _result(
        name, "ceiling", verdict="unknown" if limited else figures["verdict"], problem=problem, about=headline(figures),
        run_id=figures["run"]["run_id"], simulated=figures["run"]["simulated"], values=values, unit=figures["unit"],
        key=_key(name, "ceiling", workload),
    )  # fmt: skip
