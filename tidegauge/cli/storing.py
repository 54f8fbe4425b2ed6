"""Commands that fill the store or read it raw."""

from pathlib import Path
from typing import Annotated

import typer

from telemetry.errors import BadInput, suggestion
from tidegauge.cli.options import STORE, Json, RunName, Store, flag
from tidegauge.cli.output import print_json

app = typer.Typer()
_SHOWN_ROWS = 1000


@app.command()
def runs(store: Store = STORE, as_json: Json = False) -> None:
    """List the runs, newest first."""
    from reports.pages import runs_table
    from reports.render.terminal import make_console, table
    from telemetry.figures.summary import run_listing
    from telemetry.store.access import reading

    with reading(store) as db:
        listing = run_listing(db)
    print_json(listing) if as_json else make_console().print(table(runs_table(listing)))


@app.command()
def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SELECT statement.")],
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Query the store, read-only."""
    from reports.document import Table
    from reports.render.terminal import make_console, table
    from telemetry.store.access import reading
    from telemetry.store.query import read_only_query

    with reading(store) as db:
        names, rows = read_only_query(db, query)
    if as_json:
        print_json(rows)
        return
    cells = [["NULL" if value is None else str(value) for value in row.values()] for row in rows[:_SHOWN_ROWS]]
    console = make_console()
    if not console.is_terminal:
        console.width = 10_000
    console.print(table(Table(names, [list(row) for row in cells])))
    if len(rows) > _SHOWN_ROWS:
        print(f"The first {_SHOWN_ROWS:,} of {len(rows):,} rows. --json gives them all.")


@app.command()
def export(
    run: RunName = None,
    output: Annotated[
        Path | None, flag("The file to write; by default, standard output.", "FILE", "--output", "-o")
    ] = None,
    form: Annotated[
        str | None, flag("csv, parquet, jsonl or hlog; by default, from the file's name.", "FORMAT", "--format")
    ] = None,
    store: Store = STORE,
) -> None:
    """Write a run's requests as CSV, Parquet or JSON Lines, or their latencies as an HdrHistogram log."""
    from telemetry.figures.scope import Scope
    from telemetry.store import export as exporting
    from telemetry.store.access import reading_run

    known = list(dict.fromkeys(exporting.FORMATS.values()))
    form = (form or (exporting.FORMATS.get(output.suffix.lower(), "") if output else "csv")).lower()
    if form not in known:
        raise BadInput(f"--format: say which format to write. {suggestion(form, known)}")
    if output and output.resolve() == store.resolve():
        raise BadInput("--output is the store itself. Name another file.")
    with reading_run(store, run) as (db, found):
        exporting.export(db, Scope((found.run_id,)), form, output)
