"""Commands that keep the store in order."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from telemetry.errors import BadInput
from tidegauge.cli.options import STORE, Json, Store, flag, run_argument
from tidegauge.cli.output import print_json

if TYPE_CHECKING:
    from reports.blocks import Table
    from telemetry.results import ListedRun

app = typer.Typer()
OneRun = Annotated[str, run_argument("An id or a name.")]


def _show(result: object, shown: "Table | str", as_json: bool) -> None:
    from reports.render.terminal import make_console, plain, table
    from reports.to_json import to_json

    if as_json:
        print_json(to_json(result))
    else:
        make_console().print(plain(shown) if isinstance(shown, str) else table(shown))


@app.command()
def runs(
    tag: Annotated[list[str] | None, flag("Only those with this tag. Repeatable.", "KEY[=VALUE]")] = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """List the runs, newest first."""
    from reports.documents.runs import runs_table
    from tidegauge.workflows.labelling import tagged_runs

    listing = tagged_runs(store, tag or ())
    _show(listing, runs_table(listing), as_json)


@app.command()
def rename(
    run: OneRun,
    name: Annotated[str, typer.Argument(metavar="NAME", help="Its new name.")],
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Give a run another name."""
    from tidegauge.workflows.labelling import rename_run

    found = rename_run(store, run, name)
    _show(found, f"{found.run_id} is now called {found.name}.", as_json)


@app.command()
def tag(
    run: OneRun,
    tags: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Tags to set.")] = None,
    remove: Annotated[list[str] | None, flag("Take this tag away. Repeatable.", "KEY")] = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Set or remove a run's tags."""
    from tidegauge.workflows.labelling import tag_run

    found = tag_run(store, run, tags or [], remove or ())
    now = " ".join(f"{key}={value}" for key, value in (found.tags or {}).items())
    _show(found, f"{found.title} now has {now or 'no tags'}.", as_json)


@app.command()
def note(
    run: OneRun,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="What happened.")],
    at: Annotated[
        str | None, flag("When: ISO 8601, +90s into the run, or 5m ago (now, or its start if it is over).", "TIME")
    ] = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Add a timed note, which shows on the run's charts and in its post-mortem."""
    from reports.words import moment
    from telemetry.units import iso
    from tidegauge.workflows.labelling import note_run

    found, at_s = note_run(store, run, text, at)
    _show(
        {"run_id": found.run_id, "at": iso(at_s), "text": text}, f"Noted on {found.title}, at {moment(at_s)}.", as_json
    )


@app.command()
def delete(
    references: Annotated[list[str], run_argument("Ids or names.", "RUN...")],
    yes: Annotated[bool, flag("Do not ask.", None, "--yes", "-y")] = False,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Delete runs and all their rows, for good."""
    from reports.render.console import say
    from reports.words import count
    from tidegauge.workflows.labelling import delete_runs

    def confirm(chosen: "list[ListedRun]") -> None:
        if yes:
            return
        for listed in chosen:
            say(f"{listed.run.run_id}  {listed.run.name or ''}  {count(listed.requests, 'request')}")
        print("Delete for good? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise BadInput("Nothing was deleted. Answer y, or add --yes.")

    deleted = delete_runs(store, references, confirm)
    _show(deleted, f"Deleted {count(len(deleted), 'run')}.", as_json)


@app.command()
def clients(
    run: Annotated[str | None, run_argument("An id or a name; by default every run.", "[RUN]")] = None,
    since: Annotated[str | None, flag("From this time: ISO 8601, or 24h ago.", "TIME")] = None,
    name: Annotated[
        list[str] | None,
        flag("Name a client; '${VARIABLE}=NAME' names the key in a variable. Repeatable.", "CLIENT=NAME"),
    ] = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """List who uses the server, and give them names."""
    from reports.documents.usage import usage_table
    from tidegauge.workflows.labelling import clients_of

    found = clients_of(store, run, since, name or ())
    _show(found, usage_table("client", found) if found else "No client has been recorded yet.", as_json)
