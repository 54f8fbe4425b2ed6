import contextlib
import fcntl
import random
import shutil
import threading
import time

import duckdb
import pytest

import tidegauge
from dashboards.site.live_runs import LiveRuns
from dashboards.site.metrics import LiveMetrics
from support.rows import T0, request
from telemetry import journal as journals
from telemetry.errors import CannotMeasure
from telemetry.journal import JournalWriter, is_live, journal_folder, journal_path
from telemetry.records import Batch, Run
from telemetry.store.access import check_store, reading
from telemetry.trimming import KEPT_S, Trimmer
from tidegauge.workflows import upkeep


@pytest.fixture
def journal(cli):
    run = Run("r1", "record", T0, "running", started_at=T0)
    writer = JournalWriter(journal_path(cli.store, "r1"), Batch(run=run))
    yield writer
    with contextlib.suppress(OSError):
        if is_live(writer.path):
            writer.close()


def stored_ids(store):
    with reading(store) as db:
        return db.value("SELECT coalesce(list(request_id ORDER BY sent_at), []) FROM requests")


def trim(trimmer):
    trimmer.trim_if_due(0)
    trimmer.trim_if_due(KEPT_S)


def test_only_loaded_lines_go_and_only_after_the_live_window(cli, journal):
    journal.append(Batch(requests=[request(0, error="loaded words")]))
    trimmer = Trimmer(journal)
    trim(trimmer)
    assert b"loaded words" in journal.path.read_bytes()
    stored_ids(cli.store)
    journal.append(Batch(requests=[request(1, error="newer words")]))
    trimmer.trim_if_due(100)
    trimmer.trim_if_due(100 + KEPT_S - 1)
    assert b"loaded words" in journal.path.read_bytes()
    trimmer.trim_if_due(100 + KEPT_S)
    assert b"loaded words" not in journal.path.read_bytes()
    assert b"newer words" in journal.path.read_bytes()
    assert is_live(journal.path)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.e2e
def test_any_order_of_writing_loading_and_trimming_keeps_each_row_once(cli, journal, seed):
    chance, trimmer, written = random.Random(seed), Trimmer(journal), []
    follower = LiveMetrics(LiveRuns(cli.store))
    for _ in range(25):
        written.append(request(len(written), output_tokens=3))
        journal.append(Batch(requests=written[-1:]))
        if chance.random() < 0.3:
            stored_ids(cli.store)
        if chance.random() < 0.5:
            trim(trimmer)
        if chance.random() < 0.2:
            follower.page()
    journal.append(Batch(opened=[request(99, None, "cancelled")]))
    assert stored_ids(cli.store) == [row.request_id for row in written]
    trim(trimmer)
    assert journal.path.read_bytes().count(b"\n") < 10
    for page in (follower.page().decode(), LiveMetrics(LiveRuns(cli.store)).page().decode()):
        assert 'tidegauge_requests_total{name="",outcome="ok",run_id="r1"} 25.0' in page
        assert 'tidegauge_output_tokens_total{name="",run_id="r1"} 75.0' in page
        assert 'tidegauge_in_flight{name="",run_id="r1"} 1.0' in page
    journal.close()
    assert tidegauge.report(store=cli.store)["outcomes"] == {"ok": 25, "cancelled": 1}
    assert not list(journal_folder(cli.store).iterdir())


def test_a_journal_replaced_while_it_is_being_asked_about_is_still_live(cli, journal, monkeypatch):
    stored_ids(cli.store)
    flock = fcntl.flock

    def trim_first(*arguments):
        monkeypatch.setattr(fcntl, "flock", flock)
        trim(Trimmer(journal))
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", trim_first)
    assert is_live(journal.path)


def test_a_trim_that_fails_leaves_the_journal_whole(cli, journal, monkeypatch):
    journal.append(Batch(requests=[request(0)]))
    stored_ids(cli.store)
    before = journal.path.read_bytes()

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(CannotMeasure, match="No space"):
        patch.setattr(journals, "_write_all", full)
        trim(Trimmer(journal))
    assert journal.path.read_bytes() == before
    journal.append(Batch(requests=[request(1)]))
    assert len(stored_ids(cli.store)) == 2


def test_a_store_restored_from_before_the_trim_says_that_records_are_missing(cli, journal, tmp_path):
    check_store(cli.store)
    shutil.copy(cli.store, tmp_path / "backup")
    journal.append(Batch(requests=[request(0, outcome="error")]))
    stored_ids(cli.store)
    trim(Trimmer(journal))
    journal.append(Batch(requests=[request(1)]))
    journal.close()
    shutil.copy(tmp_path / "backup", cli.store)
    assert "another copy of the store" in " ".join(cli("report").out.split())


@pytest.mark.e2e
def test_the_end_of_a_run_is_not_reported_as_the_run_while_the_store_is_held(cli, journal):
    journal.append(Batch(requests=[request(0, outcome="error")]))
    stored_ids(cli.store)
    trim(Trimmer(journal))
    journal.append(Batch(requests=[request(1)]))
    with duckdb.connect(str(cli.store)):
        assert "is held by" in cli.error("report", status=3)


def test_a_grown_journal_is_loaded_and_trimmed_with_no_command_given(cli, journal, monkeypatch):
    monkeypatch.setattr(upkeep, "CHECK_EVERY_S", 0.02)
    monkeypatch.setattr(upkeep, "LOAD_ABOVE_BYTES", 1000)
    monkeypatch.setattr("telemetry.trimming.KEPT_S", 0)
    journal.append(Batch(requests=[request(n) for n in range(50)]))
    threads, deadline_s = threading.active_count(), time.monotonic() + 30
    with upkeep.kept_small([journal], cli.store):
        while journal.path.stat().st_size > 1000 and time.monotonic() < deadline_s:
            time.sleep(0.05)
    assert journal.path.stat().st_size < 1000
    assert len(stored_ids(cli.store)) == 50
    assert threading.active_count() == threads
