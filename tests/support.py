"""The installed command, scripted servers and real nginx, all on loopback."""

import contextlib
import http.server
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import tidegauge
from telemetry.figures.summary import run_listing
from telemetry.records import Request, Run
from telemetry.store.access import reading

ROOT = Path(__file__).parents[1]
CAPTURES = ROOT / "tests/captures"
BIN = Path(sys.executable).parent
T0 = 1_798_000_000


def shared(name):
    path = ROOT.parent / "shared" / name
    return path if path.exists() else pytest.skip(f"{name} is third-party data, kept outside the project")


def words(arguments):
    """The first argument is split at spaces; the rest are passed whole."""
    return [*arguments[0].split(), *map(str, arguments[1:])]


class Cli:
    def __init__(self, folder):
        self.folder, self.store, self._started = folder, folder / "tidegauge.duckdb", []

    def start(self, *arguments, env=None, program="tidegauge", **options):
        process = subprocess.Popen(
            [BIN / program, *words(arguments)],
            cwd=self.folder,
            env=os.environ | (env or {}),
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )
        self._started.append(process)
        return process

    def finish(self, process, status=0):
        process.out, process.err = process.communicate(timeout=150)
        assert "Traceback" not in process.err, process.err
        assert process.returncode in ((status,) if isinstance(status, int) else status), process.err + process.out
        return process

    def __call__(self, *arguments, status=0, **options):
        return self.finish(self.start(*arguments, **options), status)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).out)

    def error(self, *arguments, status=2, **options):
        result = self(*arguments, status=status, **options)
        assert result.out == ""
        return result.err

    def sql(self, query):
        return tidegauge.sql(query, self.store)

    def report(self):
        return tidegauge.report(store=self.store)

    def runs(self):
        with reading(self.store) as db:
            return run_listing(db)

    def journalled(self, text, times=1):
        journals = Path(f"{self.store}.journal")
        wait_for(lambda: sum(path.read_text().count(text) for path in journals.glob("*.jsonl")) >= times)

    def close(self):
        for process in self._started:
            if process.poll() is None:
                process.kill()
                process.communicate()


def wait_for(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.03)
    return result


def children(process):
    return {" ".join(child.cmdline()[3:6]): child for child in psutil.Process(process.pid).children(recursive=True)}


def all_gone(processes):
    def gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return wait_for(lambda: all(map(gone, processes)), 10)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def event(delta=None, finish=None, **fields):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return b"data: %s\n\n" % json.dumps({"choices": choices, **fields}).encode()


HELLO = event({"content": "Hello"}) + event({"content": "!"}, "stop") + event(usage={"completion_tokens": 2})


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.answer(*self.server.pages.get(self.path, (404, b"{}")))

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith("/chat/completions"):
            return self.answer(404, b"{}")
        self.server.seen.append({"headers": dict(self.headers), "body": self.body, "peer": self.client_address})
        with contextlib.suppress(OSError):
            self.server.script(self)
        return None

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def stream(self, pieces, gap_s=0, end=True):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            self.server.closing.wait(gap_s)
        if end:
            self.wfile.write(b"0\r\n\r\n")
        else:
            self.close_connection = True

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *_):
        pass  # clients hang up on purpose


@contextlib.contextmanager
def scripted(script=lambda handler: handler.stream([HELLO]), tls=None, **pages):
    """An OpenAI-like server whose chat replies are `script(handler)`."""
    server = _Server(("127.0.0.1", 0), Handler)
    server.script, server.seen, server.closing = script, [], threading.Event()
    server.pages = {"/v1/models": (200, b'{"data": [{"id": "scripted"}]}')} | pages
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield server
    finally:
        server.closing.set()
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def nginx(binary, folder, upstreams, fail_timeout_s=30, listen="", location="proxy_buffering off;", version="1.1"):
    """The documented configuration. Gives its port; the logs are access.log and error.log in `folder`."""
    port = free_port()
    servers = "".join(f"server {url.split('//')[1]} max_fails=3 fail_timeout={fail_timeout_s}s;" for url in upstreams)
    temporary = "".join(f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    log_format = (ROOT / "examples/nginx-log-format.conf").read_text()
    (folder / "nginx.conf").write_text(
        f"""daemon off; master_process off; pid nginx.pid; error_log error.log warn; events {{}}
        http {{ {temporary} {log_format} access_log access.log timing;
            upstream vllm {{ least_conn; {servers} }}
            server {{ listen 127.0.0.1:{port} {listen}; location / {{ proxy_pass http://vllm;
                proxy_http_version {version}; add_header X-Upstream $upstream_addr always; {location} }} }} }}"""
    )
    with running([binary, "-p", folder, "-c", "nginx.conf", "-e", "error.log"], port, env=os.environ | {"TZ": "UTC"}):
        yield port


@contextlib.contextmanager
def running(command, port, **options):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    try:
        wait_for(lambda: listening(port))
        yield process
    finally:
        process.kill()
        process.wait()


def request(at_s, latency_ms=100.0, outcome="ok", kind="chat", **fields):
    return Request(f"r{at_s}-{os.urandom(4).hex()}", T0 + at_s, kind, outcome, latency_ms=latency_ms, **fields)


def plant(db, run_id="run", run=None, **tables):
    record = Run(run_id, **{"source": "import", "created_at": T0, "status": "finished", "started_at": T0} | (run or {}))
    db.insert("runs", run_id, [record])
    for table, records in tables.items():
        db.insert(table, run_id, records)
    return record
