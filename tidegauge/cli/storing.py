"""Commands that fill the store or read it raw."""

from pathlib import Path
from typing import Annotated

import typer

from telemetry.errors import BadInput, suggestion
from tidegauge.cli.options import (
    STORE,
    CaCert,
    DateOrder,
    Gpus,
    Host,
    Json,
    KeepText,
    Lasting,
    Name,
    Nodes,
    Port,
    ReplicaKeyEnv,
    Replicas,
    RunName,
    Store,
    Tags,
    flag,
)
from tidegauge.cli.output import finish, print_json

app = typer.Typer()
_SHOWN_ROWS = 1000
KeepAddresses = Annotated[bool, flag("Store visitors' addresses, not salted hashes.", None, "--keep-addresses")]


@app.command()
def runs(store: Store = STORE, as_json: Json = False) -> None:
    """List the runs, newest first."""
    from reports.documents.runs import runs_table
    from reports.render.terminal import make_console, table
    from reports.to_json import to_json
    from telemetry.figures.summary import run_listing
    from telemetry.store.access import reading

    with reading(store) as db:
        listing = run_listing(db)
    print_json(to_json(listing)) if as_json else make_console().print(table(runs_table(listing)))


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
        str | None, flag("csv, parquet, jsonl or hlog; by default, from the file's name.", "FORMAT", "--format")
    ] = None,
    store: Store = STORE,
) -> None:
    """Write a run's requests as CSV, Parquet or JSON Lines, or their latencies as an HdrHistogram log."""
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
        exporting.export(db, Scope((found.run_id,)), form, output)


@app.command("import")
def import_(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="FILE...", help="Logs, tables or events; gzip too; - for stdin.")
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
    from dashboards.terminal import progress_line
    from reports.documents.imported import import_document
    from tidegauge.workflows.importing import ImportFlags, import_into_store

    flags = ImportFlags(
        into=into, name=name, tags=tag or (), target=target, timezone=timezone, date_order=date_order,
        columns=columns or (), log_format=log_format, keep_addresses=keep_addresses, host=host,
        prometheus=prometheus, since=since, until=until,
    )  # fmt: skip
    with progress_line() as progress:
        result = import_into_store(files or [], store, flags, progress)
    finish(result, import_document(result), as_json)


@app.command()
def watch(
    replica: Replicas = None,
    node: Nodes = None,
    gpu: Gpus = None,
    target: Annotated[str | None, flag("The FPGA server, for its stats; or the proxy, only as a label.", "URL")] = None,
    duration: Lasting = None,
    name: Name = None,
    tag: Tags = None,
    ca_cert: CaCert = None,
    replica_key_env: ReplicaKeyEnv = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Scrape replicas, hosts and GPUs once a second, sending no load."""
    from tidegauge.workflows import observing
    from tidegauge.workflows.watched import Watched

    _report_on(
        observing.watch(
            Watched(replica or [], node or [], gpu or []),
            target,
            observing.ObserverOptions(store, duration, name, tag or [], ca_cert, replica_key_env),
        ),
        store,
        as_json,
    )


@app.command()
def record(
    target: Annotated[str, flag("The real server.", "URL")],
    port: Port = 8070,
    host: Host = "127.0.0.1",
    replica: Replicas = None,
    node: Nodes = None,
    gpu: Gpus = None,
    duration: Lasting = None,
    name: Name = None,
    tag: Tags = None,
    ca_cert: CaCert = None,
    replica_key_env: ReplicaKeyEnv = None,
    keep_text: KeepText = False,
    keep_addresses: KeepAddresses = False,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Pass real traffic through to the server, storing a row for each request."""
    from tidegauge.workflows import observing
    from tidegauge.workflows.watched import Watched

    options = observing.ObserverOptions(store, duration, name, tag or [], ca_cert, replica_key_env)
    _report_on(
        observing.record(
            target, host, port, Watched(replica or [], node or [], gpu or []), options, keep_text, keep_addresses
        ),
        store,
        as_json,
    )


def _report_on(run_id: str, store: Path, as_json: bool) -> None:
    from reports.documents.report import report_document
    from telemetry.results import Verdict
    from tidegauge.workflows.reporting import read_report

    report, _ = read_report(run_id, store)
    finish(report, report_document(report), as_json, None if report.figures.has_data else Verdict.UNKNOWN)
