"""Restarts, deaths and reboots that only the server's log or the host's journal shows."""

import json
from datetime import UTC, datetime

import pytest

import tidegauge
from support.findings import explain, near, spans
from support.paths import CAPTURES
from support.rows import T0
from support.servers import llama_server
from telemetry.records import Sample

VLLM = {
    "starting": "INFO {short} [api_server.py:1] vLLM API server version 0.28.0",
    "ready": "INFO:     Application startup complete.",
    "busy": "INFO {short} [loggers.py:1] Engine 000: Avg prompt throughput: 9.0 tokens/s, Avg generation throughput: "
    "8.0 tokens/s, Running: 1 reqs, Waiting: 0 reqs, GPU KV cache usage: 25.0%",
    "dies": "ERROR {short} [core.py:1] EngineCore encountered a fatal error.",
    "stops": "INFO:     Shutting down",
}
SGLANG = {
    "starting": "[{long}] server_args=ServerArgs(model_path='m', api_key='sk-secret')",
    "ready": "[{long}] The server is fired up and ready to roll!",
    "busy": "[{long} TP0] Decode batch. #running-req: 1, #token: 90, token usage: 0.25, #queue-req: 0",
    "dies": "[{long} TP0] Scheduler hit an exception: Traceback (most recent call last):",
    "stops": "[{long}] SIGTERM received. signum=None frame=None. Draining requests and shutting down...",
}
LLAMA_CPP = {
    "starting": "srv    load_model: loading model '/models/m.gguf'",
    "ready": "main: server is listening on http://127.0.0.1:8080 - starting the main loop",
    "busy": "slot launch_slot_: id  0 | task 7 | processing task",
    "dies": "/src/ggml-cuda.cu:88: CUDA error",
    "stops": "srv    operator(): operator(): cleaning up before exit...",
}
SERVERS = pytest.mark.parametrize("words", [VLLM, SGLANG, LLAMA_CPP], ids=["vLLM", "SGLang", "llama.cpp"])


def busy(start_s, end_s):
    return [(at_s, "busy") for at_s in range(start_s, end_s, 10)]


def from_log(load, words, story):
    lines = []
    for at_s, what in story:
        at = datetime.fromtimestamp(T0 + at_s, UTC)
        text = words.get(what, what).format(short=f"{at:%m-%d %H:%M:%S}", long=f"{at:%Y-%m-%d %H:%M:%S}")
        lines.append(f"{at:%Y-%m-%dT%H:%M:%S}.000000000Z {text}\n")
    load.write("server.log", "".join(lines))
    assert load("server.log")["files"][0]["bad"] == 0
    return load.postmortem()


@SERVERS
@pytest.mark.e2e
def test_a_log_with_one_start_and_its_owners_stop_is_no_incident(load, words):
    report = from_log(load, words, [(0, "starting"), (60, "ready"), *busy(70, 300), (300, "stops")])
    assert spans(report) == []
    assert load.sql("SELECT count(*), max(running) FROM samples") == [(23, 1)]
    assert "sk-secret" not in str(load.sql("FROM events"))


@SERVERS
def test_a_death_lasts_until_it_is_ready_again(load, words):
    story = [*busy(0, 100), (100, "dies"), (101, "stops"), (110, "starting"), (170, "ready"), *busy(180, 300)]
    report = from_log(load, words, story)
    assert spans(report) == near(("restart", 100, 170))
    assert "Just before, a log said" in report["findings"][0]["observed"]
    assert not report["quiet"]


@SERVERS
def test_a_kill_leaves_only_a_new_start(load, words):
    report = from_log(load, words, [*busy(0, 101), (110, "starting"), (170, "ready"), *busy(180, 300)])
    assert spans(report) == near(("restart", 100, 170))


