import itertools

import pytest

import tidegauge
from support.rows import T0, request
from telemetry.journal import JournalWriter, journal_folder, journal_path
from telemetry.records import Batch, Connection, Run, Tick
from telemetry.store import loader
from telemetry.store.access import reading
from telemetry.store.loader import load_run


def open_journal(store):
    return JournalWriter(journal_path(store, "r1"), Batch(run=Run("r1", "run", T0, "running")))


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


@pytest.mark.e2e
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
