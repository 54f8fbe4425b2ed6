"""Chat, agents, replay and users' own scenarios, through real Locust processes."""

import json

import pytest

from loadgen.sim.host import simulator
from support.paths import ROOT
from support.servers import event, scripted


def scenario(cli, text):
    (cli.folder / "s.toml").write_text(f"[[mix]]\n{text}")
    return "s.toml"


@pytest.mark.e2e
def test_typists_blit_miss_and_overtake(cli, fpga):
    typists = scenario(cli, 'kind = "chat"\nkey_gap_s = 0.035\nthink_s = 0.1\nlurker_share = 0.2\nenthusiast_share = 0')
    report = cli.json(f"run {typists} --target {fpga} --users 12 --duration 4s --seed 1")
    typing, kinds = report["typing"], report["by_kind"]
    assert set(report["outcomes"]) == {"ok", "superseded"}
    assert 0 < typing["ready_at_enter"] < 1
    assert typing["enters"] - typing["blits"] == kinds["enter"]["requests"] == typing["enter_to_reply_ms"]["count"]
    assert report["busiest_half_hour"]["visitors"] >= 12
    assert cli.sql("SELECT min(latency_ms) > 1 AS timed FROM requests WHERE outcome = 'ok'") == [{"timed": True}]

    again = cli.json(
        f"run replay --from-run {report['run']['run_id']} --target {fpga} --speed 2 --copies 2 --workers 2"
    )
    assert {kind: figures["requests"] for kind, figures in again["by_kind"].items()} == {
        kind: 2 * figures["requests"] for kind, figures in kinds.items()
    }
    assert again["typing"]["ready_at_enter"] is None


@pytest.mark.e2e
def test_conversations_carry_the_real_replies_and_some_users_cancel(cli):
    def numbered(handler):
        name = handler.headers["X-Request-Id"]
        handler.stream([event({"content": name})] + [event({"content": "."})] * 20 + [event({}, "stop")], gap_s=0.005)

    talk = scenario(cli, 'kind = "chat"\nturns = 3\nthink_s = 0\ncancel_share = 0.5\noutput_tokens = 20')
    with scripted(numbered) as server:
        report = cli.json(f"run {talk} --target {server.url} --users 4 --requests 36 --seed 1")
    assert (len(server.seen), set(report["outcomes"])) == (36, {"ok", "cancelled"})
    histories = [seen["body"]["messages"] for seen in server.seen]
    replies = {message["content"].rstrip(".") for history in histories for message in history[2::2]}
    assert replies
    assert replies < {seen["headers"]["X-Request-Id"] for seen in server.seen}
    assert len({history[0]["content"] for history in histories}) == 1
    assert max(map(len, histories)) == 6


@pytest.mark.e2e
@pytest.mark.parametrize(
    "accuracy", [*(pytest.param(share, marks=[pytest.mark.alone, pytest.mark.e2e]) for share in (1, 0.4)), 0]
)
def test_agents_are_scored(cli, accuracy):
    with simulator("gb10", speed=100, tool_accuracy=accuracy) as sim:
        flags = "--users 16 --requests 120 --seed 2 --grace 5s --output-tokens 60"
        report = cli.json(f"run agent --target {sim.replicas[0]} {flags}")
    agents = report["agents"]
    assert report["outcomes"] == {"ok": 120}
    assert report["cached_share"] > 0.2
    if accuracy == 0:
        assert "made no tool call" in cli("report").out
    else:
        assert (agents["valid_share"] == 1) == (agents["expected_tool_share"] == 1) == (accuracy == 1)
        assert agents["dispatch_lead_ms"]["p50"] > 0
        assert sum(agents["time_share"].values()) == pytest.approx(1, abs=0.05)