@pytest.mark.e2e
def test_slots_that_fill_and_empty_within_a_second_still_count_for_the_peak(load):
    starts = [f"slot launch_slot_: id  {slot} | task 7 | processing task" for slot in range(3)]
    ends = [f"slot      release: id  {slot} | task 7 | stop processing" for slot in range(3)]
    from_log(load, LLAMA_CPP, [*((0, line) for line in starts + ends), (5, "busy")])
    assert load.report()["peak_inferences"] == 3


def test_a_model_that_never_loads_is_a_failed_start_that_loops(load):
    failing = ["starting", "srv    load_model: failed to load model, '/models/m.gguf'", "stops"]
    report = from_log(load, LLAMA_CPP, [(30 * n + k, what) for n in range(5) for k, what in enumerate(failing)])
    assert [code for code, *_ in spans(report)] == ["failed_start", "restart_loop"]
    assert "failed to start 5 times" in report["incidents"][0]["summary"]


def test_vllms_log_of_a_full_cache_and_a_death(load):
    load(CAPTURES / "files/vllm-server.log")
    assert load.sql("SELECT list(waiting ORDER BY ts), min(kv_used_share) FROM samples") == [([*range(20, 25)], 0.99)]
    findings = load.postmortem()["findings"]
    assert [finding["code"] for finding in findings] == ["kv_pressure", "saturation", "restart"]
    assert "EngineDeadError" in findings[-1]["observed"]


@pytest.mark.e2e
def test_a_real_llama_server_killed_and_started_again(cli, load, program, model_file):
    with (cli.folder / "llama.log").open("w") as log:
        for _ in range(2):
            with llama_server(program("llama-server"), model_file, log=log) as url:
                cli(f"run synthetic --target {url} --users 2 --requests 4 --output-tokens 30 --store load.duckdb")
    load("llama.log")
    assert load.sql("SELECT max(running) FROM samples") == [(2,)]
    assert [finding["code"] for finding in load.postmortem()["findings"]] == ["restart"]


def as_json(entries):
    for at_s, boot, program, text in entries:
        entry = {"__REALTIME_TIMESTAMP": str((T0 + at_s) * 10**6), "_HOSTNAME": "gb10-a", "_BOOT_ID": boot}
        entry |= {"SYSLOG_IDENTIFIER": program, "MESSAGE": text} | ({"_PID": "1"} if program == "systemd" else {})
        yield json.dumps(entry | ({"UNIT": "vllm.service"} if "vllm.service" in text else {}))


def as_text(entries):
    last_boot = entries[0][1]
    for at_s, boot, program, text in entries:
        if boot != last_boot:
            yield f"-- Boot {boot} --"
        last_boot = boot
        yield f"{datetime.fromtimestamp(T0 + at_s, UTC):%Y-%m-%dT%H:%M:%S+0000} gb10-a {program}: {text}"


STARTED = "Started vllm.service - vLLM."
CHATTER = [(at_s, "a", "CRON", "(root) CMD (true)") for at_s in (0, 50, 100)]
BOOT = [(400, "b", "kernel", "Booting Linux on physical CPU 0x0"), (420, "b", "systemd", STARTED)]
RESTART = [(101, "a", "systemd", "vllm.service: Main process exited, code=killed"), (110, "a", "systemd", STARTED)]
JOURNALS = {
    "a power-off": ([*CHATTER, *BOOT], [("restart", 100, 400)], "gb10-a went off with no shutdown"),
    "a reboot": (
        [
            *CHATTER,
            (101, "a", "systemd-logind", "System is rebooting."),
            (103, "a", "systemd", "Stopped vllm.service - vLLM."),
            *BOOT,
        ],
        [("restart", 103, 400)],
        "gb10-a was rebooted",
    ),
    "an OOM kill": (
        [*CHATTER, (100, "a", "kernel", "Out of memory: Killed process 7 (VLLM::EngineCor) total-vm:1kB"), *RESTART],
        [("restart", 101, 110), ("memory_pressure", 100, 100)],
        "--gpu-memory-utilization",
    ),
    "an Xid": (
        [*CHATTER, (100, "a", "kernel", "NVRM: Xid (PCI:000f:01:00): 79, GPU has fallen off the bus."), *RESTART],
        [("restart", 101, 110)],
        "fallen off the bus",
    ),
}


