"""The second promise: what a release stored opens whole."""

import json

import duckdb
import pytest

from released.kept import FIRST, LATEST, RELEASES, unpack, unpack_store
from support.paths import CAPTURES
from support.processes import hold
from support.servers import post, recorder, scripted, stop
from telemetry.importers.formats import LOG_FORMATS, events

# Migrations rewrite these columns, and the tests below say how. Every other value must be as it was.
REWRITTEN = {
    "requests": {"worker", "client", "visitor", "request_id", "log_key"},
    "other_requests": {"request_id", "log_key"},
    "events": {"text"},
    "client_names": {"client"},
    "imports": {"reader", "unfinished_id"},
    "results": {"figures"},
}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def old_store(release, folder):
    unpack_store(release, folder / "old.duckdb")
    return duckdb.connect(folder / "old.duckdb")


def rows_lost(store, table, where):
    names = {column for column, *_ in store.execute(f"DESCRIBE {table}").fetchall()} - REWRITTEN.get(table, set())
    kept = ", ".join(f'"{name}"' for name in names)
    return store.execute(
        f"SELECT {kept} FROM {table} WHERE {where} EXCEPT ALL SELECT {kept} FROM new.{table}"
    ).fetchall()


@each_release
@pytest.mark.e2e
def test_every_row_of_a_store_is_kept(cli, release):
    unpack_store(release, cli.store)
    cli("runs")
    with old_store(release, cli.folder) as store:
        store.execute(f"ATTACH '{cli.store}' AS new (READ_ONLY)")
        tables = {table for (table,) in store.execute("SHOW TABLES").fetchall()} - {"meta"}
        for table in tables:
            where = "code != 'other_request'" if table == "events" else "true"  # those become rows of their own table
            assert rows_lost(store, table, where) == [], table
        others = "SELECT run_id, ts FROM events WHERE code = 'other_request'"
        assert store.execute(f"{others} EXCEPT SELECT run_id, sent_at FROM new.other_requests").fetchall() == []
    assert "requests" in tables


@pytest.mark.e2e
@each_release
def test_every_run_has_its_report_even_if_its_rows_were_pruned(cli, release):
    unpack(release, cli.folder)
    for run in cli.runs():
        report = cli.json("report", run["run_id"], status=(0, 1, 3))
        assert report["run"]["run_id"] == run["run_id"]
        cli("report", run["run_id"], status=(0, 1, 3))


@each_release
def test_every_request_in_a_journal_is_loaded_once(cli, release):
    unpack(release, cli.folder)
    for journal in (release / "journal").glob("*.main.jsonl"):
        batches = [json.loads(line) for line in journal.read_text().splitlines()]
        written = [request["request_id"] for batch in batches for request in batch.get("requests", ())]
        loaded = cli.sql(f"SELECT request_id FROM requests WHERE run_id = '{journal.name.split('.')[0]}'")
        loaded = [row["request_id"] for row in loaded]
        assert written and set(written) <= set(loaded) and len(loaded) == len(set(loaded))


@pytest.mark.parametrize("file", sorted(LATEST.glob("*.tgrun")), ids=lambda file: file.name)
def test_a_tgrun_file_imports_with_every_row(cli, file):
    cli("import", file)
    with old_store(LATEST, cli.folder) as store:
        store.execute(f"ATTACH '{cli.store}' AS new (READ_ONLY)")
        for table in ("requests", "events", "ticks", "samples"):
            assert rows_lost(store, table, "run_id IN (SELECT run_id FROM new.runs)") == []
    assert [run["name"] for run in cli.runs()] == [file.stem]
    assert b"@example.com" not in cli.store.read_bytes()


