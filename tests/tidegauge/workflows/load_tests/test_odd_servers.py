"""Servers that differ from vLLM, through the installed command."""

import json
import re
import time
from collections import Counter

import pytest

from loadgen.sim.host import simulator
from support.paths import CAPTURES, ROOT
from support.processes import wait_for
from support.servers import HELLO, canned, event, events_of, free_port, post, running, scripted

pytestmark = pytest.mark.e2e
NGINX_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
TOOLS = CAPTURES / "replies" / "tool-scenario.toml"


def replaying(name):
    return scripted(lambda handler: handler.stream(events_of(canned(name)[1]), gap_s=0.02))


def test_a_held_tool_call_passes_no_slo_on_time_per_token(cli):
    with replaying("held-tool-call") as server:
        report = cli.json(f"run {TOOLS} --target {server.url} --users 2 --requests 2 --slo tpot.p95<5ms", status=3)
    assert (report["verdict"], report["tpot_ms"]["count"], report["goodput"]["share"]) == ("unknown", 0, None)
    assert "unknown for 2 streams" in report["notes"][0]


def test_short_replies_are_told(cli):
    with replaying("stops-early") as server:
        report = cli.json(f"run synthetic --target {server.url} --users 1 --requests 2 --output-tokens 20")
    assert report["replies"]["length_ratio_p50"] == 0.2
    assert "Replies were 20% of the length asked" in cli("report").out


@pytest.mark.alone
def test_a_ceiling_counts_tokens_and_not_chunks(cli):
    with replaying("four-per-chunk-ceiling") as server:
        result = cli.json(f"ceiling synthetic --target {server.url} --steps 2,4 --step-duration 5s --output-tokens 400")
    for step in result["steps"]:
        possible_per_s = step["users"] * 1000 / step["latency_ms"]["p50"]
        assert step["requests_per_s"] == pytest.approx(possible_per_s, rel=0.02)
        assert step["output_tokens_per_s"] == pytest.approx(400 * possible_per_s, rel=0.02)


