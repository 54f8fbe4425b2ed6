"""A million lines of each proxy's log, beside GoAccess on nginx's. Needs Debian's goaccess."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rig import TIDEGAUGE, check

LINES, PER_S, START_S, PATH = 1_000_000, 12, 1798000000, "/v1/chat/completions"
GOACCESS = [
    *("goaccess", "nginx.log", "-o", "report.json", "--no-progress", "--date-format=%d/%b/%Y", "--time-format=%T"),
    '--log-format=%h %^[%d:%t %^] "%r" %s %b "%R" "%u" %^ %^ rt=%T %^',
]


def common_time(at_s):
    return time.strftime("%d/%b/%Y:%H:%M:%S", time.gmtime(at_s))


def iso_time(at_s):
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(at_s)) + f".{round(at_s % 1 * 1e6):06}Z"


def nginx(n, at_s, client, took_ms, size):
    return (
        f'{client} - - [{common_time(at_s)} +0000] "POST {PATH} HTTP/1.1" 200 {size} "-" "client/1" msec={at_s:.3f} '
        f'rid="r{n}" rt={took_ms / 1000:.3f} ua="192.0.2.251:8000" us="200" uct="0.000" uht="0.025" urt="0.497"'
    )


def nginx_in_docker(n, at_s, *rest):
    return json.dumps({"log": nginx(n, at_s, *rest) + "\n", "stream": "stdout", "time": iso_time(at_s)})


def haproxy(n, at_s, client, took_ms, size):
    return (
        f"{iso_time(at_s)} box haproxy[48]: {client}:50238 [{common_time(at_s)}.{n % 1000:03}] llm vllm/copy0 "
        f'0/0/0/25/{took_ms} 200 {size} - - ---- 1/1/0/0/0 0/0 "POST {PATH} HTTP/1.1"'
    )


def caddy(n, at_s, client, took_ms, size):
    request = {"remote_ip": client, "remote_port": "34982", "proto": "HTTP/1.1", "method": "POST", "uri": PATH}
    request["headers"] = {"X-Request-Id": [f"r{n}"], "User-Agent": ["client/1"], "Content-Length": ["160"]}
    headers = {"Server": ["Caddy"], "Content-Type": ["text/event-stream"], "X-Upstream": ["192.0.2.251:8000"]}
    head = {"level": "info", "ts": at_s + 0.0001, "logger": "http.log.access.log0", "msg": "handled request"}
    reply = {"duration": took_ms / 1000 + 0.0001, "size": size, "status": 200, "resp_headers": headers}
    return json.dumps(head | {"request": request} | reply)


def traefik(n, at_s, client, took_ms, size):
    sizes = {"DownstreamContentSize": size, "OriginContentSize": size, "RequestContentSize": 160}
    reply = {"DownstreamStatus": 200, "OriginStatus": 200, "Duration": took_ms * 10**6, "RequestCount": n}
    request = {"ClientHost": client, "RequestMethod": "POST", "RequestPath": PATH, "RouterName": "llm@file"}
    times = dict.fromkeys(("StartLocal", "StartUTC", "time"), iso_time(at_s))
    return json.dumps(sizes | reply | request | times | {"ServiceAddr": "192.0.2.251:8000"})


def cost(command):
    """Seconds of CPU, and MiB."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


results = []
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    for write in (nginx, nginx_in_docker, haproxy, caddy, traefik):
        with Path(name := f"{write.__name__}.log").open("w") as log:
            for n in range(LINES):
                print(write(n, START_S + n / PER_S, f"192.0.2.{n % 250}", 100 + n % 4001, 900 + n % 7919), file=log)
        # In turns, since a shared machine's speed drifts from minute to minute.
        theirs_s, (ours_s, mib) = cost(GOACCESS)[0], cost([TIDEGAUGE, "import", name, "--store", f"{name}.duckdb"])
        print(f"{name}: {ours_s:.1f} s of CPU, and GoAccess {theirs_s:.1f} s")
        results.append(check("ours over theirs", ours_s / theirs_s, "times", at_most=1 if write is nginx else 2))
        results.append(check("memory", mib, "MiB", at_most=1024))
sys.exit(not all(results))
