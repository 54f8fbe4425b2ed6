"""Where a night's results go: its dated folder, the index of all nights, and the webhook."""

import contextlib
import itertools
import json
import urllib.request
from http.client import HTTPException
from pathlib import Path

from dashboards.terminal import warn
from reports.analysis.nights import Night, news_from_json
from reports.documents.night import index_document, night_document, night_headline, to_junit, what_changed
from reports.render.files import write_document, write_text
from reports.to_json import to_json
from reports.words import moment
from telemetry.errors import BadInput

_WEBHOOK_TIMEOUT_S = 10


def new_folder(output: Path, started_s: float) -> Path:
    date = moment(started_s, "%Y-%m-%d")
    names = itertools.chain([date], (f"{date}.{number}" for number in itertools.count(2)))
    folder = next(output / name for name in names if not (output / name).exists())
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise BadInput(f"output: cannot make {folder}: {error.strerror}.") from None
    return folder


def publish(night: Night) -> None:
    folder = Path(night.folder)
    write_text(folder / "nightly.json", json.dumps(to_json(night), indent=2))
    write_text(folder / "junit.xml", to_junit(night))
    write_document(night_document(night), folder / "nightly.html", folder / "nightly.md")
    nights = {}
    for path in folder.parent.glob("*/nightly.json"):
        with contextlib.suppress(ValueError, OSError):  # one damaged night must not cost the index
            nights[path.parent.name] = news_from_json(path.read_bytes())
    write_document(index_document(nights), folder.parent / "index.html", None)


def notify(url: str, night: Night) -> None:
    changed = what_changed(night)
    text = "\n".join([f"tidegauge nightly {night_headline(night)}", *changed])
    # Chat services read <...> as links and mentions.
    safe = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    body = json.dumps({"text": safe, "verdict": night.verdict, "changed": changed}).encode()
    try:
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        urllib.request.urlopen(request, timeout=_WEBHOOK_TIMEOUT_S).close()
    except (OSError, ValueError, HTTPException) as error:
        warn(f"The webhook failed ({getattr(error, 'code', type(error).__name__)}). The report is written.")
