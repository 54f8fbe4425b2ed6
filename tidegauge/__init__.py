"""tidegauge's public Python API. The names in `__all__` are kept stable; everything else is internal.

`OpenAIUser` and `FpgaUser` are for locustfiles: asking for either imports Locust, which patches the
whole process for gevent.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any

__version__ = "0.3.0"

_HOMES = {
    "BadInput": "telemetry.errors",
    "CannotMeasure": "telemetry.errors",
    "FpgaUser": "tidegauge.swarm.plain",
    "Load": "tidegauge.load",
    "OpenAIUser": "tidegauge.swarm.plain",
    "TidegaugeError": "telemetry.errors",
    "ceiling": "tidegauge.api",
    "check": "tidegauge.api",
    "compare": "tidegauge.api",
    "explain": "tidegauge.api",
    "grid": "tidegauge.api",
    "import_files": "tidegauge.api",
    "nightly": "tidegauge.api",
    "postmortem": "tidegauge.api",
    "predict": "tidegauge.api",
    "report": "tidegauge.api",
    "run": "tidegauge.api",
    "sql": "tidegauge.api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tidegauge' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def _claim_package_names() -> None:
    """Locust puts the working folder first on the path, and the FPGA server's holds a telemetry.py and a loadgen.py."""
    for name in ("telemetry", "perfmodel", "loadgen", "reports", "dashboards"):
        spec = importlib.machinery.PathFinder.find_spec(name, [str(Path(__file__).parents[1])])
        if name not in sys.modules and spec and spec.loader:
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])


_claim_package_names()
