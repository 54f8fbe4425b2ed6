import pytest

from loadgen.target import Target, shown_url


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://user:hunter2@host:8000/v1/", "http://host:8000/v1"),
        ("https://token@host?key=1", "https://host"),
        ("http://user:p@ss/w?rd@host", "http://host"),
        ("http://user:pa/ss@host:1", "http://host:1"),
        ("user:hunter2@host:8000", "host:8000"),
        ("http://host:8000/models/a@b", "http://host:8000/models/a@b"),
        ("http://host/models/a@b", "http://host/models/a@b"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert shown_url(url) == shown


@pytest.mark.parametrize(
    "echo", ["bad: sk-0123456789", '{"api_key": "sk-0123456789"}', "cut at sk-0123", 'pa\\"ss-0123']
)
def test_a_secret_in_the_body_is_blanked_where_a_server_echoes_it(echo):
    body = {"user": "a plain name", "auth": {"value": "Bearer sk-0123456789"}, "password": 'pa"ss-0123'}
    target = Target(url="http://host", timeout_s=1, extra_body=body)
    assert "0123" not in target.scrub(echo)
    assert target.scrub("a plain name") == "a plain name"


def test_an_import_keeps_no_password(cli):
    (cli.folder / "t.csv").write_text("sent_at,latency_ms\n1798000000,5\n")
    cli("import t.csv --target http://user:hunter2@host")
    assert [run["target"] for run in cli.runs()] == ["http://host"]
    assert b"hunter2" not in cli.store.read_bytes()


def test_another_services_key_is_sent_only_when_it_is_named(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai")
    unnamed = Target(url="http://lab:8000", timeout_s=1)
    named = Target(url="http://lab:8000", timeout_s=1, api_key_variable="OPENAI_API_KEY")
    assert "sk-for-openai" not in str(unnamed.sent_headers())
    assert "No key was sent" in unnamed.key_advice() and "--api-key-env" in unnamed.key_advice()
    assert named.sent_headers()["Authorization"] == "Bearer sk-for-openai"
    assert "The key in OPENAI_API_KEY was sent" in named.key_advice()
