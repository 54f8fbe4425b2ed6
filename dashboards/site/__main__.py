"""`python -m dashboards.site STORE HOST PORT`, as a child of `tidegauge ui`. Prints its port, or why not."""

import sys
from pathlib import Path

from dashboards.site.app import serve_dashboard
from telemetry.errors import TidegaugeError

try:
    serve_dashboard(
        Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), lambda port: print(port, flush=True), as_child=True
    )
except TidegaugeError as error:
    print(str(error).replace("--port", "--dashboard-port"))
