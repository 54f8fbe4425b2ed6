"""No address, key or personal name gets into a store."""

import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.servers import post, recorder, scripted, stop
from telemetry.privacy import Pseudonyms

ACCESS_LINE = (
    '203.0.113.9 - - [04/Mar/2026:00:00:10 +0000] "POST /v1/chat/completions HTTP/1.1" 200 900 "-" "app/1.0"\n'
)


@pytest.mark.parametrize(
    "name",
    ["ada@example.com", "Ada <ada@example.com>", "Ada Lovelace", "+44 20 7946 0000", "203.0.113.9", "sk-made-up-key"],
)
def test_a_personal_name_is_hashed(name):
    hidden = Pseudonyms(["salt"]).name(name)
    assert hidden.startswith("user-") and hidden != Pseudonyms(["another salt"]).name(name)


@pytest.mark.parametrize("name", ["batch", "alice", "user_123", "vllm@0.service", "Mozilla/5.0 Chrome/131.0.0.0"])
def test_a_label_is_left_to_be_read(name):
    assert Pseudonyms(["salt"]).name(name) == name


@given(st.ip_addresses().filter(lambda address: address.is_global and not str(address).endswith(":")))
def test_an_address_in_a_line_gets_its_visitors_hash(address):
    pseudonyms = Pseudonyms(["salt"])
    hidden = pseudonyms.without_addresses(f"refused {address}, twice", kept=())
    assert hidden == f"refused {pseudonyms.visitor(str(address))}, twice"


def test_an_import_leaves_neither_the_salt_nor_an_address_in_the_store_or_its_export(cli):
    (cli.folder / "access.log").write_text(ACCESS_LINE)
    (cli.folder / "events.txt").write_text("2026-03-04T00:00:10Z blocked 203.0.113.9 for ada@example.com\n")
    cli("import access.log events.txt --name day")
    cli("export day -o day.tgrun")
    [request], [event] = cli.sql("FROM requests"), cli.sql("FROM events")
    assert f"blocked {request['visitor']} for user-" in event["text"]
    salt = (cli.folder / "tidegauge.duckdb.salt").read_text()
    for shared in (cli.store, cli.folder / "day.tgrun"):
        assert not any(text.encode() in shared.read_bytes() for text in (salt, "203.0.113", "ada@"))


@pytest.mark.parametrize("logged", ["made-up-key", hashlib.sha256(b"made-up-key").hexdigest()], ids=["key", "its hash"])
def test_a_key_in_a_gateways_log_can_be_named_and_one_that_matches_nobody_is_told(cli, monkeypatch, logged):
    call = {"request_id": "one", "call_type": "acompletion", "api_key": logged, "status": "success"}
    times = {"startTime": "2026-03-04T02:00:00Z", "endTime": "2026-03-04T02:00:01Z"}
    (cli.folder / "spend.jsonl").write_text(json.dumps(call | times) + "\n")
    cli("import spend.jsonl")
    monkeypatch.setenv("KEY", "made-up-key")
    monkeypatch.setenv("OTHER", "another-key")
    assert "matches no client" not in cli.here("clients --name ${KEY}=alice").err
    told = cli.here("clients --json --name ${OTHER}=bob")
    assert "OTHER matches no client" in told.err and list(json.loads(told.out)) == ["alice"]


@pytest.mark.e2e
def test_a_recorded_users_address_is_in_no_file_and_can_still_be_named(cli):
    with scripted() as server:
        process, port = recorder(cli, server.url)
        post(port, b'{"messages": [], "user": "Ada@example.com"}').read()
        cli.journalled('"client":"user-')
        stop(cli, process)
    assert not any(b"example.com" in path.read_bytes() for path in cli.folder.rglob("*") if path.is_file())
    assert list(cli.json("clients --name ada@example.com=Ada")) == ["Ada"]
