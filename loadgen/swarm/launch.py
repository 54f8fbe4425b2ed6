"""Setting up Locust's master and worker processes."""

import logging
import os
import socket
import sys
from typing import NoReturn

import gevent
import locust
from locust import runners
from locust.argument_parser import get_parser
from locust.env import Environment
from locust.stats import RequestStats

from loadgen.swarm.collector import ABANDONED_S
from loadgen.swarm.master import Master, stdin_lines
from loadgen.swarm.worker import Worker
from loadgen.swarm.worker_run import WorkerRun

_STATS_EVERY_S = 1.0
_CONNECT_TRIES = 11  # Locust tries every 5 s, so a worker waits about a minute for its master


class _WorkerRunner(runners.WorkerRunner):
    def heartbeat_timeout_checker(self) -> NoReturn:
        """Locust's own reads the wall clock, so a step of that clock would end the worker."""
        silent_s, last_heartbeat = 0, None
        while True:
            gevent.sleep(1)
            silent_s = silent_s + 1 if self.last_heartbeat_timestamp == last_heartbeat else 0
            last_heartbeat = self.last_heartbeat_timestamp
            if silent_s > ABANDONED_S:
                self.greenlet.kill()

    def stop(self) -> None:
        """A locustfile's way to end its run. It ends as any other does, so that no row is lost."""
        if worker_run := WorkerRun.current:
            worker_run.stop(worker_run.plan.grace_s)

    quit = stop


def _environment() -> Environment:
    logging.disable(logging.CRITICAL)  # failures reach the user through the command
    sys.argv[1:] = []  # Locust's web UI parses it again
    return Environment(events=locust.events, parsed_options=get_parser([]).parse_args([], env_vars={}))


def make_master(host: str, port: int, trace_fd: int) -> Master:
    environment = _environment()
    master = environment.runner = Master(environment, host, port, trace_fd)
    return master


def run_worker(name: str) -> int:
    """Reads the master's address from standard input, and ends when that closes."""
    environment, lines = _environment(), stdin_lines()
    host, _, port = next(lines, b":").decode().strip().rpartition(":")
    if not port:
        return 0
    gevent.config.track_greenlet_tree = False  # or each new user would copy the stack that started it
    gevent.spawn(list, lines).link(lambda _: os._exit(0))  # `list` returns once standard input closes
    runners.WORKER_REPORT_INTERVAL, runners.CONNECT_RETRY_COUNT = _STATS_EVERY_S, _CONNECT_TRIES
    try:
        environment.stats = RequestStats(use_response_times_cache=False)
        runner = environment.runner = _WorkerRunner(environment, host, int(port))
    except ConnectionError:
        print(f"Error: no master answered at {host}:{port} within a minute. Check its --listen.", file=sys.stderr)
        return 3
    worker = Worker(runner, name or f"{socket.gethostname()}-{os.getpid()}")
    runner.greenlet.join()
    if worker.refusal:
        print(f"Error: {worker.refusal}", file=sys.stderr)
    return 2 if worker.refusal else 0
