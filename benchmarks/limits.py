"""Where one worker stops being trustworthy: `python limits.py [sweep] [tls] [memory] [fpga] [replay] [record]`."""

import contextlib
import http.client
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trustme
from rig import TIDEGAUGE, await_port, check, free_port, measure, metronome, tidegauge

from loadgen.sim.host import simulator

CROWD = """
from locust import task
from tidegauge import FpgaUser

class Requester(FpgaUser):
    @task
    def ask(self):
        self.enter(f"tell me about {self.random.randrange(10**9)}")

class Lurker(FpgaUser):
    weight = 4

    @task
    def lurk(self):
        self.connect()
        self.think(600)
"""


def command(folder, text, *more):
    done = subprocess.run([TIDEGAUGE, *text.split(), *more, "--json"], cwd=folder, capture_output=True, check=False)
    return json.loads(done.stdout or sys.exit(done.stderr.decode()))


def sweep(folder):
    """Every run that is over 5 ms wrong must be flagged, and no run up to 60,000 tokens/s."""
    for rate in (25, 300, 600, 800, 1000, 2000):
        run = measure(tidegauge(), rate, 10, own_core=True)
        print(f"{rate}/s: sent {run.sent_per_s:.0f}/s, p99 error {run.error_p99_ms:.2f} ms, limited: {run.limited}")
        yield run.limited if abs(run.error_p99_ms) > 5 else rate > 600 or not run.limited


def tls(folder):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")

    @contextlib.contextmanager
    def nginx(upstream, _):
        port = free_port()
        (folder / "nginx.conf").write_text(
            f"""daemon off; master_process off; pid nginx.pid; events {{ worker_connections 4096; }}
            http {{ access_log off; upstream u {{ server 127.0.0.1:{upstream}; keepalive 600; }}
                server {{ listen 127.0.0.1:{port} ssl; ssl_certificate server.pem; ssl_certificate_key server.pem;
                    location / {{ proxy_pass http://u; proxy_http_version 1.1; proxy_set_header Connection "";
                        proxy_buffering off; }} }} }}"""
        )
        with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as process:
            try:
                await_port(port)
                yield f"https://127.0.0.1:{port}"
            finally:
                process.terminate()

    for rate in (25, 250):  # the error includes nginx's own delay
        print(
            f"TLS through nginx, {rate}/s: {measure(tidegauge('--ca-cert', str(folder / 'ca.pem')), rate, 20, nginx)}"
        )
    yield from ()  # published, with no target


def memory(folder):
    short, long = (measure(tidegauge(), 250, seconds).memory_mib for seconds in (20, 200))
    yield check("memory of a 200 s run", long, "MiB", at_most=min(300, 1.1 * short))


def fpga(folder):
    (folder / "crowd.py").write_text(CROWD)
    with simulator("fpga") as sim:
        command(folder, f"run chat --target {sim.target} --users 46 --duration 10s --name day")
        ceiling = command(folder, f"ceiling synthetic --target {sim.target} --steps 2000 --against day")
        (step,), headroom = ceiling["steps"], ceiling["headroom"]["error_free"]
        yield check("simulated headroom over 46 visitors", headroom["times"], "times", at_least=35, at_most=45)
        yield check("simulated p95 at 2,000 requesters", step["latency_ms"]["p95"], "ms", at_least=7990, at_most=10_810)
        yield check("failures and limits there", step["failed"] + step["generator"]["limited"], "", at_most=0)
        crowd = command(folder, f"run crowd.py --target {sim.target} --users 10000 --duration 40s --warmup 15s")
    print(crowd["outcomes"], crowd["generator"])
    yield check("connections from one worker", crowd["peak_connections"], "", at_least=10_000)
    yield check("requests served meanwhile", crowd["outcomes"].get("ok", 0), "", at_least=2000)
    yield check("failures and limits there", crowd["failed"] + crowd["generator"]["limited"], "", at_most=0)


def replay(folder):
    """Clumps of ten, as Mooncake's arrive, one in ten of them 100,000 tokens long."""
    draw, rows = random.Random(1), []
    for number in range(400):
        tokens = 100_000 if draw.random() < 0.1 else draw.randrange(500, 12_000)
        ids = [number * 1000 + block for block in range(-(-tokens // 512))]
        rows.append({"timestamp": number // 10 * 400, "input_length": tokens, "output_length": 100, "hash_ids": ids})
    (folder / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with metronome(folder, 60) as (port, _):
        report = command(folder, f"run replay --trace trace.jsonl --target http://127.0.0.1:{port}")
    yield check("send time after plan, p99", report["wait_ms"]["p99"], "ms", at_most=5)


def record(folder):
    def round_trip_ms(port):
        client, found = http.client.HTTPConnection("127.0.0.1", port), []
        for _ in range(2000):
            began = time.perf_counter()
            client.request("POST", "/v1/chat/completions", b"{}")
            client.getresponse().read()
            found.append((time.perf_counter() - began) * 1000)
        return statistics.median(found)

    front = free_port()
    with metronome(folder, 60, (0, 0, 1)) as (port, _):
        flags = f"record --target http://127.0.0.1:{port} --port {front} --duration 50s"
        with subprocess.Popen([TIDEGAUGE, *flags.split()], cwd=folder, stdout=subprocess.DEVNULL) as recorder:
            await_port(front)
            direct, through = round_trip_ms(port), round_trip_ms(front)
            recorder.terminate()
    yield check("delay added by the recorder, median", through - direct, "ms", at_most=1)


results = []
for part in (sweep, tls, memory, fpga, replay, record):
    if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
        with tempfile.TemporaryDirectory() as name:
            results += part(Path(name))
sys.exit(not all(results))
