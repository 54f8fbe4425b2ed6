"""Logs as other programs' source says that they write them."""

import json

import pytest

from support.paths import CAPTURES
from telemetry.errors import BadInput

CASES, FILES = CAPTURES / "cases", CAPTURES / "files"
OUTCOMES = "SELECT outcome, http_status FROM requests ORDER BY sent_at"
EVENTS = "SELECT code, strftime(ts, '%H:%M:%S') FROM events ORDER BY ts, code"
ACCESS = '10.0.0.1 - - [23/Dec/2026:04:26:{:02} +0000] "POST /v1/chat/completions HTTP/1.1" 200 900 "-" "curl" rt=1.5\n'


@pytest.mark.parametrize(
    ("name", "query", "rows"),
    [
        ("litellm-client-left.jsonl", OUTCOMES, [("ok", None), ("cancelled", 499), ("cancelled", 499)]),
        ("litellm-not-inference.jsonl", OUTCOMES, [("ok", None)]),
        ("sglang-windowed.log", "SELECT DISTINCT kv_used_share FROM samples", [(0.97,)]),
        ("caddy-duration-ms.jsonl", "SELECT latency_ms FROM requests ORDER BY 1", [(1500,), (2500,)]),
        ("caddy-console-hyphen.log", OUTCOMES, [("ok", 200)] * 2),
        ("llama-router.log", EVENTS, [("server_ready", "10:00:01"), ("server_died", "10:00:07")]),
        ("llama-router.log", "SELECT running FROM samples ORDER BY ts", [(1,), (0,)]),
        ("vllm-0.36-stop.log", EVENTS, [("server_stopping", "10:00:15")]),
        (
            "vllm-aggregated.log",
            "SELECT running, waiting, kv_used_share FROM samples ORDER BY ts",
            [(4, 2, 0.4), (6, 2, 0.4)],
        ),
        ("aiperf-stream-error.jsonl", OUTCOMES, [(o, None) for o in ("ok", "stream_error", "empty", "stream_error")]),
        ("traefik-forwarded-chain.log", OUTCOMES, [("ok", 200), ("http_error", 502), ("ok", 200)]),
        ("journal-oom-new-wording.log", "SELECT count(*) FROM events WHERE code = 'oom_kill'", [(1,)]),
        ("dmesg-T.log", EVENTS, [("oom_kill", "09:15:00")]),
        (
            "vllm-bench-detailed.json",
            "SELECT outcome, count(*), max(ttft_ms), max(tpot_ms), max(http_status) FROM requests "
            "GROUP BY 1 ORDER BY 2",
            [("http_error", 2, None, None, 500), ("ok", 18, 250, 20, None)],
        ),
        (
            "ollama-journal.log",
            "SELECT http_status, count(latency_ms), min(api) FROM requests GROUP BY 1 ORDER BY 1",
            [(200, 45, "ollama-chat"), (500, 15, "ollama-chat")],
        ),
    ],
    ids=lambda value: value if "." in value[-6:] else "",
)
def test_a_log(load, name, query, rows):
    assert load(CASES / name)["files"][0]["bad"] == 0
    assert load.sql(query) == rows


def test_one_page_of_a_spend_log_says_so(load):
    assert "2 of 800 rows" in load(CASES / "litellm-page-1-of-400.json")["files"][0]["warnings"][0]


def test_caddys_local_time_takes_the_zone_that_is_given(load):
    load(CASES / "caddy-console-local-time.log", timezone="Asia/Tokyo")
    assert load.sql("SELECT DISTINCT hour(sent_at) FROM requests") == [(10,)]


def test_vllms_log_as_json(load):
    said = "Engine 000: Avg prompt throughput: 1.0 tokens/s, Running: 3 reqs, Waiting: 1 reqs, GPU KV cache usage: 5.0%"
    load.write(
        "log", json.dumps({"asctime": "2026-12-30 10:00:10,250", "name": "vllm.v1.metrics", "message": said}) + "\n"
    )
    load("log")
    assert load.sql("SELECT running, second(ts) FROM samples") == [(3, 10)]


def test_dmesg_with_iso_times(load):
    load.write(
        "log", "2026-10-05T11:15:00,250000+02:00 Out of memory: Killed process 4 (VLLM::EngineCor) total-vm:1kB\n"
    )
    load("log")
    assert load.sql(EVENTS) == [("oom_kill", "09:15:00")]


def test_a_message_that_the_journal_left_out_is_counted(load):
    entry = {"__REALTIME_TIMESTAMP": "1798000000000000", "_SYSTEMD_UNIT": "nginx.service"}
    load.write("log", "".join(json.dumps(entry | {"MESSAGE": text}) + "\n" for text in (ACCESS.format(1), None)))
    assert "journalctl --all" in load("log")["files"][0]["bad_rows"][0]["problem"]


