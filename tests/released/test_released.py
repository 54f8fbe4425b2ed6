"""The two promises: programs written against a release keep working, and its stores and journals open whole."""

import functools
import gzip
import itertools
import json
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec
import pytest

from loadgen.plan import Poll, Response
from released import pin
from support.processes import hold
from telemetry.importers.formats import LOG_FORMATS, events

HERE = Path(__file__).parent
RELEASE = HERE / "1acadf3"
CHANGED_ON_PURPOSE = {
    "python_names/OpenAIUser/chat/fields/0": "the place of **fields, which now follows more keywords",
    "commands/import/0/1": "whether a file is required, which it is not with --prometheus",
    "tables/requests/worker/2": "how many rows have a worker: those from a log now have `log_role` and `log_key`",
    "importing/report long/json/run/version": "the version that made the run",
    "importing/report untidy/json/run/version": "the same",
    "reading/postmortem */ruled_out/saturation/evidence": "a sentence, which no longer gives one wait for all sizes",
    "reading/postmortem */not_checked/*/needs": "a sentence, which names every source that is read now",
    "reading/postmortem */ruled_out/mixed_counters/evidence": "a sentence, which no longer takes the proxy for nginx",
    "reading/postmortem */ruled_out/proxy_lag/evidence": "the same",
    "reading/postmortem fpga-logs/json/findings/saturation 0/title": "a queue is no longer called an overload",
    "reading/postmortem logs/json/findings/outage 0/observed": "it counts a request that was already open, too",
    "reading/postmortem --since */impact/slow_above_ms": "a span takes its baseline from the runs as a whole",
    "reading/postmortem --since */impact/availability": "and the edges of its outage too",
    "*/sent_per_s": "it is over the time in which requests could be sent, and not from the first send to the last",
    "*/peak_requests_per_s": "it is never below the mean",
    "reading/compare [ab]*/json/metrics/4/*": "tokens a second are now the report's",
    "reading/compare ceiling-short ceiling-long/json/metrics/5/*": "and the step's",
    "reading/compare [ab]*/json/metrics/[567]/interval/*": "an interval for a share stays within what a share can be",
    "reading/compare ceiling-short ceiling-long/json/metrics/6/interval/0": "the same",
    "reading/compare before watched/json/metrics/0/*": "a run with no requests has no known downtime",
    "nights/slower/json/results/0/incidents": "that day is slower than the one before, which is now a `slowdown`",
    "nights/slower/json/results/0/postmortem": "the same",
    "nights/slower/json/results/5/changes/[23]/limit": "a change of under 10 ms in a time no longer counts",
}


@functools.cache
def pinned():
    return json.loads(gzip.decompress((RELEASE / "pinned.json.gz").read_bytes()))


def by_code_and_time(findings):
    ordered = sorted(findings, key=lambda finding: (finding["code"], finding["start"]))
    groups = itertools.groupby(ordered, key=lambda finding: finding["code"])
    return {f"{code} {n}": finding for code, group in groups for n, finding in enumerate(group)}


def differences(then, now, path=""):
    """Where `now` drops or changes something. It may have more keys."""
    if any(fnmatchcase(path, pattern) for pattern in CHANGED_ON_PURPOSE):
        return
    if path.endswith(("/ruled_out", "/not_checked")):  # later releases look for more
        then, now = ({item["code"]: item for item in items} for items in (then, now))
    elif fnmatchcase(path, "*/json*/changes") or fnmatchcase(path, "*compare*/metrics"):  # and compare more
        now = [item for item in now if item["metric"] in [earlier["metric"] for earlier in then]]
    elif path.endswith("/findings"):
        then, now = by_code_and_time(then), by_code_and_time(now)
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            yield from differences(value, now[key], f"{path}/{key}") if key in now else [f"{path}/{key} is gone"]
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{path}/{index}")
    elif type(then) is not type(now) or now != (pytest.approx(then, rel=1e-9) if isinstance(then, float) else then):
        yield f"{path} was {then!r:.300}, and is {now!r:.300}"


def changes(name, observed):
    return list(differences(pinned()[name], json.loads(json.dumps(observed)), name))


def test_the_comparison_sees_what_is_dropped_or_changed_and_allows_what_is_added():
    then = {"kept": [1, {"a": 0.5}], "count": 2, "none": None, "dropped": 1}
    now = {"kept": [1, {"a": 0.5, "added": 1}], "count": 2.0, "none": 0}
    assert [text.split()[0] for text in differences(then, now)] == ["/count", "/none", "/dropped"]


def test_commands_and_flags():
    assert changes("commands", pin.commands()) == []


def test_python_names_and_their_arguments():
    assert changes("python_names", pin.python_names()) == []


def test_config_keys_and_thresholds(tmp_path):
    assert changes("config_keys", pin.config_keys(tmp_path, pinned()["config_keys"])) == []
    assert changes("thresholds", pin.thresholds(tmp_path, pinned()["thresholds"])) == []


@pytest.mark.parametrize(
    "observer",
    [
        pytest.param(pin.reading, marks=pytest.mark.e2e),
        pin.importing,
        pytest.param(pin.nights, marks=pytest.mark.e2e),
        pin.exports,
        pin.tables,
        pytest.param(pin.routes, marks=pytest.mark.e2e),
        pytest.param(pin.live_commands, marks=[pytest.mark.alone, pytest.mark.e2e]),
    ],
    ids=lambda observer: observer.__name__,
)
def test_json_exit_codes_tables_and_routes(tmp_path, observer):
    pin.unpack(RELEASE, tmp_path)
    assert changes(observer.__name__, observer(tmp_path)) == []


def test_an_earlier_store_and_a_journal_that_was_never_loaded(cli):
    pin.unpack(HERE / "format-1", cli.folder)
    found = {run["name"]: (run["status"], run["requests"]) for run in cli.runs()}
    assert found == {
        "agent": ("finished", 30),
        "logs": ("finished", 66),
        "typing": ("finished", 40),
        "killed": ("interrupted", 4),
    }
    assert cli.json("report agent")["agents"]["tool_calls"] > 0
    assert "proxy_lag" in [finding["code"] for finding in cli.json("postmortem logs")["findings"]]


def test_the_migration_moves_provenance_out_of_the_worker_column(cli):
    pin.unpack(RELEASE, cli.folder)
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


def test_a_released_store_that_a_viewer_holds_is_read_through_a_copy(cli):
    cli.store.write_bytes(before := gzip.decompress((RELEASE / "store.duckdb.gz").read_bytes()))
    holder = hold(cli.store, read_only=True)
    assert cli.json("report before")["requests"] == 452
    holder.communicate(b"\n")
    assert cli.store.read_bytes() == before


def test_a_worker_of_a_released_version_can_still_be_told_that_it_cannot_join():
    poll = {"worker": "w", "version": "0.1.0", "sent_s": 1.0, "synced": False, "orders_version": 0}
    assert msgspec.convert(poll, Poll).version == "0.1.0"
    assert msgspec.to_builtins(Response(now_s=0, assignment_version=3)).items() >= {"orders_version": 3}.items()
