"""Waiting for other processes."""

import contextlib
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
