"""What the shell offers at a Tab. It must be quick and silent, so whatever fails offers nothing."""

import os
from pathlib import Path

from telemetry.errors import TidegaugeError
from tidegauge.load import DEFAULT_STORE


def runs(incomplete: str) -> list[str]:
    from telemetry.store.access import peek_runs

    found = peek_runs(Path(os.environ.get("TIDEGAUGE_STORE", DEFAULT_STORE)))
    names = []
    for run in found:
        names.append(run.title)
        if incomplete:  # ids would crowd the list before anything is typed
            names.append(run.run_id)
    return [name for name in dict.fromkeys(names) if name.startswith(incomplete) and name.isprintable()]


def targets(incomplete: str) -> list[str]:
    from tidegauge.workflows.targets import named_targets

    try:
        return [name for name in named_targets() if name.startswith(incomplete)]
    except TidegaugeError:
        return []


def scenarios(incomplete: str) -> list[str]:
    from loadgen.scenario import BUILT_IN

    return [name for name in BUILT_IN if name.startswith(incomplete)]
