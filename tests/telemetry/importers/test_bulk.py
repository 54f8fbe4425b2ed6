"""DuckDB and Python must read a line alike."""

import itertools
import json
import re
from random import Random

import pytest

from support.paths import CAPTURES
from telemetry.importers import access_rows, detect
from telemetry.importers.log_reader import LogReader

LOGS = [
    *sorted((CAPTURES / "proxies").iterdir()),
    *sorted((CAPTURES / "nginx").glob("quick-restart-access-*")),
    *(CAPTURES / "files" / name for name in ("ingress-nginx-pod.log", "clock-change-access.log", "caddy.log")),
    *sorted((CAPTURES / "files").glob("nginx-[jm]*")),
]
STAMP = "2026-12-26T20:59:23.123456789Z"
ENVELOPES = {
    "docker": lambda line: json.dumps({"log": f"{line}\n", "stream": "stdout", "time": STAMP}),
    "compose": lambda line: f"proxy-1  | {STAMP} {line}",
    "kubelet": lambda line: f"{STAMP} stdout F {line}",
    "syslog": lambda line: f"Dec 26 20:59:23 box proxy[12]: {line}",
    "journal": lambda line: json.dumps({"__REALTIME_TIMESTAMP": "1798318763000000", "_BOOT_ID": "a", "MESSAGE": line}),
}
ODD_WORDS = ("-", "0", "499", "502", "503", "99999999999999999999", "1.5", "é", "", "GET", "a b", "-1", "007")


def damaged(lines, seed):
    """Each line many times over, now and then with one word changed, or cut short."""
    random = Random(seed)
    yield from lines
    for line in itertools.islice(itertools.cycle(lines), 500):
        word, luck = random.choice(list(re.finditer(r"[\w.]+", line))), random.random()
        if luck < 0.3:
            line = line[: word.start()] + random.choice(ODD_WORDS) + line[word.end() :]
        yield line[: word.start()] if luck > 0.98 else line


def read_both_ways(load, monkeypatch, lines):
    load.write("log", "\n".join(lines))
    parsed, parse = [], LogReader._parse
    monkeypatch.setattr(LogReader, "_parse", lambda self, line: parsed.append(line) or parse(self, line))
    bulk, by_python = load("log", name="bulk")["files"], len(parsed)
    monkeypatch.setattr(detect, "lines_left", lambda _, path, *__: detect.numbered_lines(path))
    monkeypatch.setattr(access_rows, "BATCH_ROWS", 200)
    assert load("log", name="python")["files"] == bulk
    # Rows that share an id and their times are numbered in any order.
    for table, own in (("requests", "REPLACE (split_part(request_id, '~', 1) AS request_id)"), ("events", "")):
        rows = f"SELECT t.* EXCLUDE (run_id) {own} FROM {table} t JOIN runs USING (run_id) WHERE name = '{{}}'".format
        for one, other in itertools.permutations(("bulk", "python")):
            assert load.sql(f"{rows(one)} EXCEPT ALL {rows(other)}") == []
    return by_python / len(lines)


@pytest.mark.e2e
@pytest.mark.parametrize("path", LOGS, ids=lambda path: path.name)
def test_a_damaged_log(load, monkeypatch, path):
    lines = path.read_text().splitlines()
    usual = next(line for line in lines if "POST" in line and "200" in line)
    assert read_both_ways(load, monkeypatch, [*damaged(lines, path.name), *[usual] * 50]) < 0.95


@pytest.mark.parametrize(
    ("wrap", "name"),
    list(
        zip(
            ENVELOPES.values(),
            ("caddy-json", "haproxy-raw", "traefik-json", "haproxy-raw", "traefik-common"),
            strict=True,
        )
    ),
    ids=ENVELOPES,
)
def test_usual_lines_in_an_envelope_never_reach_python(load, monkeypatch, wrap, name):
    usual = next(line for line in (CAPTURES / "proxies" / f"{name}.log").read_text().splitlines() if "POST" in line)
    assert read_both_ways(load, monkeypatch, [wrap(usual)] * 200) < 0.05


def test_a_reboot_is_dated_by_the_access_line_before_it(load):
    line = '2026-12-23T04:{0:02}:00+0000 box nginx[1]: 10.0.0.1 - - [23/Dec/2026:04:{0:02}:00 +0000] "POST /v1/completions HTTP/1.1" 200 9 "-" "-"'  # noqa: E501
    load.write("log", "\n".join([*map(line.format, range(20)), "-- Reboot --", *map(line.format, range(30, 50)), ""]))
    load("log")
    assert load.sql("SELECT code, minute(ts) FROM events ORDER BY ts") == [("host_last_seen", 19), ("host_booted", 30)]
