"""Each proxy's log: as the real program wrote it, and as people's own settings vary it."""

import json
import re
from datetime import UTC, datetime

import pytest

import tidegauge
from support.paths import CAPTURES
from support.proxies import MISHAPS, log_of_mishaps

FILES = CAPTURES / "files"
OUTCOMES = {
    "ok": "ok",
    "dies": "truncated",
    "500": "http_error",
    "reset": "http_error",
    "hang": "http_error",
    "hang-left": "cancelled",
    "silent-left": "cancelled",
    "long-left": "ok",  # a client that left a flowing reply, which only Traefik's JSON shows
    "down": "http_error",
}
FORMS = {
    ("caddy", "json"): {},
    ("caddy", "console"): {},
    ("haproxy", "raw"): {},
    ("haproxy", "rfc3164"): {},
    # It does not say which side broke a reply off, and here the replica was down a second later.
    ("traefik", "json"): {"long-left": "truncated"},
    ("traefik", "common"): {"dies": "ok"},
}


def assert_reads_mishaps(load, log, name, form):
    (file,) = load(log)["files"]
    assert (file["bad"], name in file["format"].lower()) == (0, True)
    rows = dict(zip(MISHAPS, load.sql("SELECT outcome, latency_ms FROM requests ORDER BY sent_at"), strict=True))
    assert {mishap: outcome for mishap, (outcome, _) in rows.items()} == OUTCOMES | FORMS[name, form]
    assert 300 <= rows["ok"][1] < 1000 <= rows["hang"][1] < 3000
    assert ("shows a stream that died as a 200" in str(file)) == (form == "common")
    assert load(log)["files"][0]["added"] == 0


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_a_captured_log_of_mishaps(load, name, form):
    assert_reads_mishaps(load, CAPTURES / "proxies" / f"{name}-{form}.log", name, form)


@pytest.mark.e2e
@pytest.mark.parametrize(("name", "form"), [("caddy", "json"), ("haproxy", "raw"), ("traefik", "json")])
def test_the_installed_proxys_log_of_mishaps(cli, load, program, name, form):
    assert_reads_mishaps(load, log_of_mishaps(program(name), cli.folder, form), name, form)


@pytest.mark.parametrize(
    ("name", "query", "rows"),
    [
        ("nginx-json-path-only.log", "latency_ms, count(*)", [(5000, 10)]),
        ("nginx-main-forwarded.log", "count(DISTINCT visitor), count(*)", [(5, 20)]),
        ("nginx-no-space.log", "latency_ms, count(*)", [(2500, 20)]),
        ("nginx-two-upstreams.log", "backend, attempts", [("10.0.0.6:8000", "10.0.0.5:8000, 10.0.0.6:8000")] * 2),
        ("prefix-journalctl.log", "count(*)", [(20,)]),
        ("prefix-docker.log", "count(*)", [(20,)]),
        ("docker-both-streams.log", "outcome, count(*)", [("ok", 19), ("truncated", 1)]),
        (
            "ingress-nginx-pod.log",
            "http_status, backend, max(latency_ms), count(*), (SELECT count(*) FROM events)",
            [(200, "198.51.100.7:8000", 3000, 4, 1), (504, "198.51.100.7:8000", 60_001, 1, 1)],
        ),
        ("caddy.log", "http_status, latency_ms", [(200, 2500), (200, 4000), (502, 3)]),
        (
            "litellm-spend.jsonl",
            "outcome, ttft_ms, output_tokens, backend, count(*)",
            [("http_error", None, None, "198.51.100.7:8000", 2), ("ok", 400, 40, "198.51.100.7:8000", 3)],
        ),
        ("aiperf-export.jsonl", "outcome, ttft_ms, count(*)", [("http_error", None, 1), ("ok", 120, 2)]),
    ],
)
def test_an_ordinary_log(load, name, query, rows):
    assert load(FILES / name)["files"][0]["bad"] == 0
    assert load.sql(f"SELECT {query} FROM requests {'GROUP BY ALL' * ('(*)' in query)} ORDER BY ALL") == rows


def test_errors_find_their_requests_in_the_hour_that_the_clocks_repeat(load):
    load(FILES / "clock-change-access.log", FILES / "clock-change-error.log")
    ended = "strftime(timezone('UTC', min(sent_at + to_milliseconds(coalesce(latency_ms, 0)))), '%H:%M')"
    assert load.sql(f"SELECT count(*), {ended} FROM requests WHERE outcome = 'truncated'") == [(4, "23:10")]