@each_release
def test_the_salt_and_personal_names_leave_the_file(cli, release):
    with old_store(release, cli.folder) as store:
        [(salt,)] = store.execute("SELECT visitor_salt FROM meta").fetchall()
    assert salt.encode() in (cli.folder / "old.duckdb").read_bytes()
    unpack(release, cli.folder)
    cli("runs")
    assert not any(text.encode() in cli.store.read_bytes() for text in (salt, "@example.com", "203.0.113.77"))
    assert salt in (cli.folder / "tidegauge.duckdb.salt").read_text()


@pytest.mark.e2e
def test_an_imported_key_has_the_hash_that_it_had_and_can_be_named(cli):
    unpack(LATEST, cli.folder)
    call = {"request_id": "new", "call_type": "acompletion", "api_key": "made-up-key-1", "status": "success"}
    times = {"startTime": "2026-03-05T02:00:00Z", "endTime": "2026-03-05T02:00:01Z"}
    (cli.folder / "later.jsonl").write_text(json.dumps(call | times))
    cli("import later.jsonl --name later")
    cli("clients --name ${KEY}=alice", env={"KEY": "made-up-key-1"})
    assert list(cli.json("report later")["by_client"]) == ["alice"]
    assert cli.json("report spend")["by_client"]["alice"]["requests"] == 2


@pytest.mark.e2e
def test_an_imported_visitor_has_the_hash_that_it_had(cli):
    unpack(LATEST, cli.folder)
    line = (CAPTURES / "nginx/quick-restart-access-combined.log").read_text().splitlines()[0]
    (cli.folder / "later.log").write_text(line.replace("2026", "2027") + "\n")
    cli("import later.log --name later")
    visitors = "SELECT DISTINCT visitor FROM requests JOIN runs USING (run_id) WHERE name = '{}'"
    assert cli.sql(visitors.format("later"))[0] in cli.sql(visitors.format("combined"))


@pytest.mark.e2e
def test_a_log_that_a_release_imported_adds_no_row_twice(cli):
    unpack(LATEST, cli.folder)
    log = (CAPTURES / "nginx/quick-restart-access-combined.log").read_text()
    (cli.folder / "grown.log").write_text(log + log.splitlines()[-1].replace("04:17", "04:18") + "\n")
    cli("import grown.log --into combined")
    assert cli.json("report combined")["requests"] == 66 + 1


@pytest.mark.e2e
def test_recorded_clients_keep_their_names(cli):
    unpack(LATEST, cli.folder)
    with scripted() as server:
        process, port = recorder(cli, server.url, "--name later")
        post(port, Authorization="Bearer made-up-key-1").read()
        post(port, b'{"messages": [], "user": "ada@example.com"}').read()
        assert stop(cli, process)["by_client"].keys() == {"alice", "Ada"}
    assert cli.json("report recorded")["by_client"].keys() == {"alice", "Ada", "batch"}


def test_the_migration_moves_provenance_out_of_the_worker_column(cli):
    unpack(FIRST, cli.folder)
    by_run = cli.sql(
        """SELECT DISTINCT name, log_role, length(log_key) AS key, worker FROM requests JOIN runs USING (run_id)
        WHERE name IN ('logs', 'table', 'outage') ORDER BY name"""
    )
    assert [tuple(row.values()) for row in by_run] == [
        ("logs", "proxy_access", 16, None),
        ("outage", None, None, "w0"),
        ("table", None, None, None),
    ]
    roles = cli.sql("SELECT DISTINCT format, log_role FROM imports")
    assert {row["format"]: row["log_role"] for row in roles} == {
        **{log.name: log.role for log in (*LOG_FORMATS, events.FORMAT) if log.name in {row["format"] for row in roles}},
        "request table (jsonl)": "request_table",
    }


@pytest.mark.e2e
def test_a_released_store_that_a_viewer_holds_is_read_through_a_copy(cli):
    unpack_store(FIRST, cli.store)
    before, holder = cli.store.read_bytes(), hold(cli.store, read_only=True)
    assert cli.json("report before")["requests"] == 452
    holder.communicate(b"\n")
    assert cli.store.read_bytes() == before
