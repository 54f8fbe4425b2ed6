"""Waiting for other processes."""

import contextlib
import subprocess
import sys
import time

import psutil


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


def hold(store, read_only=False):
    code = f"import duckdb; c = duckdb.connect({str(store)!r}, read_only={read_only}); print(flush=True); input()"
    holder = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=-3)
    holder.stdout.readline()
    return holder
