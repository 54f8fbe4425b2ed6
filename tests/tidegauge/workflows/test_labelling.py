"""Renaming, tagging, noting, deleting and carrying runs."""

import contextlib
import io
import json
import zipfile

import pytest

import tidegauge
from support.rows import T0, plant, request
from telemetry.journal import JournalWriter, journal_path
from telemetry.records import Batch, Event, GpuSample, Run, RunSource, RunStatus, Sample
from telemetry.store.access import writing
from telemetry.store.db import in_memory
from telemetry.store.labels import name_clients
from telemetry.store.schema import RUN_TABLES


@pytest.fixture(autouse=True)
def two_runs(cli):
    with writing(cli.store) as db:
        name_clients(db, {"key-1": "alice"})
        for n, name in enumerate(("a", "b")):
            plant(
                db,
                f"id-{name}",
                {"name": name, "created_at": T0 + n, "tags": {"box": name}, "server": {"version": "1"}},
                requests=[request(s, client="key-1") for s in range(60)],
                samples=[Sample(T0 + s, "r", True, running=1, other_signals={"x": s}) for s in range(60)],
                gpu_samples=[GpuSample(T0, "h", 0, clock_mhz=1)],
                events=[Event(T0 + 5, "events", "note", "deployed")],
            )


def names(cli, flags=""):
    return [run["name"] for run in cli.json(f"runs {flags}")]


@pytest.mark.e2e
def test_tags_and_names(cli):
    cli.here("tag a build=7 good=yes")
    cli.here("tag a --remove good")
    assert (names(cli, "--tag build=7 --tag box"), names(cli, "--tag good"), names(cli, "--tag box=b")) == (
        ["a"],
        [],
        ["b"],
    )
    assert "still points to the newer run id-b" in cli.here("rename id-a b").err
    cli.here("rename id-a first")
    assert names(cli) == ["b", "first"]
    assert "key=value" in cli.here("tag b oops", status=2).err


@pytest.mark.e2e
def test_a_live_run_keeps_its_new_name_and_cannot_be_deleted(cli):
    run = Run("live", RunSource.WATCH, T0 + 9, RunStatus.RUNNING, "old")
    with contextlib.closing(JournalWriter(journal_path(cli.store, "live"), Batch(run=run))) as journal:
        cli.here("rename old new")
        assert "still going" in cli.here("delete new --yes", status=2).err
        run.status = RunStatus.FINISHED
        journal.append(Batch(run=run))
    assert cli.runs()[0].items() >= {"name": "new", "status": "finished"}.items()


@pytest.mark.e2e
def test_a_note_shows_on_the_charts_as_text(cli):
    cli.here("note a --at +30s", "new <b>build</b>")
    cli("report a --html r.html")
    assert "new &lt;b&gt;build&lt;/b&gt;</text>" in (cli.folder / "r.html").read_text()
    assert "outside the run" in cli.here("note a late --at +1h", status=2).err


@pytest.mark.parametrize(("answer", "left"), [("y\n", ["b"]), ("\n", ["b", "a"]), ("", ["b", "a"])])
def test_deleting_asks_first(cli, monkeypatch, answer, left):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    assert "id-a  a  60 requests" in cli.here("delete a", status=0 if answer == "y\n" else 2).err
    assert names(cli) == left
    assert all(len(cli.sql(f"SELECT DISTINCT run_id FROM {table}")) == len(left) for table in ("samples", "requests"))


def test_every_table_of_a_run_is_known():
    tables = in_memory().tuples("SELECT table_name FROM duckdb_columns() WHERE column_name = 'run_id'")
    assert {table for (table,) in tables} == set(RUN_TABLES)


@pytest.mark.e2e
def test_one_file_carries_a_whole_run(cli):
    cli("export a -o a.tgrun")
    other = cli.folder / "other.duckdb"
    assert [cli.json(f"import a.tgrun --store {other}")["added"] for _ in range(2)] == [124, 0]
    for table in RUN_TABLES:
        assert tidegauge.sql(f"FROM {table} ORDER BY ALL", other) == cli.sql(
            f"FROM {table} WHERE run_id = 'id-a' ORDER BY ALL"
        )
    assert tidegauge.report("a", other) == tidegauge.report("a", cli.store)


@pytest.mark.parametrize("damage", ["cut short", "newer", "not parquet"])
def test_a_damaged_or_newer_file_adds_nothing(cli, damage):
    cli("export a -o a.tgrun")
    whole, path = (cli.folder / "a.tgrun").read_bytes(), cli.folder / "bad.tgrun"
    changed = {
        "newer": {"tidegauge-run.json": json.dumps({"schema_version": 999, "run_id": "id-a"})},
        "not parquet": {"samples.parquet": "words"},
    }
    with zipfile.ZipFile(io.BytesIO(whole)) as source, zipfile.ZipFile(path, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, changed.get(damage, {}).get(name) or source.read(name))
    if damage == "cut short":
        path.write_bytes(whole[: len(whole) // 2])
    said = cli.error("import bad.tgrun --store other.duckdb")
    assert ("newer tidegauge" if damage == "newer" else "bad.tgrun is damaged") in said
    assert cli.json("runs --store other.duckdb") == []
