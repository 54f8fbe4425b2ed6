import gzip
import json
import re
import time
from random import Random

import pytest

from support.paths import CAPTURES
from support.rows import T0, plant, request
from telemetry.errors import BadInput
from telemetry.importers import staging
from telemetry.records import Connection
from telemetry.store.access import writing
from telemetry.units import iso
from tidegauge.workflows.pruning import prune

NGINX, FPGA = CAPTURES / "nginx", CAPTURES / "fpga"
CLEAN = (
    "sent_at,latency_ms,output_tokens,outcome\n2026-12-23T04:26:40Z,1200.5,1500,ok\n2026-12-23T04:26:41Z,30,,timeout\n"
)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (CLEAN, {}),
        (gzip.compress(CLEAN.encode()), {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(), {}),
        (CLEAN.replace(",", "\t").encode("utf-16"), {}),
        ("Export, day 1\n\n" + CLEAN.upper().replace("_", " ").replace("OK\n", "OK\n,,,\n\n"), {}),
        (CLEAN.replace(",", ";").replace("1200.5", "1.200,5").replace("1500", "1.500"), {}),
        (CLEAN.replace("1200.5,1500", '"1,200.5","1,500"').replace(",,", ",NA,"), {}),
        (CLEAN.replace("2026-12-23T04", "23.12.2026 05").replace("Z", ""), {"timezone": "Europe/Paris"}),
        (CLEAN.replace("T04", " 05").replace("Z", ""), {"timezone": "Europe/Paris"}),
        (CLEAN.replace("T04", " 06").replace("Z", ""), {"timezone": "+02:00"}),
        (CLEAN.replace("2026-12-23T04", "12/23/26 4").replace("Z", " AM"), {}),
        (CLEAN.replace("2026-12-23T04:26:4", "179800000").replace("Z", "000"), {}),
        (
            CLEAN.replace("sent_at,latency_ms", "When,Took").replace("1200.5", "1.2005").replace(",30,", ",0.03,"),
            {"columns": ["sent_at=When", "latency_s=took"]},
        ),
        (
            f'{{"sent_at": {T0}, "latency_ms": 1200.5, "output_tokens": 1500}}\n\n'
            f'{{"Sent_At": {T0 + 1}, "latency_ms": 30, "outcome": "timeout"}}',
            {},
        ),
    ],
    ids=range(14),
)
def test_a_table_reads_the_same_however_it_was_saved(load, data, options):
    load.write("t", data)
    assert load("t", **options)["files"][0]["bad"] == 0
    rows = load.sql("SELECT epoch(sent_at), latency_ms, output_tokens, outcome FROM requests ORDER BY 1")
    assert rows == [(T0, 1200.5, 1500, "ok"), (T0 + 1, 30, None, "timeout")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.replace("2026-12-23T", "01/02/2026 "), "line 2.*--date-order"),
        ("sent_at;latency_ms\n1798000000;1.200\n1798000001;2,5\n", "fraction or thousands"),
        ("sent_at,latency_ms\nsoon,1\n1798000000,-1\n1798000000,1\n", "mostly.*line 2"),
        ("time,took\n1798000000,12\n", "--map"),
        ("sent_at,latency_ms\n", "nothing to import"),
        (b"PAR1 not really", "Parquet"),
        (gzip.compress(CLEAN.encode())[:-9], "gzip"),
        ("x" * (5 << 20), "limit of 4 MiB"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_trusted_is_refused_with_the_others(load, cli, data, message):
    load.write("bad", data)
    with pytest.raises(BadInput, match=message):
        load(*([] if "nothing" in message else [NGINX / "quick-restart-error.log"]), "bad")
    assert not cli.store.exists() or load.sql("SELECT count(*) FROM events") == [(0,)]


def test_bad_rows_are_shown_with_their_lines_and_the_zone_is_stated(load, cli):
    load.write("t.csv", CLEAN.replace("Z", "") + "\n1798000002,fast,,ok\n1798000003,1,2,ok,extra\n1798000004,1,2,ok\n")
    shown = cli("import t.csv").out
    assert all(
        text in shown for text in ("3 new rows", "2 bad rows", "line 5: latency_ms 'fast'", "line 6", "read as UTC")
    )


@pytest.mark.parametrize("name", ["quick-restart-access-timing.log", "quick-restart-access-combined.log", "table"])
@pytest.mark.e2e
def test_a_file_that_grows_through_torn_lines_is_imported_once(load, name):
    table = "sent_at,latency_ms\n" + "".join(f"{T0 + n // 2},12345\n" for n in range(66))
    whole = table.encode() if name == "table" else (NGINX / name).read_bytes()
    for cut in (*sorted(Random(1).sample(range(400, len(whole)), 5)), len(whole) - 3, len(whole), len(whole)):
        load.write("growing", whole[:cut])
        assert load("growing")["files"][0]["bad"] == 0
    load.write("rotated.gz", gzip.compress(whole))
    assert load("rotated.gz")["added"] == 0
    assert load.sql("SELECT count(DISTINCT run_id), count(DISTINCT request_id), count(*) FROM requests") == [
        (1, 66, 66)
    ]
    assert name != "table" or load.sql("SELECT DISTINCT latency_ms FROM requests") == [(12345,)]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.e2e
def test_what_export_writes_import_reads_back_equal(load, cli, suffix):
    odd = {"error": '=cmd|"x",\ny', "visitor": "'-1", "reply": " é ", "tokens_estimated": True, "tpot_ms": 1 / 3}
    with writing(cli.store) as db:
        plant(db, requests=[request(0.000001, **odd), request(1, None, "cancelled", http_status=200, late_ms=0.5)])
    cli(f"export -o out.{suffix}")
    run_id = load(f"out.{suffix}")["run_id"]
    rows = "SELECT * EXCLUDE (run_id) FROM requests WHERE run_id = '{}' ORDER BY sent_at"
    assert load.sql(rows.format(run_id)) == load.sql(rows.format("run"))
    with writing(cli.store) as db:
        db.insert("requests", "run", [request(2)])
    cli(f"export run -o out.{suffix}")
    again = load(f"out.{suffix}")
    assert (again["run_id"], again["added"]) == (run_id, 1)


@pytest.mark.e2e
def test_all_of_one_outage_makes_one_set_of_requests_that_agrees_with_the_client(load):
    load(*sorted(NGINX.glob("quick-restart-*")))
    seen = map(json.loads, (NGINX / "quick-restart-client.jsonl").read_text().splitlines())
    expected = {c["rid"]: "ok" if c["done"] else "truncated" if c["status"] == 200 else "http_error" for c in seen}
    assert dict(load.sql("SELECT request_id, outcome FROM requests")) == expected
    assert load.sql("SELECT backend, attempts FROM requests WHERE request_id = 'r0013'") == [
        ("127.0.0.1:18211", "127.0.0.1:18212, 127.0.0.1:18211")
    ]
    assert "127.0.0.1" not in load.report()["heaviest_burst"]["visitor"]


@pytest.mark.e2e
def test_a_combined_log_has_no_latency_and_says_what_to_log(load, cli):
    load(NGINX / "quick-restart-access-combined.log")
    assert (load.report()["latency_ms"]["p95"], load.report()["peak_in_flight"]) == (None, None)
    assert "$request_time" in cli("report").out


def test_json_and_custom_access_logs_leave_out_health_checks(load):
    paths = ("POST /v1/chat/completions", "GET /health", "GET /metrics", "POST /tokenize")
    entries = [
        {"time_iso8601": iso(T0), "request": f"{path} HTTP/1.1", "status": "200", "request_time": 1.5} for path in paths
    ]
    load.write("a", "\n".join(map(json.dumps, entries)))
    load.write("b", "".join(f"{T0 + 9}.000|{path} HTTP/1.1|200 a:1, b:2 1.500\n" for path in paths))
    load("a", "b", log_format="log_format x '$msec|$request|$status ' '$upstream_addr $request_time';")
    assert load.sql("SELECT epoch(sent_at), backend FROM requests ORDER BY 1") == [(T0 - 1.5, None), (T0 + 7.5, "b:2")]


def test_the_fpga_logs_give_only_what_they_can_support(load, cli):
    load(FPGA / "telemetry.jsonl", FPGA / "telemetry.rollup.jsonl", FPGA / "rotation-events.synthetic.jsonl")
    report = load.report()
    assert (report["worst_window"], report["latency_ms"]["p95"], report["heaviest_burst"]) == (None, None, None)
    assert (report["peak_connections"], report["busiest_half_hour"]["visitors"]) == (33, 33)
    assert report["server_totals"]["worst_rollup"]["p95_ms"] == 485.7
    assert report["server_totals"]["requests"] == pytest.approx(3855 + 137 + 190, rel=0.03)  # answered, missed, lost
    assert "the server's own" in cli("report").out


def test_events_from_text_csv_and_journalctl(load):
    load.write("a", "# what we did\n2026-12-23 04:26:40 deploy v2, at last\n[2026-12-23T05:26:41+01:00] rolled back\n")
    load.write("b", f"Time;Event\n{T0 + 2};restart; again\n")
    unit = {"__REALTIME_TIMESTAMP": f"{T0 + 3}000000", "MESSAGE": "Stopped vLLM.", "UNIT": "vllm.service"}
    load.write("c", f"{json.dumps(unit)}\n{json.dumps({**unit, 'UNIT': None, 'MESSAGE': 'a prompt'})}\n")
    load("a", "b", "c")
    assert load.sql(f"SELECT epoch(ts) - {T0}, code, text FROM events ORDER BY ts") == [
        (0, "note", "deploy v2, at last"),
        (1, "note", "rolled back"),
        (2, "note", "restart; again"),
        (3, "unit_stopped", "Stopped vLLM."),
    ]


@pytest.mark.e2e
def test_the_owners_day_is_planted_and_found(load, cli):
    def row(at_s, visitor, latency_ms=30.0):
        return {"sent_at": T0 + at_s, "visitor": visitor, "latency_ms": latency_ms, "output_tokens": 60, "infer_ms": 5}

    rows = [row(n * 13.5, f"steady{n // 200}") for n in range(6319)]
    rows += [row(20_000.2 + n * 20, f"crowd{n}") for n in range(59)]
    rows += [row(40_000.3 + n * 1.49, "enthusiast") for n in range(200)]
    rows += [row(60_000.4 + n / 10, "steady22", 59.9) for n in range(21)] + [row(60_000.4, "steady22", 59.9)]
    load.write("day.jsonl", "".join(json.dumps(entry) + "\n" for entry in sorted(rows, key=lambda r: r["sent_at"])))
    run_id = load("day.jsonl")["run_id"]
    with writing(cli.store) as db:
        db.insert("connections", run_id, [Connection(str(n), T0 + n, closed_at=T0 + n + 46) for n in range(99)])
    day = load.report()
    assert (day["requests"], day["output_tokens"], day["peak_connections"], day["peak_inferences"]) == (
        6600,
        396_000,
        46,
        2,
    )
    assert (day["busiest_half_hour"]["visitors"], day["worst_window"]["p95_ms"], day["drift"]["trend"]) == (
        61,
        59.9,
        "flat",
    )
    burst = day["heaviest_burst"]
    assert (burst["visitor"], burst["requests"], burst["overlaps_worst_window"]) == ("enthusiast", 200, False)
    assert day["queue_empty_share"] > 0.99
    assert load.report(since=iso(T0 + 40_000), until="+40001s")["requests"] == 2


@pytest.mark.e2e
def test_a_log_that_grows_loses_only_its_old_rows_and_they_stay_pruned(cli, load):
    def grown(*days):
        load.write("t.csv", "sent_at,latency_ms\n" + "".join(f"{now_s + day * 86_400},5\n" for day in days))
        return load("t.csv")["added"]

    def pruned(day):
        with writing(cli.store) as db:
            prune(db, now_s + day * 86_400)
        return load.sql("SELECT count(*) FROM requests")[0][0], load.report()["requests"]

    now_s = round(time.time())
    assert (grown(1, 3), pruned(2)) == (2, (1, 1))
    assert "were pruned" in load.report()["notes"][0]
    assert (grown(1, 3, 4), pruned(5)) == (1, (0, 2))  # by now it is over, so its report is kept
    assert (grown(1, 3, 4, 6), pruned(5)) == (1, (1, 1))


def test_rows_that_share_an_id_are_all_kept_once(load):
    load.write("t.csv", f"request_id,sent_at,latency_ms\na,{T0},1\na,{T0 + 1},2\n")
    assert load("t.csv")["added"] == 2
    load.write("t.csv", f"request_id,sent_at,latency_ms\na,{T0},1\na,{T0 + 1},2\na,{T0 + 2},3\n")
    assert load("t.csv")["added"] == 1
    assert load.sql("SELECT request_id, latency_ms FROM requests ORDER BY 2") == [("a", 1), ("a~2", 2), ("a~3", 3)]


def test_two_files_that_use_the_same_ids_keep_all_their_rows(load):
    def table(offset_s, count):
        return "request_id,sent_at,latency_ms\n" + "\n".join(f"{n},{T0 + offset_s + n},5" for n in range(count))

    load.write("a.csv", table(0, 9)), load.write("b.csv", table(20, 9))
    assert load("a.csv", "b.csv")["added"] == 18
    load.write("b.csv", table(20, 10))
    assert load("a.csv", "b.csv")["added"] == 1
    assert load.sql(f"SELECT count(*), count(DISTINCT request_id), sum(epoch(sent_at) - {T0}) FROM requests") == [
        (19, 19, sum(range(9)) + sum(range(20, 30)))
    ]


def test_a_retry_under_one_id_across_a_rotation_is_two_requests(load):
    line = (NGINX / "quick-restart-access-timing.log").read_text().splitlines()[-1] + "\n"
    ended = re.search(r"msec=(\S+)", line)[1]
    load.write("access.log.1", line), load.write("access.log", line.replace(ended, str(float(ended) + 2)))
    assert load("access.log.1", "access.log")["added"] == 2


def test_a_known_file_is_never_read_another_way_into_the_same_run(load):
    load.write("t.csv", "sent_at,latency_ms,took\n2026-12-23 05:26:40,5,6\n")
    load("t.csv", timezone="+01:00")
    for flags in ({"timezone": "UTC"}, {"columns": ["latency_ms=took"]}):
        with pytest.raises(BadInput, match=r"imported before.*--name"):
            load("t.csv", **flags)
    load.write("t.csv", "sent_at,latency_ms,took\n2026-12-23 05:26:40,5,6\n2026-12-23 05:26:41,5,6\n")
    assert load("t.csv")["assumed_timezone"] == "+01:00"
    assert load.sql("SELECT epoch(sent_at) FROM requests ORDER BY 1") == [(T0,), (T0 + 1,)]


def test_an_unchanged_access_log_still_lends_its_zone(load):
    load.write("access.log", (NGINX / "quick-restart-access-combined.log").read_text().replace("+0000", "+0200"))
    load("access.log")
    assert load("access.log", NGINX / "quick-restart-error.log")["assumed_timezone"] == "+02:00"


def test_a_log_of_many_batches(load, monkeypatch):
    monkeypatch.setattr(staging, "BATCH_ROWS", 7)
    assert load(NGINX / "quick-restart-access-timing.log")["added"] == load.report()["requests"] == 66
