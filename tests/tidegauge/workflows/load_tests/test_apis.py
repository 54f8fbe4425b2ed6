"""Every scenario on every API that allows it, against the simulator."""

import pytest

from support.paths import ROOT
from support.servers import scripted

GENERATING = ("chat", "completions", "messages", "responses")


@pytest.mark.e2e
@pytest.mark.parametrize("no_stream", ["false", "true"])
def test_a_mix_of_every_api(cli, gb10, no_stream):
    kinds = [("synthetic", api, "") for api in (*GENERATING, "embeddings")]
    kinds += [("chat", api, "turns = 2\nthink_s = 0\ncancel_share = 0") for api in GENERATING]
    kinds += [("agent", api, "human_share = 0") for api in GENERATING if api != "completions"]
    (cli.folder / "m.toml").write_text(
        "".join(
            f'[[mix]]\nkind = "{kind}"\nname = "{kind}-{api}"\napi = "{api}"\nno_stream = {no_stream}\n'
            f"output_tokens = 40\n{more}\n"
            for kind, api, more in kinds
        )
    )
    report = cli.json(f"run m.toml --target {gb10.replicas[0]} --users 4 --requests 140 --seed 1")
    assert (report["outcomes"], report["requests_with_estimated_tokens"]) == ({"ok": 140}, 0)
    for row in cli.sql("FROM requests"):
        assert row["kind"].endswith(row["api"]) and row["model"] == "simulated-gb10" and row["prompt_tokens"]
        assert row["streamed"] == (row["ttft_ms"] is not None) == (no_stream == "false" and row["api"] != "embeddings")
    assert all(report["by_kind"][f"chat-{api}"]["cached_share"] > 0.3 for api in GENERATING)
    valid = cli.sql("SELECT DISTINCT api FROM tool_calls JOIN requests USING (request_id) WHERE valid ORDER BY api")
    assert [row["api"] for row in valid] == ["chat", "messages", "responses"]


@pytest.mark.e2e
def test_the_flags_reach_a_locustfile_and_a_whole_reply_meets_no_slo_on_its_first_token(cli, gb10):
    load = "--api responses --no-stream --users 1 --requests 2 --slo ttft.p95<9s"
    report = cli.json(f"run {ROOT}/examples/locustfile.py --target {gb10.target} {load}", status=3)
    assert (report["outcomes"], report["verdict"], report["replies"]["whole"]) == ({"ok": 2}, "unknown", 2)
    assert cli.sql("SELECT DISTINCT api FROM requests") == [{"api": "responses"}]


@pytest.mark.e2e
@pytest.mark.alone
def test_a_ceiling_of_embeddings_goes_by_requests(cli, gb10):
    flags = "--api embeddings --steps 1,4 --step-duration 2s"
    result = cli.json(f"ceiling synthetic --target {gb10.replicas[0]} {flags}")
    assert (result["verdict"], len(result["steps"]), result["ceiling"]) == ("pass", 2, 4)


@pytest.mark.e2e
def test_messages_sends_the_key_in_its_own_way(cli):
    with scripted(lambda handler: handler.answer(500, b""), path="/v1/messages") as server:
        command = f"run synthetic --target {server.url} --api messages --users 1 --requests 1"
        cli(command, status=3, env={"TIDEGAUGE_API_KEY": "opensesame"})
    headers = server.seen[0]["headers"]
    assert (headers["x-api-key"], headers["anthropic-version"]) == ("opensesame", "2023-06-01")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("synthetic --target http://127.0.0.1:9 --api message", "Did you mean 'messages'"),
        ("agent --target http://127.0.0.1:9 --api completions", "has no tool calls"),
        ("chat --target http://127.0.0.1:9 --api embeddings", "holds no conversation"),
        ("chat --target ws://127.0.0.1:9 --no-stream", "are for http://"),
        ("chat --target http://127.0.0.1:9 --locust-option a=1", "is for a locustfile"),
        ("chat --target http://127.0.0.1:9 --replica-key-env NOT_SET", "must be set"),
    ],
)
def test_what_an_api_does_not_allow_is_refused_before_any_load(cli, command, words):
    assert words in cli.here(f"run {command} --users 1 --requests 1", status=2).err
