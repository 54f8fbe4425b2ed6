"""`tidegauge grid` beside llama-benchy, each held to a real llama-server's own timings.

Give it the model's GGUF file and its tokenizer.json. llama-benchy is installed in a throw-away environment, and reads a
book that we serve on loopback.
"""

import functools
import http.server
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

from rig import TIDEGAUGE, check, free_port

from loadgen.traffic.prose import prose

DEPTH, PROMPT, OUTPUT, REPEATS = 1024, 512, 32, 3


def own_timings(log):
    """The server's mean prefill and decode speeds, for the new prompts on top of a context."""
    found = re.findall(r"eval time = +[\d.]+ ms / +(\d+) tokens.*?([\d.]+) tokens per second", log.read())
    pairs = [(float(a[1]), float(b[1])) for a, b in zip(found[::2], found[1::2], strict=True) if _is_measured(a, b)]
    return [statistics.fmean(speeds) for speeds in zip(*pairs[-REPEATS:], strict=True)]


def _is_measured(prefill, decode):
    return abs(int(prefill[0]) / PROMPT - 1) < 0.2 and int(decode[0]) == OUTPUT


def ours(url):
    flags = f"--depth {DEPTH} --prompt-tokens {PROMPT} --output-tokens {OUTPUT} --repeats {REPEATS} --json"
    (cell,) = json.loads(subprocess.check_output([TIDEGAUGE, "grid", "--target", url, *flags.split()]))["cells"]
    return cell["prefill_tokens_per_s"], cell["decode_tokens_per_s"]


def benchy(url, tokenizer):
    subprocess.run([sys.executable, "-m", "venv", "peer"], check=True)
    subprocess.run(["peer/bin/pip", "install", "-q", "llama-benchy==0.4.0"], check=True)
    Path("book.txt").write_text(prose("book", 50_000))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as book:
        threading.Thread(target=book.serve_forever, daemon=True).start()
        flags = f"""--base-url {url}/v1 --model m --served-model-name m --tokenizer {tokenizer} --pp {PROMPT}
            --tg {OUTPUT} --exact-tg --depth {DEPTH} --runs {REPEATS} --enable-prefix-caching --skip-coherence
            --book-url http://127.0.0.1:{book.server_port}/book.txt"""
        offline = os.environ | {"HOME": str(Path.cwd()), "HF_HUB_OFFLINE": "1"}
        table = subprocess.check_output(["peer/bin/llama-benchy", *flags.split()], env=offline, text=True)
    return [float(re.search(rf"\| +{row} @ d{DEPTH} \| +([\d.]+)", table)[1]) for row in (f"pp{PROMPT}", f"tg{OUTPUT}")]


def await_health(url):
    for _ in range(300):
        try:
            return urllib.request.urlopen(f"{url}/health").close()
        except OSError:
            time.sleep(0.2)
    sys.exit("llama-server did not start")


if __name__ == "__main__":
    model, tokenizer = (Path(path).absolute() for path in sys.argv[1:])
    url, results = f"http://127.0.0.1:{(port := free_port())}", []
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as sink:
        os.chdir(folder)
        command = ["llama-server", "-m", model, *f"--host 127.0.0.1 --port {port} -c 4096 -np 1 -t 1".split()]
        with subprocess.Popen(command, stdout=sink, stderr=sink) as server, Path("log").open() as log:
            try:
                await_health(url)
                for name, tool in {
                    "tidegauge": ours,
                    "llama-benchy": functools.partial(benchy, tokenizer=tokenizer),
                }.items():
                    for phase, got, own in zip(("prefill", "decode"), tool(url), own_timings(log), strict=True):
                        print(
                            f"{name} {phase}: {got:.1f} tokens/s, against the server's {own:.1f} ({got / own - 1:+.1%})"
                        )
                        if tool is ours:
                            results.append(check(f"{phase} error", 100 * abs(got / own - 1), "%", at_most=10))
            finally:
                server.terminate()
    sys.exit(not all(results))
