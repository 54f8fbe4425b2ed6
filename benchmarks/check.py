"""Whether `check` fails broken models in time, and passes a sound one: `python check.py MODEL.gguf [ROUNDS]`.

It needs llama-server. One check is the baseline. Each damaged copy must fail against it, and the model itself must pass
on a fresh server with other batch settings.
"""

import itertools
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rig import TIDEGAUGE, check

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.damage import DAMAGES, damaged
from support.servers import llama_server

SETTINGS = ("-np 1 -ub 128", "-np 4 -c 16384 -b 256 -ub 64", "-np 2 -ub 256 --no-cont-batching", "-np 3 -kvu -b 1024")
model_file, rounds = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 20


def checked(folder, model, settings, *flags):
    """The verdict, and the seconds that the command took."""
    with llama_server("llama-server", model, f"-c 8192 -t 2 {settings}") as url:
        command, began_s = f"check --target {url} --depth 0,2048 --duration 70s --users 4 --json".split(), time.time()
        found = json.loads(subprocess.run([TIDEGAUGE, *command, *flags], cwd=folder, capture_output=True).stdout)
        took_s = time.time() - began_s
    right, asked = (sum(score[name] for score in found["scores"]) for name in ("right", "asked"))
    print(f"{found['verdict']} with '{settings}': {right} of {asked}", *found["reasons"], *found["changed"], flush=True)
    return found["verdict"], took_s


results = []
with tempfile.TemporaryDirectory() as scratch:
    checked(scratch, model_file, "", "--name", "first")
    for damage in DAMAGES:
        copy = damaged(model_file, damage, Path(scratch, "damaged.gguf"))
        verdict, took_s = checked(scratch, copy, "", "--against", "first")
        results.append(check(f"{damage}, failed after", took_s if verdict == "fail" else math.inf, "s", at_most=75))
    each = itertools.islice(itertools.cycle(SETTINGS), rounds)
    passes = sum(checked(scratch, model_file, settings, "--against", "first")[0] == "pass" for settings in each)
results.append(check("sound checks that passed", passes, "", at_least=rounds))
sys.exit(not all(results))
