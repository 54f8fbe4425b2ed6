"""Two models on a real Ollama, behind a real LiteLLM, as an operator would record them."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from loadgen.traffic.prose import prose
from support.processes import wait_for
from support.servers import free_port, page, post, recorder, running, stop, webhook

pytestmark = [pytest.mark.e2e, pytest.mark.alone]
KEY = "sk-made-up"
# Both are the test model. One computes its prompts a token at a time on one thread, so its first tokens are far slower.
BATCH_TOKENS = {"fast": 512, "slow": 1}
THREADS = {"fast": 2, "slow": 1}
MIX = '[[mix]]\nkind = "synthetic"\nmodel = "{}"\nweight = {}\nprompt_tokens = 40\noutput_tokens = 4\n'


@contextlib.contextmanager
def gateway(program, folder, model_file):
    """Gives its URL, and a way to run `ollama`."""
    ollama_port, port = free_port(), free_port()
    env = os.environ | {"HOME": str(folder), "OLLAMA_HOST": f"127.0.0.1:{ollama_port}", "OLLAMA_NO_CLOUD": "1"}
    env |= {"OLLAMA_CONTEXT_LENGTH": "512", "LITELLM_MASTER_KEY": KEY, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    env.pop("SSL_CERT_FILE")

    def ollama(*arguments):
        subprocess.run([program("ollama"), *arguments], env=env, cwd=folder, check=True, capture_output=True)

    upstream = {"api_base": f"http://127.0.0.1:{ollama_port}/v1", "api_key": "none"}
    models = [{"model_name": name, "litellm_params": {"model": f"openai/{name}"} | upstream} for name in BATCH_TOKENS]
    models += [{"model_name": "gone", "litellm_params": {"model": "openai/gone"} | upstream}]
    router = {"num_retries": 0, "fallbacks": [{"gone": ["fast"]}]}
    (folder / "litellm.yaml").write_text(json.dumps({"model_list": models, "router_settings": router}))
    flags = f"--config {folder / 'litellm.yaml'} --host 127.0.0.1 --port {port} --telemetry False".split()
    with running([program("ollama"), "serve"], ollama_port, env=env):
        for name, tokens in BATCH_TOKENS.items():
            # Given one file twice, Ollama would load it again at every change of model.
            weights = Path(model_file).read_bytes()
            (folder / f"{name}.gguf").write_bytes(
                weights if name == "fast" else weights[:-1] + bytes([weights[-1] ^ 1])
            )
            parameters = f"PARAMETER num_thread {THREADS[name]}\nPARAMETER num_batch {tokens}\n"
            (folder / name).write_text(f"FROM {name}.gguf\n{parameters}")
            ollama("create", name, "-f", name)
            (folder / f"{name}.gguf").unlink()
        try:
            with running([program("litellm"), *flags], port, env=env):
                wait_for(lambda: page(f"http://127.0.0.1:{port}/health/liveliness"))
                yield f"http://127.0.0.1:{port}", ollama
        finally:
            for name in BATCH_TOKENS:  # or their runners would outlive the server
                with contextlib.suppress(subprocess.CalledProcessError):
                    ollama("stop", name)


def test_a_slow_model_is_no_slowdown_and_one_that_is_removed_is_named(cli, program, model_file, monkeypatch):
    monkeypatch.setenv("TIDEGAUGE_API_KEY", KEY)
    (cli.folder / "both.toml").write_text(MIX.format("fast", 1) + MIX.format("slow", 1))
    with gateway(program, cli.folder, model_file) as (url, ollama), webhook() as hook:
        cli(f"run both.toml --target {url} --users 1 --requests 8 --seed 1")  # which loads both
        record, port = recorder(cli, url, "--name day --webhook-env HOOK", env={"HOOK": hook.url})
        load = f"--target http://127.0.0.1:{port} --users 1 --seed 2"
        cli(f"run synthetic {load} --model fast --prompt-tokens 40 --output-tokens 4 --requests 60")
        cli(f"run both.toml {load} --requests 50")
        healthy = cli.json("postmortem day")
        ollama("stop", "slow")
        ollama("rm", "slow")
        cli(f"run both.toml {load} --duration 14s", status=(0, 3))
        wait_for(lambda: hook.heard)
        stop(cli, record)

    fast, slow = (cli.json("report day --model", model)["ttft_ms"]["p50"] for model in BATCH_TOKENS)
    assert slow > 1.5 * fast
    assert healthy["incidents"] == []
    [incident] = cli.json("postmortem day")["incidents"]
    assert (incident["harm"], incident["cause"], incident["model"]) == ("outage", "outage", "slow")
    assert "for the model slow, nothing was served" in incident["summary"]
    assert [message["body"]["model"] for message in hook.heard] == ["slow"]
    assert cli.json("postmortem day --model fast")["impact"]["availability"] == 1
    slos = cli.json("report day --slo model=fast:errors<5% --slo model=slow:errors<5%", status=1)["slos"]
    assert [slo["verdict"] for slo in slos] == ["pass", "fail"]


def test_a_prompt_that_ollama_cuts_and_a_fallback_are_seen_and_a_cached_chat_is_not_cut(
    cli, program, model_file, monkeypatch
):
    monkeypatch.setenv("TIDEGAUGE_API_KEY", KEY)
    with gateway(program, cli.folder, model_file) as (url, _):
        record, port = recorder(cli, url, "--name day")

        def flaws(flags):
            load = f"--target http://127.0.0.1:{port} --users 1 --requests 2 --output-tokens 4 {flags}"
            return {flaw: n for flaw, n in cli.json(f"run synthetic {load}")["flaws"].items() if n}

        assert flaws("--model fast --prompt-tokens 1500") == {"prompt_cut": 2}
        assert flaws("--model gone --prompt-tokens 40") == {"other_model": 2}
        messages = [{"role": "user", "content": prose("chat", 340)}]
        for words in (70, 0):
            body = json.dumps({"model": "fast", "messages": messages, "max_tokens": 2}).encode()
            assert post(port, body, Authorization=f"Bearer {KEY}", **{"Content-Type": "application/json"}).read()
            messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": prose("more", words)}]
        recorded = stop(cli, record)
    assert {flaw: n for flaw, n in recorded["flaws"].items() if n} == {"other_model": 2, "prompt_cut": 2}
    assert recorded["latency_ms"]["count"] == 2
