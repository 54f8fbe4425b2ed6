"""The list of runs."""

from collections.abc import Sequence

from reports.blocks import Table
from reports.words import moment, number
from telemetry.results import ListedRun


def runs_table(listing: Sequence[ListedRun]) -> Table:
    return Table(["run", "name", "started", "what", "target", "requests", "status", "tags"], list(map(_row, listing)))


def _row(listed: ListedRun) -> list[str]:
    run = listed.run
    labels = ("(predicted)" if run.is_predicted else None, "(simulated)" if run.simulated else None)
    return [
        run.run_id,
        run.name or "",
        moment(run.began_s),
        " ".join(filter(None, (*dict.fromkeys((run.source, run.scenario)), *labels))),
        run.target or "",
        f"{number(listed.requests)} left after pruning" if listed.pruned else number(listed.requests),
        run.status,
        " ".join(f"{key}={value}" for key, value in (run.tags or {}).items()),
    ]
