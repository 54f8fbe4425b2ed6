import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

import tidegauge
from loadgen.sim.host import simulator
from support.commands import Cli
from telemetry.store import db as store_db
from telemetry.store.db import in_memory

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
for name in ("TIDEGAUGE_API_KEY", "OPENAI_API_KEY", "TIDEGAUGE_STORE", "TIDEGAUGE_TOKEN"):
    os.environ.pop(name, None)
os.environ["SSL_CERT_FILE"] = os.devnull  # the tests bring their own CA, and each process would parse the system's


store_db.CONFIG["threads"] = 1  # on a test's few rows, more only spin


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
def load(cli):
    """Imports files of the test's folder into its store."""

    def load(*files, **options):
        return tidegauge.import_files([cli.folder / file for file in files], cli.store, **options)

    load.write = lambda name, data: (cli.folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    load.report = lambda **options: tidegauge.report(store=cli.store, **options)
    load.postmortem = lambda: tidegauge.postmortem(store=cli.store)
    load.sql = lambda query: [tuple(row.values()) for row in tidegauge.sql(query, cli.store)]
    return load


@pytest.fixture
def db():
    return in_memory()


@pytest.fixture(scope="session")
def gb10():
    with simulator("gb10", speed=20) as addresses:
        yield addresses


@pytest.fixture(scope="session")
def fpga():
    with simulator("fpga") as addresses:
        yield addresses.target


def pytest_runtest_setup(item):
    """A starved generator rightly refuses to give a verdict, so such a test must have the machine to itself."""
    if item.get_closest_marker("alone") and int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)) > 1:
        pytest.fail("this test must run alone: leave out -n, or add -m 'not alone'")


@pytest.fixture
def browser(program):
    from support.browser import chromium  # Playwright is slow to import

    with chromium(program("chromium")) as context:
        yield context