def test_counts_that_went_through_a_data_frame_are_still_counts(load):
    spend = (FILES / "litellm-spend.jsonl").read_text()
    load.write("spend.jsonl", re.sub(r'(_tokens": ?\d+)', r"\1.0", spend))
    load("spend.jsonl")
    assert load.sql("SELECT DISTINCT output_tokens FROM requests WHERE outcome = 'ok'") == [(40,)]


def test_litellms_key_and_the_words_of_its_errors_are_not_stored(cli, load):
    row = json.loads((FILES / "litellm-spend.jsonl").read_text().splitlines()[0])
    failure = {"error_code": "408", "error_class": "Timeout", "error_message": "on my-prompt"}
    row |= {"api_key": "sk-my-key", "status": "failure", "metadata": {"error_information": failure}}
    load.write("spend.json", json.dumps([row | {"messages": [{"content": "my-prompt"}]}], indent=2))
    load("spend.json")
    assert load.sql("SELECT outcome, http_status, visitor NOT NULL FROM requests") == [("timeout", 408, True)]
    assert not re.search("sk-my-key|my-prompt", str(cli.sql("FROM requests")))


_NGINX = re.compile(r'(\S+) .*"(\w+) (\S+) HTTP/1.1" (\d+) (\d+) .* msec=(\S+) rid="\S+" rt=(\S+) ua="([^"]*)"')


def _iso(at_s):
    return datetime.fromtimestamp(at_s, UTC).isoformat()


def as_caddy(client, method, path, status, size, ended_s, taken_s, upstream):
    return json.dumps(
        {"level": "info", "ts": ended_s, "logger": "http.log.access.log0", "msg": "handled request"}
        | {"request": {"remote_ip": client, "method": method, "uri": path, "headers": {}}, "duration": taken_s}
        | {"size": size, "status": status, "resp_headers": {"X-Upstream": [upstream]} if upstream else {}}
    )


def as_traefik(client, method, path, status, size, ended_s, taken_s, upstream):
    return json.dumps(
        {"ClientHost": client, "RequestMethod": method, "RequestPath": path, "DownstreamStatus": status}
        | {"OriginStatus": status, "DownstreamContentSize": size, "Duration": round(taken_s * 1e9)}
        | {"ServiceAddr": upstream, "StartUTC": _iso(ended_s - taken_s), "RequestCount": round(ended_s * 1000)}
    )


def as_haproxy(client, method, path, status, size, ended_s, taken_s, upstream):
    began = datetime.fromtimestamp(ended_s - taken_s, UTC).strftime("%d/%b/%Y:%H:%M:%S.%f")[:-3]
    headers_ms, state = {504: (-1, "sH"), 499: (-1, "CH")}.get(status, (1, "--") if upstream else (-1, "PR"))
    return (
        f"{client}:50000 [{began}] llm vllm/{upstream or '<NOSRV>'} 0/0/0/{headers_ms}/{round(taken_s * 1000)} "
        f'{status} {size + 200} - - {state}-- 1/1/0/0/0 0/0 "{method} {path} HTTP/1.1"'
    )


@pytest.mark.parametrize(
    "incident",
    ["llama-frozen-replica", "llama-healthy", "llama-noisy-client", "llama-rate-limit", "llama-slow-replica"],
)
@pytest.mark.e2e
def test_a_staged_incident_has_the_same_cause_whichever_proxy_tells_it(cli, incident):
    folder = CAPTURES / "incidents" / incident
    truth = json.loads((folder / "truth.json").read_text())
    entries = [
        (client, method, path, int(status), int(size), float(ended), float(taken), upstream.strip("-"))
        for client, method, path, status, size, ended, taken, upstream in _NGINX.findall(
            (folder / "access.log").read_text()
        )
    ]
    for write in (as_caddy, as_traefik, as_haproxy):
        (log := cli.folder / f"{write.__name__}.log").write_text("".join(f"{write(*entry)}\n" for entry in entries))
        tidegauge.import_files([log], cli.store, keep_addresses=True)
        found = [(item["cause"], item["subject"]) for item in tidegauge.postmortem(store=cli.store)["incidents"]]
        assert found == [(cause, truth["subject"]) for cause in truth["causes"]], write.__name__
