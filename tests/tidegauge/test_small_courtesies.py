"""What people type, and what they are told when it is wrong."""

import os
import ssl

import pytest
import trustme

from loadgen.scenario import load_scenario
from support.servers import Handler, scripted
from telemetry.errors import BadInput, CannotMeasure
from telemetry.files.json_items import json_items
from telemetry.files.text import MAX_LINE_BYTES, numbered_lines
from telemetry.importers.prometheus_api import TENANT_VARIABLE, Prometheus
from tidegauge.workflows.webhook import Webhook

TABLE = "sent_at,latency_ms,client\n2026-12-23T10:00:00Z,100,app v=1\n"


@pytest.mark.e2e
def test_a_client_and_its_name_may_hold_an_equals_sign(cli, load):
    load.write("t.csv", TABLE)
    load("t.csv")
    assert list(cli.json("clients --name", "app v=1=team=a")) == ["team=a"]


@pytest.mark.parametrize("name", ["réservé", "re\u0301serve\u0301", "हिन्दी"])
def test_a_name_may_have_accents(tmp_path, name):
    (tmp_path / "m.toml").write_text(f'[[mix]]\nkind = "chat"\nname = "{name}"\n')
    assert load_scenario(str(tmp_path / "m.toml"))[0].mix[0].name == name


@pytest.mark.parametrize(
    "line",
    ['replica = ["box"]', 'api = "chatt"', 'duration = "soon"', 'ca_cert = "no.pem"', 'api_key_env = "NOT_SET_HERE"'],
)
def test_a_bad_value_is_blamed_on_the_file(cli, line):
    (cli.folder / "tidegauge.toml").write_text(f'[targets.lab]\nurl = "http://127.0.0.1:9"\n{line}\n')
    assert f"targets.lab: {line.split()[0]}" in cli.here("run chat --target lab --users 1", status=2).err


def test_accept_takes_a_name_after_an_equals_sign(cli):
    assert "There is no file n.toml" in cli.here("nightly n.toml --accept=chat", status=2).err


@pytest.mark.parametrize(("command", "status"), [("report", 0), ("runs --json", 141)])
@pytest.mark.e2e
def test_a_closed_pipe_is_no_missed_slo(cli, load, command, status):
    load.write("t.csv", TABLE)
    load("t.csv")
    unread, pipe = os.pipe()
    os.close(unread)
    assert cli(command, stdout=pipe, status=status).err == ""
    os.close(pipe)


@pytest.mark.parametrize(
    ("read", "text"),
    [(numbered_lines, "é" * 3_000_000), (json_items, f'["{"a" * (MAX_LINE_BYTES + 9)}"]')],
    ids=["line", "item"],
)
def test_limits_are_as_the_manual_has_them(tmp_path, read, text):
    (tmp_path / "t").write_text(text)
    with pytest.raises(BadInput, match="4 MiB"):
        list(read(tmp_path / "t"))


def test_a_certificate_for_another_name_gets_advice_that_can_work(cli):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(tls)
    authority.cert_pem.write_to_path(cli.folder / "ca.pem")
    with scripted(tls=tls) as server:
        said = cli.here(f"run chat --target {server.url} --ca-cert ca.pem --users 1 --requests 1", status=3).err
    assert "a name that is on the certificate" in said and "--ca-cert" not in said


def test_a_redirected_webhook_has_failed(monkeypatch):
    with scripted(lambda handler: handler.answer(302, b"", [("Location", "/v1/models")]), path="/hook") as server:
        monkeypatch.setenv("HOOK", f"{server.url}/hook")
        with pytest.raises(CannotMeasure, match="302"):
            Webhook("HOOK", "").send(["text"], {})


@pytest.mark.parametrize(
    "url",
    [
        "https://chat.googleapis.com/v1/spaces/AAAA/messages?key=k&token=t",
        *(
            f"https://{host}/webhooks/123456/abc-DEF{end}"
            for host, end in (("ptb.discord.com/api", ""), ("discord.com/api/v10", "/slack"))
        ),
    ],
)
def test_a_chat_services_address_is_taken_as_it_was_copied(monkeypatch, url):
    monkeypatch.setenv("HOOK", url)
    assert Webhook("HOOK", "")._service


def test_mimirs_tenant_is_sent_and_a_partial_answer_is_noted(monkeypatch):
    class Mimir(Handler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            is_known = self.headers.get("X-Scope-OrgID") == "lab" and self.path == "/api/v1/series"
            self.answer(*((200, b'{"data": [], "warnings": ["a store is down"]}') if is_known else (401, b"no org id")))

    with scripted() as server:
        server.RequestHandlerClass = Mimir
        with pytest.raises(BadInput, match=TENANT_VARIABLE):
            Prometheus(server.url).series("up", 0, 1)
        monkeypatch.setenv(TENANT_VARIABLE, "lab")
        (mimir := Prometheus(f"{server.url}/query?g0.expr=up")).series("up", 0, 1)
    assert list(mimir.warnings) == ["a store is down"]
