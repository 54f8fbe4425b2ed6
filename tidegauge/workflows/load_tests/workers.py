"""Starting Locust's processes: a master and its workers here, or one worker for a master elsewhere."""

import math
import re

from loadgen.children import end_children, raise_file_limit, send_line, spawn
from loadgen.processes import LocustProcesses
from reports.render.console import say
from telemetry.errors import BadInput
from tidegauge.load import Load

_DEFAULT_PORT = 5557  # Locust's own
_HIGHEST_PORT = 65535


def start_locust(load: Load, most_users: float | None, *master_arguments: object) -> LocustProcesses:
    workers = load.workers + load.remote_workers
    if most_users and most_users < workers and load.remote_workers:
        raise BadInput(f"{most_users:g} users cannot keep {workers} workers busy. Use more users or fewer workers.")
    raise_file_limit(math.ceil((most_users or 0) / workers) if load.workers else 0)
    host, port = _host_and_port(load.listen or f"127.0.0.1:{_DEFAULT_PORT if load.remote_workers else 0}", "--listen")
    local = min(load.workers, math.ceil(most_users or load.workers))
    if load.remote_workers:
        say(f"Waiting for {load.remote_workers} remote worker(s). On each, run: tidegauge worker HOST:{port}")
    return LocustProcesses("tidegauge.swarm", local, load.remote_workers, host, port, *master_arguments)


def join_master(address: str) -> int:
    """Work for a master until it says to quit. Returns the exit status."""
    host, port = _host_and_port(address, "The master's address")
    raise_file_limit()
    child = spawn("tidegauge.swarm", "worker", "", stdout=2)
    try:
        send_line(child, f"{host}:{port}".encode())
        say(f"Joining the master at {address}. Ctrl-C leaves.")
        return status if (status := child.wait()) >= 0 else 3
    finally:
        end_children(child)


def _host_and_port(address: str, what: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not re.fullmatch(r"[\w.*\[\]:-]+", host) or not port.isdecimal() or int(port) > _HIGHEST_PORT:
        raise BadInput(f"{what}: write it as HOST:PORT, such as 192.0.2.1:5557.")
    return host, int(port)
