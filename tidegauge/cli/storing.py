"""Commands that fill the store or read it raw."""

from pathlib import Path
from typing import Annotated

import typer

from telemetry.errors import BadInput, suggestion
from tidegauge.cli.options import (
    STORE,
    DateOrder,
    Json,
    KeepAddresses,
    Name,
    RunName,
    Store,
    Tags,
    flag,
)
from tidegauge.cli.output import finish, print_json

app = typer.Typer()
_SHOWN_ROWS = 1000


@app.command()
def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SELECT statement.")],
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Query the store, read-only."""
    from reports.blocks import Table
    from reports.render.terminal import make_console, table
    from tidegauge.workflows.reporting import run_query

    names, rows = run_query(query, store)
    if as_json:
        print_json(rows)
        return
    cells = [["NULL" if value is None else str(value) for value in row.values()] for row in rows[:_SHOWN_ROWS]]
    console = make_console()
    if not console.is_terminal:
        console.width = 10_000
    console.print(table(Table(names, cells)))
    if len(rows) > _SHOWN_ROWS:
        print(f"The first {_SHOWN_ROWS:,} of {len(rows):,} rows. --json gives them all.")


@app.command()
def export(
    run: RunName = None,
    output: Annotated[
        Path | None, flag("The file to write; by default, standard output.", "FILE", "--output", "-o")
    ] = None,
    form: Annotated[
        str | None, flag("csv, parquet, jsonl, hlog or run; by default, from the file's name.", "FORMAT", "--format")
    ] = None,
    store: Store = STORE,
) -> None:
    """Write a run's requests as CSV, Parquet or JSON Lines, their latencies as an .hlog, or all of it as a .tgrun."""
    from telemetry import export as exporting
    from telemetry.figures.scope import Scope
    from telemetry.store.access import reading_run

    known = list(dict.fromkeys(exporting.FORMATS.values()))
    form = (form or (exporting.FORMATS.get(output.suffix.lower(), "") if output else "csv")).lower()
    if form not in known:
        raise BadInput(f"--format: say which format to write. {suggestion(form, known)}")
    if output and output.resolve() == store.resolve():
        raise BadInput("--output is the store itself. Name another file.")
    with reading_run(store, run) as (db, found):
        exporting.export(db, Scope(found.run_ids), form, output)


@app.command("import")
def import_(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE...", help="Logs, tables, events or a .tgrun; gzip too; - for stdin."),
    ] = None,
    prometheus: Annotated[str | None, flag("Backfill replicas', GPUs' and hosts' readings from it.", "URL")] = None,
    since: Annotated[str | None, flag("Backfill from this time, or 24h ago; else the files' span.", "TIME")] = None,
    until: Annotated[str | None, flag("Backfill up to this time (now).", "TIME")] = None,
    into: Annotated[str | None, flag("Add to this run, instead of making one.", "RUN")] = None,
    name: Name = None,
    tag: Tags = None,
    target: Annotated[str | None, flag("The server that the files are about, to find its ceiling.", "URL")] = None,
    timezone: Annotated[str | None, flag("The zone of times that name none (UTC).", "ZONE")] = None,
    date_order: DateOrder = None,
    columns: Annotated[
        list[str] | None, flag("A table's own name for a column. Repeatable.", "OURS=THEIRS", "--map")
    ] = None,
    log_format: Annotated[str | None, flag("The access log's nginx log_format string.", "FORMAT")] = None,
    host: Annotated[str | None, flag("What to call the replica or GPU host whose logs these are.", "NAME")] = None,
    keep_addresses: KeepAddresses = False,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Make one run from logs, request tables, events and Prometheus."""
    from reports.documents.imported import import_document
    from reports.render.console import progress_line
    from tidegauge.workflows.importing import ImportFlags, import_into_store
    from tidegauge.workflows.labelling import say_if_name_is_taken

    flags = ImportFlags(
        into=into, name=name, tags=tag or (), target=target, timezone=timezone, date_order=date_order,
        columns=columns or (), log_format=log_format, keep_addresses=keep_addresses, host=host,
        prometheus=prometheus, since=since, until=until,
    )  # fmt: skip
    with progress_line() as progress:
        result = import_into_store(files or [], store, flags, progress)
    if result.added and not into:
        say_if_name_is_taken(store, result.name, result.run_id)
    finish(result, import_document(result), as_json)
