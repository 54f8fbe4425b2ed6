"""`check`, against scripted servers that can copy codes."""

import itertools
import json
import re
import signal
import threading

import pytest

import tidegauge
from loadgen.probing.questions import CODE
from support.processes import wait_for
from support.servers import event, scripted


def copied(body):
    asked, whole = body["messages"][-1]["content"], json.dumps(body["messages"])
    if cue := re.search(r"starts with (\w+)", asked):
        return next(code for code in CODE.findall(whole) if cue[1] in code)
    return " ".join(CODE.findall(asked)) or asked


def prompt_tokens(body):
    return sum(len(message["content"].split()) for message in body["messages"]) + 9


def answering(spoil=lambda text, body: text):
    def script(handler):
        body = handler.body
        usage = {"prompt_tokens": prompt_tokens(body), "completion_tokens": 20}
        delta = {"content": spoil(copied(body), body)}
        if body.get("tools"):
            arguments = json.dumps({"path": body["messages"][-1]["content"].split('"')[1]})
            call = {"name": body["tools"][0]["function"]["name"], "arguments": spoil(arguments, body)}
            delta = {"tool_calls": [{"index": 0, "id": "c", "function": call}]}
        handler.stream([event(delta, "stop") + event(usage=usage)])

    return script


def check(cli, server, flags="", status=0):
    return json.loads(cli.here(f"check --target {server.url} --duration 2s --json {flags}", status=status).out)


@pytest.mark.e2e
def test_a_sound_server_passes_and_its_run_is_kept(cli):
    with scripted(answering()) as server:
        found = check(cli, server, "--name good --junit out.xml --html out.html")
    assert {score["question"] for score in found["scores"]} == {"echo", "tool", "block_edge", "fact @ 8192"}
    assert found["nonsense_rules_out"] < 0.1 and "gives right answers" in (cli.folder / "out.xml").read_text()
    assert cli.json("report good")["check"]["verdict"] == "pass"
    padded = [s["body"] for s in server.seen if s["body"]["messages"][0]["content"].count(" ") > 100]
    past_the_edge = {(prompt_tokens(body) + 1) % 256 for body in padded if body["messages"][0]["role"] == "system"}
    assert len(past_the_edge) > 2 and past_the_edge <= set(range(12))


@pytest.mark.e2e
def test_another_sessions_code_fails_at_once(cli):
    said, turns = [], itertools.count()

    def leak(text, body):
        said.append(text)
        return f"{text} {said[0]}" if next(turns) == 12 else text

    with scripted(answering(leak)) as server:
        found = check(cli, server, status=1)
    assert (found["faults"], found["wrong_replies"][0]["flaw"]) == (["foreign_text"], "foreign_text")
    assert cli.report()["flaws"]["foreign_text"] == cli.report()["failed"] == 1


@pytest.mark.e2e
def test_a_replica_that_spoils_paths_is_named_and_gets_no_key_of_the_targets(cli, monkeypatch):
    monkeypatch.setenv("TIDEGAUGE_API_KEY", "the-gateways-key")
    spoiling = answering(lambda text, _: text.replace("tide tables", "tidetables"))
    with scripted(answering()) as proxy, scripted(answering()) as good, scripted(spoiling) as bad:
        found = check(cli, proxy, f"--replica {good.url} --replica {bad.url} --depth 0", status=1)
    failed = {(c["suspect"], c["replica"]) for c in found["contrasts"] if c["verdict"] == "fail"}
    assert failed == {("replica", bad.url.removeprefix("http://"))}
    assert "tidetables" in found["wrong_replies"][0]["reply"]
    assert [any("Authorization" in s["headers"] for s in one.seen) for one in (proxy, good)] == [True, False]


@pytest.mark.e2e
def test_a_model_that_thinks_first_is_given_room(cli):
    def script(handler):
        if handler.body["max_tokens"] < 1000:
            return handler.stream([event({"reasoning_content": "Let me see"}, "length")])
        return answering(lambda text, body: text if body.get("tools") else f"<think>Hm.</think>{text}")(handler)

    with scripted(script) as server:
        assert all(score["right"] == score["asked"] for score in check(cli, server)["scores"])


@pytest.mark.e2e
def test_a_frozen_server_is_unknown_when_the_time_is_up(cli):
    with scripted(lambda handler: handler.server.closing.wait()) as server:
        assert "too_few_answers" in check(cli, server, status=3)["doubts"]


@pytest.mark.e2e
def test_cases_are_held_to_an_earlier_run_and_their_replies_are_not_stored(cli):
    tools = [{"name": "open", "parameters": {"type": "object"}}]
    cases = [{"prompt": f"Say secret-{n}", "expect": {"text": f"SECRET-{n}"}} for n in range(10)]
    cases += [{"prompt": 'Open "a b"', "tools": tools, "expect": {"tool": "open", "arguments": {"path": "a b"}}}]
    (cli.folder / "cases.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, cases)))
    with scripted(answering()) as server:
        before = check(cli, server, "--cases cases.jsonl --depth 0 --name before")
    with scripted(answering(lambda text, _: text.replace("secret", "hidden"))) as server:
        after = check(cli, server, "--cases cases.jsonl --against before", status=1)
    assert all(score["right"] for score in before["scores"]) and "for your cases" in after["reasons"][0]
    assert "hidden" in after["wrong_replies"][0]["reply"]
    assert "hidden" not in str(cli.sql("FROM probes")) + str(cli.sql("FROM results"))


@pytest.mark.parametrize(
    ("flags", "case", "said"),
    [
        ("--depth 12", None, "--depth takes"),
        ("--users 0", None, "--users is 0"),
        ("--api embeddings", None, "follows instructions"),
        ("--cases c.jsonl", "", "must hold from 1"),
        ("--cases c.jsonl", '{"promt": "a", "expect": {"text": "b"}}', "case 1: there is no key 'promt'. Did you"),
        ("--cases c.jsonl", '{"prompt": "a", "expect": {}}', "expect needs"),
        ("--cases c.jsonl", '{"prompt": "a", "expect": {"tool": "f"}}', "not among its tools"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(cli, flags, case, said):
    (cli.folder / "c.jsonl").write_text(case or "")
    assert said in cli.here(f"check --target http://127.0.0.1:9 {flags}", status=2).err


@pytest.mark.e2e
def test_ctrl_c_gives_what_there_is_and_no_pass(cli):
    with scripted(answering(lambda text, _: threading.Event().wait(0.05) or text)) as server:
        process = cli.start(f"check --target {server.url} --json")
        wait_for(lambda: len(server.seen) > 30)
        process.send_signal(signal.SIGINT)
        assert "interrupted" in json.loads(cli.finish(process, status=3).out)["doubts"]


@pytest.mark.e2e
def test_a_night_holds_a_check_to_its_first_until_that_is_accepted(cli):
    spoiled = threading.Event()
    shares = (number * 0.618 % 1 for number in itertools.count())  # evenly spread, so that no part is unlucky
    lock = threading.Lock()

    def spoil(text, _):
        with lock:
            return "no" if spoiled.is_set() and next(shares) < 0.3 else text

    def night(**options):
        return tidegauge.nightly(cli.folder / "n.toml", **options)["results"][0]

    with scripted(answering(spoil)) as server:
        (cli.folder / "n.toml").write_text(f'[[check]]\nname = "c"\ntarget = "{server.url}"\nduration = "2s"\n')
        assert night()["verdict"] == "pass"
        spoiled.set()
        assert "in the earlier run" in (worse := night())["problem"] and worse["verdict"] == "fail"
        assert [night(accept=True)["verdict"], night()["verdict"]] == ["pass", "pass"]
