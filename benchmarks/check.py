"""How often `check` passes a sound model: `python check.py MODEL.gguf [ROUNDS]`. It needs llama-server.

One check is the baseline. Each later one has a fresh server with other batch settings, and must pass against it.
"""

import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from rig import TIDEGAUGE, check

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.servers import llama_server

SETTINGS = ("-np 1 -ub 128", "-np 4 -c 16384 -b 256 -ub 64", "-np 2 -ub 256 --no-cont-batching", "-np 3 -kvu -b 1024")
model_file, rounds = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 20


def checked(folder, settings, *flags):
    with llama_server("llama-server", model_file, f"-c 8192 -t 2 {settings}") as url:
        command = f"check --target {url} --depth 0,2048 --duration 65s --users 4 --json".split()
        found = json.loads(subprocess.run([TIDEGAUGE, *command, *flags], cwd=folder, capture_output=True).stdout)
    right, asked = (sum(score[name] for score in found["scores"]) for name in ("right", "asked"))
    print(f"{found['verdict']} with '{settings}': {right} of {asked}", *found["reasons"], *found["changed"], flush=True)
    return found["verdict"] == "pass"


with tempfile.TemporaryDirectory() as scratch:
    checked(scratch, "", "--name", "first")
    each = itertools.islice(itertools.cycle(SETTINGS), rounds)
    passes = sum(checked(scratch, settings, "--against", "first") for settings in each)
sys.exit(not check("sound checks that passed", passes, "", at_least=rounds))