def test_each_length_is_sent_as_max_completion_tokens_where_max_tokens_is_refused(cli):
    def strict(handler):
        if "max_tokens" in handler.body:
            return handler.answer(*canned("max-tokens-refused"))
        return handler.stream([event({"content": "a"})] * handler.body["max_completion_tokens"] + [event({}, "length")])

    rows = ({"timestamp": n * 600, "input_length": 20, "output_length": 5 + n} for n in range(3))
    (cli.folder / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with scripted(strict) as server:
        assert cli.json(f"run replay --trace t.jsonl --target {server.url}")["outcomes"] == {"ok": 3}
    assert [row["output_tokens"] for row in cli.sql("FROM requests ORDER BY sent_at")] == [5, 6, 7]
    assert [seen["body"].get("max_tokens") for seen in server.seen].count(7) == 0  # by then it has learnt


def test_a_first_model_that_cannot_chat_stops_the_run(cli):
    pages = {"/v1/models": canned("models-embedding-first")}
    with scripted(lambda handler: handler.answer(400, b'{"error": "cannot chat"}'), **pages) as server:
        error = cli.error(f"run synthetic --target {server.url} --users 1 --duration 100s")
    assert "Try --model with another: demo" in error


@pytest.mark.parametrize(
    "path", ["/openai/deployments/demo/chat/completions?api-version=1", "/api/v3/chat/completions"]
)
def test_a_whole_url_is_posted_to_as_it_is(cli, path):
    base, load = path.partition("/chat")[0], "--model demo --users 1 --requests 1"
    with scripted(path=path) as server:
        assert cli.json(f"run synthetic --target {server.url}{path} {load}")["outcomes"] == {"ok": 1}
        assert f"{base}/v1/chat/completions refused" in cli.error(f"run synthetic --target {server.url}{base} {load}")


def test_a_redirect_names_the_target_to_use(cli):
    load, moved = "--model demo --users 1 --requests 1", [("Location", "/new/v1/models")]
    with scripted(**{"/v1/models": (308, b"", moved)}) as server:
        assert f"Use --target {server.url}/new\n" in cli.error(f"run chat --target {server.url} {load}", status=3)
    with scripted(lambda handler: handler.answer(307, b"", [("Location", "/there?key=1")])) as server:
        assert "moved to /there)" in cli.error(f"run chat --target {server.url} {load}")


@pytest.mark.parametrize(("model", "warns"), [("smol", False), ("unlisted", True)])
def test_a_model_is_known_by_an_alias_or_tried_with_a_warning(cli, model, warns):
    with scripted(**{"/v1/models": (200, b'{"data": [{"id": "a.gguf", "aliases": ["smol"]}]}')}) as server:
        result = cli(f"run synthetic --target {server.url} --model {model} --users 1 --requests 1")
    assert (server.seen[0]["body"]["model"], "does not list" in result.err) == (model, warns)


def test_a_model_that_fails_on_ignore_eos_gets_advice_that_works(cli):
    def harmony(handler):
        said = b'{"error": {"message": "Unexpected token 200002 while expecting start token 200006"}}'
        handler.answer(500, said) if handler.body.get("ignore_eos") else handler.stream([HELLO])

    with scripted(harmony) as server:
        command = f"run synthetic --target {server.url} --users 1 --requests 1"
        advice = re.search("--extra-body '(.*)'", cli.json(command, status=3)["notes"][0])[1]
        assert cli.json(command, "--extra-body", advice)["outcomes"] == {"ok": 1}


def test_refused_users_wait_as_long_as_they_are_asked(cli):
    times_s = []
    with scripted(lambda h: (times_s.append(time.monotonic()), h.answer(503, b"", [("Retry-After", "2")]))) as server:
        cli(f"run synthetic --target {server.url} --users 1 --requests 2", status=3)
    assert times_s[1] - times_s[0] >= 2


@pytest.mark.parametrize("scenario", ["short-agent", "chat.toml"])
def test_a_reply_cut_off_while_reasoning_completes_nothing_and_leaves_no_empty_turn(cli, scenario):
    (cli.folder / "chat.toml").write_text('[[mix]]\nkind = "chat"\nturns = 3\nthink_s = 0\ncancel_share = 0')
    with scripted(lambda handler: handler.stream([event({"reasoning": "Hmm"}, "length")])) as server:
        report = cli.json(f"run {scenario} --target {server.url} --users 1 --requests 3")
    turns = [message for seen in server.seen for message in seen["body"]["messages"] if message["role"] == "assistant"]
    if scenario == "short-agent":
        assert (report["agents"]["tasks"], report["agents"]["completed_tasks"]) == (3, 0)
    else:
        assert [bool(turn["content"]) for turn in turns] == [True] * 3


def test_one_user_sends_the_whole_mix(cli):
    (cli.folder / "m.toml").write_text("".join(f'[[mix]]\nkind = "synthetic"\nname = "{n}"\n' for n in "abc"))
    with scripted() as server:
        cli(f"run m.toml --target {server.url} --users 1 --requests 30")
    assert Counter(row["kind"] for row in cli.sql("FROM requests")) == {"a": 10, "b": 10, "c": 10}
    assert len({json.dumps(seen["body"]) for seen in server.seen}) == 30


def test_a_locustfile_has_options_of_its_own(cli):
    (cli.folder / "l.py").write_text("""
from locust import events, task
from tidegauge import OpenAIUser

@events.init_command_line_parser.add_listener
def _(parser):
    parser.add_argument("--reply-length", type=int, default=3)

class Asker(OpenAIUser):
    @task
    def ask(self):
        self.chat("Hi", max_tokens=self.environment.parsed_options.reply_length)
""")
    with scripted() as server:
        command = f"run l.py --target {server.url} --users 1 --requests 1"
        cli(command)
        cli(f"{command} --locust-option reply-length=7")
        assert "unrecognized arguments: --lenght=7" in cli.error(f"{command} --locust-option lenght=7")
    assert [seen["body"]["max_tokens"] for seen in server.seen] == [3, 7]


def test_a_replica_takes_a_key_of_its_own(cli, monkeypatch):
    def guarded(handler):
        is_known = handler.headers.get("Authorization") == "Bearer opensesame"
        handler.answer(*(200, b"vllm:num_requests_running 3") if is_known else (401, b""))

    monkeypatch.setattr("support.servers.Handler.do_GET", guarded)
    with scripted() as server:
        command = f"watch --replica {server.url} --duration 1s"
        assert "--replica-key-env" in cli(command, status=3).err
        report = cli.json(f"{command} --replica-key-env KEY", env={"KEY": "opensesame"})
    assert report["replicas"]["each"][0]["running_max"] == 3
    assert b"opensesame" not in cli.store.read_bytes()


def test_a_replica_given_by_name_is_matched_to_the_proxys_address(cli):
    with simulator("gb10", speed=20) as gb10:
        names = [url.replace("127.0.0.1", "localhost") for url in gb10.replicas]
        cli(f"run synthetic --target {gb10.target} --users 2 --duration 3s --replica {names[0]} --replica {names[1]}")
    assert "bypass" in [item["code"] for item in cli.json("postmortem")["ruled_out"]]


def test_the_manuals_nginx_snippet_logs_a_dead_stream_as_a_failure(cli, program):
    snippet = re.search("```nginx\n(.*?)```", (ROOT / "docs/replicas.md").read_text(), re.DOTALL)[1]
    scripts = iter([lambda h: h.stream([HELLO]), lambda h: h.stream([event({"content": "a"})], end=False)])
    with scripted(lambda handler: next(scripts)(handler)) as server:
        port, temporary = free_port(), "".join(f"{kind}_temp_path tmp;" for kind in NGINX_TEMPORARY)
        snippet = snippet.replace("/var/log/nginx/", "").replace("listen 8000", f"listen 127.0.0.1:{port}")
        snippet = re.sub(r"gb10-.:8000", server.url.removeprefix("http://"), snippet)
        (cli.folder / "nginx.conf").write_text(
            f"daemon off; master_process off; pid nginx.pid; events {{}} http {{ {temporary} {snippet} }}"
        )
        with running([program("nginx"), "-p", cli.folder, "-c", "nginx.conf", "-e", "error.log"], port):
            response = post(port)
            assert (response.read(), response.headers["X-Upstream"] in server.url) == (HELLO, True)
            with pytest.raises(Exception, match="IncompleteRead"):
                post(port).read()
            wait_for(lambda: (cli.folder / "access.log").read_text().count("\n") == 2)
    cli("import access.log error.log --timezone", time.tzname[0])
    assert cli.report()["outcomes"] == {"ok": 1, "truncated": 1}
