import contextlib
import os
import re
import shutil

import pytest
from hypothesis import HealthCheck, settings

from loadgen.sim.host import simulator
from support.commands import Cli
from telemetry.store.db import in_memory

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
for name in ("TIDEGAUGE_API_KEY", "OPENAI_API_KEY", "TIDEGAUGE_STORE", "TIDEGAUGE_TOKEN"):
    os.environ.pop(name, None)
os.environ["SSL_CERT_FILE"] = os.devnull  # the tests bring their own CA, and each process would parse the system's


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing; .ci/run installs it")


@pytest.fixture(scope="session")
def program():
    return lambda name: shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or missing(name)


@pytest.fixture(scope="session")
def model_file():
    return os.environ.get("TIDEGAUGE_TEST_MODEL") or missing("TIDEGAUGE_TEST_MODEL, a GGUF file,")


@pytest.fixture
def cli(tmp_path):
    runner = Cli(tmp_path)
    yield runner
    runner.close()


@pytest.fixture
def db():
    memory = in_memory()
    memory.execute("SET threads = 1")  # on a few rows, more only spin
    return memory


@pytest.fixture(scope="session")
def gb10():
    with simulator("gb10", speed=20) as addresses:
        yield addresses


@pytest.fixture(scope="session")
def fpga():
    with simulator("fpga") as addresses:
        yield addresses["target"]


@pytest.fixture(autouse=True)
def priority(request):
    """Tests run side by side, and a starved generator rightly refuses to give a verdict."""
    usual = os.getpriority(os.PRIO_PROCESS, 0)
    if request.node.get_closest_marker("timed"):
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, -10)
    yield
    os.setpriority(os.PRIO_PROCESS, 0, usual)


def pytest_collection_modifyitems(items):
    """Long tests start early, spaced out among the short ones."""
    is_long = re.compile(r"test_(web|incidents|nightly|ceiling|compare|workers|durability|manual)\.py").search
    long = [item for item in items if is_long(item.nodeid) and "cli" in item.fixturenames]
    long.sort(key=lambda item: not item.get_closest_marker("timed"))
    rest = [item for item in items if item not in long]
    items[:] = [item for n, test in enumerate(long) for item in (test, *rest[4 * n : 4 * n + 4])] + rest[
        4 * len(long) :
    ]
