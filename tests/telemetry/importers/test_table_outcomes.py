"""A table's failures stay failures, however it words them, and what cannot be read for sure is named."""

import json
from collections import Counter

import pytest

from support.paths import CAPTURES
from support.rows import T0
from telemetry.errors import BadInput

FILES = CAPTURES / "files"


def outcomes(load):
    return [outcome for (outcome,) in load.sql("SELECT outcome FROM requests ORDER BY sent_at")]


def table(columns, rows, delimiter=","):
    lines = [f"sent_at,latency_ms,{columns}", *(f"{T0 + n},10,{row}" for n, row in enumerate(rows))]
    return "\n".join(lines).replace(",", delimiter) + "\n"


@pytest.mark.parametrize(
    ("name", "columns", "right"),
    [
        ("status-column.csv", [], {"ok": 10, "http_error": 10}),
        ("client-null-status.jsonl", [], {"ok": 10, "connect_error": 10}),
        ("gateway-status-words.csv", ["sent_at=startTime", "ended_at=endTime"], {"ok": 6, "http_error": 3}),
    ],
)
def test_ordinary_tables(load, name, columns, right):
    load(FILES / name, columns=columns)
    assert Counter(outcomes(load)) == right


@pytest.mark.parametrize(
    ("columns", "rows", "right"),
    [
        ("Status Code", ["200", "503", "0", "", "-1"], "ok http_error connect_error connect_error connect_error"),
        ("status", ["200 OK", "HTTP 502", "200.0", "499", "301"], "ok http_error ok cancelled http_error"),
        ("result", ["Success", "FAILED", "timed out", "canceled"], "ok http_error timeout cancelled"),
        ("outcome", ["success", "failure", "Stream Error"], "ok http_error stream_error"),
        ("success", ["TRUE", "FALSE", "1", "0"], "ok http_error ok http_error"),
        ("is_error", ["false", "true"], "ok http_error"),
        (
            "error",
            ["", "none", "boom", "Read timed out", "Connection refused"],
            "ok ok http_error timeout connect_error",
        ),
        ("status,error_message", ["200,", "200,stream broke"], "ok stream_error"),
        ("status,status_code", ["ok,200", "failed,200", "ok,500", "ok,"], "ok stream_error http_error ok"),
        ("http_status", ["", "500"], "ok http_error"),
        ("http_status,output_tokens", ["200,5", ",5", ",0"], "ok ok connect_error"),
    ],
)
def test_every_way_of_saying_that_a_request_failed(load, columns, rows, right):
    load.write("t.csv", table(columns, rows))
    assert load("t.csv")["files"][0]["warnings"] == []
    assert outcomes(load) == right.split()


def test_flags_and_error_objects_in_json(load):
    rows = [{"ok": True, "error": False}, {"ok": False, "error": None}, {"ok": None, "error": {"type": "boom"}}]
    load.write("t", "".join(json.dumps({"sent_at": T0 + n, "latency_ms": 5} | r) + "\n" for n, r in enumerate(rows)))
    load("t")
    assert outcomes(load) == ["ok", "http_error", "http_error"]


def test_an_unknown_word_is_no_success(load):
    load.write("t.csv", table("status", ["success", "oom"]))
    assert "'oom'" in load("t.csv")["files"][0]["warnings"][0]
    assert outcomes(load) == ["ok", "http_error"]


def test_the_columns_are_listed_and_an_ignored_status_is_warned_of(cli, load):
    load.write("t.csv", table("Region,Upstream Status,state", ["eu,200,TX", "eu,502,CA"]))
    said = " ".join(cli("import t.csv").out.split())
    assert "columns used: sent_at, latency_ms. Ignored: Region, Upstream Status, state." in said
    assert "'Upstream Status' looks like a status" in said
    assert "'Region'" not in said
    load("t.csv", name="mapped", columns=["status=Upstream Status"])
    assert load.report()["failed"] == 1


@pytest.mark.parametrize("closed_later", [False, True])
def test_an_unclosed_quote_is_refused_by_its_line(load, closed_later):
    text = (FILES / "unclosed-quote.csv").read_text()
    load.write("t.csv", text.replace("1790000030,5,", '1790000030,5,x"') if closed_later else text)
    with pytest.raises(BadInput, match=r"line 17.*unclosed quote"):
        load("t.csv")


def test_a_cell_of_several_lines_is_no_unclosed_quote(load):
    load.write("t.csv", table("error", ['"Traceback:\n  File a, line 1\nboom"', ""]))
    assert load("t.csv")["added"] == 2


@pytest.mark.parametrize("delimiter", ";\t|")
def test_a_point_that_may_mark_thousands_is_refused(load, delimiter):
    text = (FILES / "thousands-point.csv").read_text().replace(";", delimiter)
    load.write("t.csv", text)
    with pytest.raises(BadInput, match=r"'1\.251' could be a fraction or thousands"):
        load("t.csv")
    load.write("t.csv", text.replace("900", "900.5"))
    assert load("t.csv")["files"][0]["bad"] == 0


@pytest.mark.parametrize("order", [1, -1])
def test_the_hour_that_came_twice_is_read_in_the_order_of_the_rows(load, order):
    header, *rows = (FILES / "clock-change.csv").read_text().splitlines(keepends=True)
    load.write("t.csv", header + "".join(rows[::order]))
    assert "2026-10-25 02:" in load("t.csv", timezone="Europe/Berlin")["files"][0]["warnings"][0]
    times = load.sql("SELECT epoch(sent_at) FROM requests ORDER BY latency_ms")
    assert [at_s - times[0][0] for (at_s,) in times] == list(range(0, 15_000, 600))
