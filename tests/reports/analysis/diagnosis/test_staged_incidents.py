"""Faults that were staged on real servers, each against its truth."""

import gzip
import json
from datetime import datetime, timedelta

import pytest

import tidegauge
from support.paths import CAPTURES

pytestmark = pytest.mark.e2e

INCIDENTS = CAPTURES / "incidents"
CONVERSATIONS = CAPTURES / "conversations"
SLACK = timedelta(seconds=5)


def load(cli, name, with_store=True, under=INCIDENTS):
    folder = under / name
    logs, into = [*folder.glob("*.log"), *folder.glob("*.jsonl.gz"), *folder.glob("*.csv")], None
    if with_store and (folder / "store.duckdb.gz").exists():
        cli.store.write_bytes(gzip.decompress((folder / "store.duckdb.gz").read_bytes()))
        into = cli.sql("SELECT run_id FROM runs")[0]["run_id"]
    if logs:
        tidegauge.import_files(logs, cli.store, into=into, keep_addresses=True)
    return json.loads((folder / "truth.json").read_text())


def edges(span):
    return [datetime.fromisoformat(span[edge]) for edge in ("start", "end")]


def assert_tells(report, truth):
    causes = truth["causes"]
    assert [(i["cause"], i["subject"]) for i in report["incidents"]] == [(c, truth["subject"]) for c in causes]
    for incident in report["incidents"]:
        (start, end), (true_start, true_end) = edges(incident), edges(truth)
        assert true_start - SLACK <= start < true_start + (true_end - true_start) / 4
        assert true_end - SLACK <= end < true_end + 3 * SLACK
        own = [finding["code"] for finding in report["findings"] if finding["incident"] == incident["incident"]]
        assert incident["cause"] in own


@pytest.mark.parametrize("name", sorted(folder.name for folder in INCIDENTS.iterdir()))
def test_all_the_evidence_gives_the_cause_and_zooming_in_hides_nothing(cli, name):
    truth = load(cli, name)
    report = tidegauge.postmortem(store=cli.store)
    assert_tells(report, truth)
    assert not report["quiet"] if truth["causes"] else set(report["doubts"]) <= {"hidden_failures"}
    for incident in report["incidents"]:
        start, end = edges(incident)
        since, until = (moment.isoformat() for moment in (start + (end - start) / 3, end - (end - start) / 3))
        zoomed = cli.json("postmortem --since", since, "--until", until)
        assert zoomed["incidents"] == report["incidents"]


@pytest.mark.parametrize("name", sorted(folder.name for folder in INCIDENTS.glob("llama-*")))
def test_the_proxys_log_alone_gives_it_too(cli, name):
    truth = load(cli, name, with_store=False)
    assert_tells(tidegauge.postmortem(store=cli.store), truth)


@pytest.mark.parametrize("name", sorted(folder.name for folder in CONVERSATIONS.iterdir()))
def test_faults_under_real_conversations(cli, name):
    truth, report = load(cli, name, under=CONVERSATIONS), tidegauge.postmortem(store=cli.store)
    assert len(report["incidents"]) == bool(truth["causes"])
    assert set(truth["causes"]).isdisjoint(item["code"] for item in report["ruled_out"])
    for incident in report["incidents"]:
        named = [(one["cause"], one["subject"]) for one in incident["causes"]]
        assert (truth["causes"][0], truth["subject"]) in named[: 1 + truth.get("all", False)]
        assert {cause for cause, _ in named} == set(truth["causes"]) or not truth.get("all")
        assert edges(incident)[0] < edges(truth)[1] and edges(truth)[0] < edges(incident)[1]


def test_each_of_two_faults_is_the_reason_for_its_own_harm(cli):
    load(cli, "two-at-once", with_store=False, under=CONVERSATIONS)
    (incident,) = tidegauge.postmortem(store=cli.store)["incidents"]
    failed, slow = incident["summary"].split("Besides")
    assert ("HTTP 413" in failed, "as long as usual" in failed) == (True, False)
    assert ("HTTP 413" in slow, "as long as usual" in slow) == (False, True)
    assert 0.9 < sum(one["share"] for one in incident["causes"]) <= 1


def day(cli, name):
    cli("import", CAPTURES / "days" / name)
    return cli.json("postmortem")


def test_a_burst_of_500s_on_both_replicas(cli):
    (incident,) = day(cli, "day-burst-of-500s.log.gz")["incidents"]
    assert [incident[key] for key in ("harm", "cause", "subject", "requests_affected")] == [
        "errors",
        "errors",
        None,
        240,
    ]
    assert incident["summary"].startswith("From 06:06:40 to 06:12:38, 240 of 359 requests failed, because")


def test_a_clean_day_is_quiet_only_once_its_error_log_has_been_seen(cli):
    assert day(cli, "day-clean.log.gz")["incidents"] == []
    told = cli("postmortem").out
    assert ("quiet" in told, "error log" in told, "unusually short" in told) == (False, True, False)
    (cli.folder / "error.log").touch()
    cli("import error.log --into", cli.runs()[0]["run_id"])
    assert "It was quiet" in cli("postmortem").out


def test_two_freezes_in_which_clients_gave_up(cli):
    report = day(cli, "clients-give-up.log")
    assert [(i["cause"], i["requests_affected"]) for i in report["incidents"]] == [("outage", 12 + 2), ("outage", 6)]
    assert "12 requests failed, while 2 more waited" in report["incidents"][0]["summary"]
    assert [report["summary"]["unanswered"], report["summary"]["outcomes"]["cancelled"]] == [18, 18]
    assert cli.json("report --slo errors<1%", status=1)["verdict"] == "fail"