@pytest.mark.alone
@pytest.mark.e2e
def test_replay_keeps_sizes_prefixes_and_oversized_prompts_and_a_rerun_starts_cold(cli):
    rows = [(0, 2000, [1, 2, 3, 4]), (1000, 1500, [1, 2, 5]), (1200, 9000, list(range(10, 28))), (1400, 600, [7, 8])]
    lines = ({"timestamp": t, "input_length": n, "output_length": 7, "hash_ids": ids} for t, n, ids in rows)
    (cli.folder / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with simulator("gb10", speed=50, replicas=1, context_tokens=4096) as sim:
        for _ in range(2):
            report = cli.json(f"run replay --trace t.jsonl --target {sim.target} --speed 2 --seed 1")
    assert (report["outcomes"], report["prompts"]["over_context"]) == ({"ok": 3, "http_error": 1}, 1)
    stored = cli.sql(
        f"SELECT *, epoch(sent_at) - wait_ms / 1000 AS due FROM requests "
        f"WHERE run_id = '{report['run']['run_id']}' ORDER BY due"
    )
    assert [row["due"] - stored[0]["due"] for row in stored] == pytest.approx([0, 0.5, 0.6, 0.7], abs=0.005)
    del stored[2]
    assert [row["prompt_tokens"] for row in stored] == pytest.approx([2000, 1500, 600], rel=0.05)
    assert [row["cached_tokens"] for row in stored] == pytest.approx([0, 1024, 0], abs=80)
    assert {row["output_tokens"] for row in stored} == {7}


@pytest.mark.e2e
def test_sharegpt_loops(cli, gb10):
    turns = [{"from": who, "value": "some text"} for who in ("human", "gpt") * 2]
    (cli.folder / "t.json").write_text(json.dumps([{"conversations": turns}] * 2))
    assert cli.json(f"run replay --trace t.json --target {gb10.target} --users 2")["outcomes"] == {"ok": 4}
    assert (
        cli.json(f"run replay --trace t.json --target {gb10.target} --rate 30 --loop --requests 15")["requests"] == 15
    )


@pytest.mark.e2e
def test_prompts_are_calibrated_on_usage_where_there_is_no_tokenize(cli):
    def counting(handler):
        usage = {"prompt_tokens": 12 + len(handler.body["messages"][0]["content"]) // 3, "completion_tokens": 1}
        handler.stream([event({"content": "a"}, "stop", usage=usage)])

    with scripted(counting) as server:
        report = cli.json(f"run synthetic --target {server.url} --users 1 --requests 12 --prompt-tokens 2000")
    assert report["prompts"]["length_ratio_p50"] == pytest.approx(1, abs=0.05)
    assert len(server.seen) == 12


@pytest.mark.parametrize("kind", ["chat", "agent"])
@pytest.mark.e2e
def test_conversations_and_agents_are_calibrated_on_usage_too(cli, kind):
    def counting(handler):
        chars = sum(len(message["content"]) for message in handler.body["messages"])
        usage = {"prompt_tokens": chars // 3 + len(str(handler.body.get("tools", ""))) // 4, "completion_tokens": 1}
        handler.stream([event({"content": "a"}, "stop", usage=usage)])

    keys = f'kind = "{kind}"\nsystem_tokens = 1000\nprompt_tokens = 5000' + "\nturns = 1\nthink_s = 0" * (
        kind == "chat"
    )
    with scripted(counting) as server:
        cli(f"run {scenario(cli, keys)} --target {server.url} --users 1 --requests 5")
    lengths = [len(message["content"]) / 3 for message in server.seen[-1]["body"]["messages"]]
    assert lengths == pytest.approx([1000, 5000], rel=0.05)


@pytest.mark.e2e
def test_a_local_tokenizer_sizes_prompts(cli):
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")  # one token for each character
    tokenizer.save(str(cli.folder / "tokenizer.json"))
    with scripted() as server:
        cli(
            f"run synthetic --target {server.url} --users 1 --requests 1 --prompt-tokens 9000 --tokenizer "
            f"tokenizer.json"
        )
    assert len(server.seen[0]["body"]["messages"][0]["content"]) == pytest.approx(9000, rel=0.05)


@pytest.mark.e2e
def test_the_example_mix(cli, gb10):
    report = cli.json(f"run {ROOT}/examples/mixed.toml --target {gb10.target} --seed 3")
    assert set(report["by_kind"]) == {"chat", "orders"}
    assert report["failed"] == 0 < report["agents"]["tool_calls"]


@pytest.mark.e2e
def test_the_example_locustfile_under_tidegauge_and_under_plain_locust(cli, gb10):
    for name in ("telemetry", "loadgen"):
        (cli.folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    locustfile = ROOT / "examples/locustfile.py"
    for load in ("--users 2", "--rate 5"):
        report = cli.json(f"run {locustfile} --target {gb10.target} {load} --requests 12")
        assert (set(report["by_kind"]), report["outcomes"]) == ({"question", "follow-up"}, {"ok": 12})
    plain = cli.start(f"-f {locustfile} -H {gb10.target} --headless -u 2 -r 2 -t 100s --json", program="locust")
    cli.journalled('"requests":[', 2)
    plain.terminate()
    cli.finish(plain)
    report = cli.report()
    assert (report["run"]["status"], len(cli.runs())) == ("finished", 3)
    assert report["requests"] == sum(entry["num_requests"] for entry in json.loads(plain.out)) > 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("    @task\n    def go(self):\n        1 / 0", "line 6: ZeroDivisionError"),
        ("    pass", "give it a @task"),
        ("    weight = 0\n    @task\n    def go(self):\n        pass", "a weight of 0"),
    ],
)
@pytest.mark.e2e
def test_a_broken_locustfile_ends_the_run(cli, gb10, body, message):
    (cli.folder / "l.py").write_text(
        f"from locust import task\nfrom tidegauge import OpenAIUser\nclass U(OpenAIUser):\n{body}"
    )
    assert message in cli.error(f"run l.py --target {gb10.target} --users 1 --duration 100s")


OWN_ENDING = """
from locust import events, task
from locust.exception import StopUser
from tidegauge import OpenAIUser
for name in ("init", "test_start", "test_stop"):
    getattr(events, name).add_listener(lambda name=name, **_: print(name, file=open("events", "a")))
class Admin(OpenAIUser):
    fixed_count = 1
    @task
    def ask(self):
        self.chat("hi", kind=type(self).__name__, max_tokens=2)
        self.think(0.5)
        {}
class Guest(Admin):
    fixed_count = 0
"""


@pytest.mark.parametrize("ending", ["raise StopUser", "self.environment.runner.quit()"])
@pytest.mark.e2e
def test_a_locustfile_can_end_its_own_run(cli, gb10, ending):
    (cli.folder / "l.py").write_text(OWN_ENDING.format(ending))
    kinds = cli.json(f"run l.py --target {gb10.target} --users 5 --requests 99")["by_kind"]
    assert {kind: figures["outcomes"] for kind, figures in kinds.items()} == {"Admin": {"ok": 1}, "Guest": {"ok": 4}}
    assert (cli.folder / "events").read_text().split() == ["init", "test_start", "test_stop"]
