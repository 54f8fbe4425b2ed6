"""Where a night's results go: its dated folder, the index of all nights, and the webhook."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import msgspec

from reports.analysis.nights import IndexedNight, Night
from reports.analysis.trends import NightRecord
from reports.documents.junit import night_junit
from reports.documents.night import index_document, night_document, night_headline, what_changed
from reports.render.console import warn
from reports.render.files import write_document, write_text
from reports.to_json import to_json
from reports.words import moment
from telemetry.errors import BadInput, CannotMeasure
from tidegauge.workflows.webhook import Webhook


def new_folder(output: Path, started_s: float) -> Path:
    date = moment(started_s, "%Y-%m-%d")
    names = itertools.chain([date], (f"{date}.{number}" for number in itertools.count(2)))
    folder = next(output / name for name in names if not (output / name).exists())
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise BadInput(f"output: cannot make {folder}: {error.strerror}.") from None
    return folder


def publish(night: Night, earlier: Sequence[NightRecord]) -> None:
    folder = Path(night.folder)
    write_text(folder / "nightly.json", json.dumps(to_json(night), indent=2))
    write_text(folder / "junit.xml", night_junit(night))
    write_document(night_document(night), folder / "nightly.html", folder / "nightly.md")
    nights = {}
    for path in folder.parent.glob("*/nightly.json"):
        with contextlib.suppress(ValueError, OSError):  # one damaged night must not cost the index
            nights[path.parent.name] = msgspec.json.decode(path.read_bytes(), type=IndexedNight)
    history = [*earlier, *(job.trend[-1] for job in night.results)]
    write_document(index_document(nights, history), folder.parent / "index.html", None)


def notify(webhook: Webhook, night: Night) -> None:
    changed = what_changed(night)
    lines = [f"tidegauge nightly {night_headline(night)}", *changed]
    try:
        webhook.send(lines, {"verdict": night.verdict, "changed": changed})
    except CannotMeasure as error:
        warn(f"{error} The report is written.")
