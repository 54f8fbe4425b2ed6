"""A real llama-server, behind a real nginx or the recorder."""

import anthropic
import openai
import pytest

from support.servers import llama_server, nginx, page, recorder, stop
from telemetry.scrape.page import read_signals
from telemetry.signals import OUTPUT_TOKENS

pytestmark = pytest.mark.e2e


def counted(server):
    return read_signals(page(f"{server}/metrics"))[OUTPUT_TOKENS]


def test_stored_tokens_equal_the_servers_own_counter(cli, program, model_file):
    with llama_server(program("llama-server"), model_file) as server:
        with nginx(program("nginx"), cli.folder, [server]) as front:
            load = f"--users 2 --requests 4 --prompt-tokens 100 --output-tokens 12 --replica {server}"
            report = cli.json(f"run synthetic --target http://127.0.0.1:{front} {load}")
        assert report["output_tokens"] == counted(server) == 48
    assert report["outcomes"] == {"ok": 4}
    rows, address = cli.sql("SELECT prompt_tokens, backend FROM requests"), server.removeprefix("http://")
    assert all(95 <= row["prompt_tokens"] <= 105 and row["backend"] == address for row in rows)
    (replica,) = report["replicas"]["each"]
    assert (replica["replica"], replica["output_tokens_per_s"] * replica["watched_s"]) == (address, pytest.approx(48))


@pytest.mark.alone  # a server that is short of CPU sends its few tokens in one lump
@pytest.mark.parametrize("api", ["chat", "completions", "messages", "responses"])
def test_so_they_do_on_each_api_streamed_and_whole(cli, program, model_file, api):
    mix = '[[mix]]\nkind = "chat"\nturns = 2\nthink_s = 0\ncancel_share = 0\nsystem_tokens = 30\nprompt_tokens = 10\n'
    (cli.folder / "m.toml").write_text(f"{mix}output_tokens = 6\n")
    with llama_server(program("llama-server"), model_file, "--alias a,b") as server:
        for whole in ("", "--no-stream"):
            before = counted(server)
            load = f"--api {api} {whole} --model b --users 1 --requests 4"
            report = cli.json(f"run m.toml --target {server} {load} --extra-body", '{"temperature": 0}')
            assert (report["outcomes"], report["output_tokens"]) == ({"ok": 4}, counted(server) - before)
            assert (report["ttft_ms"]["count"], report["notes"]) == (0 if whole else 4, [])
            assert report["cached_share"] > 0.3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of plain completions
def test_the_real_clients_get_one_right_row_for_each_call(cli, program, model_file, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")  # the clients refuse an empty one
    with llama_server(program("llama-server"), model_file, "--embeddings --pooling mean") as server:
        process, port = recorder(cli, server)
        gpt = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="opensesame", max_retries=0)
        claude = anthropic.Anthropic(base_url=f"http://127.0.0.1:{port}", api_key="opensesame", max_retries=0)
        turns = [{"role": "user", "content": "Tell me a long story about a secret harbour."}]
        asked, streamed = {"model": "m", "max_tokens": 5}, {"stream": True, "stream_options": {"include_usage": True}}
        usages = [
            gpt.chat.completions.create(messages=turns, **asked).usage,
            list(gpt.chat.completions.create(messages=turns, **asked, **streamed))[-1].usage,
            gpt.completions.create(prompt="A secret harbour", **asked).usage,
            list(gpt.completions.create(prompt="A secret harbour", **asked, **streamed))[-1].usage,
        ]
        seen = [(usage.prompt_tokens, usage.completion_tokens) for usage in usages]
        usages = [
            gpt.responses.create(model="m", input=turns, max_output_tokens=5).usage,
            list(gpt.responses.create(model="m", input=turns, max_output_tokens=5, stream=True))[-1].response.usage,
        ]
        seen += [(usage.input_tokens, usage.output_tokens) for usage in usages]
        whole = claude.messages.create(messages=turns, **asked)
        turns += [{"role": "assistant", "content": whole.content[0].text}, {"role": "user", "content": "Go on."}]
        with claude.messages.stream(messages=turns, **asked) as stream:
            usages = [whole.usage, stream.get_final_message().usage]
        seen += [(usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens) for usage in usages]
        seen.append((gpt.embeddings.create(model="m", input=["A secret", "harbour"]).usage.prompt_tokens, 0))
        claude.messages.count_tokens(model="m", messages=turns)
        report = stop(cli, process)
    rows = cli.sql("FROM requests ORDER BY sent_at")
    assert [(row["prompt_tokens"], row["output_tokens"]) for row in rows] == seen
    calls = [
        (api, is_stream) for api in ("chat", "completions", "responses", "messages") for is_stream in (False, True)
    ]
    assert [(row["api"], row["streamed"]) for row in rows] == [*calls, ("embeddings", False)]
    assert all(
        (row["outcome"], row["model"], row["ttft_ms"] is not None) == ("ok", "m", row["streamed"]) for row in rows
    )
    assert [row["finish_reason"] for row in rows[4:8]] == ["length"] * 4
    assert rows[7]["session_id"] == rows[6]["session_id"] != rows[5]["session_id"]
    assert report["unread_posts"] == [{"path": "/v1/messages/count_tokens", "requests": 1, "failed": 0}]
    assert not any(word in cli("export").out for word in ("secret", "opensesame"))


@pytest.mark.alone  # beside other tests, a model on one core takes minutes over it
def test_a_replay_finds_as_much_cached_as_the_recording_did(cli, program, model_file):
    mix = '[[mix]]\nkind = "chat"\nturns = 3\nthink_s = 0\ncancel_share = 0\nsystem_tokens = 60\nprompt_tokens = 40\n'
    (cli.folder / "m.toml").write_text(f"{mix}output_tokens = 12\n")
    with llama_server(program("llama-server"), model_file) as server:
        process, port = recorder(cli, server, "--name day")
        cli(f"run m.toml --target http://127.0.0.1:{port} --users 1 --requests 6 --store other.duckdb")
        recorded = stop(cli, process)
        replayed = cli.json(f"run replay --from-run day --target {server} --users 1")
    assert (recorded["cached_share"] > 0.5, replayed["outcomes"]) == (True, {"ok": 6})
    assert replayed["cached_share"] == pytest.approx(recorded["cached_share"], abs=0.05)
