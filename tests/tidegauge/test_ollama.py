"""A real Ollama, through its own API and in its own log."""

import os
import subprocess

import pytest

from support.servers import free_port, recorder, running, stop

pytestmark = pytest.mark.e2e


def test_load_a_recording_and_the_log_agree(cli, program, model_file):
    port = free_port()
    env = os.environ | {"HOME": str(cli.folder), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    env |= {"OLLAMA_CONTEXT_LENGTH": "256"}
    (cli.folder / "Modelfile").write_text(f"FROM {model_file}\nPARAMETER num_thread 1\n")

    def ollama(*arguments):
        subprocess.run([program("ollama"), *arguments], env=env, cwd=cli.folder, check=True, capture_output=True)

    with (cli.folder / "ollama.log").open("w") as log, running([program("ollama"), "serve"], port, log, env=env):
        assert "lists no models" in cli.error(
            f"run chat --target http://127.0.0.1:{port} --users 1 --requests 1", status=3
        )
        ollama("create", "tiny", "-f", "Modelfile")
        process, through = recorder(cli, f"http://127.0.0.1:{port}", "--name recorded")
        run = f"run synthetic --users 1 --output-tokens 4 --timeout 2m --target http://127.0.0.1:{through}"
        try:
            chat = cli.json(f"{run}/api/chat --requests 2 --prompt-tokens 30", status=(0, 3))
            ollama("stop", "tiny")
            cut = cli.json(f"{run} --api ollama-generate --no-stream --requests 1 --prompt-tokens 900", status=(0, 3))
        finally:
            ollama("stop", "tiny")  # or its runner would outlive the server
        stop(cli, process, (0, 3))
    assert (chat["outcomes"], chat["requests_with_estimated_tokens"], cut["flaws"]["prompt_cut"]) == ({"ok": 2}, 0, 1)
    columns = "api, streamed, prompt_tokens, output_tokens, asked_output_tokens, load_ms, prefill_ms"
    rows = f"SELECT {columns} FROM requests JOIN runs USING (run_id) WHERE source = '{{}}' ORDER BY sent_at".format
    ours = cli.sql(rows("run"))
    assert ours == cli.sql(rows("record")) and ours[0]["load_ms"] > ours[1]["load_ms"] and ours[0]["prefill_ms"] > 0

    assert cli.json("import ollama.log --name log")["files"][0]["bad"] == 0
    logged = cli.sql("SELECT code, count(*) AS n FROM events WHERE source = 'Ollama' GROUP BY ALL")
    assert {"model_loaded": 2, "model_unloaded": 1, "prompt_cut": 1}.items() <= {
        r["code"]: r["n"] for r in logged
    }.items()
    assert cli.json("report log")["outcomes"] == {"ok": 5}  # each `ollama stop` is a request too
