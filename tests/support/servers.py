"""Scripted servers and real nginx, all on loopback."""

import contextlib
import http.server
import json
import os
import re
import signal
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from datetime import UTC, datetime

from loadgen.traffic.prose import prose
from support.paths import CAPTURES, ROOT
from support.processes import wait_for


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


def words(count, **fields):
    """So many events of one word each. One word over and over would be a flaw."""
    return [event({"content": f" {word}"}, **fields) for word in prose("words", 2 * count).split()[:count]]


HELLO = event({"content": "Hello"}) + event({"content": "!"}, "stop") + event(usage={"completion_tokens": 2})


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.answer(*self.server.pages.get(self.path, (404, b"{}")))

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith(self.server.path):
            return self.answer(404, b"{}")
        self.server.seen.append({"headers": dict(self.headers), "body": self.body, "peer": self.client_address})
        with contextlib.suppress(OSError):
            self.server.script(self)
        return None

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def stream(self, pieces, gap_s=0, end=True, headers=()):
        self.send_response(200)
        for name, value in headers:
            self.send_header(name, value)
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
def scripted(script=lambda handler: handler.stream([HELLO]), tls=None, path="/v1/chat/completions", **pages):
    """An OpenAI-like server whose chat replies are `script(handler)`."""
    server = _Server(("127.0.0.1", 0), Handler)
    server.script, server.seen, server.closing = script, [], threading.Event()
    server.path = path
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
def running(command, port, log=None, **options):
    """With a `log`, its output goes there as `docker logs -t` would give it."""
    output = subprocess.PIPE if log else subprocess.DEVNULL
    process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, text=True, **options)
    stamped = (f"{datetime.now(UTC).isoformat()} {line}" for line in process.stdout or ())
    copier = threading.Thread(target=lambda: log and log.writelines(stamped))
    copier.start()
    try:
        wait_for(lambda: listening(port))
        yield process
    finally:
        process.kill()
        process.wait()
        copier.join()
        if process.stdout:
            process.stdout.close()


def post(port, body=b'{"messages": [{"role": "user", "content": "my secret"}], "max_tokens": 1}', **headers):
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/chat/completions", body, headers)
    try:
        return urllib.request.urlopen(request, timeout=20)
    except urllib.error.HTTPError as error:
        return error


def canned(name):
    """The status and the body of a reply in `captures/replies`."""
    head, _, body = (CAPTURES / "replies" / f"{name}.http").read_bytes().replace(b"\r\n", b"\n").partition(b"\n\n")
    return int(head.split()[1]), body


def events_of(body):
    return [part + b"\n\n" for part in body.split(b"\n\n") if part]


def page(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url) as response:
        return response.read().decode()


@contextlib.contextmanager
def llama_server(binary, model_file, options="", log=None):
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} -c 4096 -np 2 -t 1 --metrics {options}".split()
    with running([binary, "-m", model_file, *flags], port, log):
        wait_for(lambda: page(f"http://127.0.0.1:{port}/health"))
        yield f"http://127.0.0.1:{port}"


def recorder(cli, target, flags="", **options):
    port = free_port()
    process = cli.start(f"record --target {target} --port {port} --json {flags}", **options)
    wait_for(lambda: listening(port))
    return process, port


def stop(cli, process, status=0):
    process.send_signal(signal.SIGINT)
    return json.loads(cli.finish(process, status).out or "null")


@contextlib.contextmanager
def webhook(status=200, delay_s=0):
    """A listener whose `heard` has each message's arrival time, path, headers and JSON."""

    class Hook(Handler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.heard.append({"at_s": time.time(), "path": self.path, "headers": dict(self.headers), "body": body})
            server.closing.wait(delay_s)
            self.answer(status, b"ok")

    with scripted() as server:
        server.RequestHandlerClass, server.heard = Hook, []
        yield server


def llama_timings(log):
    """Each request's prefill and decode, as tokens and tokens a second, from llama-server's own log."""
    found = re.findall(r"eval time = +([\d.]+) ms / +(\d+) tokens.*?([\d.]+) tokens per second", log)
    rates = [(int(tokens), float(rate)) for _, tokens, rate in found]
    return list(zip(rates[::2], rates[1::2], strict=True))
