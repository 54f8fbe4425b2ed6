"""`tidegauge nightly`: run the jobs, judge them against history, and publish."""

import contextlib
import fcntl
import itertools
import json
import os
import time
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any

from dashboards.terminal import warn
from reports.night import index_document, night_document, night_headline, to_junit, what_changed
from reports.render.files import write_document, write_text
from reports.trends import baseline_of, judge_night
from reports.words import moment
from telemetry.errors import BadInput, CannotMeasure, StoreUnavailable, TidegaugeError
from telemetry.figures.verdicts import overall
from telemetry.journal import JournalWriter, journal_path
from telemetry.pruning import prune
from telemetry.records import Batch, Result
from telemetry.store.access import check_store, night_results, reading, writing
from telemetry.store.db import Row
from telemetry.units import iso, parse_duration_s
from tidegauge.comparing import parse_share
from tidegauge.night_config import NightConfig, read_config
from tidegauge.night_jobs import Jobs

_TREND_NIGHTS = 60


def nightly(
    config: str | Path, store: str | Path | None = None, *, accept: bool = False, progress: bool = False
) -> dict[str, Any]:
    """Returns what `nightly --json` prints. With `accept`, tonight becomes the baseline."""
    settings, started_s = read_config(Path(config)), time.time()
    store = Path(store or settings.store)
    check_store(store)
    with _alone(store):
        folder = _new_folder(Path(settings.output), started_s)
        deadline_s = time.monotonic() + parse_duration_s(settings.deadline, "deadline")
        results = list(Jobs(settings, store, folder, deadline_s, progress).all())
        history = _history(store)
        for result in results:
            _judge(result, history, settings, started_s, accept)
        _keep(results, store, started_s)
        night: Row = {"verdict": overall(result["verdict"] for result in results), "started": iso(started_s)}
        night |= {"config": Path(config).name, "folder": str(folder), "results": results}
        _publish(night, folder)
        if settings.webhook_env:
            _notify(os.environ[settings.webhook_env], night)
        if history is not None:
            _tidy(store, settings)
    return night


@contextlib.contextmanager
def _alone(store: Path) -> Iterator[None]:
    with Path(f"{store.resolve()}.nightly-lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotMeasure(f"Another nightly is already running on {store}. Wait for it to end.") from None
        yield


def _new_folder(output: Path, started_s: float) -> Path:
    date = moment(started_s, "%Y-%m-%d")
    folder = next(f for n in itertools.count(1) if not (f := output / (date if n == 1 else f"{date}.{n}")).exists())
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise BadInput(f"output: cannot make {folder}: {error.strerror}.") from None
    return folder


def _history(store: Path) -> list[Row] | None:
    try:
        with reading(store) as db:
            return night_results(db)
    except StoreUnavailable as error:
        warn(str(error))
        return None


def _judge(result: Row, history: list[Row] | None, settings: NightConfig, started_s: float, accept: bool) -> None:
    accept = accept and not result["problem"]  # a night that measured nothing must not replace the baseline
    earlier = [night for night in history or () if night["key"] == result["key"]]
    changes = [] if accept else judge_night(result["values"], earlier, parse_share(settings.min_change, "min_change"))
    if any(change["verdict"] in ("worse", "creeping") for change in changes):
        result["verdict"] = "fail"
    note = None
    if history is None:
        note = "History is unknown, because the store is held. Only the SLOs were judged."
    elif accept or not baseline_of(earlier):
        note = "Accepted as the new baseline." if accept else "No baseline yet: no earlier comparable night has passed."
    tonight = {key: result[key] for key in ("name", "key", "verdict", "values", "unit", "simulated")}
    tonight |= {"ts": started_s, "baseline": accept or result["verdict"] == "pass", "reset": accept}
    result |= {
        "changes": changes,
        "baseline_note": result["key"] and note,
        "trend": [*earlier[-_TREND_NIGHTS:], tonight],
    }


def _keep(results: list[Row], store: Path, started_s: float) -> None:
    """Through journals, so that a held store loses no night."""
    for number, result in enumerate(results):
        if result["key"]:
            path = journal_path(store, result["run_id"], f"night{round(started_s * 1000)}-{number}")
            JournalWriter(path, Batch(results=[Result(started_s, "night", result["trend"][-1])])).close()


def _publish(night: Row, folder: Path) -> None:
    write_text(folder / "nightly.json", json.dumps(night, indent=2))
    write_text(folder / "junit.xml", to_junit(night))
    write_document(night_document(night), folder / "nightly.html", folder / "nightly.md")
    nights = {}
    for path in folder.parent.glob("*/nightly.json"):
        with contextlib.suppress(ValueError, OSError):  # one damaged night must not cost the index
            nights[path.parent.name] = json.loads(path.read_text())
    write_document(index_document(nights), folder.parent / "index.html", None)


def _notify(url: str, night: Row) -> None:
    changed = what_changed(night)
    text = "\n".join([f"tidegauge nightly {night_headline(night)}", *changed])
    # Chat services read <...> as links and mentions.
    safe = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    body = json.dumps({"text": safe, "verdict": night["verdict"], "changed": changed}).encode()
    try:
        urllib.request.urlopen(
            urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=10
        ).close()
    except (OSError, ValueError, HTTPException) as error:
        warn(f"The webhook failed ({getattr(error, 'code', type(error).__name__)}). The report is written.")


def _tidy(store: Path, settings: NightConfig) -> None:
    try:
        with writing(store) as db:
            if settings.keep_raw is not None:
                prune(db, time.time() - parse_duration_s(settings.keep_raw, "keep_raw"))
    except TidegaugeError as error:
        warn(str(error))
