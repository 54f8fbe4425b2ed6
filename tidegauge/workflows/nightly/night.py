"""One night from start to end: run the jobs, judge them against history, publish, and prune."""

import contextlib
import fcntl
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from reports.analysis.nights import JobResult, Night, against_history
from reports.analysis.slo_verdict import worst_of
from reports.analysis.trends import NightRecord, stored_nights
from reports.render.console import warn
from telemetry.errors import BadInput, CannotMeasure, StoreUnavailable, TidegaugeError, suggestion
from telemetry.journal import JournalWriter, journal_path
from telemetry.records import Batch, Result, ResultKind, new_run_id
from telemetry.results import Verdict
from telemetry.store.access import check_store, reading, writing
from telemetry.units import parse_duration_s, parse_share, utc
from tidegauge.workflows.nightly.config import NightConfig, read_config
from tidegauge.workflows.nightly.jobs import Jobs
from tidegauge.workflows.nightly.publishing import new_folder, notify, publish
from tidegauge.workflows.pruning import prune
from tidegauge.workflows.webhook import Webhook


def run_night(
    config_file: Path, store: Path | None, *, accept: bool | Sequence[str] = False, progress: bool = False
) -> Night:
    """`accept` may name the only jobs whose baseline tonight is to be."""
    config, started_s = read_config(config_file), time.time()
    accepted: Sequence[str] = []
    if not isinstance(accept, bool):
        accepted = [accept] if isinstance(accept, str) else accept
    store = store or Path(config.store)
    check_store(store)
    _check_accepted(accepted, config, store)

    def is_accepted(name: str) -> bool:
        return accept is True or name in accepted

    with _nightly_lock(store):
        folder = new_folder(Path(config.output), started_s)
        deadline_s = time.monotonic() + parse_duration_s(config.deadline, "deadline")
        jobs = list(Jobs(config, store, folder, deadline_s, progress, is_accepted).all())
        history, min_change = _history(store), parse_share(config.min_change, "min_change")
        results = [
            against_history(job, history, min_change, started_s, is_accepted(job.name), config.min_change_ms)
            for job in jobs
        ]
        _keep(results, store, started_s)
        verdict = worst_of(result.verdict for result in results) or Verdict.UNKNOWN
        night = Night(
            verdict=verdict, started=utc(started_s), config=config_file.name, folder=str(folder), results=results
        )
        publish(night, history or ())
        if config.webhook_env:
            notify(Webhook(config.webhook_env, "webhook_env"), night)
        if history is not None:
            _load_and_prune(store, config)
    return night


def _check_accepted(names: Sequence[str], config: NightConfig, store: Path) -> None:
    """Recorded and watched traffic has no table in the file, and is known by its earlier nights."""
    if unknown := [name for name in names if name not in (job.name for job in config.jobs)]:
        known = [*(job.name for job in config.jobs), *(night.name for night in _history(store) or ())]
        for name in unknown:
            if name not in known:
                raise BadInput(f"--accept: there is no test '{name}'. {suggestion(name, dict.fromkeys(known))}")


@contextlib.contextmanager
def _nightly_lock(store: Path) -> Iterator[None]:
    with Path(f"{store.resolve()}.nightly-lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotMeasure(f"Another nightly is already running on {store}. Wait for it to end.") from None
        yield


def _history(store: Path) -> list[NightRecord] | None:
    try:
        with reading(store) as db:
            return stored_nights(db)
    except StoreUnavailable as error:
        warn(str(error))
        return None


def _keep(results: list[JobResult], store: Path, started_s: float) -> None:
    """Through journals, so that a held store loses no night. One that made no run is kept under an id of its own."""
    for number, result in enumerate(results):
        path = journal_path(store, result.run_id or new_run_id(), f"night{round(started_s * 1000)}-{number}")
        JournalWriter(path, Batch(results=[Result.of(started_s, ResultKind.NIGHT, result.trend[-1])])).close()


def _load_and_prune(store: Path, config: NightConfig) -> None:
    try:
        with writing(store) as db:
            if config.keep_raw is not None:
                prune(db, time.time() - parse_duration_s(config.keep_raw, "keep_raw"))
    except TidegaugeError as error:
        warn(str(error))
