import csv
import io
import itertools
import json
import resource
import subprocess
import sys

import duckdb
import pytest
from hdrh.histogram import HdrHistogram
from hdrh.log import HistogramLogReader

import tidegauge
from support.rows import T0, plant, request
from telemetry.errors import BadInput
from telemetry.journal import JournalWriter, journal_folder, journal_path
from telemetry.records import Batch, Connection, Run, Tick
from telemetry.store import db as store_db
from telemetry.store import loader
from telemetry.store.access import reading, writing
from telemetry.store.loader import load_run


def open_journal(store):
    return JournalWriter(journal_path(store, "r1"), Batch(run=Run("r1", "run", T0, "running")))


def hold(store, read_only=False):
    code = f"import duckdb; c = duckdb.connect({str(store)!r}, read_only={read_only}); print(flush=True); input()"
    holder = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=-3)
    holder.stdout.readline()
    return holder


def test_loading_a_growing_journal_doubles_nothing_and_a_crash_cancels_what_was_open(cli):
    journal, first, second = open_journal(cli.store), request(0), request(1, None, "cancelled", worker="w")
    journal.append(Batch(opened=[first, second], connections=[Connection("c", T0)]))
    with reading(cli.store) as db:
        assert (db.value("SELECT status FROM runs"), db.value("SELECT count(*) FROM requests")) == ("running", 0)
    tick = Tick("w", T0 + 4, 250, 0, 0, 0, 1, True)
    journal.append(Batch(requests=[first], ticks=[tick], connections=[Connection("c", T0, closed_at=T0 + 1)]))
    for _ in range(2):
        with reading(cli.store) as db:
            assert db.value("SELECT count(*) FROM requests") == 1
    journal.close()
    with reading(cli.store) as db:
        assert db.value("SELECT list((outcome, latency_ms) ORDER BY sent_at) FROM requests") == [
            ("ok", 100),
            ("cancelled", 3000),
        ]
        assert db.value("SELECT list(closed_at IS NOT NULL) FROM connections") == [True]
        assert db.value("SELECT status FROM runs") == "interrupted"
    assert not list(journal_folder(cli.store).iterdir())


def test_a_long_journal_loads_in_parts(cli, monkeypatch):
    monkeypatch.setattr(loader, "CHUNK_BYTES", 300)
    journal, rows = open_journal(cli.store), [request(n) for n in range(9)]
    for row, after in itertools.pairwise(rows):
        journal.append(Batch(requests=[row], opened=[after]))
    journal.close()
    assert tidegauge.report(store=cli.store)["outcomes"] == {"ok": 8, "cancelled": 1}
    assert "interrupted" in cli("runs").out


def test_a_journal_cut_at_every_byte_loads_its_whole_lines(tmp_path, db):
    journal = open_journal(tmp_path / "s")
    journal.append(Batch(requests=[request(0)]))
    journal.close()
    whole = journal.path.read_bytes()
    for cut in range(len(whole) + 1):
        path = tmp_path / f"cut{cut}.main.jsonl"
        path.write_bytes(whole[:cut])
        assert load_run(db, f"cut{cut}", [path])
    loaded = {table: db.value(f"SELECT count(*) FROM {table}") for table in ("runs", "requests", "events")}
    assert loaded == {"runs": len(whole) - whole.index(b"\n"), "requests": 1, "events": len(whole) - 2}


def test_a_newer_journal_is_left_alone(cli):
    path = journal_path(cli.store, "r1")
    path.parent.mkdir()
    path.write_text('{"format": 99}\n')
    assert "newer tidegauge" in cli.error("runs")
    assert path.exists()


def test_a_later_migration_runs_once_and_an_older_program_then_refuses(cli, monkeypatch):
    with writing(cli.store) as db:
        plant(db, requests=[request(0)])
    with monkeypatch.context() as patch:
        patch.setattr(store_db, "MIGRATIONS", [*store_db.MIGRATIONS, "ALTER TABLE requests ADD COLUMN extra INT"])
        for _ in range(2):
            with reading(cli.store) as db:
                assert db.rows("SELECT extra FROM requests") == [{"extra": None}]
    with pytest.raises(BadInput, match="newer tidegauge"), reading(cli.store):
        pass


