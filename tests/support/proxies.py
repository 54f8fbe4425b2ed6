"""Real Caddy, Traefik and HAProxy on loopback. Each writes everything that it has to say into one file."""

import contextlib
import json
import os
import socket
import subprocess
import time

from support.processes import wait_for
from support.servers import event, free_port, listening, scripted

TIMEOUT_S = 1  # for a replica's headers


def _caddy(folder, port, upstreams, form):
    (folder / "Caddyfile").write_text(
        f"""{{
            admin off
            auto_https off
            log {{
                format {form}
            }}
        }}
        http://127.0.0.1:{port} {{
            bind 127.0.0.1
            log {{
                format {form}
            }}
            reverse_proxy {" ".join(upstreams)} {{
                lb_policy round_robin
                header_down X-Upstream {{upstream_hostport}}
                transport http {{
                    response_header_timeout {TIMEOUT_S}s
                }}
            }}
        }}"""
    )
    return ["run", "--config", "Caddyfile"]


def _traefik(folder, port, upstreams, form):
    balancer = {"servers": [{"url": f"http://{address}"} for address in upstreams]}
    routes = {"routers": {"llm": {"rule": "PathPrefix(`/`)", "service": "llm"}}}
    (folder / "routes.yml").write_text(json.dumps({"http": routes | {"services": {"llm": {"loadBalancer": balancer}}}}))
    return [
        f"--entrypoints.web.address=127.0.0.1:{port}",
        "--providers.file.filename=routes.yml",
        f"--serverstransport.forwardingtimeouts.responseheadertimeout={TIMEOUT_S}s",
        f"--accesslog.format={form}",
        f"--log.format={form}",
        "--log.level=INFO",
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
    ]


def _haproxy(folder, port, upstreams, form):
    servers = "".join(f"server copy{n} {address}\n" for n, address in enumerate(upstreams))
    (folder / "haproxy.cfg").write_text(
        f"""global
            log stdout format {form} local0
        defaults
            mode http
            log global
            option httplog
            option abortonclose
            retries 0
            timeout connect 1s
            timeout client 30s
            timeout server {TIMEOUT_S}s
        frontend llm
            bind 127.0.0.1:{port}
            default_backend vllm
        backend vllm
            balance roundrobin
            {servers}"""
    )
    return ["-db", "-f", "haproxy.cfg"]


@contextlib.contextmanager
def proxy(binary, folder, urls, form):
    """Gives its port. Its log is `proxy.log` in `folder`."""
    configure = {"caddy": _caddy, "traefik": _traefik, "haproxy": _haproxy}[os.path.basename(binary)]  # noqa: PTH119
    port = free_port()
    arguments = configure(folder, port, [url.split("//")[1] for url in urls], form)
    homes = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"), str(folder))
    with (folder / "proxy.log").open("a") as log:
        process = subprocess.Popen(
            [binary, *arguments], cwd=folder, stdout=log, stderr=log, env=os.environ | homes | {"TZ": "UTC"}
        )
    try:
        wait_for(lambda: listening(port))
        yield port
    finally:
        process.kill()
        process.wait()


MISHAPS = ("ok", "dies", "500", "reset", "hang", "hang-left", "silent-left", "long-left", "down")


def _misbehave(handler):
    mishap, word = handler.body["mishap"], event({"content": "word " * 80})
    if mishap == "500":
        handler.answer(500, b'{"error": "the engine is dead"}')
    elif mishap == "reset":
        handler.close_connection = True
    elif mishap.startswith("hang"):
        handler.server.closing.wait(3 * TIMEOUT_S)
    elif mishap == "silent-left":
        handler.stream([], end=False)
        handler.server.closing.wait(3 * TIMEOUT_S)
    else:
        handler.stream([word] * (20 if mishap == "long-left" else 3), 0.1, end=mishap != "dies")


def _ask(port, mishap):
    body = json.dumps({"mishap": mishap})
    with socket.create_connection(("127.0.0.1", port), 5) as client:
        client.sendall(
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nX-Request-Id: {mishap}\r\n"
            f"Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        if mishap.endswith("left"):
            time.sleep(TIMEOUT_S / 2)
        else:
            with contextlib.suppress(ConnectionError):
                while client.recv(1 << 16):
                    pass
    time.sleep(1.01)  # so that no two end in one second, which is all that ties an error's line to its request


def log_of_mishaps(binary, folder, form):
    """One request for each of MISHAPS, in order."""
    with contextlib.ExitStack() as replica:
        server = replica.enter_context(scripted(_misbehave))
        with proxy(binary, folder, [server.url], form) as port:
            time.sleep(1)  # Traefik listens before it has read its routes
            for mishap in MISHAPS:
                if mishap == "down":
                    replica.close()
                _ask(port, mishap)
    return folder / "proxy.log"
