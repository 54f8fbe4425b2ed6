"""`tidegauge import`."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from loadgen.target import shown_url
from telemetry.errors import BadInput
from telemetry.figures.scope import Scope
from telemetry.figures.series import extent
from telemetry.files.times import TimeReader, parse_date_order, parse_zone, zone_name
from telemetry.importers import history, merge
from telemetry.importers.formats import ACCESS_LOG, FPGA_LOG, ROTATION_LOG, Source, detect
from telemetry.importers.nginx import compile_format
from telemetry.importers.staging import Account, Options, open_staging
from telemetry.importers.table_rows import parse_mapping
from telemetry.records import Run
from telemetry.store.access import find_run, writing
from telemetry.store.db import Db, in_memory
from tidegauge.load import DEFAULT_STORE
from tidegauge.planning import new_run, parse_tags

_MEMORY_LIMIT = "560MiB"


def import_files(
    files: Sequence[str | Path],
    store: str | Path = DEFAULT_STORE,
    *,
    into: str | None = None,
    name: str | None = None,
    tag: Sequence[str] = (),
    target: str | None = None,
    timezone: str | None = None,
    date_order: str | None = None,
    columns: Sequence[str] = (),
    log_format: str | None = None,
    keep_addresses: bool = False,
    progress: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """All the files go into one run, or none does. Returns what `import --json` prints."""
    times = TimeReader(parse_zone(timezone or "UTC"), parse_date_order(date_order))
    options = Options(times, timezone is not None, parse_mapping(list(columns)), log_format, progress=progress)
    tags = parse_tags(list(tag))
    if log_format:
        compile_format(log_format)
    scratch = in_memory()
    # Access logs first: they lend the error log their zone, and other tables of the same requests defer to them.
    sources = sorted((detect(Path(file), options, scratch) for file in files), key=lambda s: s.format != ACCESS_LOG)
    with writing(Path(store)) as db:
        db.execute(f"SET memory_limit = '{_MEMORY_LIMIT}'")
        options.visitor_salt = None if keep_addresses else db.value("SELECT visitor_salt FROM meta")
        identities = [history.identify(db, source.path) for source in sources]
        run = find_run(db, into) if into else _earlier_run(db, identities, name)
        accounts = [Account(str(source.path), source.format) for source in sources]
        staged = []
        for number, (source, identity, account) in enumerate(zip(sources, identities, accounts, strict=True)):
            earlier = identity.read_with(run.run_id) if run else {}
            _refuse_another_reading(source, earlier, options)
            if run is None or not identity.is_unchanged_in(run.run_id):
                _stage(db, source, identity, account, options, earlier)
                staged.append(number)
                if run is None and "parquet" in source.format and (run_id := history.rewritten_run(db, account)):
                    run = find_run(db, run_id) if name in (None, find_run(db, run_id).name) else None
        if run is None and not any(account.rows for account in accounts):
            raise BadInput(
                f"There is nothing to import in {', '.join(map(str, files))}: no inference requests or events."
            )
        run = run or new_run("import", name, [])
        assumed_zone = next(filter(None, (account.read_with.get("--timezone") for account in accounts)), None)
        with db.transaction():
            for number in staged:
                progress(f"{sources[number].path.name}: storing")
                replaced = history.remember(db, run.run_id, identities[number], accounts[number])
                accounts[number].added = (
                    merge.merge(db, run, accounts[number], sources[number].format == ACCESS_LOG) - replaced
                )
            merge.mark_dead_streams(db, run.run_id)
            if run.source == "import":
                _describe(db, run, sources, tags, target, assumed_zone)
    return {
        "run_id": run.run_id,
        "name": run.name,
        "added": sum(account.added for account in accounts),
        "assumed_timezone": assumed_zone,
        "files": [_shown(account) | {"unchanged": n not in staged} for n, account in enumerate(accounts)],
    }


def _flags(source: Source, options: Options) -> dict[str, str]:
    mapping = ",".join(map("=".join, sorted(options.columns.items()))) if "table" in source.format else ""
    return {"--timezone": zone_name(options.times.zone), "--map": mapping}


def _refuse_another_reading(source: Source, earlier: dict[str, str], options: Options) -> None:
    """Its rows would come out different, and be stored beside the old ones."""
    for flag, value in _flags(source, options).items():
        if earlier.get(flag, value) != value and (options.zone_given or flag != "--timezone"):
            raise BadInput(
                f"{source.path} was imported before, with {flag} {earlier[flag] or 'left out'}. "
                "Give the same again, or read it afresh into a new run with a new --name."
            )


def _stage(
    db: Db, source: Source, identity: history.Identity, account: Account, options: Options, earlier: dict[str, str]
) -> None:
    times, usual_zone = options.times, options.times.zone
    options.progress(f"{source.path.name}: reading")
    times.assumed_zone = False
    if "--timezone" in earlier:
        times.zone = parse_zone(earlier["--timezone"])
    open_staging(db, account)
    source.stage(db, account, identity.last_line_open)
    account.refuse_if_mostly_bad()
    account.read_with = _flags(source, options)
    if not times.assumed_zone:
        del account.read_with["--timezone"]
    if "--timezone" in earlier:
        times.zone = usual_zone


def _shown(account: Account) -> dict[str, Any]:
    fields = dataclasses.asdict(account)
    return {key: fields[key] for key in fields if key not in ("last_request_id", "ids_are_unique", "read_with")}


def _earlier_run(db: Db, identities: list[history.Identity], name: str | None) -> Run | None:
    """A new --name asks for a new run."""
    runs = (find_run(db, row["run_id"]) for identity in identities for row in identity.earlier)
    return next((run for run in runs if name in (None, run.name)), None)


def _describe(
    db: Db, run: Run, sources: list[Source], tags: dict[str, str], target: str | None, assumed_zone: str | None
) -> None:
    scope = Scope((run.run_id,))
    started_s, ended_s = extent(db, scope) or (run.started_at, run.ended_at)
    formats, notes = {source.format for source in sources}, set((run.settings or {}).get("notes", ()))
    if assumed_zone:
        notes.add(f"Times without a zone were read as {assumed_zone}.")
    is_fpga = formats & {FPGA_LOG, ROTATION_LOG} or db.first(f"FROM {scope.requests} WHERE infer_ms NOT NULL LIMIT 1")
    described = msgspec.structs.replace(
        run,
        status="finished",
        started_at=started_s,
        ended_at=ended_s,
        target=shown_url(target) if target else run.target,
        protocol=run.protocol or ("fpga" if is_fpga else "openai" if ACCESS_LOG in formats else None),
        simulated=run.simulated or any(source.simulated for source in sources),
        tags=(run.tags or {}) | tags,
        settings={"notes": sorted(notes)},
    )
    db.execute("DELETE FROM runs WHERE run_id = ?", run.run_id)
    db.insert("runs", run.run_id, [described])
