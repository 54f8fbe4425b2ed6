"""Runs one load generator against the metronome, and measures it against what the metronome really did."""

import contextlib
import csv
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

TIDEGAUGE = str(Path(sys.executable).with_name("tidegauge"))
TTFT_MS, GAP_MS, TOKENS = 100, 20, 100


@dataclass
class Tool:
    command: Callable[[str, float, int, Path], list[str]]  # of URL, rate, seconds and a scratch folder
    ttft_ms: Callable[[Path], tuple[float, float] | None]  # its own p50 and p99


@dataclass
class Measured:
    sent_per_s: float
    error_p50_ms: float | None
    error_p99_ms: float | None
    cpu_us_per_token: float
    memory_mib: float
    launch_s: float
    limited: bool | None = None


def nearest_rank(values: list[float], percent: float) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def await_port(port: int) -> None:
    for _ in range(500):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)
    raise TimeoutError(f"nothing listens on port {port}")


def tidegauge(*extra: str) -> Tool:
    def command(url: str, rate: float, seconds: int, folder: Path) -> list[str]:
        load = f"--rate {rate} --arrivals constant --duration {seconds}s --prompt-tokens 32 --output-tokens {TOKENS}"
        return [TIDEGAUGE, "run", "synthetic", "--target", url, *load.split(), "--json", *extra]

    def ttft_ms(folder: Path) -> tuple[float, float]:
        ttft = json.loads((folder / "stdout").read_text())["ttft_ms"]
        return ttft["p50"], ttft["p99"]

    return Tool(command, ttft_ms)


class TreeMeter(threading.Thread):
    """A process tree's CPU seconds, and its highest resident memory."""

    def __init__(self, process: subprocess.Popen) -> None:
        super().__init__(daemon=True)
        self.process, self.peak_bytes, self.cpu_by_pid = process, 0, {}
        self.start()

    def sample(self) -> float:
        resident = 0
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self.process.pid)
            for member in (root, *root.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    self.cpu_by_pid[member.pid] = sum(member.cpu_times()[:2])
                    resident += member.memory_info().rss
        self.peak_bytes = max(self.peak_bytes, resident)
        return sum(self.cpu_by_pid.values())

    def run(self) -> None:
        while self.process.returncode is None:
            self.sample()
            time.sleep(0.25)

    def wait(self) -> float:
        """The CPU of the whole life. The kernel's sum misses orphans, and sampling misses the last moments."""
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process.returncode = os.waitstatus_to_exitcode(status)
        return max(usage.ru_utime + usage.ru_stime, sum(self.cpu_by_pid.values()))


@contextlib.contextmanager
def direct(port: int, folder: Path) -> Iterator[str]:
    yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def metronome(
    folder: Path, seconds: int, timing=(TTFT_MS, GAP_MS, TOKENS), stall=(), modes=()
) -> Iterator[tuple[int, subprocess.Popen]]:
    subprocess.run(["cc", "-O2", "-o", folder / "metronome", Path(__file__).with_name("metronome.c")], check=True)
    port = free_port()
    arguments = map(str, (port, *timing, seconds, "truth.csv", *stall))
    env = os.environ | {f"METRONOME_{mode}": "1" for mode in modes}
    with subprocess.Popen(["./metronome", *arguments], cwd=folder, env=env, stdout=subprocess.PIPE) as server:
        try:
            await_port(port)
            yield port, server
        finally:
            server.terminate()


def measure(tool: Tool, rate: float, seconds: int, front=direct, own_core: bool = False, modes=()) -> Measured:
    """`own_core` pins the metronome, which Linux otherwise tends to put on its client's core."""
    with tempfile.TemporaryDirectory() as name:
        folder, limit_s = Path(name), seconds + 150
        with (
            metronome(folder, limit_s, modes=modes) as (port, server),
            front(port, folder) as url,
            (folder / "stdout").open("w") as out,
            (folder / "stderr").open("w") as err,
        ):
            if own_core:
                os.sched_setaffinity(server.pid, {max(os.sched_getaffinity(0))})
            command = tool.command(url, rate, seconds, folder)
            launched_s = time.monotonic()
            process = subprocess.Popen(command, cwd=folder, stdout=out, stderr=err, stdin=subprocess.DEVNULL)
            watchdog = threading.Timer(limit_s, process.kill)
            watchdog.start()
            meter, first = TreeMeter(process), []

            def note_first_request() -> None:
                if server.stdout.readline():
                    first.extend((time.monotonic(), meter.sample()))

            threading.Thread(target=note_first_request, daemon=True).start()
            cpu_s = meter.wait()
            watchdog.cancel()
        with (folder / "truth.csv").open() as file:
            truth = [(float(row["arrived_s"]), float(row["ttft_ms"])) for row in csv.DictReader(file)]
        if not truth:
            raise RuntimeError(f"{command[0]} finished no request: {(folder / 'stderr').read_text()[-2000:]}")
        own, true_ms = tool.ttft_ms(folder), [ttft for _, ttft in truth]
        errors = [own[n] - nearest_rank(true_ms, p) for n, p in enumerate((50, 99))] if own else [None, None]
        sent_per_s = (len(truth) - 1) / max(arrived for arrived, _ in truth)
        cpu_us = (cpu_s - first[1]) * 1e6 / (len(truth) * TOKENS)
        result = Measured(sent_per_s, *errors, cpu_us, meter.peak_bytes / 2**20, first[0] - launched_s)
        if command[0] == TIDEGAUGE:
            result.limited = json.loads((folder / "stdout").read_text())["generator"]["limited"]
        return result


def wrk() -> Tool:
    def command(url: str, rate: float, seconds: int, folder: Path) -> list[str]:
        (folder / "post.lua").write_text('wrk.method = "POST"\nwrk.body = "{}"\n')
        reply_s = (TTFT_MS + GAP_MS * (TOKENS - 1)) / 1000
        whole_replies_s = math.ceil(math.ceil(seconds / reply_s) * reply_s + 0.05)
        options = f"-t1 -c{round(rate * reply_s)} -d{whole_replies_s}s --timeout 10s -s post.lua"
        return ["wrk", *options.split(), f"{url}/v1/chat/completions"]

    return Tool(command, lambda _: None)


def check(name: str, value: float, unit: str, *, at_most: float = math.inf, at_least: float = -math.inf) -> bool:
    met = at_least <= value <= at_most
    target = f"at most {at_most:.4g}" if at_most < math.inf else f"at least {at_least:.4g}"
    target = f"{at_least:.4g} to {at_most:.4g}" if math.isfinite(at_most - at_least) else target
    print(f"{'met   ' if met else 'MISSED'} {name}: {value:,.3f} {unit} (target: {target})", flush=True)
    return met
