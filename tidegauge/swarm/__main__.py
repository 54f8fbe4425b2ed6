"""`python -m tidegauge.swarm worker NAME`, or `master HOST PORT TRACE_FD WORKERS [UI_SETTINGS_JSON]`."""

import os
import sys

from loadgen.swarm.launch import make_master, run_worker

role, *arguments = sys.argv[1:]
status = 0
if role == "worker":
    status = run_worker(arguments[0])
else:
    host, port, trace_fd, workers, *ui_settings = arguments
    master = make_master(host, int(port), int(trace_fd))
    if ui_settings:
        from tidegauge.swarm.web import add_web_ui

        add_web_ui(master, ui_settings[0], int(workers))
    master.serve(int(workers))
sys.stdout.flush()
os._exit(status)  # gevent's and ZeroMQ's threads can hang an ordinary exit
