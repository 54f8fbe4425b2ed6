"""Real inputs, mangled at random. A parser may refuse them, with our own error, and may do nothing worse.

TIDEGAUGE_FUZZ multiplies the number of tries.
"""

import gzip
import io
import math
import os
import resource
from random import Random

import msgspec
import pytest

import tidegauge
from loadgen.scenario import load_scenario
from loadgen.traffic.spool import spool
from loadgen.traffic.traces import read_trace
from support.paths import CAPTURES, ROOT
from support.rows import T0, request
from telemetry.errors import BadInput
from telemetry.files.times import TimeReader
from telemetry.records import Batch, Outcome, Request, Run
from telemetry.scrape.page import read_signals
from telemetry.slo import parse_slo
from telemetry.store.loader import load_run
from telemetry.wire.apis.chat import ChatReply
from telemetry.wire.fpga import FpgaExchange, Job, parse_frame, stats_sample

SPLICES = [
    b"null",
    b"-1",
    b"1e999",
    b"9" * 25,
    b'"',
    b"[" * 3000,
    b"{}",
    b"[]",
    b"\xff",
    b"\0",
    b"\n",
    b"\r",
    b",",
    b"\\ud800",
    b"nan",
    b"true",
    b"0",
]
TRACES = [
    b'{"timestamp": 5, "input_length": 600, "output_length": 3, "hash_ids": [1, 2]}\n' * 3,
    b"TIMESTAMP,ContextTokens,GeneratedTokens\r\n" + b"2023-11-16 18:17:03.9799600,4808,10\r\n" * 3,
    b'[{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}]',
]
LOGS = [
    *(
        b"".join(path.read_bytes().splitlines(True)[:5])
        for p in ("nginx/quick*", "fpga/[tr]*")
        for path in sorted(CAPTURES.glob(p))
    ),
    b"sent_at,latency_ms,output_tokens,http_status\n" + b"2026-12-23T04:26:40Z,1200.5,1500,200\n" * 4,
    b'{"sent_at": 1798000000, "latency_ms": 12, "outcome": "ok", "tokens_estimated": true}\n' * 4,
]


def mangled(seeds, tries):
    random = Random(0)
    for _ in range(tries * int(os.environ.get("TIDEGAUGE_FUZZ", "1"))):
        data = random.choice(seeds)
        for _ in range(random.randint(1, 3)):
            at = random.randrange(len(data) + 1)
            if random.random() < 0.6:  # at the start of a value
                at = min((found + 1 for mark in b":,= " if (found := data.find(mark, at)) >= 0), default=at)
            span = next((n for n, byte in enumerate(data[at:]) if byte in b",} \n"), 0) if random.random() < 0.7 else 0
            data = data[:at] + random.choice(SPLICES) + data[at + span :]
        yield data


def accepted(read, inputs, refusals=BadInput):
    """What `read` made of each input that it did not refuse. Some must go each way, or the test shows nothing."""
    results, refused = [], 0
    for data in inputs:
        try:
            results.append(read(data))
        except refusals:
            refused += 1
    assert results
    assert refused
    return results


def test_streams():
    for data in mangled([path.read_bytes() for path in sorted(CAPTURES.glob("openai/*.sse"))], 1500):
        reply = ChatReply(Request("r", 0, "chat", "", http_status=200), 0, keep_text=True)
        reply.feed(data, 1)
        reply.end(2)
        assert msgspec.json.decode(msgspec.json.encode(reply.record))["outcome"] in tuple(Outcome)


def test_fpga_frames(db):
    lines = (CAPTURES / "fpga/wire-enter-miss-batched.jsonl").read_bytes().splitlines()
    samples, ended = [], []
    for data in mangled([line[line.index(b'{"type') : -1] for line in lines], 1500):
        exchange = FpgaExchange(ended.append)
        exchange.sent(Job(Request("r", T0, "enter", ""), 0, "little girl", True))
        exchange.received(parse_frame(data), 1)
        exchange.expire(99)
        samples += filter(None, [stats_sample(data, T0)])
    db.insert("fpga_samples", "run", samples)
    assert {job.record.outcome for job in ended} == {"ok", "empty", "timeout"}


def test_metrics_and_slos():
    for data in mangled([(CAPTURES / "openai/llamacpp-metrics-after.prom").read_bytes()], 300):
        assert all(map(math.isfinite, read_signals(data.decode(errors="replace")).values()))
    rules = mangled([b"chat:ttft.p99.9 <= 1.5s", b"errors<1%"], 1500)
    assert all(0 <= slo.limit < math.inf for slo in accepted(parse_slo, (r.decode(errors="replace") for r in rules)))


def saved(folder, inputs, name="input{}.toml"):
    for number, data in enumerate(inputs):
        (path := folder / name.format(number)).write_bytes(data)
        yield path


def test_traces(tmp_path):
    def spooled(path):
        return spool(read_trace(path, TimeReader())[1], io.BytesIO(), "trace", 0, math.inf, 1)

    for result in accepted(spooled, saved(tmp_path, mangled(TRACES, 600))):
        assert result.rows > 0
        assert 0 <= result.last_s < math.inf


def test_scenarios(tmp_path):
    example = (ROOT / "examples/mixed.toml").read_bytes().replace(b"prompt_file", b"#")
    for scenario, _ in accepted(load_scenario, map(str, saved(tmp_path, mangled([example], 200)))):
        assert all(traffic.weight > 0 for traffic in scenario.mix)
        assert scenario.mix


@pytest.mark.e2e
def test_logs_and_tables(tmp_path):
    store = tmp_path / "s.duckdb"
    paths = saved(tmp_path, mangled(LOGS, 25))
    for imported in accepted(lambda path: tidegauge.import_files([path], store, name=path.name), paths):
        assert imported["added"] > 0
        unchecked = tidegauge.postmortem(imported["name"], store)["not_checked"]
        assert not [item for item in unchecked if "crashed" in item["needs"]]


@pytest.mark.e2e
def test_journals(tmp_path, db):
    batches = (
        Batch(format=1, run=Run("r", "run", T0, "running", seed=1)),
        Batch(requests=[request(0, output_tokens=3)]),
    )
    whole = b"".join(msgspec.json.encode(batch) + b"\n" for batch in batches)
    paths = saved(tmp_path, [*mangled([whole], 60), whole.replace(b'"format":1', b'"format":9')], "r{}.main.jsonl")
    assert all(accepted(lambda path: load_run(db, path.name, [path]), paths))
    assert db.value("SELECT count(*) FROM requests") > 0


@pytest.mark.parametrize("opening", [b"", b'{"sent_at": ', b'[{"conversations": "', b'sent_at,latency_ms\n"'])
@pytest.mark.e2e
def test_a_gigabyte_without_a_line_end_is_refused_under_a_cap_on_memory_and_time(cli, opening):
    def capped():
        resource.setrlimit(resource.RLIMIT_DATA, (900 << 20, 900 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    (cli.folder / "bomb.gz").write_bytes(gzip.compress(opening) + gzip.compress(b"[" * (1 << 24)) * 64)
    replay = "run replay --target http://127.0.0.1:1 --trace" if opening.startswith(b"[") else "import"
    said = cli.error(f"{replay} bomb.gz", preexec_fn=capped)
    assert "4 MiB" in said or "500 times its size" in said