@pytest.mark.parametrize("write", [as_json, as_text])
@pytest.mark.parametrize(("entries", "found", "words"), JOURNALS.values(), ids=JOURNALS)
def test_a_hosts_journal(load, write, entries, found, words):
    load.write("journal", "\n".join(write(entries)))
    load("journal")
    report = load.postmortem()
    assert spans(report) == near(*found)
    assert words in str(report["findings"])


@pytest.mark.e2e
def test_an_xid_with_no_other_sign_is_not_called_quiet(cli, load):
    load.write("journal", "\n".join(as_json([*CHATTER, (120, "a", "kernel", "NVRM: Xid (PCI:0000:01:00): 13, x")])))
    load("journal")
    assert not load.postmortem()["quiet"]
    assert "Xid" in cli("postmortem").out


def test_clean_exits_that_systemd_restarts_are_a_loop(cli):
    cli("import", CAPTURES / "files/journal-clean-exits.jsonl")
    assert [item["cause"] for item in tidegauge.postmortem(store=cli.store)["incidents"]] == ["restart_loop"]


def test_a_new_boot_time_names_the_host_as_the_reason_for_its_replicas_restart(db):
    samples = []
    for at_s in (*range(100), *range(300, 400)):
        began_s = T0 + (250 if at_s > 200 else -1000)
        counts = {"process_started_s": began_s + 10, "output_tokens_total": at_s % 300 * 10, "running": 1}
        samples.append(Sample(T0 + at_s, "box:8000", True, **counts))
        samples.append(Sample(T0 + at_s, "box:9100", other_signals={"host_booted_s": began_s}))
    report = explain(db, samples=samples)
    restarts = [finding for finding in report["findings"] if finding["code"] == "restart"]
    assert [(f["subject"], f["title"]) for f in restarts] == [("box:8000", "the host box:9100 booted again")]


@pytest.mark.parametrize("words", [VLLM, SGLANG], ids=["vLLM", "SGLang"])
@pytest.mark.e2e
def test_a_failed_start_quotes_its_first_error_and_no_key(load, words):
    errors = [(1, "ValueError: no such dtype; api_key='abc123' hf_secret"), (2, "RuntimeError: see above")]
    report = from_log(load, words, [(0, "starting"), *errors, (40, "starting"), (60, "ready"), *busy(70, 100)])
    assert [(i["cause"], "'ValueError: no such dtype" in i["summary"]) for i in report["incidents"]] == [
        ("failed_start", True)
    ]
    assert "abc123" not in str(load.sql("FROM events")) and "hf_secret" not in str(load.sql("FROM events"))


@pytest.mark.e2e
def test_an_error_is_no_failed_start_if_the_server_comes_up_and_is_not_kept_once_it_serves(load):
    story = [(0, "starting"), (1, "ImportError: no flash"), (9, "ready"), *busy(10, 50), (55, "ValueError: my prompt")]
    assert spans(from_log(load, VLLM, story)) == []
    assert "my prompt" not in str(load.sql("FROM events"))


def test_a_start_that_breaks_off_without_a_word_has_failed(load):
    report = from_log(load, LLAMA_CPP, [(0, "starting"), (20, "starting"), (30, "ready"), *busy(40, 100)])
    assert [(i["cause"], "with '" in i["summary"]) for i in report["incidents"]] == [("failed_start", False)]


def test_llama_cpps_own_words_for_a_model_that_is_missing_are_quoted(load):
    error = "0.00.006.100 E gguf_init_from_file: failed to open GGUF file '/m.gguf' (No such file or directory)"
    (incident,) = from_log(load, LLAMA_CPP, [(0, "starting"), (1, error)])["incidents"]
    assert "failed to open GGUF file '/m.gguf'" in incident["summary"]
