"""Kills each of our processes at random moments, and checks what is left: `python crashes.py [KILLS] [SEED]`."""

import concurrent.futures
import contextlib
import functools
import gzip
import http.server
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path
from random import Random

import duckdb
import psutil
from rig import TIDEGAUGE, await_port, free_port

VICTIMS = ("worker", "master", "command", "loader", "recorder", "group", "trimmer", "migrator")
REPLY = b'data: {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}\n\n'
RELEASED_STORE = Path(__file__).parent.parent / "tests/released/1acadf3/store.duckdb.gz"
# A recorder that trims its journal as often as it can. It lingers on both sides of the swap, so that kills land there.
TRIMMING_RECORDER = """
import os, pathlib, time
from telemetry import trimming
from tidegauge.cli import main
from tidegauge.workflows import upkeep

def lingering(old, new, rename=os.rename):
    pathlib.Path("trimming").touch()
    time.sleep(0.05)
    rename(old, new)
    time.sleep(0.05)

trimming.KEPT_S, upkeep.CHECK_EVERY_S, upkeep.LOAD_ABOVE_BYTES, upkeep.LOAD_AGAIN_AFTER_S = 0, 0.02, 0, 0
os.rename = lingering
main()
"""


class Witness(http.server.BaseHTTPRequestHandler):
    """Notes when each request came: the truth that the store is held to."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.answer(b'{"data": [{"id": "witness"}]}')

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("completions"):
            self.server.seen[self.headers["X-Request-Id"]] = time.time()
            time.sleep(0.15)
        self.answer(REPLY)

    def answer(self, body):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


class Server(http.server.ThreadingHTTPServer):
    def handle_error(self, *_):
        pass  # its clients are being killed


def wait_until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.002)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def visit(port, stop):
    for number in range(1000):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/chat/completions", b"{}", {"X-Request-Id": number}
        )
        with contextlib.suppress(OSError, http.client.HTTPException):
            urllib.request.urlopen(request, timeout=5).read()
        if stop.is_set():
            return


def has_open(process, name):
    with contextlib.suppress(psutil.Error):
        return any(file.path.endswith(name) for file in psutil.Process(process.pid).open_files())


def migrated(kill_after_s=None):
    """Each table's size and checksum, once the first released store has been brought up to date."""
    with tempfile.TemporaryDirectory() as name:
        store = Path(name, "tidegauge.duckdb")
        store.write_bytes(gzip.decompress(RELEASED_STORE.read_bytes()))
        if kill_after_s is not None:
            with subprocess.Popen([TIDEGAUGE, "runs"], cwd=name, stdout=subprocess.DEVNULL) as process:
                wait_until(lambda: has_open(process, ".wal") or process.poll() is not None)
                time.sleep(kill_after_s)
                process.kill()
        subprocess.run([TIDEGAUGE, "runs"], cwd=name, stdout=subprocess.DEVNULL, check=True)
        with duckdb.connect(store, read_only=True) as db:
            tables = [table for (table,) in db.sql("SHOW TABLES").fetchall()]
            return {table: db.sql(f"SELECT count(*), sum(hash(t)) FROM {table} t").fetchall() for table in tables}


migrated_whole = functools.cache(migrated)


def crash(victim, random):
    """Returns how long before the kill the oldest lost request came, in seconds."""
    if victim == "migrator":
        assert migrated(random.uniform(0, 0.1)) == migrated_whole(), "a migration that was cut off changed the store"
        return 0
    is_recorder = victim in ("recorder", "trimmer")
    with tempfile.TemporaryDirectory() as name, Server(("127.0.0.1", 0), Witness) as server:
        folder, server.seen, port, stop = Path(name), {}, free_port(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

        def start(text, *more, stdout=subprocess.DEVNULL, program=(TIDEGAUGE,)):
            return subprocess.Popen(
                [*program, *text.split(), *more], cwd=folder, stdout=stdout, stderr=subprocess.DEVNULL
            )

        def ask(text, *more):
            process = start(text, *more, "--json", stdout=subprocess.PIPE)
            return json.loads(process.communicate()[0])

        load = f"record --port {port} --duration 60s" if is_recorder else "run synthetic --users 8 --duration 60s"
        program = (sys.executable, "-c", TRIMMING_RECORDER) if victim == "trimmer" else (TIDEGAUGE,)
        process = start(f"{load} --target http://127.0.0.1:{server.server_port}", program=program)
        if is_recorder:
            await_port(port)
            threading.Thread(target=visit, args=(port, stop), daemon=True).start()
        wait_until(lambda: server.seen)
        time.sleep(random.uniform(0, 1.6))
        for _ in range(2 * (victim == "trimmer")):  # the second trim cuts into what the first left
            (folder / "trimming").unlink(missing_ok=True)
            wait_until((folder / "trimming").exists)
            time.sleep(random.uniform(0, 0.1))
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        chosen = [member for member in family if victim in member.cmdline()[4:5]]
        journalled = b"".join(path.read_bytes() for path in folder.glob("*.journal/*.jsonl"))
        killed_at = time.time()
        for member in chosen or (family if victim in ("group", "loader") else family[:1]):
            member.kill()
        process.wait(40)
        stop.set()
        wait_until(lambda: all(map(is_gone, family)), 10)
        if victim == "loader":
            loader = start("runs")
            wait_until(lambda: has_open(loader, ".duckdb") or loader.poll() is not None)
            time.sleep(random.uniform(0, 0.2))
            loader.kill()
            loader.wait()
        report, rows = ask("report"), ask("sql", "SELECT request_id, client_request_id FROM requests")
        stored = [row["request_id"] for row in rows]
        server.shutdown()

    batches = map(json.loads, journalled.split(b"\n")[:-1])
    acknowledged = {r["request_id"] for batch in batches for key in ("opened", "requests") for r in batch.get(key, ())}
    assert len(stored) == len(set(stored)) == report["requests"], "a row is doubled"
    assert acknowledged <= set(stored), "an acknowledged row is missing"
    assert report["run"]["status"] == "interrupted"
    assert not any("another copy" in gap for gap in report["generator"]["gaps"]), "trimmed lines were never loaded"
    sent_as = {row["client_request_id"] or row["request_id"] for row in rows}
    lost = [at_s for key, at_s in server.seen.items() if key not in sent_as]
    lost_s = killed_at - min(lost, default=killed_at)
    assert lost_s <= 1, f"{lost_s:.2f} s were lost"
    return lost_s


def main(kills, seed):
    with concurrent.futures.ThreadPoolExecutor(min(2, os.cpu_count()) if kills > len(VICTIMS) else 1) as pool:
        lost_s = list(pool.map(lambda n: crash(VICTIMS[n % len(VICTIMS)], Random(f"{seed}/{n}")), range(kills)))
    print(f"{kills} kills: every store opened, nothing doubled or missing, at most {max(lost_s):.2f} s lost")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200, sys.argv[2] if sys.argv[2:] else "1")
