"""`check` against a real llama-server: the test model, and copies of it that are broken as real builds have been."""

import json
import time

import pytest

from support.commands import Cli
from support.damage import DAMAGES, damaged
from support.servers import llama_server

pytestmark = [pytest.mark.e2e, pytest.mark.alone]
SERVER, CHECK = "-c 8192 -t 2", "--depth 0,2048 --duration 65s --users 4 --json"


@pytest.fixture(scope="module")
def after_a_sound_check(tmp_path_factory, program, model_file):
    cli = Cli(tmp_path_factory.mktemp("checks"))
    with llama_server(program("llama-server"), model_file, SERVER) as url:
        assert json.loads(cli(f"check --target {url} --name sound {CHECK}").out)["verdict"] == "pass"
    yield cli
    cli.close()


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_copy_fails(after_a_sound_check, program, model_file, tmp_path, damage):
    copy = damaged(model_file, damage, tmp_path / "smol.gguf")
    with llama_server(program("llama-server"), copy, SERVER) as url:
        began_s = time.time()
        found = json.loads(after_a_sound_check(f"check --target {url} --against sound {CHECK}", status=1).out)
    copy.unlink()
    print(f"{damage}: after {time.time() - began_s:.0f} s: {found['reasons']} {found['changed']}")
    dropped = {contrast["questions"] for contrast in found["contrasts"] if contrast["verdict"] == "fail"}
    changed = {change["what"] for change in found["changes"]}
    assert found["wrong_replies"][0]["expected"]
    assert {
        "noise": "echo" in dropped and "first_token" in changed,
        "rotary base": "fact @ 2048" in dropped and "echo" not in dropped,
        "NaNs": bool(found["faults"]),
        "no roles": "echo" in dropped and "prompt_tokens" in changed,
    }[damage]
