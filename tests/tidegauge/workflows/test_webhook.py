"""Each service's own form. Apprise's addresses for them are pointed at a listener on loopback."""

import subprocess

import pytest
from apprise.plugins.discord import NotifyDiscord
from apprise.plugins.slack import NotifySlack

from support.paths import ROOT
from support.servers import webhook
from telemetry.errors import BadInput, CannotMeasure
from tidegauge.workflows.webhook import Webhook

TEXT = "one client, @everyone <!channel>, brought most of the added work"


def send(monkeypatch, url):
    monkeypatch.setenv("HOOK", url)
    Webhook("HOOK", "--webhook-env").send([TEXT], {"state": "firing"})


def test_any_other_url_gets_plain_json(monkeypatch):
    with webhook() as hook:
        send(monkeypatch, hook.url)
    text = "one client, @\u200beveryone &lt;!channel&gt;, brought most of the added work"
    assert hook.heard[0]["body"] == {"text": text, "state": "firing"}
    assert hook.heard[0]["headers"]["User-Agent"] == "tidegauge"


@pytest.mark.parametrize("form", ["http://{}", "ntfy://{}/lab?mode=private"])
def test_a_name_stays_text_in_every_part_of_a_message(monkeypatch, form):
    name = "\x1b[31m\x1b]0;x\x07lab\u202e [log in](http://example.com) a@here @channel\nRESOLVED on lab"
    with webhook() as hook:
        monkeypatch.setenv("HOOK", form.format(hook.url[7:]))
        Webhook("HOOK", "").send([f"FIRING on {name}"], {"subject": name, "changed": [name], "unit": "vllm@a.service"})
    body = hook.heard[0]["body"]
    texts = [body.get("text") or body["message"], body.get("subject", name[-3:]), *body.get("changed", ())]
    assert all(text.isprintable() for text in (text.replace("\u200b", "") for text in texts))
    assert not any(mark in text for text in texts for mark in ("](", "@here", "@channel", "[31m"))
    assert "log in" in texts[0] and body.get("unit", "vllm@a.service") == "vllm@a.service"


def test_discords_own_address_gets_discords_form(monkeypatch):
    with webhook() as hook:
        monkeypatch.setattr(NotifyDiscord, "notify_url", hook.url)
        send(monkeypatch, f"https://discord.com/api/webhooks/{'1' * 18}/{'t' * 64}")
    (message,) = hook.heard
    assert "added work" in message["body"]["content"] and "@everyone" not in message["body"]["content"]
    assert "urllib" not in message["headers"]["User-Agent"]


def test_slack_and_ntfy(monkeypatch):
    with webhook() as hook:
        monkeypatch.setattr(NotifySlack, "webhook_url", hook.url)
        send(monkeypatch, "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ")
        send(monkeypatch, f"ntfy://{hook.url[7:]}/lab?mode=private")
    slack, ntfy = (message["body"] for message in hook.heard)
    assert "added work" in str(slack) and "<!channel>" not in str(slack)
    assert (ntfy["topic"], "added work" in ntfy["message"]) == ("lab", True)


def test_a_teams_workflow_gets_a_card(monkeypatch):
    path = (
        "workflows/3f8a1c2d4e5b46789a0b1c2d3e4f5a6b/triggers/manual/paths/invoke?api-version=2016-06-01&sig=abcDEF123"
    )
    with webhook() as hook:
        import requests

        real_post = requests.post
        monkeypatch.setattr(requests, "post", lambda _, **options: real_post(hook.url, **options))
        send(monkeypatch, f"https://prod-1.westus.logic.azure.com:443/{path}")
    assert "AdaptiveCard" in str(hook.heard[0]["body"]) and "added work" in str(hook.heard[0]["body"])


@pytest.mark.parametrize("form", ["http://{}/secret", "ntfy://{}/secret?mode=private"])
def test_a_failure_never_shows_the_url(monkeypatch, capfd, form):
    with webhook(status=500) as hook, pytest.raises(CannotMeasure) as failure:
        send(monkeypatch, form.format(hook.url[7:]))
    assert "secret" not in str(failure.value) + "".join(capfd.readouterr())


@pytest.mark.parametrize("value", ["", "secret", "nosuch://secret"])
def test_a_variable_that_holds_no_url(monkeypatch, value):
    with pytest.raises(BadInput, match=r"^--webhook-env must name") as failure:
        send(monkeypatch, value)
    assert "secret" not in str(failure.value)


def test_the_cron_line_loads_the_services_environment(tmp_path):
    environment = (ROOT / "examples/tidegauge-nightly.service").read_text().split("EnvironmentFile=-")[1].split()[0]
    line = (ROOT / "examples/nightly.cron").read_text().splitlines()[-1].split(maxsplit=5)[5]
    (tmp_path / "env").write_text("HOOK='https://x/y?a=1&b=2'\n")
    (program := tmp_path / ".venv/bin/tidegauge").parent.mkdir(parents=True)
    program.write_text('#!/bin/sh\necho "$HOOK"; exit 1\n')
    program.chmod(0o755)
    line = line.replace(environment, str(tmp_path / "env")).replace("/opt/tidegauge", str(tmp_path))
    assert subprocess.check_output(["sh", "-c", line], text=True) == "https://x/y?a=1&b=2\n"
