"""`tidegauge compare`."""

from pathlib import Path
from typing import Any

from reports.compare import compare_runs
from reports.comparison import MIN_CHANGE
from telemetry.errors import BadInput
from telemetry.store.access import find_run, reading
from tidegauge.load import DEFAULT_STORE


def compare(a: str, b: str, store: str | Path = DEFAULT_STORE, *, min_change: float = MIN_CHANGE) -> dict[str, Any]:
    """What `compare --json` prints. The verdict is of `b` against `a`."""
    with reading(Path(store)) as db:
        return compare_runs(db, find_run(db, a), find_run(db, b), min_change)


def parse_share(text: str, flag: str) -> float:
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        share = -1
    if not 0 < share < 1:
        raise BadInput(f"{flag}: write a percentage between 0 and 100, such as 5%.")
    return share
