"""`tidegauge predict`."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from perfmodel.estimates import HEADLINES
from perfmodel.figures import PREDICTABLE, records_of
from perfmodel.forecast import Forecast, Question, forecast, headroom, typical_seed
from perfmodel.settings import Server, as_written
from perfmodel.work import Workload
from reports.analysis.prediction.choice import Prediction, Predictions, choose, prediction_of
from reports.analysis.prediction.fitting import Fitted, fit_runs
from reports.documents.prediction import extrapolation_words
from telemetry.errors import BadInput
from telemetry.records import LoadModel, Run, RunSource, RunStatus, ServerProtocol
from telemetry.results import Verdict
from telemetry.store.access import find_history, reading, writing
from telemetry.store.db import Db
from tidegauge.load import Load
from tidegauge.workflows.load_tests.planning import Planned, plan_load
from tidegauge.workflows.predicting.settings import each_setting, parse_set, parse_was
from tidegauge.workflows.predicting.traffic import MOST_REQUESTS, traffic_of

# A plan needs a target to know its protocol. Nothing is sent to these.
_NOWHERE = {ServerProtocol.OPENAI: "http://predicted.invalid", ServerProtocol.FPGA: "ws://predicted.invalid"}
_MOST_USERS = 10_000
_ROWS_AT_ONCE = 50_000


def predict(
    load: Load,
    store: Path,
    fit: Sequence[str],
    was: Sequence[str] = (),
    changes: Sequence[str] = (),
    progress: Callable[[str], None] = lambda _: None,
    is_stored: bool = True,
) -> Predictions:
    if not fit:
        raise BadInput("Say what to fit on: give --fit RUN, such as a grid made with --profile fit.")
    given, varied = parse_was(was), parse_set(changes)
    with reading(store) as db:
        runs = list({run.run_id: run for run in (find_history(db, name) for name in fit)}.values())
        planned = _plan(load, runs[-1])
        fitted = fit_runs(db, runs, load.model, given, progress)
    options = each_setting(fitted.fit.settings, varied)
    progress("Reading the traffic")
    with _without_garbage_collection():
        question = _question(planned, store, fitted)
        predictions = []
        for number, settings in enumerate(options, 1):
            written = as_written(settings, list(varied))
            progress(f"Predicting {number} of {len(options)} {' '.join(written)}")
            found = forecast(fitted.fit, settings, question)
            run = planned.new_run(RunSource.PREDICT)
            if len(options) > 1 or not load.name:
                run.name = load.name or "predicted"
                if written:
                    run.name += f":{','.join(written)}"
            predictions.append(prediction_of(run, found, planned.slos, headroom(fitted.fit, found, question)))
            if is_stored:
                with writing(store) as db, db.transaction():
                    _store(db, predictions[-1], found, fitted, question)
    choice = choose(predictions, planned.plan.model is LoadModel.USERS)
    return Predictions(fitted, load.scenario, planned.slos, list(varied), predictions, choice, planned.notes)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A day's requests are millions of objects that are not garbage, and the collector would keep walking them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _plan(load: Load, fitted: Run) -> Planned:
    planned = plan_load(replace(load, target=_NOWHERE[fitted.protocol or ServerProtocol.OPENAI]))
    if wrong := [slo for slo in planned.slos if slo.metric not in PREDICTABLE]:
        raise BadInput(
            f"--slo '{wrong[0].text}': the model knows how long replies take, not what they say. Leave it out."
        )
    if planned.plan.model is LoadModel.USERS and max(stage.end for stage in planned.plan.stages) > _MOST_USERS:
        raise BadInput(f"A prediction takes at most {_MOST_USERS:,} users. Give fewer.")
    return planned


def _question(planned: Planned, store: Path, fitted: Fitted) -> Question:
    if foreign := [slo for slo in planned.slos if not slo.covers_model(fitted.model)]:
        raise BadInput(f"--slo '{foreign[0].text}': the fit is of {fitted.model}. Leave that SLO out.")
    unbounded = traffic_of(planned, store, fitted)

    def traffic(seed: int) -> Workload:
        return replace(unbounded(seed), most_requests=MOST_REQUESTS)

    if planned.load.seed is None:
        planned.plan.seed = typical_seed(fitted.fit, fitted.fit.settings, traffic)
    return Question(traffic, planned.plan.seed, planned.slos, planned.plan.target.timeout_s, planned.warmup_s)


def _store(db: Db, prediction: Prediction, found: Forecast, fitted: Fitted, question: Question) -> None:
    """Its times end at the present, since nothing that is stored may lie in the future."""
    run, replayed = prediction.run, found.replayed
    requests = records_of(replayed, question.timeout_s) if question.warmup_s else found.seen.requests
    run.ended_at = time.time()
    run.started_at = run.ended_at - max(replayed.stopped_s, *(r.sent_at + (r.latency_ms or 0) / 1000 for r in requests))
    run.status, run.target, run.model = RunStatus.FINISHED, None, fitted.model
    run.simulated = any(own.simulated for own in fitted.runs) or None
    notes = [*run.known_settings.notes, *(f"Extrapolated: {words}." for words in extrapolation_words(prediction))]
    run.settings = (run.settings or {}) | {
        "target": None,
        "notes": notes,
        "fit": [own.run_id for own in fitted.runs],
        "server_settings": msgspec.to_builtins(prediction.settings),
        "predicted": msgspec.to_builtins({name: prediction.figures[name] for name in HEADLINES}),
        "surely_met": [rule for rule, verdict in prediction.slos.items() if verdict is Verdict.PASS],
    }
    jobs = replayed.jobs[len(replayed.jobs) - len(requests) :]
    for number, (request, job) in enumerate(zip(requests, jobs, strict=True)):
        request.request_id, request.session_id = f"p{number}", f"predicted-{request.session_id}"
        request.sent_at += run.started_at
        request.model, request.backend = fitted.model, f"replica-{job.replica + 1}"
        if prediction.settings.server is Server.FPGA:
            request.prompt_tokens = request.cached_tokens = None
    db.insert("runs", run.run_id, [run])
    for start in range(0, len(requests), _ROWS_AT_ONCE):
        db.insert("requests", run.run_id, requests[start : start + _ROWS_AT_ONCE])
