"""Reading the store: reports, post-mortems and SQL."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reports.pages import report_figures
from reports.postmortem.case import parse_thresholds
from reports.postmortem.inquiry import Inquiry, investigate
from telemetry.errors import BadInput, CannotMeasure
from telemetry.figures.scope import Scope
from telemetry.figures.series import extent
from telemetry.files.times import TimeReader
from telemetry.records import Run
from telemetry.slo import parse_slo
from telemetry.store.access import list_runs, reading, reading_run
from telemetry.store.query import read_only_query
from telemetry.units import parse_duration_s
from tidegauge.load import DEFAULT_STORE


def report(
    run: str | None = None,
    store: str | Path = DEFAULT_STORE,
    *,
    slo: Sequence[str] = (),
    since: str | None = None,
    until: str | None = None,
) -> dict[str, Any]:
    """What `report --json` prints. Without `slo`, the run's own SLOs are judged."""
    slos = list(map(parse_slo, slo))
    with reading_run(Path(store), run) as (db, found):
        return report_figures(db, found, narrowed(found, since, until), slos)


def sql(query: str, store: str | Path = DEFAULT_STORE) -> list[dict[str, Any]]:
    """What `sql --json` prints."""
    with reading(Path(store)) as db:
        return read_only_query(db, query)[1]


def narrowed(run: Run, since: str | None, until: str | None) -> Scope:
    return Scope.of(run).within(*parse_span(since, until, run.started_at or run.created_at))


def parse_span(since: str | None, until: str | None, start_s: float | None) -> tuple[float | None, float | None]:
    since_s, until_s = _parse_moment(since, "--since", start_s), _parse_moment(until, "--until", start_s)
    if since_s is not None and until_s is not None and until_s <= since_s:
        raise BadInput("--until must be later than --since.")
    return since_s, until_s


def _parse_moment(text: str | None, flag: str, start_s: float | None) -> float | None:
    """A date and time (UTC unless it says otherwise), `+90s` into the run, or `24h` ago."""
    if text is None:
        return None
    try:
        if text.startswith("+") and start_s is not None:
            return start_s + parse_duration_s(text[1:], flag)
        if text[-1:] in tuple("smhd"):
            return time.time() - parse_duration_s(text, flag)
        return TimeReader().read(text)
    except (ValueError, BadInput):
        forms = "2026-12-25T04:00:00Z, +90s (into the run) or 24h (ago)"
        raise BadInput(f"{flag}: '{text}' is not a time. Write it like {forms}.") from None


def postmortem(
    run: str | None = None,
    store: str | Path = DEFAULT_STORE,
    *,
    since: str | None = None,
    until: str | None = None,
    threshold: Sequence[str] = (),
) -> dict[str, Any]:
    """What `postmortem --json` prints."""
    with inquiry_into(run, Path(store), since, until, threshold) as inquiry:
        return inquiry.figures()


@contextmanager
def inquiry_into(
    run: str | None, store: Path, since: str | None, until: str | None, threshold: Sequence[str]
) -> Iterator[Inquiry]:
    thresholds = parse_thresholds(threshold)
    if run is not None or not (since or until) or "+" in ((since or " ")[0], (until or " ")[0]):
        with reading_run(store, run) as (db, found):
            yield investigate(db, [found], narrowed(found, since, until), thresholds)
        return
    since_s, until_s = parse_span(since, until, None)
    with reading(store) as db:
        runs = [found for found in list_runs(db) if extent(db, Scope((found.run_id,), since_s, until_s))]
        if not runs:
            raise CannotMeasure("The store holds nothing from that span of time. 'tidegauge runs' lists what it has.")
        yield investigate(db, runs, Scope(tuple(found.run_id for found in runs), since_s, until_s), thresholds)
