import resource

import pytest

import tidegauge
from support.processes import hold
from support.rows import plant, request
from telemetry.errors import BadInput
from telemetry.journal import journal_folder
from telemetry.store import db as store_db
from telemetry.store import migration
from telemetry.store.access import reading, writing


def test_a_later_migration_runs_once_and_an_older_program_then_refuses(cli, monkeypatch):
    with writing(cli.store) as db:
        plant(db, requests=[request(0)])
    with monkeypatch.context() as patch:
        for module in (store_db, migration):
            patch.setattr(module, "MIGRATIONS", [*module.MIGRATIONS, "ALTER TABLE requests ADD COLUMN extra INT"])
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
        tidegauge.run(tidegauge.Load("synthetic", gb10.target, users=1, requests=1), cli.store)
    assert cli.store.read_bytes() == before
    assert not journal_folder(cli.store).exists()


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.e2e
def test_a_run_loses_nothing_while_someone_holds_the_store(cli, gb10, read_only):
    with writing(cli.store):
        pass
    holder = hold(cli.store, read_only)
    report = cli.json(f"run synthetic --target {gb10.target} --users 2 --requests 6 --output-tokens 5")
    assert report["outcomes"] == {"ok": 6}
    assert f"PID {holder.pid}" in cli.error("runs", status=3)
    holder.communicate(b"\n")
    assert cli.sql("SELECT count(*) AS n FROM requests") == [{"n": 6}]


@pytest.mark.e2e
def test_a_full_disk_ends_the_run_with_one_message_and_keeps_earlier_data(cli, gb10):
    with writing(cli.store) as db:
        plant(db, requests=[request(0)])

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    command = f"run synthetic --target {gb10.target} --users 2 --duration 100s --output-tokens 20"
    assert "Free some disk space" in cli.error(command, status=3, preexec_fn=small_disk)
    assert [(run["status"], run["requests"] > 0) for run in cli.runs()] == [
        ("interrupted", True),
        ("finished", True),
    ]


@pytest.mark.e2e
def test_our_own_processes_wait_for_each_other(cli):
    with writing(cli.store) as db:
        plant(db, requests=[request(0)])
    with reading(cli.store):
        (cli.folder / "t.csv").write_text("sent_at,latency_ms\n1798000000,5\n")
        waiting = cli.start("import t.csv")
        assert "Waiting for another tidegauge" in waiting.stderr.readline()
    assert "Close" not in cli.finish(waiting).err
    assert len(cli.runs()) == 2