@pytest.mark.e2e
def test_a_bare_ollama_log_lends_its_zone_and_a_cut_prompt_is_no_quiet_day(load):
    say = 'time=2026-12-31T14:{}+09:00 level=INFO source=server.go:1 msg="{}"{}\n'.format
    log = say("00:00.1", "llama runner started in 0.6 seconds", "") * 2 + say("00:00.2", "loaded runners", " count=1")
    log += say("00:30.1", "loaded runners", " count=1") + say(
        "00:31.0", "truncating input prompt", " prompt=3009 new=1024"
    )
    log += '[GIN] 2026/12/31 - 14:01:40 | 200 |         1m10s |       10.0.0.7 | POST     "/api/generate"\n'
    load.write("log", log + '[GIN] 2026/12/31 - 14:01:41 | 200 |     144.018µs |       10.0.0.7 | HEAD     "/"\n')
    load("log")
    assert load.sql("SELECT strftime(sent_at, '%H:%M:%S'), latency_ms FROM requests") == [("05:00:30", 70_000)]
    assert load.sql(EVENTS) == [
        ("model_loaded", "05:00:00"),
        ("model_unloaded", "05:00:30"),
        ("prompt_cut", "05:00:31"),
    ]
    assert load.report()["hidden_failures"]["cut_prompts"] == 1 and "hidden_failures" in load.postmortem()["doubts"]


@pytest.mark.parametrize(
    "others",
    [
        '[web] 2026/12/23 | 200 | POST "/api/things"\n' * 50,
        "a program that says much\n" * 3000,
        "2026-12-23T04:26:00Z a note with a time\n" * 2 + "0.00.100.000 I srv  main: model loaded\n" * 5,
    ],
    ids=["like requests", "past the opening", "with no dates"],
)
def test_another_programs_lines_do_not_get_a_log_refused(load, others):
    load.write("log", "some words first\n" * 3 + others + "".join(map(ACCESS.format, range(8))))
    assert load("log")["added"] == 8


@pytest.mark.parametrize(
    ("head", "row"), [("sent_at,latency_ms\n", "{},100\n"), ("", "{} restarted the server\n")], ids=["table", "events"]
)
@pytest.mark.parametrize("mangled", ["01/02/2026 10:00:00", "2026-13-45T10:00:00Z"])
def test_one_mangled_date_is_one_bad_row(load, head, row, mangled):
    times = [f"2026-12-23T10:00:0{n}Z" for n in range(6)]
    load.write("log", head + "".join(map(row.format, [times[0], mangled, *times[1:]])))
    [file] = load("log")["files"]
    assert (file["rows"], file["bad"]) == (6, 1)


def test_an_ambiguous_date_among_others_of_its_spelling_needs_their_order(load):
    load.write("t.csv", "sent_at,latency_ms\n" + "31/01/2026 23:59:00,1\n" * 9 + "01/02/2026 00:00:01,1\n")
    with pytest.raises(BadInput, match=r"line 11.*--date-order"):
        load("t.csv")


def test_a_time_near_an_unseen_change_of_the_clock_names_the_flag(load):
    line = '10.0.0.1 - - [{}] "POST /v1/completions HTTP/1.1" 200 9 "-" "-"\n'.format
    load.write("access.log", line("24/Oct/2026:20:00:00 +0200") + line("25/Oct/2026:09:00:00 +0100"))
    load.write("error.log", "2026/10/25 01:30:00 [error] 1#1: *1 no live upstreams while connecting to upstream\n")
    with pytest.raises(BadInput, match="--timezone"):
        load("access.log", "error.log")
    load("access.log", "error.log", timezone="Europe/Paris")
    assert load.sql(EVENTS) == [("no_live_upstreams", "23:30:00")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("2026/10/05 09:00:00.100, 2400 MHz, 45.10 W, 96 %\n", "nvidia-smi's CSV without its header"),
        ("[   12.345678] Out of memory: Killed process 1 (x)\n", "dmesg -T"),
        ("# HELP vllm:num_requests_running Running\nvllm:num_requests_running 1\n", "tidegauge watch"),
        ('{"date": "20261005-090100", "num_prompts": 20, "duration": 20.0}', "--save-detailed"),
        ('{"timestamp": 0, "input_length": 5, "output_length": 5}\n', "run replay --trace"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_what_to_give(load, text, words):
    load.write("file", text)
    with pytest.raises(BadInput, match=words):
        load("file")


@pytest.mark.parametrize("damage", ["null", '"n/a"'])
def test_one_bad_duration_does_not_turn_caddys_milliseconds_into_seconds(load, damage):
    load.write("log", (CASES / "caddy-duration-ms.jsonl").read_text().replace("1500", damage))
    load("log")
    assert load.sql("SELECT latency_ms FROM requests") == [(2500,)]