def test_the_file_is_in_a_storage_version_that_duckdb_1_opens(cli):
    with writing(cli.store) as db:
        plant(db, requests=[request(0)])
    assert int.from_bytes(cli.store.read_bytes()[12:20], "little") == 64


@pytest.mark.parametrize("harm", ["garbage", "empty", "cut", "newer", "foreign"])
def test_a_bad_store_is_refused_untouched_before_any_load(cli, gb10, harm):
    with writing(cli.store) as db:
        plant(db, requests=[request(0)])
        db.execute({"newer": "UPDATE meta SET schema_version = 99", "foreign": "DROP TABLE meta"}.get(harm, "SELECT 1"))
    whole = cli.store.read_bytes()
    cli.store.write_bytes(before := {"garbage": b"hello" * 99, "empty": b"", "cut": whole[:20_000]}.get(harm, whole))
    with pytest.raises(BadInput, match=r"tidegauge\.duckdb"):
        tidegauge.run(tidegauge.Load("synthetic", gb10["target"], users=1, requests=1), cli.store)
    assert cli.store.read_bytes() == before
    assert not journal_folder(cli.store).exists()


@pytest.mark.parametrize("read_only", [False, True])
def test_a_run_loses_nothing_while_someone_holds_the_store(cli, gb10, read_only):
    with writing(cli.store):
        pass
    holder = hold(cli.store, read_only)
    report = cli.json(f"run synthetic --target {gb10['target']} --users 2 --requests 6 --output-tokens 5")
    assert report["outcomes"] == {"ok": 6}
    assert f"PID {holder.pid}" in cli.error("runs", status=3)
    holder.communicate(b"\n")
    assert cli.sql("SELECT count(*) AS n FROM requests") == [{"n": 6}]


def test_a_full_disk_ends_the_run_with_one_message_and_keeps_earlier_data(cli, gb10):
    with writing(cli.store) as db:
        plant(db, requests=[request(0)])

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    command = f"run synthetic --target {gb10['target']} --users 2 --duration 100s --output-tokens 20"
    assert "Free some disk space" in cli.error(command, status=3, preexec_fn=small_disk)
    assert [(run["status"], run["requests"] > 0) for run in cli.runs()] == [
        ("interrupted", True),
        ("finished", True),
    ]


def test_sql_reads_the_store_and_nothing_else(cli):
    with writing(cli.store) as db:
        plant(db, requests=[request(0, error="\x1b[31m[bold]red")])
    assert cli.json("sql", "SELECT sent_at, 1.5 AS x, 'nan'::DOUBLE AS x FROM requests") == [
        {"sent_at": "2026-12-23T04:26:40+00:00", "x": 1.5, "x_3": None}
    ]
    assert "\ufffd[31m[bold]red" in cli("sql", "SELECT error FROM requests").out
    (cli.folder / "a.csv").write_text("a\n1\n")
    for query in ("DELETE FROM requests", "COPY requests TO 'x.csv'", "FROM 'a.csv'", "SELECT 1; SELECT 2", "SELEC"):
        assert cli.error("sql", query).startswith("Error:")
    assert not (cli.folder / "x.csv").exists()


def test_exports(cli):
    with writing(cli.store) as db:
        plant(db, requests=[request(0, 1.5, error="=1+1"), request(2.25, 9e7)])
    rows = list(csv.DictReader(io.StringIO(cli("export").out)))
    assert [(row["latency_ms"], row["error"]) for row in rows] == [("1.5", "'=1+1"), ("90000000.0", "")]
    assert json.loads(cli("export --format jsonl").out.splitlines()[1])["sent_at"] == "2026-12-23T04:26:42.250000+00:00"
    cli("export -o a.parquet")
    assert duckdb.sql(f"SELECT count(*) FROM '{cli.folder}/a.parquet'").fetchall() == [(2,)]
    cli("export -o a.hlog")
    total = HdrHistogram(1, 10**11, 3)
    reader = HistogramLogReader(str(cli.folder / "a.hlog"), total)
    while reader.add_next_interval_histogram(total):
        pass
    assert (total.get_total_count(), total.get_min_value()) == (2, 1500)
