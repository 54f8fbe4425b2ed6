"""A fast wrong answer is a failure, wherever there is a verdict."""

import json
import time
from xml.etree import ElementTree

import pytest

from loadgen.sim.host import simulator
from support.paths import CAPTURES
from support.processes import wait_for
from support.rows import plant, request
from support.servers import canned, event, events_of, post, recorder, scripted, stop, webhook
from telemetry.store.access import writing


def replaying(name):
    _, body = canned(name)
    is_a_fallback = b"fallbacks: 1" in (CAPTURES / "replies" / f"{name}.http").read_bytes()
    headers = [("x-litellm-attempted-fallbacks", "1")] if is_a_fallback else []
    if body.startswith(b"{"):
        return scripted(lambda handler: handler.answer(200, body), path="/v1/embeddings")
    return scripted(lambda handler: handler.stream(events_of(body), 0.002, headers=headers))


def day(is_flawed, flaw="garbled", **fields):
    def row(n):
        own = {"backend": f"{'ab'[n % 2]}:80", "prompt_tokens": 9000 if n % 7 == 0 else 300, "checked": True}
        is_bad = is_flawed(n, own)
        outcome = "flawed" if is_bad and flaw == "garbled" else "ok"
        return request(n / 2, 5 if is_bad else 400, outcome, flaw=flaw if is_bad else None, **own | fields)

    return list(map(row, range(1200)))


@pytest.fixture
def days(cli):
    with writing(cli.store) as db:
        plant(db, "sound", requests=day(lambda n, own: False))
        plant(db, "one", requests=day(lambda n, own: n > 600 and own["backend"] == "b:80"))
        plant(db, "long", requests=day(lambda n, own: n > 300 and own["prompt_tokens"] > 1000))
        plant(db, "all", requests=day(lambda n, own: 600 <= n < 720))
        plant(db, "cut", requests=day(lambda n, own: n % 4, "prompt_cut"))
        plant(db, "rare", requests=day(lambda n, own: n % 400 == 0, "leaked_markup"))
        plant(db, "unchecked", requests=day(lambda n, own: False, checked=None))
    return cli


@pytest.mark.e2e
def test_the_post_mortem_names_the_replica_the_onset_and_what_the_requests_shared(days):
    [one], [long] = (days.json("postmortem", name)["incidents"] for name in ("one", "long"))
    assert (one["cause"], one["subject"], one["requests_affected"]) == ("bad_replies", "b:80", 300)
    assert one["start"].endswith("04:31:40.500000+00:00") and "300 came garbled" in one["summary"]
    assert (long["cause"], long["subject"]) == ("bad_replies", None) and "9,000 tokens against 300" in long["summary"]
    whole = days.json("postmortem all")
    assert [(i["cause"], i["harm"]) for i in whole["incidents"]] == [("bad_replies", "outage")]
    assert whole["impact"]["downtime_s"] == pytest.approx(60, abs=1)


@pytest.mark.e2e
def test_slos_comparisons_and_junit(days):
    assert days.json("report sound --slo flawed<1%")["verdict"] == "pass"
    assert days.json("report one --slo flawed<1%", status=1)["flaws"]["garbled"] == 300
    changes = {c["metric"]: c["verdict"] for c in days.json("compare sound long", status=1)["metrics"]}
    assert changes["flawed_share"] == "worse"
    days("report one --junit one.xml")
    assert "300 of 1,200 replies came garbled" in (days.folder / "one.xml").read_text().partition("<failure")[2]


@pytest.mark.parametrize(("slo", "is_sound"), [("errors<50%", True), ("errors<1%", False), ("embed:errors<50%", False)])
def test_bad_replies_pass_in_junit_only_under_an_slo_that_allows_them_all(days, slo, is_sound):
    days(f"report one --junit one.xml --slo {slo}", status=(0, 1, 3))
    case = ElementTree.parse(days.folder / "one.xml").find(".//testcase[@name='has sound replies']")
    assert (case.find("failure") is None) == is_sound


@pytest.mark.e2e
def test_replies_that_nobody_checked_are_not_called_sound(days):
    assert days.json("report unchecked --slo flawed<1%", status=3)["flaws"] == {}
    assert "bad_replies" in [item["code"] for item in days.json("postmortem unchecked")["not_checked"]]


@pytest.mark.e2e
def test_other_work_is_left_out_of_the_timings_and_passes_nothing(days):
    report = days.json("report cut --slo latency.p50<1s", status=3)
    assert (report["failed"], report["latency_ms"]["count"], report["latency_ms"]["p50"]) == (0, 300, 400)
    assert report["slos"][0]["verdict"] == "unknown"
    [incident] = days.json("postmortem cut")["incidents"]
    assert (incident["cause"], incident["harm"], incident["requests_affected"]) == ("bad_replies", "risk", 900)
    assert days.json("postmortem rare")["doubts"] == ["flawed_replies"]
    assert days.json("compare sound cut", status=3)["verdict"] == "unknown"


