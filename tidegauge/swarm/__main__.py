"""`python -m tidegauge.swarm worker NAME`, or `master HOST PORT TRACE_FD WORKERS [UI_SETTINGS_JSON]`."""

import functools
import gc
import importlib.metadata
import os
import sys


def main(role: str, *arguments: str) -> int:
    # A third of Locust's import goes on collecting garbage, and on gevent scanning every package for plug-ins 25 times.
    gc.disable()
    importlib.metadata.entry_points = functools.cache(importlib.metadata.entry_points)  # type: ignore[assignment]
    from loadgen.swarm.launch import make_master, run_worker

    gc.freeze()
    gc.enable()
    if role == "worker":
        return run_worker(arguments[0])
    host, port, trace_fd, workers, *ui_settings = arguments
    master = make_master(host, int(port), int(trace_fd))
    if ui_settings:
        from tidegauge.swarm.web import add_web_ui

        add_web_ui(master, ui_settings[0], int(workers))
    master.serve(int(workers))
    return 0


status = main(*sys.argv[1:])
sys.stdout.flush()
os._exit(status)  # gevent's and ZeroMQ's threads can hang an ordinary exit
