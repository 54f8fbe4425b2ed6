"""`check` against a real llama-server: the test model, and copies of it that are broken as real builds have been."""

import json

import pytest

from loadgen.traffic.prose import prose
from support.commands import Cli
from support.damage import DAMAGES, damaged
from support.servers import llama_server, post

pytestmark = [pytest.mark.e2e, pytest.mark.alone, pytest.mark.timeout(1200)]
SERVER = "-c 8192 -t 2"
# A check is given time for this much work. `benchmarks/check.py` holds it to the clock.
USUAL_PREFILL_TOKENS_PER_S = 250


def slowness(url):
    body = json.dumps({"messages": [{"role": "user", "content": prose("speed", 500)}], "max_tokens": 1})
    timings = json.load(post(url.rpartition(":")[2], body.encode()))["timings"]
    return max(1, USUAL_PREFILL_TOKENS_PER_S / timings["prompt_per_second"])


def check(cli, url, flags, seconds, status):
    command = f"check --target {url} --users 4 --duration {seconds * slowness(url):.0f}s --json {flags}"
    return json.loads(cli.here(command, status=status).out)


@pytest.fixture(scope="module")
def after_a_sound_check(tmp_path_factory, program, model_file):
    cli = Cli(tmp_path_factory.mktemp("checks"))
    with llama_server(program("llama-server"), model_file, SERVER) as url:
        found = check(cli, url, "--name sound --depth 0,2048", 120, status=(0, 3))
        # The questions are random, and on a rare one this small model does loop. That is rightly no pass.
        if found["doubts"] == ["stray_nonsense"]:
            found = check(cli, url, "--name sound --depth 0,2048", 120, status=0)
        assert (found["verdict"], found["doubts"]) == ("pass", [])
    return cli


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_copy_fails(after_a_sound_check, program, model_file, tmp_path, damage):
    copy = damaged(model_file, damage, tmp_path / "smol.gguf")
    depth, seconds = (2048, 72) if damage == "rotary base" else (0, 25)
    with llama_server(program("llama-server"), copy, SERVER) as url:
        found = check(after_a_sound_check, url, f"--against sound --depth {depth}", seconds, status=1)
    copy.unlink()
    dropped = {contrast["questions"] for contrast in found["contrasts"] if contrast["verdict"] == "fail"}
    changed = {change["what"] for change in found["changes"]}
    assert found["wrong_replies"][0]["expected"]
    assert {
        "noise": "echo" in dropped and "first_token" in changed,
        "rotary base": "fact @ 2048" in dropped and "echo" not in dropped,
        "NaNs": bool(found["faults"]),
        "no roles": "echo" in dropped and "prompt_tokens" in changed,
    }[damage]