def test_slos_on_the_longest_gap(cli):
    with writing(cli.store) as db:
        plant(db, requests=[request(n, max_gap_ms=3000 if n < 5 else 30) for n in range(40)])
    slos = cli.json("report --slo max_gap.p95<1s --slo max_gap.p50<1s", status=1)["slos"]
    assert [slo["verdict"] for slo in slos] == ["fail", "pass"]


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("name", "flags", "failed", "said"),
    [
        ("all-bangs", "", 6, "6 of 6 replies repeated one token"),
        ("all-bangs", "--no-reply-checks", 0, "6 ok"),
        ("embedding-nulls", "--api embeddings", 6, "a vector of nulls"),
        ("embedding-error-200", "--api embeddings", 6, "This model cannot make embeddings"),
        ("other-model", "", 0, "cloud-mini answered 6 requests for scripted"),
    ],
)
def test_reported_faults_in_a_run(cli, name, flags, failed, said):
    with replaying(name) as server:
        run = cli(f"run synthetic --target {server.url} --users 1 --requests 6 {flags}", status=3 if failed else 0)
    assert said in " ".join(run.out.split()) and cli.report()["failed"] == failed
    assert cli.sql("SELECT count(reply) AS kept FROM requests") == [{"kept": 0}]


@pytest.mark.e2e
def test_a_grid_skips_a_depth_that_was_cut(cli):
    def cutting(handler):
        counted = min(sum(len(message["content"].split()) for message in handler.body["messages"]), 2050)
        usage = event(usage={"prompt_tokens": counted, "completion_tokens": 3})
        handler.stream(
            [event({"content": "a"}), event({"content": "b"}), event({"content": "c"}, "length") + usage], 0.01
        )

    with scripted(cutting) as server:
        flags = "--depth 0,8192 --prompt-tokens 512 --output-tokens 3 --repeats 2"
        grid = cli.json(f"grid --target {server.url} {flags}", status=(0, 3))
    assert [cell["depth"] for cell in grid["cells"]] == [0]
    assert any("it counted 2,050 of about 8,704 tokens" in warning for warning in grid["warnings"])


@pytest.mark.e2e
@pytest.mark.parametrize("keep", ["", "--keep-text"])
def test_a_recording_finds_flaws_and_audits_tool_calls(cli, keep):
    def script(handler):
        said = handler.body["messages"][0]["content"]
        if said == "loop":
            return handler.stream([event({"content": "!"}) * 64 + event({}, "length")])
        call = {"index": 0, "id": "c", "function": {"name": "f", "arguments": said}}
        return handler.stream([event({"tool_calls": [call]}, "length" if said == '{"n' else "tool_calls")])

    tools = [{"type": "function", "function": {"name": "f", "parameters": {"required": ["n"]}}}]
    with scripted(script) as server:
        record, port = recorder(cli, server.url, keep)
        for said in ("loop", '{"n": 1}', '{"m": 1}', '{"n'):
            post(port, json.dumps({"messages": [{"role": "user", "content": said}], "tools": tools}).encode()).read()
        report = stop(cli, record)
    agents = report["agents"]
    assert (report["failed"], agents["valid_share"], agents["calls_cut_by_limit"]) == (1, 0.5, 1)
    assert "arguments break the schema's 'required' rule" in cli("report").out
    assert cli.sql("SELECT count(arguments) AS kept FROM tool_calls") == [{"kept": 3 if keep else 0}]


@pytest.mark.e2e
@pytest.mark.parametrize("command", ["watch", "record --port 0"])
def test_a_canary_tells_of_a_replica_that_garbles_with_no_traffic_and_of_its_recovery(cli, command):
    with webhook() as hook, simulator("gb10", speed=20, faults=["garble:1@8s+12s"]) as sim:
        replicas = " ".join(f"--replica {url}" for url in sim.replicas)
        flags = f"--target {sim.target} {replicas} --canary 2s --webhook-env HOOK --json"
        process = cli.start(f"{command} {flags}", env={"HOOK": hook.url})
        wait_for(lambda: len(hook.heard) > 1, 90)
        report = stop(cli, process)
    bad = sim.replicas[1].removeprefix("http://")
    told = [(one["body"]["state"], one["body"]["cause"], one["body"]["subject"]) for one in hook.heard]
    assert told == [("firing", "bad_replies", bad), ("resolved", "bad_replies", bad)]
    assert report["requests"] == 0 and [c["replica"] for c in report["canaries"] if c["alarming"]] == [bad]
    assert [(i["cause"], i["subject"]) for i in cli.json("postmortem")["incidents"]] == [("bad_replies", bad)]
    assert cli.sql("SELECT count(reply) AS kept FROM probes") == [{"kept": 0}]


@pytest.mark.e2e
def test_a_canary_that_gets_no_answer_says_so(cli):
    with webhook() as hook, scripted(lambda handler: handler.answer(401, b'{"error": "no key"}')) as server:
        process = cli.start(
            f"watch --replica {server.url} --canary 1s --webhook-env HOOK --json", env={"HOOK": hook.url}
        )
        wait_for(lambda: hook.heard)
        time.sleep(0.5)
        stop(cli, process)
    assert hook.heard[0]["body"]["cause"] == "canary_unanswered" and "no key" in hook.heard[0]["body"]["text"]
    assert "canary_unanswered" in cli.json("postmortem")["doubts"]


@pytest.mark.e2e
def test_an_slo_on_the_expected_tool(cli, gb10):
    cli(f"run short-agent --target {gb10.target} --users 8 --requests 120 --seed 1")
    [slo] = cli.json("report --slo expected_tool>99%", status=(1, 3))["slos"]
    agents = cli.report()["agents"]
    assert (slo["value"], slo["samples"]) == (agents["expected_tool_share"], agents["scored_tasks"]) and slo["missed"]
