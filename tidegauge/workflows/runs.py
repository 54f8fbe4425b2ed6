"""Making the record of a new run, whatever its source."""

import time
from typing import Any

from telemetry.errors import BadInput
from telemetry.records import Run, RunSource, RunStatus, new_run_id
from tidegauge import __version__


def new_run(source: RunSource, name: str | None, tags: list[str], **fields: Any) -> Run:
    return Run(
        new_run_id(), source, time.time(), RunStatus.RUNNING, name, version=__version__, tags=parse_tags(tags), **fields
    )


def parse_tags(tags: list[str]) -> dict[str, str]:
    if wrong := [tag for tag in tags if "=" not in tag[1:]]:
        raise BadInput(f"--tag '{wrong[0]}': write it as key=value.")
    return dict(tag.split("=", 1) for tag in tags)
